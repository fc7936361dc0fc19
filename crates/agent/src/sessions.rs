//! The sessions that an agent holds.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use authkey_proto::SessionId;
use authkey_trust::handshake::Session;
use authkey_trust::{Grant, NodeCertificate};

/// At this many, the session nearest its end makes room.
const MAX_SESSIONS: usize = 16_384;

#[derive(Debug, Default)]
pub(crate) struct Sessions {
    by_id: HashMap<SessionId, Arc<Session>>,
    newest_at: HashMap<IpAddr, SessionId>,
}

impl Sessions {
    pub(crate) fn insert(&mut self, session: Session, our_node: &NodeCertificate, now: SystemTime) {
        self.make_room(now);
        let peer = session.peer_node();
        for &ip in peer.addresses() {
            // Hosts have some addresses in common, such as loopback; dialling those reaches us.
            if peer.name() == our_node.name() || !our_node.owns(ip) {
                self.newest_at.insert(ip, session.id());
            }
        }
        self.by_id.insert(session.id(), Arc::new(session));
    }

    /// The session called `id`, unless the peer's grant has ended.
    pub(crate) fn get(&self, id: &SessionId, now: SystemTime) -> Option<Arc<Session>> {
        self.by_id.get(id).filter(|session| is_live(session, now)).cloned()
    }

    /// The newest session with the owner of `ip`, unless either end will soon drop it.
    pub(crate) fn find(&self, ip: IpAddr, now: SystemTime) -> Option<SessionId> {
        let session = self.by_id.get(self.newest_at.get(&NodeCertificate::canonical(ip))?)?;
        // The last quarter is for applications that are slow to finish connecting.
        let lasts = |grant: &Grant| grant.remaining(now) > grant.lifetime() / 4;
        (lasts(session.peer_grant()) && lasts(session.our_grant())).then(|| session.id())
    }

    fn make_room(&mut self, now: SystemTime) {
        let before = self.by_id.len();
        self.by_id.retain(|_, session| is_live(session, now));
        if self.by_id.len() >= MAX_SESSIONS
            && let Some((&id, _)) =
                self.by_id.iter().min_by_key(|(_, session)| session.peer_grant().remaining(now))
        {
            self.by_id.remove(&id);
        }
        if self.by_id.len() < before {
            self.newest_at.retain(|_, id| self.by_id.contains_key(id));
        }
    }
}

fn is_live(session: &Session, now: SystemTime) -> bool {
    session.peer_grant().check_live(now).is_ok()
}
