//! Checks that the shims of an older release can still read the settings.

use berth_config::settings::{Settings, Source};

use super::finding::{Check, Finding};
use crate::inventory::{self, FIRST_RELEASE};
use crate::output::text::short_list;

/// Such a shim reads the main file at each create in its pod, and refuses keys that it does not know.
pub fn check(source: &Source, settings: &Settings) -> Option<Finding> {
    let keys = Settings::keys_unknown_to_first_release(source).ok().filter(|it| !it.is_empty())?;
    let mut older = inventory::list(settings).ok()?;
    older.retain(|container| container.shim_version.as_deref() == Some(FIRST_RELEASE));
    let (keys, titles) = (keys.join(" and "), short_list(older.iter().map(|it| it.title())));
    let message = format!(
        "the shims of version {FIRST_RELEASE} refuse {keys} in the settings file: {titles}"
    );
    let fix = "move that to a file in config.d, beside the settings file";
    (!older.is_empty()).then(|| Check("settings").fail(message, fix))
}
