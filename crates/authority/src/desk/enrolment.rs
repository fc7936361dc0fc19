//! A node's enrolment: first its TPM is proved, then an administrator's word for it is looked for.

use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use authkey_audit::Event;
use authkey_cluster::wire::{JoinRequest, Refusal, Response};
use authkey_io::file::{self, Access, FileError};
use authkey_proto::Clock;
use authkey_proto::DenyReason::{self, Malformed, NodeRevoked, NotAdmitted, WrongTpm};
use authkey_trust::Fingerprint;
use authkey_trust::enrol::{self, EkPolicy, EnrolError, PendingEnrolment};

use super::{Desk, Visit};
use crate::Error;
use crate::books::Books;
use crate::books::nodes::{Node, reachable};
use crate::books::pending_nodes::Applicant;

const MAX_BUNDLE: usize = 8 << 20;

pub(super) struct Enrolling(PendingEnrolment, JoinRequest);

impl Desk {
    pub(super) fn begin_enrolment(
        &self,
        visit: &mut Visit,
        application: JoinRequest,
    ) -> Result<Response, Error> {
        visit.applicant = Some(application.name.clone());
        let begun =
            PendingEnrolment::begin_without_policy(application.name.clone(), &application.request);
        let (pending, challenge) = begun.map_err(|why| Refusal::new(Malformed, why))?;
        visit.enrolling = Some(Enrolling(pending, application));
        Ok(Response::Challenge(challenge))
    }

    pub(super) fn finish_enrolment(
        &self,
        visit: &mut Visit,
        response: &enrol::Response,
    ) -> Result<Response, Error> {
        let Enrolling(pending, application) = visit.enrolling.take().ok_or(Malformed)?;
        let enrolment = pending.finish(response).map_err(|why| Refusal::new(WrongTpm, why))?;
        let (name, ek) = (enrolment.name(), enrolment.ek());
        let certified = self.manufacturers.check(&application.request, self.clock.wall());

        let mut books = self.books();
        let mut node = books.node_or_new(name);
        if node.ek == Some(ek) && node.revoked {
            return Err(NodeRevoked.into());
        }
        if node.ek != Some(ek) {
            self.check_admission(&mut books, visit, &application, (&node, ek), certified)?;
            node.admit(ek);
        }
        if node.addresses.is_empty() && !books.guards.is_enforcer(name) {
            node.addresses = self.fabric(application.addresses);
        }
        node.enrolment = Some(enrolment.clone());
        let (addresses, changes) = (node.addresses.clone(), [(name.clone(), node)].into());
        books.check_nodes(&changes).map_err(|why| Refusal::new(DenyReason::WrongAddress, why))?;
        self.permit(self.record_of(Event::Enrol, visit).detailed(format_args!("TPM {ek}")))?;
        books.set_nodes(changes)?;
        Ok(Response::Enrolled(enrolment, addresses))
    }

    /// For a TPM that is not yet the node's. Without a token it only becomes an applicant.
    fn check_admission(
        &self,
        books: &mut Books,
        visit: &Visit,
        application: &JoinRequest,
        (node, ek): (&Node, Fingerprint),
        certified: Result<(), EnrolError>,
    ) -> Result<(), Refusal> {
        let (name, now) = (&application.name, self.clock.now());
        if let Some(token) = &application.token {
            let invitation = node.invitation.as_ref().filter(|it| it.is_met_by(token, now));
            let invitation = invitation.ok_or_else(|| {
                let why =
                    "was used, has expired or is another node's; make one with `authkey node token";
                Refusal::new(NotAdmitted, format_args!("the token {why} {name}`"))
            })?;
            return match certified {
                Err(why) if !invitation.pin => Err(Refusal::new(DenyReason::Unenrolled, why)),
                _ => Ok(()),
            };
        }
        let (is_certified, from) = (certified.is_ok(), visit.from.ip());
        let applicant =
            Applicant { name: name.clone(), ek, certified: is_certified, from, asked: now };
        books.pending_nodes.add(applicant);
        let admit = format!("`authkey node admit {name} --ek {ek}`");
        Err(match certified {
            _ if node.ek.is_some() && !node.revoked => Refusal::new(
                WrongTpm,
                format_args!("{name} has another TPM; if that was replaced, run {admit}"),
            ),
            Ok(()) => Refusal::new(
                NotAdmitted,
                format_args!("{name} waits to be admitted; run `authkey node approve {name}`"),
            ),
            Err(why) => Refusal::new(
                NotAdmitted,
                format_args!("{name} waits to be admitted, but {why}; to pin it, run {admit}"),
            ),
        })
    }

    /// Those of a node's addresses that it is enrolled with.
    fn fabric(&self, addresses: Vec<IpAddr>) -> Vec<IpAddr> {
        let networks = &self.config.authority.networks;
        let mut addresses = reachable(addresses);
        addresses.retain(|ip| match ip {
            _ if !networks.is_empty() => networks.iter().any(|network| network.contains(ip)),
            IpAddr::V4(ip) => !ip.is_link_local(),
            IpAddr::V6(ip) => !ip.is_unicast_link_local(),
        });
        addresses
    }
}

/// The policy of the certificates in `folder`, which may be missing.
pub(super) fn manufacturers(folder: &Path) -> Result<EkPolicy, Error> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.and_then(Iterator::collect),
    };
    let mut bundles = Vec::new();
    for entry in entries.map_err(FileError::at(folder))? {
        if !entry.file_name().to_string_lossy().starts_with('.') {
            let name = entry.path().display().to_string();
            bundles.extend(
                file::read_optional(&entry.path(), Access::Any, MAX_BUNDLE)?
                    .map(|bytes| (name, bytes)),
            );
        }
    }
    EkPolicy::from_files(bundles.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])))
        .map_err(|why| Error::Invalid(why.to_string()))
}
