//! Who may ask for what.

use std::fs;

use authkey_audit::{Event, Record};
use authkey_authority_client::{CallError, ask};
use authkey_cluster::wire::{AdminRequest, ClientRole, Evidence, NodeRequest, Response};
use authkey_proto::DenyReason::{
    GrantExpired, JobEnded, NoGrant, NodeRevoked, NotAdmitted, NotInGrant, NotPermitted, WrongTpm,
};
use authkey_proto::{Identity, JobId};
use authkey_simulator::{IdentityClient, SimulatedNode, SimulatedTpm};
use authkey_trust::mtls::ClientIdentity;

use crate::cluster::{ALICE, BOB, GRACE, LEASE, TestCluster, refusal};

pub fn register_user_job(
    node: &SimulatedNode,
    uid: u32,
    name: &str,
    others: &str,
) -> Result<JobId, CallError> {
    let (name, nodes) = (name.parse().unwrap(), others.into());
    ask!(node, NodeRequest::RegisterUserJob { uid, name, run_id: 1, nodes }, Response::UserJobRegistered(job, _) => job)
}

#[test]
fn only_the_scheduler_starts_jobs_for_any_user() {
    let cluster = TestCluster::running();
    let (n1, admin, job) = (cluster.enrol("n1"), cluster.admin(), "7".parse().unwrap());
    let start = || IdentityClient::start_request(7, BOB, "n1");
    assert_eq!(refusal(admin.call(start())), NotPermitted);
    assert_eq!(refusal(n1.call(start())), NotPermitted);
    assert_eq!(refusal(admin.connect_anonymously().unwrap().call(start())), NotPermitted);
    assert_eq!(refusal(register_user_job(&n1, BOB, "7", "")), NotPermitted);
    assert_eq!(refusal(n1.grant(&job)), NoGrant);

    cluster.scheduler().call(start()).unwrap();
    let grant = n1.grant(&job).unwrap();
    assert!(grant.is_for(&Identity { job, uid: BOB, node: n1.name.clone() }, &n1.key));
    assert!(grant.is_signed_by(&cluster.roots()));
}

#[test]
fn a_users_own_job_has_only_the_nodes_allowed_to_them() {
    let cluster = TestCluster::running();
    let [n1, n2, n3] = ["n1", "n2", "n3"].map(|name| cluster.enrol(name));
    assert_eq!(refusal(register_user_job(&n1, ALICE, "j", "n[2-3]")), NotPermitted);
    assert_eq!(refusal(register_user_job(&n3, ALICE, "j", "n1")), NotPermitted);
    assert_eq!(cluster.overview().jobs, 0);

    let job = register_user_job(&n1, ALICE, "j", "n2").unwrap();
    assert_eq!(n2.grant(&job).unwrap().identity().uid, ALICE);
    assert_eq!(refusal(n3.grant(&job)), NotInGrant);
}

#[test]
fn a_node_that_is_no_longer_allowed_keeps_a_users_running_job_and_gets_no_other() {
    let mut cluster = TestCluster::running();
    let [n1, _] = ["n1", "n2"].map(|name| cluster.enrol(name));
    let job = register_user_job(&n1, ALICE, "j", "n2").unwrap();
    cluster.config.users.insert(ALICE.to_string(), "n1".to_owned().try_into().unwrap());
    cluster.start().unwrap();
    let [n1, n2] = ["n1", "n2"].map(|name| cluster.node(name));
    cluster.advance(LEASE / 2);
    register_user_job(&n1, ALICE, "j", "n2").unwrap();
    assert_eq!(n2.grant(&job).unwrap().expires(), cluster.now() + LEASE);
    assert_eq!(refusal(register_user_job(&n1, ALICE, "another", "n2")), NotPermitted);
}

#[test]
fn an_unknown_user_stops_only_the_rule_for_everyone() {
    let mut cluster = TestCluster::running();
    cluster.enrol("n1");
    for (name, is_for_everyone) in [("*", true), ("no-such-user", false)] {
        cluster.config.users.insert(name.into(), "n1".to_owned().try_into().unwrap());
        cluster.start().unwrap();
        register_user_job(&cluster.node("n1"), ALICE, "j", "n1").unwrap();
        assert_eq!(
            register_user_job(&cluster.node("n1"), BOB, &is_for_everyone.to_string(), "n1").is_ok(),
            is_for_everyone
        );
    }
}

#[test]
fn a_token_outlasts_the_old_tpms_enrolments_and_its_new_tpm_inherits_no_job() {
    let cluster = TestCluster::running();
    cluster.enrol("n1");
    let job = cluster.scheduler().start(7, ALICE, "n1").unwrap();
    let token = cluster.token("n1", true);
    cluster.apply("n1", SimulatedTpm::new("n1"), None).unwrap().grant(&job).unwrap();
    let replaced = cluster.apply("n1", SimulatedTpm::new("spare"), Some(&token)).unwrap();
    assert_eq!(refusal(replaced.grant(&job)), NodeRevoked);
}

#[test]
fn a_user_cannot_take_the_name_of_a_schedulers_job() {
    let cluster = TestCluster::running();
    let [n1, n2] = ["n1", "n2"].map(|name| cluster.enrol(name));
    let bobs = cluster.scheduler().start(7, BOB, "n2").unwrap();
    assert_ne!(register_user_job(&n1, ALICE, "7", "n2").unwrap(), bobs);
    assert_eq!(refusal(n1.grant(&bobs)), NotInGrant);
    assert_eq!(n2.grant(&bobs).unwrap().identity().uid, BOB);
}

#[test]
fn a_node_learns_of_and_gets_grants_for_its_own_jobs_only() {
    let cluster = TestCluster::running();
    let [n1, n2] = ["n1", "n2"].map(|name| cluster.enrol(name));
    let scheduler = cluster.scheduler();
    let jobs = [(7, "n1"), (8, "n2")].map(|(id, node)| scheduler.start(id, ALICE, node).unwrap());
    for (node, ours, theirs) in [(&n1, &jobs[0], &jobs[1]), (&n2, &jobs[1], &jobs[0])] {
        let received: Vec<_> =
            node.snapshot().unwrap().jobs.into_iter().map(|entry| entry.job).collect();
        assert_eq!(received, std::slice::from_ref(ours));
        assert_eq!(node.grant(ours).unwrap().identity().node, node.name);
        assert_eq!(refusal(node.grant(theirs)), NotInGrant);
    }
}

#[test]
fn no_grant_outlasts_its_jobs_lease() {
    let cluster = TestCluster::running();
    let (n1, began) = (cluster.enrol("n1"), cluster.now());
    let job = cluster.scheduler().start(7, ALICE, "n1").unwrap();
    cluster.advance(LEASE / 2);
    assert_eq!(n1.grant(&job).unwrap().expires(), began + LEASE);
    cluster.advance(LEASE);
    assert_eq!(n1.grant(&job).unwrap().expires(), began + LEASE);
    cluster.advance(GRACE);
    // Which it is depends on whether a sweep has come between.
    assert!([GrantExpired, JobEnded].contains(&refusal(n1.grant(&job))));
}

#[test]
fn an_identity_counts_only_while_the_authority_knows_it() {
    let cluster = TestCluster::running();
    let admin = cluster.admin();
    let unknown =
        IdentityClient::of(admin.address, &ClientIdentity::generate(cluster.roots()).unwrap());
    assert_eq!(refusal(unknown.call(AdminRequest::Nodes)), NotPermitted);
    assert_eq!(refusal(unknown.start(7, ALICE, "n1")), NotPermitted);

    let deputy = admin.add_identity("deputy", ClientRole::Admin).unwrap();
    let mut open = deputy.connect().unwrap();
    open.call(AdminRequest::Nodes).unwrap();
    admin.call(AdminRequest::RemoveIdentity("deputy".parse().unwrap())).unwrap();
    assert_eq!(refusal(open.call(AdminRequest::Nodes)), NotPermitted);
    assert_eq!(refusal(deputy.call(AdminRequest::Nodes)), NotPermitted);
}

#[test]
fn only_the_enrolled_tpm_speaks_for_a_node() {
    let cluster = TestCluster::running();
    let (n1, job) = (cluster.enrol("n1"), cluster.scheduler().start(7, ALICE, "n[1-2]").unwrap());
    let impostor =
        SimulatedNode::new(&cluster.admin(), n1.name.clone(), SimulatedTpm::new("another"));
    assert_eq!(refusal(impostor.grant(&job)), WrongTpm);
    assert_eq!(refusal(impostor.certificate()), WrongTpm);
    assert_eq!(refusal(cluster.node("n2").grant(&job)), NotAdmitted);
    assert_eq!(refusal(cluster.admin().call(NodeRequest::Certify)), NotPermitted);
    n1.grant(&job).unwrap();
    cluster.enrol("n2").grant(&job).unwrap();
}

#[test]
fn a_revoked_node_gets_nothing_more_even_on_an_open_connection() {
    let cluster = TestCluster::running();
    let [n1, n2] = ["n1", "n2"].map(|name| cluster.enrol(name));
    let job = cluster.scheduler().start(7, ALICE, "n[1-2]").unwrap();
    let (mut open, request) =
        (n1.connect().unwrap(), || NodeRequest::Grant(job.clone(), Evidence::None));
    open.call(request()).unwrap();

    cluster.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
    assert_eq!(refusal(open.call(request())), NodeRevoked);
    assert_eq!(refusal(n1.grant(&job)), NodeRevoked);
    assert_eq!(refusal(n1.certificate()), NodeRevoked);
    assert_eq!(refusal(n1.snapshot()), NodeRevoked);
    assert_eq!(refusal(cluster.apply("n1", SimulatedTpm::new("n1"), None)), NodeRevoked);
    n2.grant(&job).unwrap();
}

#[test]
fn neither_a_node_nor_the_scheduler_administers() {
    let mut cluster = TestCluster::running();
    let (n1, _n2, scheduler) = (cluster.enrol("n1"), cluster.enrol("n2"), cluster.scheduler());
    let requests = || {
        [
            AdminRequest::Jobs,
            AdminRequest::Tokens { nodes: "n3".into(), pin: true, replace: true, lifetime: LEASE },
            AdminRequest::Revoke("n2".into()),
            AdminRequest::RemoveIdentity("slurm".parse().unwrap()),
            AdminRequest::Rotate { now: true },
        ]
    };
    for (by_node, by_scheduler) in requests().into_iter().zip(requests()) {
        assert_eq!(refusal(n1.call(by_node)), NotPermitted);
        assert_eq!(refusal(scheduler.call(by_scheduler)), NotPermitted);
    }
    assert_eq!((cluster.overview().enrolled, cluster.state_of("n3")), (2, None));
    for request in requests() {
        cluster.admin().call(request).unwrap();
    }

    cluster.stop();
    let denials = records(&cluster).into_iter().filter(|entry| entry.event == Event::Deny);
    let count = |of_node: bool| -> u64 {
        let theirs = denials.clone().filter(|entry| entry.peer_node.is_some() == of_node);
        theirs.map(|entry| entry.count).sum()
    };
    assert_eq!([count(true), count(false)], [requests().len() as u64; 2]);
}

pub fn records(cluster: &TestCluster) -> Vec<Record> {
    let files =
        fs::read_dir(&cluster.config.authority.audit).unwrap().map(|entry| entry.unwrap().path());
    let text: String = files.map(|path| fs::read_to_string(path).unwrap()).collect();
    text.lines().filter_map(|line| Record::from_line(line.as_bytes())).collect()
}
