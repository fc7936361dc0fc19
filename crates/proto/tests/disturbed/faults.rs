//! What a network may do to messages. The tests of the agents' handshake use it too.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` override these.
pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

/// What happens to one of the messages that are under way.
#[derive(Clone, Debug)]
pub struct Fault(Index, Kind);

#[derive(Clone, Debug)]
enum Kind {
    Lose,
    Overtake,
    Repeat,
    Flip(Index, u8),
    Truncate(Index),
    Append(Vec<u8>),
    /// Its end is replaced by that of another message.
    Splice(Index, Index),
}

pub fn fault() -> impl Strategy<Value = Fault> {
    let index = any::<Index>;
    let kind = prop_oneof![
        1 => Just(Kind::Lose),
        2 => Just(Kind::Overtake),
        2 => Just(Kind::Repeat),
        2 => (index(), 0..8_u8).prop_map(|(at, bit)| Kind::Flip(at, bit)),
        1 => index().prop_map(Kind::Truncate),
        1 => vec(any::<u8>(), 1..4).prop_map(Kind::Append),
        1 => (index(), index()).prop_map(|(other, at)| Kind::Splice(other, at)),
    ];
    (index(), kind).prop_map(|(which, kind)| Fault(which, kind))
}

impl Fault {
    /// Disturbs `queue`, whose first message is the next to arrive.
    pub fn strike<T: Clone + AsMut<Vec<u8>>>(&self, queue: &mut Vec<T>) {
        if queue.is_empty() {
            return;
        }
        let which = self.0.index(queue.len());
        match &self.1 {
            Kind::Lose => drop(queue.remove(which)),
            Kind::Overtake => queue[..=which].rotate_right(1),
            Kind::Repeat => queue.push(queue[which].clone()),
            Kind::Flip(at, bit) => {
                let bytes = queue[which].as_mut();
                let at = at.index(bytes.len().max(1));
                if let Some(byte) = bytes.get_mut(at) {
                    *byte ^= 1 << bit;
                }
            }
            Kind::Truncate(at) => {
                let bytes = queue[which].as_mut();
                bytes.truncate(at.index(bytes.len().max(1)));
            }
            Kind::Append(more) => queue[which].as_mut().extend(more),
            Kind::Splice(other, at) => {
                let mut other = other.get(queue).clone();
                let bytes = queue[which].as_mut();
                bytes.truncate(at.index(bytes.len().max(1)));
                bytes.extend(other.as_mut().iter().skip(bytes.len()));
            }
        }
    }
}
