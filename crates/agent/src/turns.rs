//! Lets one of a job's processes on this node shake hands with an IP for all of them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use authkey_proto::rpc::HandshakeId;

use crate::client::ClientId;

/// How long the others wait for a handshake. A denial must still come within 5 s.
const LONGEST_TURN: Duration = Duration::from_secs(3);
/// For so long a new session may explain a "no session": a knock, or the handshake's own last
/// flight, was still on its way.
const AFTERMATH: Duration = Duration::from_secs(1);
/// At this many IPs, those that no longer count are forgotten.
const MAX_IPS: usize = 16_384;

#[derive(Debug, Default)]
pub(crate) struct Turns {
    calling: HashMap<IpAddr, ((ClientId, HandshakeId), SystemTime)>,
    made: HashMap<IpAddr, SystemTime>,
}

impl Turns {
    pub(crate) fn is_taken(&self, ip: IpAddr, now: SystemTime) -> bool {
        self.calling.get(&ip).is_some_and(|(_, since)| is_within(LONGEST_TURN, *since, now))
    }

    /// Gives the turn at `ip` to `handshake`, unless that had better wait.
    pub(crate) fn take(
        &mut self,
        ip: IpAddr,
        handshake: (ClientId, HandshakeId),
        now: SystemTime,
    ) -> bool {
        let is_settling = self.made.get(&ip).is_some_and(|at| is_within(AFTERMATH, *at, now));
        if is_settling || self.is_taken(ip, now) {
            return false;
        }
        self.calling.retain(|_, (_, since)| is_within(LONGEST_TURN, *since, now));
        // Without room it goes ahead unrecorded, which costs only more handshakes.
        if self.calling.len() < MAX_IPS {
            self.calling.insert(ip, (handshake, now));
        }
        true
    }

    /// Notes a new session with `ip`, whichever end began it.
    pub(crate) fn made(&mut self, ip: IpAddr, now: SystemTime) {
        if self.made.len() >= MAX_IPS {
            self.made.clear();
        }
        self.made.insert(ip, now);
    }

    /// Ends the turn of one handshake of `client`, or of all.
    pub(crate) fn end(&mut self, client: ClientId, id: Option<HandshakeId>) {
        self.calling
            .retain(|_, ((by, theirs), _)| *by != client || id.is_some_and(|id| id != *theirs));
    }
}

fn is_within(span: Duration, since: SystemTime, now: SystemTime) -> bool {
    now.duration_since(since).is_ok_and(|age| age < span)
}

#[cfg(test)]
mod tests {
    use super::*;

    const IP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));

    #[test]
    fn a_turn_lasts_until_its_handshake_ends_or_stalls() {
        let (mut turns, now) = (Turns::default(), SystemTime::now());
        assert!(turns.take(IP, (1, 1), now) && turns.take([192, 0, 2, 2].into(), (2, 1), now));
        turns.end(1, Some(2));
        turns.end(2, None);
        assert!(!turns.take(IP, (2, 2), now));
        assert!(turns.take(IP, (2, 2), now + LONGEST_TURN));
        turns.end(2, Some(2));
        assert!(!turns.is_taken(IP, now + LONGEST_TURN));
    }

    #[test]
    fn a_new_session_is_tried_before_another_is_made() {
        let (mut turns, now) = (Turns::default(), SystemTime::now());
        turns.made(IP, now);
        assert!(!turns.take(IP, (1, 1), now) && !turns.is_taken(IP, now));
        assert!(turns.take(IP, (1, 1), now + AFTERMATH));
    }
}
