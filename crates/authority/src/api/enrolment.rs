//! A node's enrolment. The node first proves its TPM, which an administrator must have admitted.

use std::net::IpAddr;

use authkey_audit::{Event, Record};
use authkey_cluster::wire::{JoinRequest, Refusal, Response};
use authkey_proto::Clock;
use authkey_proto::DenyReason::{
    Malformed, NodeRevoked, NotAdmitted, Unenrolled, WrongAddress, WrongTpm,
};
use authkey_trust::enrol::{self, EnrolError, PendingEnrolment};

use super::Api;
use super::connection::Connection;
use crate::error::Result;
use crate::model::Node;
use crate::state::nodes::reachable;
use crate::store::PendingNode;
use crate::trail;

impl Api {
    pub(super) fn begin_enrolment(
        &self,
        connection: &mut Connection,
        join: JoinRequest,
    ) -> Result<Response> {
        connection.exchange.requested_name = Some(join.name.clone());
        let begun = PendingEnrolment::begin_without_policy(join.name.clone(), &join.request);
        let (pending, challenge) = begun.map_err(|why| Refusal::new(Malformed, why))?;
        connection.exchange.enrolment = Some((pending, join));
        Ok(Response::Challenge(challenge))
    }

    pub(super) fn finish_enrolment(
        &self,
        connection: &mut Connection,
        response: &enrol::Response,
    ) -> Result<Response> {
        let (pending, join) = connection.exchange.enrolment.take().ok_or(Malformed)?;
        let enrolment = pending.finish(response).map_err(|why| Refusal::new(WrongTpm, why))?;
        let JoinRequest { name, addresses, token, request } = join;
        let ek = enrolment.ek();
        let uncertified = self.manufacturers.check(&request, self.clock.wall()).err();

        let mut state = self.state();
        // Anyone can get this far, and must not keep other instances from writing for nothing.
        let known = state.records.nodes.get_or_default(&name);
        let has_token = known
            .token
            .zip(token.as_ref())
            .is_some_and(|(stored, token)| stored.matches(token, self.clock.now()));
        let may_enrol = has_token || known.ek == Some(ek);
        if may_enrol {
            state.begin()?;
        }
        let now = self.clock.now();
        let mut node = state.records.nodes.get_or_default(&name);
        if (node.ek == Some(ek) && node.revoked) || node.revoked_ek == Some(ek) {
            return Err(NodeRevoked.into());
        }
        if node.ek != Some(ek) {
            let Some(token) = token else {
                let (from, certified) = (connection.from.ip(), uncertified.is_none());
                let pending = PendingNode { name, ek, certified, from, is_contested: false };
                let refusal = explain_pending(&pending, &node, uncertified);
                state.pending_nodes.add(pending, now);
                return Err(refusal.into());
            };
            let stored = node.token.as_ref().filter(|stored| stored.matches(&token, now));
            let stored = stored.ok_or_else(|| {
                let why = "the token was used, has expired or is another node's";
                Refusal::new(
                    NotAdmitted,
                    format!("{why}; make one with `authkey node token {name}`"),
                )
            })?;
            if node.is_admitted() && !stored.replace {
                let why = format!(
                    "{name} has another TPM; to replace that, run `authkey node token {name} --replace`"
                );
                return Err(Refusal::new(WrongTpm, why).into());
            }
            if let Some(why) = uncertified.filter(|_| !stored.pin) {
                return Err(Refusal::new(Unenrolled, why).into());
            }
            node.admit(ek);
        }
        if node.addresses.is_empty() && !state.records.enforcers.contains(&name) {
            node.addresses = self.fabric_addresses(addresses);
            // Enforcers would open paths to any address that a node could claim.
            let enforcers = &state.records.enforcers;
            if !enforcers.bindings.is_empty() {
                let (bound, from) =
                    (enforcers.addresses_of(&name, &[]), connection.from.ip().to_canonical());
                node.addresses.retain(|ip| *ip == from || bound.contains(ip));
            }
        }
        node.enrolment = Some(enrolment.clone());
        let addresses = node.addresses.clone();
        let changes = [(name, node)].into();
        let checked =
            state.records.nodes.check(&changes, |name| state.records.enforcers.contains(name));
        checked.map_err(|why| Refusal::new(WrongAddress, why))?;
        let record = self.record(Event::Enrol).detailed(format!("{}{ek}", trail::TPM));
        // The client's certificate may claim another name, and a restore believes this record.
        let peer_node = Some(enrolment.name().to_string());
        self.audit_or_refuse(Record { peer_node, ..connection.describe(record) })?;
        let changes = self.admission_changes(&state, changes);
        state.commit(changes)?;
        Ok(Response::Enrolled(enrolment, addresses))
    }

    fn fabric_addresses(&self, offered: Vec<IpAddr>) -> Vec<IpAddr> {
        let networks = &self.config.authority.networks;
        let mut addresses = reachable(offered);
        addresses.retain(|ip| match ip {
            _ if !networks.is_empty() => networks.iter().any(|network| network.contains(ip)),
            IpAddr::V4(ip) => !ip.is_link_local(),
            IpAddr::V6(ip) => !ip.is_unicast_link_local(),
        });
        addresses
    }
}

/// The refusal for a TPM that has no token and is not the node's, with what would admit it.
fn explain_pending(pending: &PendingNode, node: &Node, uncertified: Option<EnrolError>) -> Refusal {
    let PendingNode { name, ek, .. } = pending;
    let option = if node.revoked { " --reinstate" } else { "" };
    let admit = format!("`authkey node admit {name} --ek {ek}{option}`");
    if node.revoked {
        let why = format!("{name} was revoked; to reinstate it with this TPM, run {admit}");
        return Refusal::new(NotAdmitted, why);
    }
    if node.is_admitted() {
        let why = format!("{name} has another TPM; if that was replaced, run {admit}");
        return Refusal::new(WrongTpm, why);
    }
    let why = match uncertified {
        None => format!("{name} waits to be admitted; run `authkey node approve {name}`"),
        Some(why) => format!("{name} waits to be admitted, but {why}; to pin it, run {admit}"),
    };
    Refusal::new(NotAdmitted, why)
}
