//! Stops one of a job's processes.

use rustix::process::{Pid, Signal, kill_process};

use super::Peer;

/// The process stays stopped until this is dropped.
pub struct Frozen(Pid);

impl Frozen {
    /// The peer's provider learns of no revocation, and no grant is renewed.
    pub fn agent_of(peer: &Peer) -> Self {
        Self::child_of_run(peer, 0)
    }

    pub fn program_of(peer: &Peer) -> Self {
        Self::child_of_run(peer, 1)
    }

    /// `authkey run` starts the agent first, and then the program.
    fn child_of_run(peer: &Peer, index: usize) -> Self {
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", peer.pid()));
        let child = children.unwrap().split(' ').nth(index).unwrap().parse().unwrap();
        let child = Pid::from_raw(child).unwrap();
        kill_process(child, Signal::STOP).unwrap();
        Self(child)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        kill_process(self.0, Signal::CONT).unwrap();
    }
}
