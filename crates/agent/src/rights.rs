//! The job's rights at this moment: its grant and the ledger, put to the judgement.

use std::sync::Arc;

use authkey_proto::{DenyReason, Key, Lease};
use authkey_trust::{Clock, Grant, Identity};

use crate::{GrantSource, LedgerSource};

#[derive(Debug)]
pub(crate) struct Rights {
    pub(crate) grants: Arc<dyn GrantSource>,
    pub(crate) ledger: Arc<dyn LedgerSource>,
    pub(crate) clock: Arc<dyn Clock>,
}

impl Rights {
    pub(crate) fn live_grant(&self) -> Result<Grant, DenyReason> {
        let now = self.clock.now();
        let grant = self.grants.current(now);
        grant.check_live(now).map(|()| grant)
    }

    /// The job's right to `key`, with `peer` if one is named.
    pub(crate) fn lease(&self, key: &Key, peer: Option<&Identity>) -> Result<Lease, DenyReason> {
        self.lease_as_known(key, peer).or_else(|reason| {
            if reason == DenyReason::OtherJob {
                return Err(reason);
            }
            // A job that was started or allowed a moment ago must not be turned away.
            self.ledger.catch_up();
            self.lease_as_known(key, peer)
        })
    }

    /// The same without asking for news, where a refusal denies nothing.
    pub(crate) fn lease_as_known(
        &self,
        key: &Key,
        peer: Option<&Identity>,
    ) -> Result<Lease, DenyReason> {
        let grant = self.live_grant()?;
        let (epoch, ledger) = self.ledger.bulletin().read();
        let us = (grant.identity(), grant.expires());
        let until = ledger.ok_or(DenyReason::NoLedger)?.judge(us, key, peer, self.clock.now())?;
        Ok(Lease { until, epoch })
    }
}
