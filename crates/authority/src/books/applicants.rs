//! The TPMs that have proved themselves and wait to be admitted. They ask again and again, so
//! nothing is stored.

use std::collections::VecDeque;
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

/// The oldest first.
#[derive(Debug, Default)]
pub(crate) struct Applicants(VecDeque<Applicant>);

impl Applicants {
    pub(crate) fn add(&mut self, new: Applicant) {
        self.0.retain(|old| (old.ek, &old.name) != (new.ek, &new.name));
        let mut share = self.0.iter().enumerate().filter(|(_, old)| old.from == new.from);
        let oldest = share.clone().nth(MAX_SHARE - 1).and(share.next()).map(|(at, _)| at);
        if let Some(at) = oldest.or((self.0.len() >= MAX).then_some(0)) {
            self.0.remove(at);
        }
        self.0.push_back(new);
    }

    pub(crate) fn dismiss(&mut self, name: &NodeName, ek: Option<Fingerprint>) {
        self.0.retain(|it| (Some(it.ek), &it.name) != (ek, name));
    }

    pub(crate) fn recent(&self, now: SystemTime) -> impl Iterator<Item = &Applicant> {
        self.0.iter().filter(move |it| now < it.asked + MEMORY)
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
}
