//! An administrator's requests about nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use authkey_audit::Event;
use authkey_cluster::NodeList;
use authkey_cluster::wire::{Admission, JoinToken, Response};
use authkey_io::host;
use authkey_proto::{Clock, NodeName};

use super::admin::{Admin, about};
use crate::Error;
use crate::books::nodes::{Invitation, Node, reachable};
use crate::error::ensure;

const SHORTEST_TOKEN: Duration = Duration::from_secs(1);
const LONGEST_TOKEN: Duration = Duration::from_secs(30 * 24 * 60 * 60);

impl Admin<'_> {
    pub(super) fn admit(&self, admissions: Vec<Admission>) -> Result<Response, Error> {
        let (mut books, mut changes) = (self.desk.books(), BTreeMap::new());
        for Admission { name, ek, addresses } in admissions {
            let mut node = books.node_or_new(&name);
            ek.inspect(|ek| node.admit(*ek));
            if !addresses.is_empty() {
                node.addresses = reachable(addresses);
            }
            ensure!(changes.insert(name.clone(), node).is_none(), "{name} is listed twice");
        }
        self.give(&mut books, changes, "admitted").map(|()| Response::Done)
    }

    pub(super) fn approve(&self, nodes: &str, pin: bool) -> Result<Response, Error> {
        let (hosts, mut books): (NodeList, _) = (nodes.parse()?, self.desk.books());
        let mut waiting = BTreeMap::<_, Vec<_>>::new();
        for applicant in books.pending_nodes.recent(self.desk.clock.now()) {
            waiting.entry(&applicant.name).or_default().push(applicant);
        }
        let mut changes = BTreeMap::new();
        for name in hosts.names() {
            let mut node = books.node_or_new(name);
            let (is_admitted, all) = (node.ek.is_some() && !node.revoked, waiting.get(name));
            let admit = format!("`authkey node admit {name} --ek FINGERPRINT`");
            match all.map_or(&[][..], Vec::as_slice) {
                [] => ensure!(
                    is_admitted,
                    "{name} has not applied, so nothing was approved; start its agent, and see \
                     `authkey node list`"
                ),
                [only] => {
                    ensure!(!is_admitted, "{name} has another TPM; to replace that, run {admit}");
                    ensure!(
                        !books.pending_nodes.is_contested(only, self.desk.clock.now()),
                        "more TPMs have applied than are listed, perhaps as {name}; run `authkey \
                         enroll --show` there, and {admit}"
                    );
                    ensure!(
                        only.certified || pin,
                        "no trusted manufacturer vouches for the TPM of {name}; add its \
                         certificates and restart the authority, or pass --pin"
                    );
                    node.admit(only.ek);
                    changes.insert(name.clone(), node);
                }
                several => ensure!(
                    false,
                    "{} TPMs have applied as {name}; run `authkey enroll --show` there, and {admit}",
                    several.len()
                ),
            }
        }
        self.give(&mut books, changes, "approved").map(|()| Response::Done)
    }

    pub(super) fn tokens(
        &self,
        nodes: &str,
        pin: bool,
        lifetime: Duration,
    ) -> Result<Response, Error> {
        ensure!(
            (SHORTEST_TOKEN..=LONGEST_TOKEN).contains(&lifetime),
            "a token lasts from a second to 30 days; name such a time"
        );
        let (hosts, mut books): (NodeList, _) = (nodes.parse()?, self.desk.books());
        let (mut changes, mut tokens) = (BTreeMap::new(), Vec::new());
        for name in hosts.names() {
            let token = JoinToken(host::random()?.into());
            let invitation = Some(Invitation::new(&token, pin, self.desk.clock.now() + lifetime));
            changes.insert(name.clone(), Node { invitation, ..books.node_or_new(name) });
            tokens.push((name.clone(), token));
        }
        self.give(&mut books, changes, "made a token").map(|()| Response::Tokens(tokens))
    }

    pub(super) fn revoke(&self, nodes: &str) -> Result<Response, Error> {
        let (hosts, mut books): (NodeList, _) = (nodes.parse()?, self.desk.books());
        let mut changes = BTreeMap::new();
        for name in hosts.names() {
            ensure!(
                books.nodes.contains_key(name),
                "there is no node {name}, so nothing was revoked; see `authkey node list`"
            );
            let node = books.node_or_new(name);
            changes.insert(
                name.clone(),
                Node { revoked: true, invitation: None, enrolment: None, ..node },
            );
        }
        books.set_nodes(changes)?;
        for name in hosts.names() {
            self.desk.note(about(name, self.record(Event::NodeRevoke, "revoked")));
        }
        Ok(Response::Done)
    }

    pub(super) fn forget(&self, nodes: &str) -> Result<Response, Error> {
        let (hosts, mut books): (NodeList, _) = (nodes.parse()?, self.desk.books());
        let names: Vec<_> = hosts.names().iter().collect();
        for name in &names {
            ensure!(
                books.nodes.get(name).is_some_and(|node| node.revoked),
                "{name} is not a revoked node, so nothing was forgotten; revoke it first"
            );
            if let Some(enforcer) = books.guards.of(name).find(|it| !hosts.names().contains(it)) {
                return Err(Error::Invalid(format!(
                    "a port of {enforcer} is bound to {name}, so nothing was forgotten; run \
                     `authkey enforcer unbind` first"
                )));
            }
        }
        for name in &names {
            self.desk.permit(about(name, self.record(Event::Admin, "forgot the node")))?;
        }
        books.forget_nodes(&names).map(|()| Response::Done)
    }

    fn give(
        &self,
        books: &mut crate::books::Books,
        changes: BTreeMap<NodeName, Node>,
        deed: &str,
    ) -> Result<(), Error> {
        books.check_nodes(&changes)?;
        for (name, node) in &changes {
            let tpm = node.ek.map_or("none yet".into(), |ek| ek.to_string());
            let deed = format!("{deed}; TPM {tpm}; addresses {:?}", node.addresses);
            self.desk.permit(about(name, self.record(Event::Admin, deed)))?;
        }
        books.set_nodes(changes)
    }
}
