//! Carries the agents' handshake in connection data alone, a fragment at a time.
//!
//! Each connect holds one fragment, and its reject one in reply. An end with nothing to say sends an
//! empty one. No connection is ever made, so an unauthorized peer never reaches the core's data path.

use std::collections::VecDeque;

use crate::wire::{Fragment, MAX_FRAGMENT, MAX_MESSAGE, Message};
use crate::{DenyReason, Nonce};

/// Enough for four messages of the greatest size.
const MAX_FRAGMENTS: usize = 4 * MAX_MESSAGE.div_ceil(MAX_FRAGMENT);

/// One end's half of an exchange.
#[derive(Debug)]
pub struct Fragments {
    nonce: Nonce,
    outgoing: VecDeque<u8>,
    incoming: Vec<u8>,
    received: usize,
}

impl Fragments {
    /// Starts the exchange that follows the knock with this `nonce`.
    pub fn new(nonce: Nonce) -> Self {
        Self { nonce, outgoing: VecDeque::new(), incoming: Vec::new(), received: 0 }
    }

    /// Sets the message that the next fragments will hold.
    pub fn queue(&mut self, message: Vec<u8>) {
        self.outgoing = message.into();
    }

    /// Whether some of that message is left.
    pub fn has_more(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub fn next_fragment(&mut self) -> Vec<u8> {
        let bytes: Vec<u8> = self.outgoing.drain(..self.outgoing.len().min(MAX_FRAGMENT)).collect();
        let last = !bytes.is_empty() && !self.has_more();
        Message::Fragment(Fragment { nonce: self.nonce, last, bytes: &bytes }).encode()
    }

    /// Takes the peer's fragment, and gives its message once that is whole.
    pub fn receive(&mut self, fragment: Fragment<'_>) -> Result<Option<Vec<u8>>, DenyReason> {
        self.received += 1;
        let out_of_turn = self.has_more() && (fragment.last || !fragment.bytes.is_empty());
        let too_much = self.received > MAX_FRAGMENTS
            || self.incoming.len() + fragment.bytes.len() > MAX_MESSAGE;
        if fragment.nonce != self.nonce || out_of_turn || too_much {
            return Err(DenyReason::Malformed);
        }
        self.incoming.extend_from_slice(fragment.bytes);
        Ok(fragment.last.then(|| std::mem::take(&mut self.incoming)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pass(from: &mut Fragments, to: &mut Fragments) -> Result<Option<Vec<u8>>, DenyReason> {
        let bytes = from.next_fragment();
        assert!(bytes.len() <= 256);
        let Ok(Message::Fragment(fragment)) = Message::decode(&bytes) else { panic!() };
        to.receive(fragment)
    }

    fn deliver(
        from: &mut Fragments,
        to: &mut Fragments,
        message: &[u8],
    ) -> Result<Vec<u8>, DenyReason> {
        from.queue(message.to_vec());
        loop {
            if let Some(whole) = pass(from, to)? {
                return Ok(whole);
            }
            assert_eq!(pass(to, from)?, None);
        }
    }

    #[test]
    fn four_messages_of_any_size_arrive_whole() {
        for len in [1, MAX_FRAGMENT, MAX_FRAGMENT + 1, MAX_MESSAGE] {
            let mut a = Fragments::new([1; 16]);
            let mut b = Fragments::new([1; 16]);
            let message: Vec<u8> = (0..len).map(|at| at as u8).collect();
            for _ in 0..2 {
                assert_eq!(deliver(&mut a, &mut b, &message).unwrap(), message);
                assert_eq!(deliver(&mut b, &mut a, &message).unwrap(), message);
            }
        }
    }

    #[test]
    fn an_exchange_is_bounded_and_takes_turns() {
        let new = || Fragments::new([1; 16]);
        assert_eq!(
            deliver(&mut new(), &mut new(), &[0; MAX_MESSAGE + 1]),
            Err(DenyReason::Malformed)
        );
        assert_eq!(
            deliver(&mut new(), &mut Fragments::new([2; 16]), b"x"),
            Err(DenyReason::Malformed)
        );

        let mut receiver = new();
        assert_eq!(
            (0..1000).take_while(|_| pass(&mut new(), &mut receiver).is_ok()).count(),
            MAX_FRAGMENTS
        );

        let mut sending = new();
        sending.queue(vec![0; 1000]);
        assert_eq!(deliver(&mut new(), &mut sending, b"x"), Err(DenyReason::Malformed));
    }
}
