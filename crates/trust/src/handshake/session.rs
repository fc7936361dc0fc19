//! The result of a handshake.

use std::time::SystemTime;

use authkey_proto::{DenyReason, Identity, Mac, Secret, SessionId, Statement};
use rustls::Connection;
use zeroize::Zeroizing;

use super::verify::Admitted;
use crate::{Grant, NodeCertificate};

const ID_LABEL: &[u8] = b"EXPORTER-authkey-v1-session-id";
const SECRET_LABEL: &[u8] = b"EXPORTER-authkey-v1-proof-secret";

/// Two agents' shared secrets. Either may use it as caller or as listener.
///
/// It holds no clock: its user checks that it [is still live](Self::is_live).
#[derive(Debug)]
pub struct Session {
    id: SessionId,
    ours: Secret,
    theirs: Secret,
    our_grant: Grant,
    peer: Admitted,
}

impl Session {
    pub(super) fn export(
        tls: &Connection,
        us: &Identity,
        our_grant: Grant,
        peer: Admitted,
    ) -> Result<Self, DenyReason> {
        Ok(Self {
            id: *export(tls, ID_LABEL, "")?,
            ours: secret(tls, us)?,
            theirs: secret(tls, peer.grant.identity())?,
            our_grant,
            peer,
        })
    }

    /// Its public name, the same at both ends.
    pub fn id(&self) -> SessionId {
        self.id
    }

    pub fn peer_node(&self) -> &NodeCertificate {
        &self.peer.node
    }

    pub fn peer(&self) -> &Identity {
        self.peer.grant.identity()
    }

    pub fn peer_grant(&self) -> &Grant {
        &self.peer.grant
    }

    /// Whether the peer's grant still counts.
    pub fn is_live(&self, now: SystemTime) -> bool {
        self.peer.grace.check(&self.peer.grant, now).is_ok()
    }

    /// Whether a new connection should use it. It ends at each side with the other's grant, and the
    /// last quarter of a grant's lifetime is left for applications that are slow to finish connecting.
    pub fn has_time_left(&self, now: SystemTime) -> bool {
        let lasts =
            |grant: &Grant| self.peer.grace.check(grant, now + grant.lifetime() / 4).is_ok();
        lasts(&self.peer.grant) && lasts(&self.our_grant)
    }

    /// Proves a statement of ours.
    pub fn prove(&self, statement: &Statement) -> Mac {
        self.ours.prove(statement)
    }

    /// Whether `mac` is our own proof of `statement`.
    pub fn is_ours(&self, statement: &Statement, mac: &Mac) -> bool {
        self.ours.verify(statement, mac).is_ok()
    }

    /// Checks a statement of the peer's.
    pub fn verify(&self, statement: &Statement, mac: &Mac) -> Result<(), DenyReason> {
        self.theirs.verify(statement, mac)
    }
}

/// A secret depends on the prover's identity and not on its role in the handshake, so both halves of
/// a node's session with itself have the same one.
fn secret(tls: &Connection, prover: &Identity) -> Result<Secret, DenyReason> {
    let context = format!("{}:{}:{}", prover.job, prover.uid, prover.node);
    export(tls, SECRET_LABEL, &context).map(|bytes| Secret::new(*bytes))
}

fn export<const N: usize>(
    tls: &Connection,
    label: &[u8],
    context: &str,
) -> Result<Zeroizing<[u8; N]>, DenyReason> {
    let mut bytes = Zeroizing::new([0; N]);
    tls.export_keying_material(&mut *bytes, label, Some(context.as_bytes()))
        .map_err(|_| DenyReason::HandshakeFailed)?;
    Ok(bytes)
}
