//! The owner's and the endorsement hierarchy, in which our keys are made.

use std::path::Path;

use authkey_io::file::{self, Access};
use authkey_proto::text;
use tss_esapi::constants::{CapabilityType, PropertyTag};
use tss_esapi::handles::ObjectHandle;
use tss_esapi::structures::{Auth, CapabilityData};
use zeroize::Zeroizing;

use crate::device::Tpm;
use crate::error::{During, Error};

const MAX_FILE_LEN: usize = 512;

struct Hierarchy {
    name: &'static str,
    handle: ObjectHandle,
    /// Its bit in `TPMA_PERMANENT`.
    has_password: u32,
    /// Its bit in `TPMA_STARTUP_CLEAR`.
    is_enabled: u32,
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy { name: "owner", handle: ObjectHandle::Owner, has_password: 1, is_enabled: 2 },
    Hierarchy {
        name: "endorsement",
        handle: ObjectHandle::Endorsement,
        has_password: 2,
        is_enabled: 4,
    },
];

impl Tpm {
    /// Checks that both hierarchies can be used. One that has a password gets it from the file
    /// `owner.password` or `endorsement.password` in `folder`.
    pub fn unlock(&mut self, folder: Option<&Path>) -> Result<(), Error> {
        let (listed, _) = self
            .context
            .get_capability(CapabilityType::TpmProperties, PropertyTag::Permanent.into(), 2)
            .during("describe its hierarchies")?;
        let flags = |tag| match &listed {
            CapabilityData::TpmProperties(properties) => {
                properties.find(tag).map(|property| property.value())
            }
            _ => None,
        };
        let (permanent, startup) = flags(PropertyTag::Permanent)
            .zip(flags(PropertyTag::StartupClear))
            .ok_or(Error::Unusable("list of properties"))?;
        for Hierarchy { name, handle, has_password, is_enabled } in HIERARCHIES {
            if startup & is_enabled == 0 {
                return Err(Error::Disabled(name));
            }
            if permanent & has_password != 0 {
                let path = folder.ok_or(Error::HasPassword(name))?.join(format!("{name}.password"));
                let password = read_password(&path).map_err(|why| Error::Password {
                    hierarchy: name,
                    path,
                    why,
                })?;
                self.context.tr_set_auth(handle, password).during("take a password")?;
            }
        }
        Ok(())
    }
}

/// It is text, or after `hex:` any bytes, as in tpm2-tools.
fn read_password(path: &Path) -> Result<Auth, String> {
    let contents = file::read(path, Access::PrivateOrRoot, MAX_FILE_LEN)
        .map_err(|error| error.fault.to_string())?;
    let text = text::decode(&contents).text;
    let text = text.trim_end_matches(['\r', '\n']);
    let bytes = Zeroizing::new(match text.strip_prefix("hex:") {
        Some(digits) => hex::decode(digits.trim()).map_err(|_| "its digits are not hexadecimal")?,
        None => text.into(),
    });
    Ok(bytes.as_slice().try_into().map_err(|_| "it is longer than 64 bytes")?)
}
