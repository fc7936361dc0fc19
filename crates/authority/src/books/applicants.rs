//! The TPMs that have proved themselves and wait to be admitted. They ask again and again, so
//! nothing is stored.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use authkey_proto::NodeName;
use authkey_trust::Fingerprint;

const MAX: usize = 16_384;
/// So that one host can't push out the others.
const MAX_SHARE: usize = 8;
const MEMORY: Duration = Duration::from_secs(60 * 60);

#[derive(Clone, Debug)]
pub(crate) struct Applicant {
    pub(crate) name: NodeName,
    pub(crate) ek: Fingerprint,
    /// Whether a trusted manufacturer vouches for it.
    pub(crate) certified: bool,
    pub(crate) from: IpAddr,
    pub(crate) asked: SystemTime,
}

#[derive(Debug, Default)]
pub(crate) struct Applicants {
    /// The oldest first.
    waiting: VecDeque<Applicant>,
    /// When each of those that were pushed out had asked, so that pushing out a rival gains nothing.
    displaced: HashMap<(NodeName, Fingerprint), SystemTime>,
    /// When there were last too many of those to remember.
    swamped: Option<SystemTime>,
}

impl Applicants {
    pub(crate) fn add(&mut self, new: Applicant) {
        self.waiting.retain(|old| (old.ek, &old.name) != (new.ek, &new.name));
        let mut share = self.waiting.iter().enumerate().filter(|(_, old)| old.from == new.from);
        let oldest = share.clone().nth(MAX_SHARE - 1).and(share.next()).map(|(at, _)| at);
        let at = oldest.or((self.waiting.len() >= MAX).then_some(0));
        if let Some(old) = at.and_then(|at| self.waiting.remove(at)) {
            self.displaced.retain(|_, asked| new.asked < *asked + MEMORY);
            match self.displaced.len() < MAX {
                true => drop(self.displaced.insert((old.name, old.ek), old.asked)),
                false => self.swamped = Some(new.asked),
            }
        }
        self.waiting.push_back(new);
    }

    /// Whether another TPM, no longer listed, may have applied under the same name.
    pub(crate) fn is_contested(&self, applicant: &Applicant, now: SystemTime) -> bool {
        let rivals = self.displaced.iter();
        let rivals =
            rivals.filter(|((name, ek), _)| *name == applicant.name && *ek != applicant.ek);
        rivals.map(|(_, asked)| asked).chain(&self.swamped).any(|asked| now < *asked + MEMORY)
    }

    pub(crate) fn dismiss(&mut self, name: &NodeName, ek: Option<Fingerprint>) {
        self.waiting.retain(|it| (Some(it.ek), &it.name) != (ek, name));
    }

    pub(crate) fn recent(&self, now: SystemTime) -> impl Iterator<Item = &Applicant> {
        self.waiting.iter().filter(move |it| now < it.asked + MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_host_displaces_only_its_own() {
        let (mut applicants, now) = (Applicants::default(), SystemTime::now());
        for number in 0..100 {
            applicants.add(Applicant {
                name: format!("n{number}").parse().unwrap(),
                ek: "00".repeat(32).parse().unwrap(),
                certified: false,
                from: [192, 0, 2, number.min(1)].into(),
                asked: now,
            });
        }
        let names: Vec<_> = applicants.recent(now).map(|it| it.name.as_str()).collect();
        assert_eq!((names.len(), names[0], names[1]), (1 + MAX_SHARE, "n0", "n92"));
        assert_eq!(applicants.recent(now + MEMORY).count(), 0);
    }

    #[test]
    fn pushing_out_a_rival_leaves_its_name_contested() {
        let (mut applicants, now) = (Applicants::default(), SystemTime::now());
        let applicant = |name: &str, ek: &str| Applicant {
            name: name.parse().unwrap(),
            ek: ek.repeat(64).parse().unwrap(),
            certified: true,
            from: [192, 0, 2, 1].into(),
            asked: now,
        };
        applicants.add(applicant("real", "0"));
        (0..MAX_SHARE).for_each(|number| applicants.add(applicant(&format!("n{number}"), "1")));
        assert!(applicants.is_contested(&applicant("real", "1"), now));
        assert!(!applicants.is_contested(&applicant("real", "0"), now));
        assert!(!applicants.is_contested(&applicant("real", "1"), now + MEMORY));
    }
}
