//! Lets one of a job's processes make the handshake with an IP address, while the others wait.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use crate::handshakes::HandshakeKey;

/// The others wait at most this long, because a denial must still come within 5 s.
const WAIT_TIMEOUT: Duration = Duration::from_secs(3);
/// For this long after a session is made, no other handshake starts. A "no session" in that time
/// may only mean that a knock, or the handshake's last flight, was still on its way.
const NEW_SESSION_BACKOFF: Duration = Duration::from_secs(1);
/// Addresses beyond this many are not tracked, which costs only more handshakes.
const MAX_ADDRESSES: usize = 16_384;

#[derive(Debug, Default)]
pub(crate) struct SingleFlight {
    running: HashMap<IpAddr, (HandshakeKey, SystemTime)>,
    established: HashMap<IpAddr, SystemTime>,
}

impl SingleFlight {
    pub(crate) fn is_running(&self, ip: IpAddr, now: SystemTime) -> bool {
        self.running.get(&ip).is_some_and(|&(_, began)| is_within(WAIT_TIMEOUT, began, now))
    }

    /// Makes `handshake` the one that runs with `ip`. Gives false if its process should wait.
    pub(crate) fn try_begin(
        &mut self,
        ip: IpAddr,
        handshake: HandshakeKey,
        now: SystemTime,
    ) -> bool {
        let established = self.established.get(&ip);
        if established.is_some_and(|&at| is_within(NEW_SESSION_BACKOFF, at, now))
            || self.is_running(ip, now)
        {
            return false;
        }
        self.running.retain(|_, (_, began)| is_within(WAIT_TIMEOUT, *began, now));
        if self.running.len() < MAX_ADDRESSES {
            self.running.insert(ip, (handshake, now));
        }
        true
    }

    /// Notes a new session with `ip`, whichever end began it.
    pub(crate) fn on_established(&mut self, ip: IpAddr, now: SystemTime) {
        if self.established.len() >= MAX_ADDRESSES {
            self.established.clear();
        }
        self.established.insert(ip, now);
    }

    pub(crate) fn end(&mut self, has_ended: impl Fn(HandshakeKey) -> bool) {
        self.running.retain(|_, (handshake, _)| !has_ended(*handshake));
    }
}

fn is_within(span: Duration, since: SystemTime, now: SystemTime) -> bool {
    (since..since + span).contains(&now)
}

#[cfg(test)]
mod tests {
    use super::*;

    const IP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));

    #[test]
    fn others_wait_until_the_handshake_ends_or_stalls() {
        let mut flights = SingleFlight::default();
        let now = SystemTime::now();
        assert!(flights.try_begin(IP, (1, 1), now));
        assert!(flights.try_begin([192, 0, 2, 2].into(), (2, 1), now));
        flights.end(|handshake| handshake == (1, 2));
        flights.end(|(client, _)| client == 2);
        assert!(!flights.try_begin(IP, (2, 2), now));
        assert!(flights.try_begin(IP, (2, 2), now + WAIT_TIMEOUT));
        assert!(flights.is_running(IP, now + WAIT_TIMEOUT));
        flights.end(|handshake| handshake == (2, 2));
        assert!(!flights.is_running(IP, now + WAIT_TIMEOUT));
    }

    #[test]
    fn a_new_session_is_tried_before_another_is_made() {
        let mut flights = SingleFlight::default();
        let now = SystemTime::now();
        flights.on_established(IP, now);
        assert!(!flights.try_begin(IP, (1, 1), now) && !flights.is_running(IP, now));
        assert!(flights.try_begin(IP, (1, 1), now + NEW_SESSION_BACKOFF));
    }
}
