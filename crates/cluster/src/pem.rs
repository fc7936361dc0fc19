//! The PEM files that an administrator copies between hosts.

use std::path::Path;

use authkey_io::file::{self, Access, Fault, FileError};
use authkey_proto::text;
use authkey_trust::Roots;
use authkey_trust::mtls::ClientIdentity;
use zeroize::Zeroizing;

const MAX_LEN: usize = 64 * 1024;

pub fn read_roots(path: &Path) -> Result<Roots, FileError> {
    const REMEDY: &str = "put there what `authkey authority root` prints on the authority's host";
    let fault = |fault| FileError::new(path, format_args!("{fault}; {REMEDY}"));
    let pem = match read(path, Access::NotWorldWritable) {
        Err(FileError { fault: Fault::Exposed(_), .. }) => {
            return Err(FileError::new(path, "every user can write to it; run `chmod 644` on it"));
        }
        pem => pem?.ok_or_else(|| fault("there is no such file"))?,
    };
    Roots::from_pem(pem.as_bytes()).map_err(|_| fault("it holds no root certificate in PEM"))
}

/// The identity of an administrator or a scheduler at `path`.
pub fn read_identity(path: &Path) -> Result<ClientIdentity, FileError> {
    const REMEDY: &str = "`authkey authority identity add` makes one";
    let fault = |fault| FileError::new(path, format_args!("{fault}; {REMEDY}"));
    let pem =
        read(path, Access::PrivateOrRoot)?.ok_or_else(|| fault("there is no such identity"))?;
    ClientIdentity::from_pem(pem.as_bytes()).map_err(|_| fault("it is not an identity"))
}

/// The text at `path`, without the blanks that pasting adds around each line.
fn read(path: &Path, access: Access) -> Result<Option<Zeroizing<String>>, FileError> {
    let Some(bytes) = file::read_optional(path, access, MAX_LEN)? else { return Ok(None) };
    let text = text::decode(&bytes).text;
    let lines: Vec<_> =
        text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()).collect();
    Ok(Some(lines.join("\n").into()))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::SystemTime;

    use authkey_trust::SigningAuthority;

    use super::*;

    #[test]
    fn an_editor_does_not_change_the_roots() {
        let roots =
            Roots::from(SigningAuthority::generate(SystemTime::now()).unwrap().root().clone());
        let file = tempfile::NamedTempFile::new().unwrap();
        let windows = format!("\u{feff}{}", roots.to_pem().replace('\n', " \r\n\t"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for contents in
            [roots.to_pem().replace('\n', "\r").into_bytes(), windows.into_bytes(), utf16]
        {
            fs::write(&file, contents).unwrap();
            assert_eq!(read_roots(file.path()).unwrap(), roots);
        }
    }
}
