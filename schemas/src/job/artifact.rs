//! Artifacts: what is downloaded for a task.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::{FieldPath, Place, Problem, Text};

/// A file or an archive from an HTTP server, or from the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Artifact {
    /// An `http://` or `https://` URL, with `${NAME}` replaced as in `config`. Or a file of the node, as
    /// `file:///PATH`, which needs the agent's `--allow-host-paths`.
    pub source: Text,
    /// The folder that it goes into, within the task's folder or `../alloc`. Default `local`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    /// With `file`, `destination` names the file itself, and an archive must hold just one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: ArtifactMode,
    /// Lets the task change its files, whichever user it has. Otherwise only the agent's user can.
    #[serde(default, skip_serializing_if = "is_default")]
    pub writable: bool,
    /// How it is verified and unpacked.
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: ArtifactOptions,
    /// Sent to the server of `source`, and to no other. Whoever can read the job can read them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, Text>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ArtifactMode {
    #[default]
    Any,
    File,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ArtifactOptions {
    /// `sha256:`, `sha512:`, `sha1:` or `md5:`, and the digest in hexadecimal. Only an artifact that has one is cached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checksum: Option<String>,
    /// `zip`, `tar`, `gz`, `bz2`, `xz`, `zst`, `tar.gz` and the like, or `false` to leave it as it is. Default: by
    /// the end of the URL's path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Bzip2,
    Xz,
    Zstd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Single(Compression),
    Tar(Compression),
    Zip,
}

/// The longer endings come first.
const PACKINGS: [(&str, Packing); 15] = [
    ("tar.gz", Packing::Tar(Compression::Gzip)),
    ("tgz", Packing::Tar(Compression::Gzip)),
    ("tar.bz2", Packing::Tar(Compression::Bzip2)),
    ("tbz2", Packing::Tar(Compression::Bzip2)),
    ("tar.xz", Packing::Tar(Compression::Xz)),
    ("txz", Packing::Tar(Compression::Xz)),
    ("tar.zst", Packing::Tar(Compression::Zstd)),
    ("tzst", Packing::Tar(Compression::Zstd)),
    ("tar", Packing::Tar(Compression::None)),
    ("gz", Packing::Single(Compression::Gzip)),
    ("bz2", Packing::Single(Compression::Bzip2)),
    ("xz", Packing::Single(Compression::Xz)),
    ("zst", Packing::Single(Compression::Zstd)),
    ("zip", Packing::Zip),
    ("false", Packing::Single(Compression::None)),
];

impl Packing {
    /// Those that agents below level 3 unpack.
    pub(super) const EARLY: [Self; 5] = [
        Self::Single(Compression::None),
        Self::Single(Compression::Gzip),
        Self::Tar(Compression::None),
        Self::Tar(Compression::Gzip),
        Self::Zip,
    ];

    pub fn is_archive(self) -> bool {
        !matches!(self, Self::Single(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Md5,
    Sha1,
    Sha256,
    Sha512,
}

/// Each with its name and the length of its digests.
pub const ALGORITHMS: [(&str, Algorithm, usize); 4] = [
    ("md5", Algorithm::Md5, 16),
    ("sha1", Algorithm::Sha1, 20),
    ("sha256", Algorithm::Sha256, 32),
    ("sha512", Algorithm::Sha512, 64),
];

pub struct Checksum {
    pub algorithm: Algorithm,
    pub digest: Vec<u8>,
}

impl Artifact {
    pub fn host_path(&self) -> Option<&str> {
        self.source.strip_prefix("file://")
    }

    pub fn place(&self) -> Result<Place<'_>, String> {
        Place::of(self.destination.as_deref().unwrap_or("local"))
    }

    pub fn checksum(&self) -> Result<Option<Checksum>, String> {
        let Some(text) = &self.options.checksum else { return Ok(None) };
        let (name, digits) = text.split_once(':').unwrap_or_default();
        let known = ALGORITHMS.into_iter().find(|(known, ..)| *known == name);
        let (_, algorithm, length) = known.ok_or("it must start with sha256:, sha512:, sha1: or md5:")?;
        let digest = hex::decode(digits).ok().filter(|digest| digest.len() == length);
        let digest = digest.ok_or_else(|| format!("expected {} hexadecimal digits", 2 * length))?;
        Ok(Some(Checksum { algorithm, digest }))
    }

    pub fn packing(&self) -> Result<Packing, String> {
        let path = self.source.split(['?', '#']).next().unwrap_or_default();
        let has = |ending: &str| path.strip_suffix(ending).is_some_and(|rest| rest.ends_with('.'));
        let named = self.options.archive.as_deref();
        let found = PACKINGS.iter().find(|(name, _)| named.map_or_else(|| has(name), |named| named == *name));
        let packing =
            found.map(|(_, packing)| *packing).or(named.is_none().then_some(Packing::Single(Compression::None)));
        packing.ok_or_else(|| format!("expected one of: {}", PACKINGS.map(|(name, _)| name).join(", ")))
    }

    pub(super) fn check(&self, path: &FieldPath, problems: &mut Vec<Problem>) {
        let mut note = |path: FieldPath, outcome: Result<(), String>| {
            problems.extend(outcome.err().map(|cause| path.problem(cause)));
        };
        let require = |holds: bool, cause: &str| if holds { Ok(()) } else { Err(cause.to_owned()) };
        let rest = ["http://", "https://"].iter().find_map(|scheme| self.source.strip_prefix(scheme));
        let is_own = self.host_path().is_some_and(|path| path.starts_with('/'));
        let host = rest.and_then(|rest| rest.split(['/', '?', '#']).next()).unwrap_or_default();
        note(
            path.field("source"),
            require(!host.is_empty() || is_own, "expected an http://, https:// or file:/// URL"),
        );
        note(path.field("headers"), require(!is_own || self.headers.is_empty(), "a file of the node takes none"));
        note(path.field("source"), require(!host.contains('@'), "give credentials in headers"));
        let query = self.source.split_once('?').map_or("", |(_, query)| query);
        for (option, is_given) in
            [("checksum", self.options.checksum.is_some()), ("archive", self.options.archive.is_some())]
        {
            let is_in_query = query.split('&').any(|pair| pair.split('=').next() == Some(option));
            let cause = format!("its query goes to the server as it is; give options.{option}");
            note(path.field("source"), require(is_given || !is_in_query, &cause));
        }
        let (is_file, options) = (self.mode == ArtifactMode::File, path.field("options"));
        note(path.field("destination"), self.place().and_then(|it| if is_file { it.check_file() } else { Ok(()) }));
        let is_lasting = !self.place().is_ok_and(|place| place.is_secret());
        note(path.field("destination"), require(is_lasting, "secrets may be in memory, and lost at a boot; use local"));
        note(options.field("checksum"), self.checksum().map(drop));
        note(options.field("archive"), self.packing().map(drop));
        let is_header = |(name, value): (&String, &Text)| {
            name.parse::<http::HeaderName>().is_ok() && value.parse::<http::HeaderValue>().is_ok()
        };
        note(
            path.field("headers"),
            require(self.headers.iter().all(is_header), "has a name or a value that HTTP does not allow"),
        );
    }
}
