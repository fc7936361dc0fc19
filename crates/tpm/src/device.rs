//! Making a device ready for libtss2.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use authkey_io::file_lock::FileLock;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::termios::isatty;
use tss_esapi::tcti_ldr::DeviceConfig;

use crate::{Error, recovery};

/// Checks `device`, and clears away what its last user left in it.
pub(crate) fn prepare(device: &Path) -> Result<(DeviceConfig, Option<FileLock>), Error> {
    let cannot_open = |errno| match errno {
        Errno::BUSY | Errno::WOULDBLOCK => Error::InUse(device.into()),
        _ => Error::Open { device: device.into(), source: errno.into() },
    };
    let no_answer = |source| Error::NoAnswer { device: device.into(), source };
    // libtss2 would not say why it can't open a path, and would write into an ordinary file.
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(device, flags, Mode::empty()).map_err(cannot_open)?);
    let config = device
        .to_str()
        .filter(|_| file.metadata().is_ok_and(|metadata| metadata.file_type().is_char_device()))
        .and_then(|path| path.parse().ok())
        .ok_or_else(|| Error::NotADevice(device.into()))?;
    if isatty(&file) {
        // This is sole use of the terminal, such as the kernel gives to whoever opens `/dev/tpm0`.
        let claim = FileLock::exclusive(file, Duration::ZERO)
            .map_err(|source| Error::Open { device: device.into(), source })?
            .ok_or_else(|| Error::InUse(device.into()))?;
        recovery::skip_stale_responses(claim.file()).map_err(no_answer)?;
        recovery::flush_leftovers(claim.file()).map_err(no_answer)?;
        return Ok((config, Some(claim)));
    }
    if !has_resource_manager(device) {
        recovery::flush_leftovers(&file).map_err(no_answer)?;
    }
    Ok((config, None))
}

/// A wrong "no" costs two commands.
fn has_resource_manager(device: &Path) -> bool {
    device.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"tpmrm"))
}
