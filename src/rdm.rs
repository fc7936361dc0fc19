//! `FI_EP_RDM`, from libfabric's own ofi_rxm running on [`msg`](crate::msg).
//!
//! The application holds rxm's objects. Each endpoint's hook reaches past rxm in both directions. It
//! gives the layer below the key, which rxm doesn't pass down. It gives the application the denials
//! and cuts, after which rxm would redial for ever.

pub mod av;
mod collectives;
pub mod ep;
mod flush;
pub mod rxm;
