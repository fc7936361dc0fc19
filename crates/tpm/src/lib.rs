//! A TPM 2.0, real or software, as the holder of a node's key.
//!
//! [`Tpm`] answers the node's side of [`authkey_trust::enrol`] and signs with the [`NodeKey`].
//! A [`LoadedNodeKey`] keeps the keys loaded, and also answers [`authkey_trust::boot`].
//! [`Swtpm`] runs a private software TPM for hosts without a real one. Every key is a primary
//! key, so nothing is stored in the TPM and no persistent handle is taken.
//!
//! libtss2 prints its own errors on stderr unless the environment has `TSS2_LOG=all+none`.
//! Commands that succeed print nothing.

mod device;
mod endorsement;
mod enrolment;
mod error;
mod hierarchies;
mod keys;
mod loaded_node_key;
mod node_key;
mod nv;
mod pcrs;
mod recovery;
mod stored_enrolment;
mod swtpm;

pub use crate::device::Tpm;
pub use crate::endorsement::{BadEkKind, EkKind};
pub use crate::enrolment::EnrolmentSession;
pub use crate::error::Error;
pub use crate::keys::KeySeed;
pub use crate::loaded_node_key::LoadedNodeKey;
pub use crate::node_key::NodeKey;
pub use crate::stored_enrolment::StoredEnrolment;
pub use crate::swtpm::{Swtpm, SwtpmState};
