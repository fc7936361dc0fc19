//! Runs strongSwan's daemon, and tells it our credential and our connections.
//!
//! A connection has one child for each direction, and only the sender rekeys it. Under our own policies
//! the kernel sends with a new key as soon as it has it, and a responder has it before the initiator does.
//! A responder's packets would thus be lost, and one lost packet can stall RoCE for seconds.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use authkey_cluster::ipsec::Ends;
use authkey_io::file::{self, Access};
use authkey_net::PortRange;
use authkey_process::KillOnDrop;
use authkey_trust::PublicKey;
use authkey_trust::ike::{self, Credential, PeerRoot};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::vici::Vici;
use crate::{Error, xfrm};

/// The agent must not reach the daemon's socket.
const FOLDER: &str = "/run/authkey-ipsec/charon";
const START_TIMEOUT: Duration = Duration::from_secs(30);
const START_POLL_INTERVAL: Duration = Duration::from_millis(20);
const INBOUND_CHILD: &str = "in";
const OUTBOUND_CHILD: &str = "out";
/// How long a responder leaves the making of both children to the initiator.
const SECOND_CHILD_TIMEOUT: Duration = Duration::from_secs(3);
/// An exchange that is repeated to the end takes about this long.
const MIN_REKEY_MARGIN: Duration = Duration::from_secs(40);
/// A peer that has been silent for this long is asked whether it still has the association.
const LIVENESS_INTERVAL: Duration = Duration::from_secs(30);

/// What is agreed with one peer for one pair of addresses.
#[derive(Clone, PartialEq)]
pub(crate) struct Connection {
    pub(crate) peer_key: PublicKey,
    /// The interface whose adapter must do the work, if it has one for RDMA.
    pub(crate) adapter: Option<String>,
}

/// It is killed when dropped, which leaves its associations at work in the kernel.
pub(crate) struct Charon {
    process: KillOnDrop,
    vici: Vici,
    root: PeerRoot,
    /// The daemon takes the first certificate that it finds for a key, so each key gets only one.
    issuers: BTreeMap<String, String>,
    /// Our credential, with the daemon's id for its key.
    credential: Option<(Credential, Option<String>)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct IkeSa {
    state: String,
    /// It is there only at the end that began the exchange.
    initiator: Option<String>,
    /// Its age in seconds.
    established: Option<u64>,
    tasks_active: Option<Vec<String>>,
    child_sas: BTreeMap<String, ChildSa>,
}

#[derive(Deserialize)]
struct ChildSa {
    name: String,
}

/// The names of the connections that have an association, and of those that are making one.
#[derive(Default)]
pub(crate) struct Progress {
    established: BTreeSet<String>,
    under_way: BTreeSet<String>,
}

impl Progress {
    pub(crate) fn is_established(&self, ends: Ends) -> bool {
        self.established.contains(&name(ends))
    }

    pub(crate) fn is_under_way(&self, ends: Ends) -> bool {
        self.under_way.contains(&name(ends))
    }
}

impl Charon {
    pub(crate) fn start() -> Result<Self, Error> {
        let [settings, socket] =
            ["strongswan.conf", "vici"].map(|name| Path::new(FOLDER).join(name));
        file::create_folder(FOLDER.as_ref(), Access::Private)?;
        let text = include_str!("strongswan.conf")
            .replace("@PORT@", &PortRange::IKE.to_string())
            .replace("@SOCKET@", &socket.to_string_lossy());
        file::replace(&settings, text.as_bytes())?;
        // It may be left from the last daemon.
        let _ = fs::remove_file(&socket);
        let mut command = Command::new("charon-systemd");
        command.env("STRONGSWAN_CONF", settings).env_remove("NOTIFY_SOCKET").stdin(Stdio::null());
        let mut process = KillOnDrop(command.spawn().map_err(Error::Start)?);
        let deadline = Instant::now() + START_TIMEOUT;
        let vici = loop {
            match (Vici::connect(&socket, "list-sa"), process.0.try_wait()?) {
                (Ok(vici), None) => break vici,
                (_, Some(status)) => {
                    return Err(Error::Start(io::Error::other(status.to_string())));
                }
                (Err(why), _) if deadline <= Instant::now() => return Err(Error::Start(why)),
                (Err(_), _) => thread::sleep(START_POLL_INTERVAL),
            }
        };
        let root = PeerRoot::generate()?;
        vici.call(
            "load-cert",
            &json!({"type": "X509", "flag": "CA", "data": root.certificate()?}),
        )?;
        Ok(Self { process, vici, root, issuers: BTreeMap::new(), credential: None })
    }

    pub(crate) fn has_exited(&mut self) -> bool {
        self.process.has_exited()
    }

    /// Associations that are up stay so.
    pub(crate) fn use_credential(&mut self, new: &Credential) -> Result<(), Error> {
        if self.credential.as_ref().is_some_and(|(old, _)| old == new) {
            return Ok(());
        }
        let key = self.vici.call("load-key", &json!({"type": "any", "data": *new.key}))?;
        self.vici
            .call("load-cert", &json!({"type": "X509", "flag": "NONE", "data": new.certificate}))?;
        if let Some((_, Some(id))) = self.credential.replace((new.clone(), key.id)) {
            self.vici.call("unload-key", &json!({"id": id}))?;
        }
        Ok(())
    }

    /// From now on the peer is accepted. `identity` is our own.
    pub(crate) fn load(
        &mut self,
        ends: Ends,
        connection: &Connection,
        identity: &str,
        rekey: Duration,
    ) -> Result<(), Error> {
        let peer = ike::identity(&connection.peer_key);
        if !self.issuers.contains_key(&peer) {
            self.issuers.insert(peer.clone(), self.root.certify(&connection.peer_key)?);
        }
        let (port, margin) = (PortRange::IKE.to_string(), rekey_margin(rekey));
        // If both ends rekey the IKE_SA at once, strongSwan can forget to rekey a child.
        let ike_rekey = if ends.local < ends.remote { 4 * rekey } else { 5 * rekey + margin };
        let settings = json!({
            "version": "2",
            "local_addrs": [ends.local],
            "remote_addrs": [ends.remote],
            "local_port": port,
            "remote_port": port,
            "proposals": ["aes256gcm16-prfsha256-ecp256"],
            "mobike": "no",
            "dpd_delay": seconds(LIVENESS_INTERVAL),
            "send_cert": "always",
            "send_certreq": "no",
            // If both ends start at once, dropping either result could lose packets.
            "unique": "never",
            "rekey_time": seconds(ike_rekey),
            "over_time": seconds(4 * margin),
            "rand_time": seconds(rekey),
            "local": {"auth": "pubkey", "id": identity},
            "remote": {"auth": "pubkey", "id": peer, "cacerts": [self.issuers[&peer]]},
            "children": {
                INBOUND_CHILD: child(ends, true, connection, rekey),
                OUTBOUND_CHILD: child(ends, false, connection, rekey),
            },
        });
        self.vici.call("load-conn", &json!({name(ends): settings})).map(drop)
    }

    /// Ends the association, and refuses another.
    pub(crate) fn unload(&self, ends: Ends) -> Result<(), Error> {
        self.vici.call("unload-conn", &json!({"name": name(ends)}))?;
        self.terminate(ends)
    }

    /// It does not wait for the peer.
    pub(crate) fn terminate(&self, ends: Ends) -> Result<(), Error> {
        match self
            .vici
            .call("terminate", &json!({"ike": name(ends), "force": "yes", "timeout": "-1"}))
        {
            // There was none.
            Err(Error::Refused(..)) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// It does not wait for the outcome. The daemon leaves out a child that it has already.
    pub(crate) fn initiate(&self, ends: Ends) -> Result<(), Error> {
        for child in [INBOUND_CHILD, OUTBOUND_CHILD] {
            self.vici
                .call("initiate", &json!({"ike": name(ends), "child": child, "timeout": "-1"}))?;
        }
        Ok(())
    }

    pub(crate) fn progress(&self) -> Result<Progress, Error> {
        let mut progress = Progress::default();
        for (name, sa) in
            self.vici.stream::<BTreeMap<String, IkeSa>>("list-sas")?.into_iter().flatten()
        {
            let has = |name| sa.child_sas.values().any(|child| child.name == name);
            let awaits_second_child = sa.initiator.is_none()
                && sa.established.is_some_and(|age| age < SECOND_CHILD_TIMEOUT.as_secs());
            if has(INBOUND_CHILD) && has(OUTBOUND_CHILD) {
                progress.established.insert(name);
            } else if sa.state != "ESTABLISHED" || sa.tasks_active.is_some() || awaits_second_child
            {
                progress.under_way.insert(name);
            }
        }
        Ok(progress)
    }
}

/// It becomes readable when the daemon has gone.
impl AsFd for Charon {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.vici.as_fd()
    }
}

fn child(ends: Ends, is_inbound: bool, connection: &Connection, rekey: Duration) -> Value {
    let margin = rekey_margin(rekey);
    // The receiver rekeys only if the sender is late, as when its setting is longer.
    let (sender, rekey_time, jitter) = if is_inbound {
        (ends.remote, rekey + margin / 2, Duration::ZERO)
    } else {
        (ends.local, rekey, rekey / 4)
    };
    json!({
        "mode": "transport",
        "esp_proposals": ["aes256gcm16-ecp256-esn"],
        // It tells the responder which child is meant (RFC 9478), and never reaches the kernel.
        "label": format!("from-{sender}"),
        "label_mode": "simple",
        "reqid": xfrm::request_id(ends, is_inbound).to_string(),
        "policies": "no",
        "rekey_time": seconds(rekey_time),
        "life_time": seconds(rekey + margin),
        "rand_time": seconds(jitter),
        // Many processors reorder packets. An adapter's window is at most 256.
        "replay_window": if connection.adapter.is_some() { "256" } else { "1024" },
        "hw_offload": if connection.adapter.is_some() { "packet" } else { "no" },
    })
}

fn rekey_margin(rekey: Duration) -> Duration {
    (rekey / 10).max(MIN_REKEY_MARGIN)
}

fn seconds(time: Duration) -> String {
    format!("{}s", time.as_secs())
}

/// VICI gives a dot in a name a meaning.
fn name(Ends { local, remote }: Ends) -> String {
    format!("{local}_{remote}").replace('.', "-")
}
