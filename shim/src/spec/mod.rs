//! OCI JSON into oci-spec's types, with the meaning that it has to runc, and without letting a field
//! slip through unseen.

mod adapt;
mod json;
mod schema;
#[cfg(test)]
mod tests;

use berth_config::Quoted;
use berth_hooks::RawSpec;
use oci_spec::runtime::{LinuxNamespaceType, LinuxResources, Process, Spec};
use serde::de::DeserializeOwned;
use serde_ignored::Path;
use serde_json::Value;

use self::adapt::{Omitted, adapt};
use self::schema::Shape;
use crate::fault::{Fault, Kind};

/// A spec, or a part of one that comes alone: an exec's process, or an update's resources.
pub trait Document: DeserializeOwned {
    /// What messages call it.
    const NAME: &str;
    const SHAPE: Shape;
}

impl Document for Spec {
    const NAME: &str = "config.json";
    const SHAPE: Shape = schema::SPEC;
}

impl Document for Process {
    const NAME: &str = "the exec's process";
    const SHAPE: Shape = schema::PROCESS;
}

impl Document for LinuxResources {
    const NAME: &str = "the update";
    const SHAPE: Shape = schema::RESOURCES;
}

/// A document, and what of its JSON is not in it.
pub struct Reading<T> {
    pub typed: T,
    omitted: Omitted,
    /// The path of each field that berth does not know.
    unknown_fields: Vec<Vec<String>>,
}

/// The JSON of a document, with each field spelt as in the runtime specification.
pub fn parse<T: Document>(json: &[u8]) -> Result<serde_json::Map<String, Value>, Fault> {
    json::parse(json, &T::SHAPE).map_err(|error| invalid::<T>(&error))
}

/// Types what [`parse`] returned. It logs nothing, so it also serves to read a document again.
pub fn read<T: Document>(value: &Value) -> Result<Reading<T>, Fault> {
    let (mut omitted, mut unknown_fields) = (Omitted::default(), Vec::new());
    let adapted = adapt(value, &T::SHAPE, format_args!(""), &mut omitted).unwrap_or_default();
    let typed = serde_ignored::deserialize(adapted, |path| unknown_fields.push(segments(&path)));
    Ok(Reading { typed: typed.map_err(|error| invalid::<T>(&error))?, omitted, unknown_fields })
}

/// A container's spec, and the first thing in it that berth does not understand. That may be a
/// protection from a newer specification, so the native engine must not run such a spec. An unknown
/// field at the top is a vendor's extension, which the specification tells a runtime to ignore.
pub fn check(raw: &RawSpec) -> Result<(Spec, Option<String>), Fault> {
    let Reading { typed, mut omitted, unknown_fields } = read_spec(raw)?;
    let (extensions, nested): (Vec<_>, _) =
        unknown_fields.into_iter().partition(|path| path.len() == 1);
    omitted.ignored.extend(extensions.iter().map(|path| unknown_field(path)));
    warn::<Spec>(&omitted.ignored);
    let version = Some(typed.version()).filter(|it| !it.is_empty() && !it.starts_with("1."));
    let version = version.map(|version| format!("ociVersion {}", Quoted::new(version)));
    let field = nested.first().map(|path| unknown_field(path));
    let unknown = omitted.unknown.into_iter().next().or(field).or(version);
    Ok((typed, unknown))
}

/// A spec that [`check`] has already seen.
pub fn reread(raw: &RawSpec) -> Result<Spec, Fault> {
    read_spec(raw).map(|reading| reading.typed)
}

fn read_spec(raw: &RawSpec) -> Result<Reading<Spec>, Fault> {
    let mut reading = read::<Spec>(raw.value())?;
    if let Some(linux) = reading.typed.linux_mut()
        && !linux.namespaces().iter().flatten().any(|it| it.typ() == LinuxNamespaceType::User)
    {
        let mut mappings = linux.uid_mappings().iter().chain(linux.gid_mappings()).flatten();
        let ignored = mappings.next().map(|_| "id mappings without a user namespace".to_owned());
        reading.omitted.ignored.extend(ignored);
        linux.set_uid_mappings(None).set_gid_mappings(None);
    }
    Ok(reading)
}

impl<T: Document> Reading<T> {
    /// For a part that berth carries out itself, and cannot hand to a runtime. Like runc, it refuses
    /// an unknown value and ignores an unknown field; with `native_only` it refuses that too.
    pub fn accept(self, native_only: bool) -> Result<T, Fault> {
        let fields = self.unknown_fields.iter().map(|path| unknown_field(path));
        let refused_field = fields.clone().next().filter(|_| native_only);
        if let Some(what) = self.omitted.unknown.into_iter().next().or(refused_field) {
            let problem = format_args!("{}: berth does not support {what}", T::NAME);
            return Err(Kind::InvalidArgument.because(problem));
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

fn invalid<T: Document>(error: &serde_json::Error) -> Fault {
    Kind::InvalidArgument.because(format_args!("{}: {error}", T::NAME))
}
