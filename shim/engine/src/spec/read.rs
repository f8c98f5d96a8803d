//! Reading a spec, an exec's process or an update's resources, and handling what is unknown in
//! them.

use berth_config::Quoted;
use oci_spec::runtime::{LinuxNamespaceType, LinuxResources, Process, Spec};
use serde::de::DeserializeOwned;
use serde_ignored::Path;
use serde_json::Value;

use super::adapt::{Omitted, adapt};
use super::json::{self, Skipped};
use super::schema::{self, Schema};
use crate::error::Error;

/// A spec, or a part of one that comes alone: an exec's process, or an update's resources.
pub trait Document: DeserializeOwned {
    /// Its name in messages.
    const NAME: &str;
    #[doc(hidden)]
    const SCHEMA: Schema;
}

impl Document for Spec {
    const NAME: &str = "config.json";
    const SCHEMA: Schema = schema::SPEC;
}

impl Document for Process {
    const NAME: &str = "the exec's process";
    const SCHEMA: Schema = schema::PROCESS;
}

impl Document for LinuxResources {
    const NAME: &str = "the update";
    const SCHEMA: Schema = schema::RESOURCES;
}

/// A typed document, with a record of the JSON that was left out of it.
#[non_exhaustive]
pub struct Decoded<T> {
    /// What berth understands of it.
    pub typed: T,
    omitted: Omitted,
    /// The path of each field that berth does not know.
    unknown_fields: Vec<Vec<String>>,
}

/// The JSON of a document, with each field spelt as in the runtime specification.
pub fn parse<T: Document>(json: &[u8]) -> Result<serde_json::Map<String, Value>, Error> {
    json::parse(json, &T::SCHEMA, Skipped::default()).map_err(|error| invalid::<T>(error))
}

/// [`parse`] for a part of a spec.
pub fn parse_without(
    json: &[u8],
    skipped: Skipped,
) -> Result<serde_json::Map<String, Value>, Error> {
    json::parse(json, &schema::SPEC, skipped).map_err(invalid::<Spec>)
}

/// Decodes what [`parse`] returned. It logs nothing, so it can also be used to read a document
/// again.
pub fn read<T: Document>(value: &Value) -> Result<Decoded<T>, Error> {
    let (mut omitted, mut unknown_fields) = (Omitted::default(), Vec::new());
    let adapted = adapt(value, &T::SCHEMA, format_args!(""), &mut omitted).unwrap_or_default();
    let typed = serde_ignored::deserialize(adapted, |path| unknown_fields.push(segments(&path)));
    Ok(Decoded { typed: typed.map_err(|error| invalid::<T>(error))?, omitted, unknown_fields })
}

/// A container's spec, as [`check`] has read it.
#[derive(Debug)]
#[non_exhaustive]
pub struct CheckedSpec {
    /// What berth understands of it.
    pub spec: Spec,
    /// The first field or value that berth does not know. It may be a security setting from a newer
    /// specification, so the native engine must not run such a spec.
    pub unknown: Option<String>,
}

/// Reads a container's spec, and warns of what runc would ignore. That includes an unknown field at
/// the top level ("Extensibility" in the runtime specification's config.md).
pub fn check(json: &Value) -> Result<CheckedSpec, Error> {
    let Decoded { typed, mut omitted, unknown_fields } = read_spec(json)?;
    let (extensions, nested): (Vec<_>, _) =
        unknown_fields.into_iter().partition(|path| path.len() == 1);
    omitted.ignored.extend(extensions.iter().map(|path| unknown_field(path)));
    warn::<Spec>(&omitted.ignored);
    let version = Some(typed.version()).filter(|it| !it.is_empty() && !it.starts_with("1."));
    let version = version.map(|version| format!("ociVersion {}", Quoted::new(version)));
    let field = nested.first().map(|path| unknown_field(path));
    let unknown = omitted.unknown.into_iter().next().or(field).or(version);
    Ok(CheckedSpec { spec: typed, unknown })
}

/// Reads a spec that [`check`] has already accepted, without repeating its warnings.
pub fn reread(json: &Value) -> Result<Spec, Error> {
    read_spec(json).map(|decoded| decoded.typed)
}

fn read_spec(json: &Value) -> Result<Decoded<Spec>, Error> {
    let mut decoded = read::<Spec>(json)?;
    if let Some(linux) = decoded.typed.linux_mut()
        && !linux.namespaces().iter().flatten().any(|it| it.typ() == LinuxNamespaceType::User)
    {
        let mut mappings = linux.uid_mappings().iter().chain(linux.gid_mappings()).flatten();
        let ignored = mappings.next().map(|_| "id mappings without a user namespace".to_owned());
        decoded.omitted.ignored.extend(ignored);
        linux.set_uid_mappings(None).set_gid_mappings(None);
    }
    Ok(decoded)
}

impl<T: Document> Decoded<T> {
    /// Returns a document that berth applies itself and cannot delegate. Like runc, it refuses an
    /// unknown value and ignores an unknown field. With `native_only` it refuses that too.
    pub fn accept(self, native_only: bool) -> Result<T, Error> {
        let fields = self.unknown_fields.iter().map(|path| unknown_field(path));
        let refused_field = fields.clone().next().filter(|_| native_only);
        if let Some(what) = self.omitted.unknown.into_iter().next().or(refused_field) {
            let problem = format_args!("{}: berth does not support {what}", T::NAME);
            return Err(Error::invalid(problem));
        }
        warn::<T>(self.omitted.ignored.into_iter().chain(fields));
        Ok(self.typed)
    }
}

/// A spec's `linux.resources`.
pub fn resources(spec: &Spec) -> Option<&LinuxResources> {
    spec.linux().as_ref()?.resources().as_ref()
}

fn warn<T: Document>(ignored: impl IntoIterator<Item = impl std::fmt::Display>) {
    for what in ignored {
        log::warn!("{}: ignoring {what}, as runc does", T::NAME);
    }
}

fn segments(path: &Path<'_>) -> Vec<String> {
    match path {
        Path::Root => Vec::new(),
        Path::Seq { parent, index } => [segments(parent), vec![index.to_string()]].concat(),
        Path::Map { parent, key } => [segments(parent), vec![key.clone()]].concat(),
        Path::Some { parent }
        | Path::NewtypeStruct { parent }
        | Path::NewtypeVariant { parent } => segments(parent),
    }
}

fn unknown_field(path: &[String]) -> String {
    format!("the unknown field {}", Quoted::new(&path.join(".")))
}

fn invalid<T: Document>(error: serde_json::Error) -> Error {
    Error::invalid_because(anyhow::Error::from(error).context(T::NAME))
}
