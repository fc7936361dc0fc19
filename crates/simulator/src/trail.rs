//! The trail that a simulated agent sends to the authority.

use authkey_audit::{Batch, Position, Record};
use authkey_authority_client::{CallError, ask};
use authkey_cluster::wire::{NodeRequest, Response};

use crate::node::SimulatedNode;

#[derive(Default)]
pub struct SimulatedTrail {
    /// The last record that the authority has said it has.
    pub stored: Option<Position>,
    /// The number of the last record that was made.
    pub seq: u64,
}

impl SimulatedTrail {
    /// The authority doesn't check the chain's hashes, so these lines have none.
    pub fn batch(&mut self, records: &[Record]) -> Batch {
        let line = |record: &Record| {
            self.seq += 1;
            let fields = record.to_line();
            let fields = fields.trim_end().trim_end_matches('}');
            format!(r#"{fields},"chain":"{}","seq":{},"prev":""}}"#, "0".repeat(32), self.seq)
        };
        let lines = records.iter().map(line).collect();
        Batch { after: self.stored.clone(), lines, has_more: false }
    }

    pub fn send(&mut self, node: &SimulatedNode, records: &[Record]) -> Result<(), CallError> {
        self.stored =
            ask!(node, NodeRequest::Upload(self.batch(records)), Response::Stored(last) => last)?;
        Ok(())
    }
}
