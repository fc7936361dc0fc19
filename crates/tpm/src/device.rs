//! Opening a TPM.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use authkey_io::file_lock::FileLock;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::termios::isatty;
use tss_esapi::tcti_ldr::DeviceConfig;
use tss_esapi::{Context, TctiNameConf};

use crate::error::{During, Error};
use crate::recovery;

#[derive(Debug)]
pub struct Tpm {
    pub(crate) context: Context,
    pub(crate) signatures: usize,
    /// This is dropped after the context, which uses the device as it is dropped.
    _terminal_lock: Option<FileLock>,
}

impl Tpm {
    /// Opens a character device, such as `/dev/tpmrm0` or that of a [`Swtpm`](crate::Swtpm).
    ///
    /// A device without a resource manager serves one `Tpm` at a time, and whatever an earlier
    /// user left loaded in it is flushed.
    pub fn open(device: &Path) -> Result<Self, Error> {
        let (config, _terminal_lock) = prepare(device)?;
        let context = Context::new(TctiNameConf::Device(config)).during("start a conversation")?;
        Ok(Self { context, signatures: 0, _terminal_lock })
    }

    /// How many signatures the TPM has made since it was opened, by `TPM2_Sign` or `TPM2_Certify`.
    pub fn signatures(&self) -> usize {
        self.signatures
    }
}

/// Checks `device`, and clears away what its last user left in it.
fn prepare(device: &Path) -> Result<(DeviceConfig, Option<FileLock>), Error> {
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
        // The lock gives sole use of the terminal, as the kernel does for `/dev/tpm0`.
        let lock = FileLock::exclusive(file, Duration::ZERO)
            .map_err(|source| Error::Open { device: device.into(), source })?
            .ok_or_else(|| Error::InUse(device.into()))?;
        recovery::skip_stale_responses(lock.file()).map_err(no_answer)?;
        recovery::flush_leftovers(lock.file()).map_err(no_answer)?;
        return Ok((config, Some(lock)));
    }
    // A resource manager under another name is taken for a bare TPM, which only costs two commands.
    if !device.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"tpmrm")) {
        recovery::flush_leftovers(&file).map_err(no_answer)?;
    }
    Ok((config, None))
}
