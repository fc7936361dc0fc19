//! An administrator's requests about the authority itself and the boot policy.

use std::fmt::Display;
use std::net::SocketAddr;

use authkey_audit::{Event, Record};
use authkey_cluster::pem;
use authkey_cluster::wire::{
    AdminRequest, BootState, ClientRole, IdentityInfo, QuoteChallenge, Response,
};
use authkey_io::{file, host, lock};
use authkey_proto::{Clock, Label, NodeName};
use authkey_trust::boot::{PcrSelection, PcrValues};
use authkey_trust::mtls::ClientIdentity;
use tokio::sync::oneshot;

use super::{Desk, Reply, Visit, failure};
use crate::Error;
use crate::books::Books;
use crate::error::ensure;
use crate::store::Batch;

const MAX_BOOT_STATES: usize = 256;
const MAX_IDENTITIES: usize = 256;
/// The identity that the authority keeps in its own folder.
const LOCAL_ADMIN: &str = "admin";

/// One administrator at the desk.
pub(super) struct Admin<'a> {
    pub(super) desk: &'a Desk,
    name: Label,
    from: SocketAddr,
}

impl Desk {
    pub(super) fn answer_admin(
        &self,
        visit: &Visit,
        name: Label,
        request: AdminRequest,
    ) -> Result<Reply, Error> {
        let admin = Admin { desk: self, name, from: visit.from };
        match request {
            AdminRequest::Overview => Ok(Response::Overview(self.overview())),
            AdminRequest::Metrics => Ok(Response::Metrics(self.metrics())),
            AdminRequest::Nodes => Ok(Response::Nodes(self.list_nodes())),
            AdminRequest::Jobs => Ok(Response::Jobs(self.list_jobs())),
            AdminRequest::Heads(node) => self.books().heads(&node).map(Response::Heads),
            AdminRequest::Admit(admissions) => admin.admit(admissions),
            AdminRequest::Approve { nodes, pin } => admin.approve(&nodes, pin),
            AdminRequest::Tokens { nodes, pin, lifetime } => admin.tokens(&nodes, pin, lifetime),
            AdminRequest::Revoke(nodes) => admin.revoke(&nodes),
            AdminRequest::Forget(nodes) => admin.forget(&nodes),
            AdminRequest::Boot => Ok(Response::Boot(self.books().boot.values().cloned().collect())),
            AdminRequest::RecordBoot { name, node, selection } => {
                return admin.demand_quote(name, node, selection);
            }
            AdminRequest::RemoveBoot(name) => admin.remove_boot(&name),
            AdminRequest::RevokeKeys(uid) => admin.revoke_keys(uid),
            AdminRequest::Roots => Ok(Response::Roots(self.books().keyring.roots.clone())),
            AdminRequest::Rotate { now } => admin.rotate(now),
            AdminRequest::Identities => {
                Ok(Response::Identities(self.books().identities.values().cloned().collect()))
            }
            AdminRequest::AddIdentity(identity) => admin.add_identity(identity),
            AdminRequest::RemoveIdentity(name) => admin.remove_identity(&name),
            AdminRequest::Enforcers => Ok(Response::Enforcers(self.list_enforcers())),
            AdminRequest::Bind(ports) => admin.bind(ports),
            AdminRequest::Unbind(name, port) => admin.unbind(name, &port),
        }
        .map(Reply::Now)
    }

    /// Makes sure that whoever can read the authority's folder can administer it.
    pub(super) fn equip_admin(&self) -> Result<(), Error> {
        let (mut books, path) = (self.books(), self.config.authority.admin_identity());
        let roots = books.keyring.roots.clone();
        let known = pem::read_identity(&path)
            .ok()
            .filter(|it| books.identities.contains_key(&it.fingerprint()));
        let badge = match known {
            Some(badge) if *badge.roots() == roots => return Ok(()),
            Some(badge) => badge.with_roots(roots),
            None => {
                let badge = ClientIdentity::generate(roots)?;
                let name = LOCAL_ADMIN.parse().expect("a plain word");
                let new = IdentityInfo { name, role: ClientRole::Admin, key: badge.fingerprint() };
                set_identity(&mut books, &new.name.clone(), Some(new))?;
                self.note(self.record(Event::Admin).detailed(format_args!("made {path:?}")));
                badge
            }
        };
        Ok(file::replace(&path, badge.to_pem()?.as_bytes())?)
    }
}

impl Admin<'_> {
    pub(super) fn record(&self, event: Event, deed: impl Display) -> Record {
        let record = Record { peer: Some(self.from), ..self.desk.record(event) };
        record.detailed(format_args!("{}: {deed}", self.name))
    }

    fn demand_quote(
        self,
        name: Label,
        node: NodeName,
        selection: PcrSelection,
    ) -> Result<Reply, Error> {
        let mut books = self.desk.books();
        ensure!(
            books.nodes.get(&node).is_some_and(|it| it.enrolment.is_some()),
            "{node} is not an enrolled node; see `authkey node list`"
        );
        let (asker, quoted) = oneshot::channel();
        let quote_challenge = QuoteChallenge { nonce: host::random()?, selection };
        books.newsroom.demands.insert(node.clone(), (quote_challenge, asker));
        books.newsroom.tell(&node);
        let Self { name: admin, from, .. } = self;
        let finish = move |desk: &Desk, state| {
            Admin { desk, name: admin, from }.record_boot(name, node, state).unwrap_or_else(failure)
        };
        Ok(Reply::AfterQuote(quoted, Box::new(finish)))
    }

    fn record_boot(
        &self,
        name: Label,
        node: NodeName,
        state: Option<PcrValues>,
    ) -> Result<Response, Error> {
        let state = state.ok_or_else(|| {
            Error::Invalid(format!("{node} gave no good quote; run `authkey status` there"))
        })?;
        let mut books = self.desk.books();
        ensure!(
            !books.boot.contains_key(&name),
            "there is a state {name}; remove it, or name another"
        );
        ensure!(
            books.boot.len() < MAX_BOOT_STATES,
            "{MAX_BOOT_STATES} states are allowed; remove some"
        );
        let deed = format!("allowed boot state {name}, PCRs {} of {node}", state.selection());
        self.desk.permit(self.record(Event::Admin, deed))?;
        let allowed = BootState { name: name.clone(), node, state };
        books.store.commit(Batch::default().put(&name, &allowed))?;
        books.boot.insert(name, allowed.clone());
        Ok(Response::Boot(vec![allowed]))
    }

    fn remove_boot(&self, name: &Label) -> Result<Response, Error> {
        let mut books = self.desk.books();
        ensure!(books.boot.contains_key(name), "there is no state {name}; see `authkey boot list`");
        // Without its last state there is no policy, so this too may give a right.
        self.desk.permit(self.record(Event::Admin, format_args!("removed boot state {name}")))?;
        books.store.commit(Batch::default().remove::<BootState>(name))?;
        books.boot.remove(name);
        Ok(Response::Boot(books.boot.values().cloned().collect()))
    }

    fn rotate(&self, at_once: bool) -> Result<Response, Error> {
        let (desk, _rotating) = (self.desk, lock(&self.desk.rotating));
        let (keyring, tpm) = (desk.books().keyring.clone(), desk.config.authority.tpm.as_deref());
        desk.set_keyring(keyring.rotate(
            tpm,
            (!at_once).then(|| desk.lease()),
            desk.clock.now(),
        )?)?;
        let deed = if at_once { "replaced the key at once" } else { "began to rotate the key" };
        desk.note(self.record(Event::Admin, deed));
        Ok(Response::Overview(desk.overview()))
    }

    fn add_identity(&self, new: IdentityInfo) -> Result<Response, Error> {
        let (mut books, name) = (self.desk.books(), new.name.clone());
        ensure!(
            books.identities.values().all(|old| old.name != name && old.key != new.key),
            "there is an identity {name}; remove it, or name another"
        );
        ensure!(
            books.identities.len() < MAX_IDENTITIES,
            "there are too many identities; remove some"
        );
        let deed = format!("added identity {name} as {:?}, key {}", new.role, new.key);
        self.desk.permit(self.record(Event::Admin, deed))?;
        set_identity(&mut books, &name, Some(new)).map(|()| Response::Done)
    }

    fn remove_identity(&self, name: &Label) -> Result<Response, Error> {
        let mut books = self.desk.books();
        ensure!(
            books.identities.values().any(|it| it.name == *name),
            "there is no identity {name}; see `authkey authority identity list`"
        );
        set_identity(&mut books, name, None)?;
        drop(books);
        self.desk.note(self.record(Event::Admin, format_args!("removed identity {name}")));
        self.desk.equip_admin().map(|()| Response::Done)
    }
}

/// Adds the node that a deed concerns.
pub(super) fn about(node: &NodeName, record: Record) -> Record {
    Record { peer_node: Some(node.to_string()), ..record }
}

fn set_identity(books: &mut Books, name: &Label, new: Option<IdentityInfo>) -> Result<(), Error> {
    let mut batch = Batch::default();
    for old in books.identities.values().filter(|old| old.name == *name) {
        batch.remove::<IdentityInfo>(old.key);
    }
    if let Some(new) = &new {
        batch.put(new.key, new);
    }
    books.store.commit(&batch)?;
    books.identities.retain(|_, old| old.name != *name);
    books.identities.extend(new.map(|new| (new.key, new)));
    Ok(())
}
