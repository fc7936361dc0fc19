//! Stops a job's agent.

use rustix::process::{Pid, Signal, kill_process};

use super::Peer;

/// A peer's agent, stopped. The peer's provider learns of no revocation, and no grant is renewed.
pub struct Frozen(Pid);

impl Frozen {
    pub fn agent_of(peer: &Peer) -> Self {
        // The agent is the first child of `authkey run`.
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", peer.pid()));
        let first = children.unwrap().split(' ').next().unwrap().parse().unwrap();
        let agent = Pid::from_raw(first).unwrap();
        kill_process(agent, Signal::STOP).unwrap();
        Self(agent)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        kill_process(self.0, Signal::CONT).unwrap();
    }
}
