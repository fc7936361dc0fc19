//! Carries the agents' handshake in connection data alone, a piece at a time.
//!
//! Each connect holds one piece, and its reject one in reply. An end with nothing to say sends an
//! empty one. No connection is ever made, so a stranger never reaches the core's data path.

use std::collections::VecDeque;

use crate::wire::{MAX_MESSAGE, MAX_PIECE, Message, Piece};
use crate::{DenyReason, Nonce};

/// Enough for four messages of the greatest size.
const MAX_PIECES: usize = 4 * MAX_MESSAGE.div_ceil(MAX_PIECE);

/// One end's half of an exchange.
#[derive(Debug)]
pub struct Pieces {
    nonce: Nonce,
    outgoing: VecDeque<u8>,
    incoming: Vec<u8>,
    taken: usize,
}

impl Pieces {
    /// Starts the exchange that follows the knock with this `nonce`.
    pub fn new(nonce: Nonce) -> Self {
        Self { nonce, outgoing: VecDeque::new(), incoming: Vec::new(), taken: 0 }
    }

    /// Sets the message that the next pieces will hold.
    pub fn queue(&mut self, message: Vec<u8>) {
        self.outgoing = message.into();
    }

    /// Whether some of that message is left.
    pub fn has_more(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// The next piece to send.
    pub fn give(&mut self) -> Vec<u8> {
        let bytes: Vec<u8> = self.outgoing.drain(..self.outgoing.len().min(MAX_PIECE)).collect();
        let last = !bytes.is_empty() && !self.has_more();
        Message::Piece(Piece { nonce: self.nonce, last, bytes: &bytes }).encode()
    }

    /// Takes the peer's piece, and gives its message once that is whole.
    pub fn take(&mut self, piece: Piece<'_>) -> Result<Option<Vec<u8>>, DenyReason> {
        self.taken += 1;
        let out_of_turn = self.has_more() && (piece.last || !piece.bytes.is_empty());
        let too_much =
            self.taken > MAX_PIECES || self.incoming.len() + piece.bytes.len() > MAX_MESSAGE;
        if piece.nonce != self.nonce || out_of_turn || too_much {
            return Err(DenyReason::Malformed);
        }
        self.incoming.extend_from_slice(piece.bytes);
        Ok(piece.last.then(|| std::mem::take(&mut self.incoming)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pass(from: &mut Pieces, to: &mut Pieces) -> Result<Option<Vec<u8>>, DenyReason> {
        let bytes = from.give();
        assert!(bytes.len() <= 256);
        let Ok(Message::Piece(piece)) = Message::decode(&bytes) else { panic!() };
        to.take(piece)
    }

    fn deliver(from: &mut Pieces, to: &mut Pieces, message: &[u8]) -> Result<Vec<u8>, DenyReason> {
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
        for len in [1, MAX_PIECE, MAX_PIECE + 1, MAX_MESSAGE] {
            let (mut a, mut b) = (Pieces::new([1; 16]), Pieces::new([1; 16]));
            let message: Vec<u8> = (0..len).map(|at| at as u8).collect();
            for _ in 0..2 {
                assert_eq!(deliver(&mut a, &mut b, &message).unwrap(), message);
                assert_eq!(deliver(&mut b, &mut a, &message).unwrap(), message);
            }
        }
    }

    #[test]
    fn an_exchange_is_bounded_and_takes_turns() {
        let new = || Pieces::new([1; 16]);
        assert_eq!(
            deliver(&mut new(), &mut new(), &[0; MAX_MESSAGE + 1]),
            Err(DenyReason::Malformed)
        );
        assert_eq!(
            deliver(&mut new(), &mut Pieces::new([2; 16]), b"x"),
            Err(DenyReason::Malformed)
        );

        let mut patient = new();
        assert_eq!(
            (0..1000).take_while(|_| pass(&mut new(), &mut patient).is_ok()).count(),
            MAX_PIECES
        );

        let mut speaking = new();
        speaking.queue(vec![0; 1000]);
        assert_eq!(deliver(&mut new(), &mut speaking, b"x"), Err(DenyReason::Malformed));
    }
}
