//! What arrives on a socket: the knock protocol, the agent's interface and the authority's.

use std::fmt::Debug;
use std::io::Write;
use std::os::unix::net::UnixStream;

use authkey_cluster::control;
use authkey_cluster::wire::{self, AdminRequest, JobAttempt, NodeRequest, SchedulerRequest};
use authkey_io::frame;
use authkey_policy::{ActiveJobs, Policy};
use authkey_proto::fragments::Fragments;
use authkey_proto::shared::{KeyListing, KeyRequest, KeyResponse, Member};
use authkey_proto::wire::{Knock, MAX_MESSAGE, Message};
use authkey_proto::{DenyReason, Lease, Method, Statement, Step, rpc};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::samples::*;
use crate::{Target, enrolment};

pub const TARGET: Target = Target(&[
    (message, messages),
    (fragments, || vec![exchange(b"short"), exchange(&[7; 600])]),
    (body::<rpc::Request>, || encoded(&agent_requests())),
    (body::<rpc::Response>, || encoded(&agent_responses())),
    (agent_frame, || vec![frame::encode(&agent_requests()[0]).unwrap()]),
    (body::<wire::Request>, || encoded(&authority_requests())),
    (body::<wire::Response>, || encoded(&authority_responses())),
    (control_frame, control_frames),
    (body::<control::Response>, control_responses),
]);

fn message(bytes: &[u8]) -> Option<()> {
    match Message::decode(bytes).ok()? {
        // All the reasons of later releases are read as one.
        denial @ Message::Denied(_) => assert_eq!(Message::decode(&denial.encode()), Ok(denial)),
        message => assert_eq!(message.encode(), bytes),
    }
    assert!(bytes.len() <= MAX_MESSAGE);
    Some(())
}

fn messages() -> Vec<Vec<u8>> {
    let (method, ticket, mac) = (Method::Tpm, [1; 14], [2; 16]);
    let all = [
        Message::Knock(Knock { offered: method.into(), method, session: mac, nonce: mac, mac }),
        Message::Answer(ticket, mac),
        Message::NoSession,
        Message::OtherMethods(method.into()),
        Message::Denied(DenyReason::BadProof),
        Message::Connect(ticket, mac, b"data"),
        Message::Accept(mac, b"data"),
        Message::Reject(mac, b"data"),
        Message::Flight(b"flight"),
    ];
    all.iter().map(Message::encode).chain([Fragments::new(mac).next_fragment()]).collect()
}

/// Takes fragments, each behind its length less one. The first sets the nonce.
fn fragments(mut bytes: &[u8]) -> Option<()> {
    let mut receiver = None;
    let mut expected = Vec::new();
    while let Some((&len, rest)) = bytes.split_first() {
        let (first, rest) = rest.split_at_checked(usize::from(len) + 1)?;
        let Ok(Message::Fragment(fragment)) = Message::decode(first) else { return None };
        let whole = receiver
            .get_or_insert_with(|| Fragments::new(fragment.nonce))
            .receive(fragment)
            .ok()?;
        expected.extend(fragment.bytes);
        assert!(expected.len() <= MAX_MESSAGE);
        assert_eq!(whole, fragment.last.then(|| std::mem::take(&mut expected)));
        bytes = rest;
    }
    Some(())
}

fn exchange(message: &[u8]) -> Vec<u8> {
    let mut sender = Fragments::new([1; 16]);
    let mut bytes = Vec::new();
    sender.queue(message.into());
    while sender.has_more() {
        let fragment = sender.next_fragment();
        bytes.push((fragment.len() - 1) as u8);
        bytes.extend(fragment);
    }
    bytes
}

/// A number has several encodings, so only the second round must give the same bytes.
fn body<T: Debug + Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<()> {
    let again = rpc::encode(&rpc::decode::<T>(bytes)?);
    assert_eq!(rpc::encode(&rpc::decode::<T>(&again).unwrap()), again);
    assert!(rpc::decode::<T>(&[bytes, &[0]].concat()).is_none());
    Some(())
}

/// A frame reads the same from the agent's socket as from memory.
fn agent_frame(bytes: &[u8]) -> Option<()> {
    let (mut sender, receiver) = UnixStream::pair().unwrap();
    sender.write_all(bytes.get(..2 * rpc::MAX_LEN).unwrap_or(bytes)).unwrap();
    drop(sender);
    let request = authkey_io::frame::receive::<rpc::Request>(&receiver).ok();
    assert_eq!(request, frame::read(bytes, rpc::MAX_LEN).ok());
    request.map(drop)
}

fn control_frame(bytes: &[u8]) -> Option<()> {
    let request: control::Request = frame::read(bytes, control::MAX_REQUEST).ok()?;
    body::<control::Request>(&rpc::encode(&request))
}

fn encoded(all: &[impl Serialize]) -> Vec<Vec<u8>> {
    all.iter().map(rpc::encode).collect()
}

fn agent_requests() -> Vec<rpc::Request> {
    let statement = Statement {
        step: Step::Connect,
        attempt: attempt(),
        offered: Method::Tpm.into(),
        session: [1; 16],
        core: "tcp".into(),
        ticket: [2; 14],
        previous: [3; 16],
        user_data: b"data".into(),
    };
    vec![
        rpc::Request::Hello { version: rpc::VERSION },
        rpc::Request::Verify(statement, [4; 16]),
        rpc::Request::StartHandshake(1, attempt(), b"flight".into()),
        rpc::Request::Cut(attempt(), Some(identity()), DenyReason::GrantExpired),
        rpc::Request::Keys(KeyRequest::Allow(shared_key(), Member::Job(job()), Some(HOUR))),
        rpc::Request::Echo([5; 16], Some(job())),
    ]
}

fn agent_responses() -> Vec<rpc::Response> {
    let members = vec![(Member::Uid(1), now())];
    let listing = KeyListing { key: shared_key(), expires: now(), members };
    vec![
        DenyReason::OtherJob.into(),
        rpc::Response::Established([1; 16], b"flight".into()),
        rpc::Response::Verified(identity(), Lease { until: now(), epoch: 1 }),
        rpc::Response::Keys(Ok(KeyResponse::Next(Some(listing)))),
    ]
}

fn authority_requests() -> Vec<wire::Request> {
    let attempt = JobAttempt { id: 42, run: 0 };
    let component = wire::JobComponent {
        job: 42,
        attempt,
        uid: 1000,
        state: wire::JobState::Running("n[1-2]".into()),
        wants_grants: true,
    };
    let report = wire::NodeReport { used: [job()].into(), finished: [attempt].into(), head: None };
    let admission =
        wire::Admission { name: node(), ek: Some(enrolment().ek()), addresses: vec![IP] };
    vec![
        wire::Request::Enrol(Box::new(wire::JoinRequest {
            name: node(),
            addresses: vec![IP],
            token: Some(wire::JoinToken([1; 32].into())),
            request: enrolment::request(),
        })),
        NodeRequest::Grant(job(), wire::Evidence::Grant(grant())).into(),
        NodeRequest::Attest(enrolment::quote()).into(),
        NodeRequest::Report(report).into(),
        wire::Request::Recover(receipt(), Some(snapshot().into())),
        SchedulerRequest::Reconcile(
            wire::JobListing { components: vec![component], forgotten: vec![7], problem: None },
            HOUR,
        )
        .into(),
        AdminRequest::Admit(vec![admission]).into(),
        AdminRequest::RecordBoot {
            name: "good".parse().unwrap(),
            node: node(),
            selection: Default::default(),
        }
        .into(),
        AdminRequest::Bind(vec![(node(), "p0".parse().unwrap(), binding())]).into(),
        wire::EnforcerRequest::ReportError(Some("why".into())).into(),
    ]
}

fn binding() -> wire::Binding {
    let (mac, vlan) = ("02:00:00:00:00:01".parse().unwrap(), "7".parse().unwrap());
    wire::Binding { host: node(), macs: [mac].into(), addresses: [IP].into(), vlans: [vlan].into() }
}

fn receipt() -> wire::Receipt {
    wire::Receipt {
        revision: wire::Revision { generation: 1, serial: 2 },
        contents: vec![3; 8],
        mac: vec![4; 32],
    }
}

fn snapshot() -> wire::NodeSnapshot {
    let active_jobs = ActiveJobs([((1000, job()), [(node(), DenyReason::JobEnded)].into())].into());
    let assignment = wire::JobAssignment {
        job: job(),
        uid: 1000,
        since: now(),
        attempts: [JobAttempt { id: 42, run: 0 }].into(),
        job_policy: Policy::of_cluster(
            policy().keys().clone(),
            policy().revoked_jobs().clone(),
            active_jobs,
        )
        .into(),
    };
    wire::NodeSnapshot {
        roots: roots(),
        certificate: 1,
        jobs: vec![assignment],
        quote_challenge: None,
    }
}

fn authority_responses() -> Vec<wire::Response> {
    let peer = wire::PeerNode {
        name: node(),
        key: enrolment().node_key().clone(),
        addresses: vec![IP],
        has_booted: true,
    };
    let update = wire::NodeUpdate {
        snapshot: snapshot(),
        receipt: receipt(),
        lease: HOUR,
        grace: HOUR,
        boot_policy: 1,
        peers: [(job(), wire::JobNodes { uid: 1000, nodes: vec![peer] }.into())].into(),
    };
    let state = wire::BootState {
        name: "good".parse().unwrap(),
        node: node(),
        state: enrolment::boot_state(),
    };
    let peer_access = wire::PeerAccess { uid: 1000, until: now(), key_id: Some(shared_key().id()) };
    let port = wire::PortPolicy { binding: binding(), peer_access: [(job(), peer_access)].into() };
    let filter_policy =
        wire::FilterPolicy { roots: roots(), ports: [("p0".parse().unwrap(), port)].into() };
    vec![
        wire::Response::Refused(wire::Refusal::new(DenyReason::Unenrolled, "why")),
        wire::Response::Enrolled(enrolment(), vec![IP]),
        wire::Response::NodeUpdate(update.into(), now()),
        wire::Response::Grant(grant()),
        wire::Response::Boot(vec![state]),
        wire::Response::FilterPolicy(filter_policy, [(job(), vec![IP])].into(), receipt(), now()),
    ]
}

fn control_frames() -> Vec<Vec<u8>> {
    let register =
        control::Request::RegisterUserJob { name: job(), run_id: 1, nodes: "n[1-2]".into() };
    [control::Request::Prepare(wire::JobRef::Number(42)), register]
        .iter()
        .map(|request| frame::encode(request).unwrap())
        .collect()
}

fn control_responses() -> Vec<Vec<u8>> {
    let status = control::Status {
        node: node(),
        version: "1".into(),
        ek: Some(enrolment().ek()),
        tpm_failure: None,
        offline_reason: Some(DenyReason::Unenrolled.into()),
        skew: Some(-1),
        certificate: Some((now(), vec![IP])),
        boot_failure: None,
        audit_failure: Some("full".into()),
        problems: vec!["full".into()],
        ipsec: Some(control::IpsecStatus::default()),
        jobs: vec![control::JobStatus {
            job: job(),
            uid: 1000,
            is_in_grace: false,
            valid_until: Ok(now()),
        }],
    };
    encoded(&[
        control::Response::UserJobRegistered(job(), HOUR),
        control::Response::Status(status.into()),
    ])
}
