//! Signs and renews the grant of an embedded job.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use authkey_io::lock;
use authkey_proto::Identity;
use authkey_trust::enrol::Enrolment;
use authkey_trust::{Error, Grant, SigningAuthority};

use crate::GrantSource;

/// Replaces the grant at its first use after half its life. A timer would not do, because after a
/// suspend a request could come before it.
#[derive(Debug)]
pub(super) struct RenewingGrant {
    authority: SigningAuthority,
    node: Enrolment,
    grant: Mutex<Grant>,
}

impl RenewingGrant {
    pub(super) fn new(
        authority: SigningAuthority,
        node: Enrolment,
        Identity { job, uid, .. }: Identity,
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<Self, Error> {
        let grant = authority.sign_grant(&node, job, uid, now, lifetime)?.into();
        Ok(Self { authority, node, grant })
    }
}

impl GrantSource for RenewingGrant {
    fn current(&self, now: SystemTime) -> Grant {
        let mut grant = lock(&self.grant);
        let lifetime = grant.lifetime();
        if grant.remaining(now) <= lifetime / 2 {
            let Identity { job, uid, .. } = grant.identity().clone();
            // If signing keeps failing, the old grant runs out and connections are denied.
            if let Ok(renewed) = self.authority.sign_grant(&self.node, job, uid, now, lifetime) {
                *grant = renewed;
            }
        }
        grant.clone()
    }
}
