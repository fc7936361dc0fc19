//! The policy as chains of rules, which each back end writes in its own language.

mod chain;
mod ip;
mod link;
mod neighbour;
mod side;

pub(crate) use chain::{Chain, ESP, Family, Field, Link, Stage, TCP, Test, UDP, Verdict, octets};
pub(crate) use ip::{allow_list, fabric_traffic};
pub(crate) use side::Side;

pub(crate) fn chains(side: Side<'_>) -> Vec<Chain> {
    if side.port.macs.is_empty() {
        return vec![Chain::new(Stage::Mac, Verdict::Drop(crate::DropReason::Mac))];
    }
    let mut chains = link::chains(side);
    chains.extend(neighbour::chains(side));
    chains.extend(Family::ALL.into_iter().flat_map(|family| ip::chains(side, family)));
    chains
}
