//! Manufacturers' certificates, which are often not the strict DER that webpki insists on.
//!
//! They are read as BER, and only as far as a chain check needs. Signatures are still verified
//! over the bytes as they came.

mod ber;
mod certificate;
mod chain;
mod key;
mod revocation_list;

pub(super) use self::certificate::Certificate;
pub use self::chain::ChainError;
pub(super) use self::chain::check_chain;
pub(super) use self::key::Key;
pub use self::revocation_list::RevocationList;
