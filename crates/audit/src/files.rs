//! The files of a trail's folder.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use authkey_io::file::{self, Access};

/// The file being written.
pub const CURRENT: &str = "audit.jsonl";

/// Tells files apart, whatever their names.
pub type FileId = (u64, u64);

pub fn id(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

/// The name of a finished file, whose number is that of its first record.
pub fn numbered(number: u64) -> String {
    format!("audit.{number:012}.jsonl")
}

pub fn number_of(name: &str) -> Option<u64> {
    let number = name.strip_prefix("audit.")?.strip_suffix(".jsonl")?.parse().ok()?;
    (numbered(number) == name).then_some(number)
}

/// Whether a file of this name holds records, but is no part of a trail.
pub fn is_unchained(name: &str) -> bool {
    name.ends_with(".jsonl") && name != CURRENT && number_of(name).is_none()
}

/// The finished files, oldest first.
pub fn finished(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if let Some(number) = entry.file_name().to_str().and_then(number_of) {
            files.push((number, entry.path()));
        }
    }
    files.sort();
    Ok(files)
}

/// Opens a regular file for reading, if there is one.
pub fn open(path: &Path) -> io::Result<Option<File>> {
    match file::open(path, OpenOptions::new().read(true), Access::Any) {
        Err(error) if error.is(io::ErrorKind::NotFound) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

/// Whether `path` names `file`.
pub fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), fs::metadata(path)), (Ok(ours), Ok(named)) if id(&ours) == id(&named))
}

/// A trail's files at one moment, though its writer may be rotating them.
pub struct Snapshot {
    pub finished: Vec<(u64, PathBuf)>,
    pub current: Option<File>,
}

impl Snapshot {
    pub fn of(folder: &Path) -> io::Result<Self> {
        let current = open(&folder.join(CURRENT))?;
        let mut finished = finished(folder)?;
        let is_current = |path| current.as_ref().is_some_and(|file| is_at(file, path));
        if let Some(at) = finished.iter().position(|(_, path)| is_current(path)) {
            finished.truncate(at);
        }
        Ok(Self { finished, current })
    }
}
