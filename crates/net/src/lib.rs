//! The checked values that describe a guarded network. The configuration, the authority and the
//! packet filter all use them.

mod allow;
mod error;
mod names;
mod port;

pub use allow::{AllowRule, Opener, PortRange, Protocol};
pub use error::{Error, at_most};
pub use names::{Interface, MacAddress, Vlan};
pub use port::{MAX_PORTS, Port, is_unicast};
