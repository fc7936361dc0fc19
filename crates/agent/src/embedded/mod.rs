//! Embedded mode: the agent has an authority of its own, in the user's state folder.
//!
//! [`EmbeddedAgent::start`] puts the parts together. A [`KeyManager`] needs no job and no TPM.

mod agent;
mod clock_jump;
mod error;
mod folder_watch;
mod grant_source;
mod heartbeat;
mod home;
mod key_manager;
mod ledger;
mod ledger_watcher;
mod local_tpm;
mod policy_source;
mod store;

pub use self::agent::{EmbeddedAgent, Options, host_addresses};
pub use self::error::Error;
pub use self::home::Home;
pub use self::key_manager::KeyManager;
pub use self::local_tpm::{LocalTpm, TpmChoice, TpmKind};
pub use self::policy_source::HomePolicySource;
pub use self::store::PolicyStore;
