//! Fragments promise only bounds and turns: TLS, inside them, finds what else was done to them.

use authkey_proto::fragments::Fragments;
use authkey_proto::wire::{MAX_MESSAGE, Message};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::faults::{Fault, fault, seeded};

const NONCE: [u8; 16] = [1; 16];

/// The messages that arrive when one of `len` bytes is sent.
fn send(len: usize, faults: &[Fault]) -> (Vec<u8>, Vec<Vec<u8>>) {
    let mut sender = Fragments::new(NONCE);
    let mut receiver = Fragments::new(NONCE);
    let message: Vec<_> = (0..len).map(|at| (at % 251) as u8).collect();
    sender.queue(message.clone());
    let mut queue =
        Vec::from_iter(std::iter::from_fn(|| sender.has_more().then(|| sender.next_fragment())));
    for fault in faults {
        fault.strike(&mut queue);
    }

    let mut arrived = Vec::new();
    let mut taken = Vec::new();
    for bytes in &queue {
        let Ok(Message::Fragment(fragment)) = Message::decode(bytes) else { break };
        let Ok(whole) = receiver.receive(fragment) else { break };
        taken.extend(fragment.bytes);
        assert_eq!(fragment.nonce, NONCE, "a fragment of another exchange was taken");
        assert!(taken.len() <= MAX_MESSAGE);
        assert_eq!(whole, fragment.last.then(|| std::mem::take(&mut taken)));
        arrived.extend(whole);
    }
    (message, arrived)
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn disturbed_fragments_stay_bounded_and_undisturbed_ones_arrive(
        len in prop_oneof![1..=MAX_MESSAGE, Just(MAX_MESSAGE)],
        faults in vec(fault(), 1..6),
    ) {
        let (message, arrived) = send(len, &[]);
        prop_assert_eq!(arrived, [message]);
        send(len, &faults);
    }
}
