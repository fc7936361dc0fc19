//! ofi_rxm, as the provider below it sees it: its packets, its data calls, and the completions and
//! memory regions that belong to them.
//!
//! This relies on rxm's wire format, which has a version, and on none of its private structures.

mod calls;
mod completion;
mod packet;
mod regions;
mod settings;

pub(crate) use self::calls::RxmTables;
pub use self::calls::{Post, RxmOps};
pub use self::completion::Completion;
pub use self::packet::{Header, Kind, Packet, RxBuffer};
pub use self::regions::Region;
pub use self::settings::turn_off_segments;
