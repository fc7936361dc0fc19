//! Files and folders whose owner and mode matter. Both are checked on the open descriptor.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use tempfile::NamedTempFile;
use zeroize::Zeroizing;

use crate::host;

pub(crate) const DRAFT_PREFIX: &str = ".draft-";

/// Who may have access to a file or a folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It is this user's, and nobody else has any access.
    Private,
    /// The same, except that root may act for its owner, as it does for a service.
    PrivateOrRoot,
    /// It is this user's, and nobody else can write to it.
    OwnerWrites,
    /// It may be anyone's, but not every user can write to it.
    NotWorldWritable,
    Any,
}

impl Access {
    fn check(self, metadata: &Metadata) -> Result<(), Fault> {
        let (must_be_ours, forbidden) = match self {
            Self::Private => (true, 0o077),
            Self::PrivateOrRoot => (host::uid() != 0, 0o077),
            Self::OwnerWrites => (true, 0o022),
            Self::NotWorldWritable => (false, 0o002),
            Self::Any => (false, 0),
        };
        if must_be_ours && metadata.uid() != host::uid() {
            return Err(Fault::Foreign(metadata.uid()));
        }
        if metadata.mode() & forbidden != 0 {
            return Err(Fault::Exposed(metadata.mode() & 0o777));
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {path:?}: {fault}")]
pub struct FileError {
    pub path: PathBuf,
    pub fault: Fault,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The system's error, or a fault of the contents.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is a folder, a device, a FIFO or a socket.
    #[error("it is not a regular file")]
    NotAFile,
    #[error("it belongs to another user (uid {0}); run the command as that user, or with sudo")]
    Foreign(u32),
    #[error("others have access to it (mode {0:03o}); run `chmod go=` on it")]
    Exposed(u32),
    #[error("it is longer than {0} bytes")]
    TooLong(usize),
}

impl FileError {
    /// Gives a function that adds `path` to an error.
    pub fn at<E: Into<Fault>>(path: &Path) -> impl Fn(E) -> Self {
        move |error| Self { path: path.into(), fault: error.into() }
    }

    /// A fault of the contents of the file at `path`.
    pub fn new(path: &Path, fault: impl ToString) -> Self {
        Self::at(path)(io::Error::other(fault.to_string()))
    }

    pub fn is(&self, kind: io::ErrorKind) -> bool {
        matches!(&self.fault, Fault::Io(error) if error.kind() == kind)
    }

    /// Whether the disk is full, or the user's quota on it is.
    pub fn is_disk_full(&self) -> bool {
        self.is(io::ErrorKind::StorageFull) || self.is(io::ErrorKind::QuotaExceeded)
    }
}

impl From<FileError> for io::Error {
    fn from(error: FileError) -> Self {
        match error.fault {
            Fault::Io(error) => error,
            _ => Self::other(error),
        }
    }
}

/// Makes a folder for this user alone if there is none, and checks the one that is then there.
pub fn create_folder(path: &Path, access: Access) -> Result<(), FileError> {
    match DirBuilder::new().recursive(true).mode(0o700).create(path) {
        Ok(()) if access == Access::Any => Ok(()),
        Ok(()) => check_folder(path, access),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            Err(FileError::new(path, "it is not a folder"))
        }
        Err(error) => Err(FileError::at(path)(error)),
    }
}

pub fn check_folder(path: &Path, access: Access) -> Result<(), FileError> {
    let flags = OFlags::PATH | OFlags::DIRECTORY;
    let folder = OpenOptions::new().read(true).custom_flags(flags.bits() as i32).open(path);
    let metadata = folder.and_then(|folder| folder.metadata()).map_err(FileError::at(path))?;
    access.check(&metadata).map_err(FileError::at(path))
}

/// Opens a regular file. If `options` create it, it is for this user alone.
pub fn open(path: &Path, options: &mut OpenOptions, access: Access) -> Result<File, FileError> {
    let mut open = || {
        // Merely opening a device may act on it.
        if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
            return Err(Fault::NotAFile);
        }
        // It may have been replaced since, so this must not wait for a FIFO or adopt a terminal.
        let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = options.mode(0o600).custom_flags(flags.bits() as i32).open(path)?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(Fault::NotAFile);
        }
        access.check(&metadata).map(|()| file)
    };
    open().map_err(FileError::at(path))
}

/// The contents of a regular file of at most `limit` bytes.
pub fn read(path: &Path, access: Access, limit: usize) -> Result<Zeroizing<Vec<u8>>, FileError> {
    let file = open(path, OpenOptions::new().read(true), access)?;
    let len = file.metadata().map_err(FileError::at(path))?.len().min(limit as u64) as usize;
    // The buffer has room for all of it, so that growing leaves no copy of a secret behind.
    let mut bytes = Zeroizing::new(Vec::with_capacity(len + 64));
    file.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(FileError::at(path))?;
    if bytes.len() > limit {
        return Err(FileError::at(path)(Fault::TooLong(limit)));
    }
    Ok(bytes)
}

pub fn read_optional(
    path: &Path,
    access: Access,
    limit: usize,
) -> Result<Option<Zeroizing<Vec<u8>>>, FileError> {
    match read(path, access, limit) {
        Err(error) if error.is(io::ErrorKind::NotFound) => Ok(None),
        contents => contents.map(Some),
    }
}

/// A private file beside `path`, to be [published](publish) there. It belongs to `owner`; without
/// one, root gives it to the owner of the folder.
pub fn draft(path: &Path, owner: Option<u32>) -> io::Result<NamedTempFile> {
    let file = tempfile::Builder::new().prefix(DRAFT_PREFIX).tempfile_in(folder_of(path))?;
    set_owner(file.as_file(), path, owner)?;
    Ok(file)
}

/// Makes `draft` appear whole and durably at `path`.
pub fn publish(draft: NamedTempFile, path: &Path, may_replace: bool) -> io::Result<()> {
    draft.as_file().sync_all()?;
    // Where rename can't refuse to replace, as on NFS, `persist_noclobber` uses link.
    if may_replace { draft.persist(path) } else { draft.persist_noclobber(path) }?;
    sync_folder_of(path)
}

/// A folder that can't be read, or whose file system can't sync it, is as durable as it can be.
pub(crate) fn sync_folder_of(path: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied};
    match File::open(folder_of(path)).and_then(|folder| folder.sync_all()) {
        Err(why) if matches!(why.kind(), PermissionDenied | InvalidInput) => Ok(()),
        outcome => outcome,
    }
}

/// Makes a private file of this user's appear whole and durably. It never replaces a file.
pub fn create(path: &Path, contents: &[u8]) -> io::Result<()> {
    write_whole(path, contents, Some(host::uid()), false)
}

/// Replaces a private file whole and durably.
pub fn replace(path: &Path, contents: &[u8]) -> Result<(), FileError> {
    write_whole(path, contents, None, true).map_err(FileError::at(path))
}

fn write_whole(path: &Path, bytes: &[u8], owner: Option<u32>, may_replace: bool) -> io::Result<()> {
    let mut file = draft(path, owner)?;
    file.write_all(bytes)?;
    publish(file, path, may_replace)
}

/// As [`replace`], in a folder that hosts share. The caller holds a lock that keeps writers out.
///
/// Nobody can clear such a folder of drafts, so each host reuses one name. Where a lock holds only
/// within a host, two hosts still don't mix their bytes.
pub fn replace_shared(path: &Path, contents: &[u8]) -> Result<(), FileError> {
    let draft = shared_draft(path);
    let mut file =
        open(&draft, OpenOptions::new().write(true).create(true).truncate(true), Access::Any)?;
    let mut write = || {
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        sync_folder_of(path)
    };
    write().map_err(FileError::at(&draft))
}

/// The name under which this host writes the next contents of a file that hosts share.
pub(crate) fn shared_draft(path: &Path) -> PathBuf {
    path.with_extension(format!("{}.new", host::node_name()))
}

pub(crate) fn set_owner(file: &File, path: &Path, owner: Option<u32>) -> io::Result<()> {
    match owner {
        Some(uid) if uid != host::uid() => fchown(file, Some(uid), None),
        None if host::uid() == 0 => {
            let folder = fs::metadata(folder_of(path))?;
            fchown(file, Some(folder.uid()), Some(folder.gid()))
        }
        _ => Ok(()),
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}
