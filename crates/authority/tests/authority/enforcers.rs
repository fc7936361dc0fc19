//! What enforcers are told, and who may have a say in it.

use std::time::Duration;

use authkey_audit::Event;
use authkey_authority_client::{CallError, ask};
use authkey_cluster::wire::{
    AdminRequest, Binding, ClientRole, EnforcerInfo, EnforcerRequest, JobAttempt, JobComponent,
    JobState, NodeRequest, NodeState, Response, Revision,
};
use authkey_proto::DenyReason::{NodeRevoked, NotPermitted, PcrMismatch};
use authkey_proto::JobId;
use authkey_proto::shared::{KeyRequest, KeyResponse, Member, SharedKey};
use authkey_simulator::{IdentityClient, SimulatedNode, SimulatedTpm};

use crate::cluster::{ALICE, BOB, GRACE, LEASE, TestCluster, address, refusal};
use crate::contents::{manage, record_boot};
use crate::rights::{records, register_user_job};

/// `host` with the address and the MAC that its last digit gives.
pub fn binding(host: &str) -> Binding {
    let mac = format!("02:00:00:00:00:0{}", &host[host.len() - 1..]).parse().unwrap();
    let (macs, addresses) = ([mac].into(), [address(host)].into());
    Binding { host: host.parse().unwrap(), macs, addresses, vlans: [].into() }
}

pub fn bind_request(enforcer: &str, port: &str, binding: Binding) -> AdminRequest {
    AdminRequest::Bind(vec![(enforcer.parse().unwrap(), port.parse().unwrap(), binding)])
}

/// Enrols an enforcer whose port `p` leads to `host`.
pub fn enrol_enforcer(cluster: &TestCluster, name: &str, host: &str) -> SimulatedNode {
    let token = cluster.token(name, true);
    cluster.admin().call(bind_request(name, "p", binding(host))).unwrap();
    cluster.apply(name, SimulatedTpm::new(name), Some(&token)).unwrap()
}

/// Each job that the enforcer's hosts may reach, with the last numbers of its addresses.
pub fn peer_access(enforcer: &SimulatedNode) -> Vec<String> {
    let request = EnforcerRequest::Fetch;
    let (policy, addresses) =
        ask!(enforcer, request, Response::FilterPolicy(a, b, ..) => (a, b)).unwrap();
    let jobs = policy.ports.values().flat_map(|port| port.peer_access.keys());
    let line = |job: &JobId| {
        let hosts = addresses[job].iter().map(|ip| ip.to_string().replace("192.0.2.", " "));
        format!("{job}:{}", hosts.collect::<String>())
    };
    jobs.map(line).collect()
}

pub fn report_key_use(node: &SimulatedNode, job: &JobId, key: SharedKey) {
    let since = node.snapshot().unwrap().jobs.iter().find(|entry| entry.job == *job).unwrap().since;
    node.call(NodeRequest::ReportKeyUse(job.clone(), since, key)).unwrap();
}

pub fn enforcers(cluster: &TestCluster) -> Vec<EnforcerInfo> {
    ask!(cluster.admin(), AdminRequest::Enforcers, Response::Enforcers(enforcers) => enforcers)
        .unwrap()
}

/// Tells of these jobs, each with its nodes or as finishing, and that there are no others.
fn reconcile(scheduler: &IdentityClient, jobs: &[(u32, u32, Option<&str>)]) {
    let component = |&(job, id, nodes): &(u32, u32, Option<&str>)| JobComponent {
        attempt: JobAttempt { id, run: 0 },
        state: nodes.map_or(JobState::Finishing, |nodes| JobState::Running(nodes.into())),
        ..IdentityClient::running(job, ALICE, "")
    };
    let others = (1..10).filter(|number| jobs.iter().all(|(_, id, _)| id != number));
    scheduler.reconcile(jobs.iter().map(component).collect(), others.collect()).unwrap();
}

pub fn create_key(node: &SimulatedNode) -> SharedKey {
    let KeyResponse::Created(key) = manage(node, KeyRequest::Create(2 * LEASE)) else { panic!() };
    key
}

#[test]
fn a_host_reaches_the_hosts_of_its_live_jobs() {
    let cluster = TestCluster::running();
    let _nodes = ["n1", "n2", "n3", "n4"].map(|name| cluster.enrol(name));
    let (d1, scheduler) = (enrol_enforcer(&cluster, "d1", "n1"), cluster.scheduler());
    assert!(peer_access(&d1).is_empty());
    scheduler.start(7, ALICE, "n[1-3]").unwrap();
    scheduler.start(8, BOB, "n[2-4]").unwrap();
    assert_eq!(peer_access(&d1), ["7: 1 2 3"]);

    cluster.admin().call(AdminRequest::Revoke("n3".into())).unwrap();
    assert_eq!(peer_access(&d1), ["7: 1 2"]);
    cluster.advance(LEASE / 2);
    scheduler.start(9, BOB, "n[1,4]").unwrap();
    assert_eq!(peer_access(&d1), ["7: 1 2", "9: 1 4"]);
    cluster.advance(LEASE / 2);
    assert_eq!(peer_access(&d1), ["7: 1 2", "9: 1 4"]);
    cluster.advance(GRACE);
    assert_eq!(peer_access(&d1), ["9: 1 4"]);
    cluster.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
    assert!(peer_access(&d1).is_empty());
}

#[test]
fn a_watcher_gets_each_change_and_each_jobs_addresses_once() {
    let cluster = TestCluster::running();
    let [n1, _n2] = ["n1", "n2"].map(|name| cluster.enrol(name));
    let (d1, scheduler) = (enrol_enforcer(&cluster, "d1", "n1"), cluster.scheduler());
    let mut connection = d1.connect().unwrap();
    let mut watch = || {
        let received = ask!(connection, EnforcerRequest::Watch(Revision::default()), Response::FilterPolicy(a, b, ..) => (a, b));
        received.map(|(policy, addresses)| {
            let ends = policy.ports.values().flat_map(|port| port.peer_access.values());
            (ends.map(|entry| entry.until).collect::<Vec<_>>(), addresses.len())
        })
    };
    assert_eq!(watch().unwrap(), (vec![], 0));
    let end = cluster.now() + LEASE + GRACE;
    scheduler.start(7, ALICE, "n[1-2]").unwrap();
    assert_eq!(watch().unwrap(), (vec![end], 1));
    let job = scheduler.start(8, ALICE, "n[1-2]").unwrap();
    assert_eq!(watch().unwrap(), (vec![end, end], 1));
    manage(&n1, KeyRequest::RevokeJob(job, LEASE));
    assert_eq!(watch().unwrap(), (vec![end], 0));
    reconcile(&scheduler, &[]);
    assert_eq!(watch().unwrap(), (vec![], 0));
    cluster.admin().call(AdminRequest::Revoke("d1".into())).unwrap();
    assert_eq!(refusal(watch()), NodeRevoked);
}

#[test]
fn a_shared_key_opens_paths_once_both_jobs_use_it() {
    let cluster = TestCluster::running();
    let [n1, n2, n3] = ["n1", "n2", "n3"].map(|name| cluster.enrol(name));
    let ([d1, d2], scheduler) = (
        [enrol_enforcer(&cluster, "d1", "n1"), enrol_enforcer(&cluster, "d2", "n2")],
        cluster.scheduler(),
    );
    let ours = scheduler.start(1, ALICE, "n1").unwrap();
    let theirs = scheduler.start(2, BOB, "n2").unwrap();
    let unlisted = scheduler.start(3, BOB + 1, "n3").unwrap();
    let (key, brief) = (create_key(&n1), Duration::from_secs(60));
    manage(&n1, KeyRequest::Allow(key, Member::Job(ours.clone()), None));
    manage(&n1, KeyRequest::Allow(key, Member::Uid(BOB), Some(brief)));
    let both = || [peer_access(&d1), peer_access(&d2)].map(|all| all.join(", "));

    report_key_use(&n1, &ours, key);
    report_key_use(&n3, &unlisted, key);
    // No node speaks for a job that it is not in.
    let since = n2.snapshot().unwrap().jobs[0].since;
    n1.call(NodeRequest::ReportKeyUse(theirs.clone(), since, key)).unwrap();
    assert_eq!(both(), ["1: 1", "2: 2"]);
    report_key_use(&n2, &theirs, key);
    assert_eq!(both(), ["1: 1, 2: 2"; 2]);

    cluster.advance(brief);
    assert_eq!(both(), ["1: 1", "2: 2"]);
    manage(&n1, KeyRequest::Allow(key, Member::Uid(BOB), None));
    assert_eq!(both(), ["1: 1, 2: 2"; 2]);

    // Paths between jobs get no grace.
    cluster.advance(LEASE - brief);
    assert_eq!(both(), ["1: 1", "2: 2"]);
    let running = [(1, ALICE, "n1"), (2, BOB, "n2")]
        .map(|(job, uid, on)| IdentityClient::running(job, uid, on));
    scheduler.reconcile(running.into(), Vec::new()).unwrap();
    assert_eq!(both(), ["1: 1, 2: 2"; 2]);
    manage(&n1, KeyRequest::Revoke(key, Some(Member::Job(theirs))));
    assert_eq!(both(), ["1: 1", "2: 2"]);
}

#[test]
fn a_use_counts_only_while_a_node_that_reported_it_is_in_the_job() {
    let mut cluster = TestCluster::running();
    let [n1, n2, _n3, n4] = ["n1", "n2", "n3", "n4"].map(|name| cluster.enrol(name));
    let (_d1, scheduler) = (enrol_enforcer(&cluster, "d1", "n1"), cluster.scheduler());
    let ours = scheduler.start(1, ALICE, "n1").unwrap();
    let theirs = scheduler.start(2, ALICE, "n[2-4]").unwrap();
    let key = create_key(&n1);
    manage(&n1, KeyRequest::Allow(key, Member::Uid(ALICE), None));
    for (node, job) in [(&n1, &ours), (&n2, &theirs), (&n4, &theirs)] {
        report_key_use(node, job, key);
    }
    let reports = records(&cluster).into_iter().filter(|entry| entry.event == Event::KeyUse);
    let reports: Vec<_> =
        reports.map(|entry| (entry.job.unwrap(), entry.peer_node.unwrap(), entry.key_id)).collect();
    assert_eq!(
        reports,
        [(ours, "n1".into(), Some(key.id())), (theirs, "n2".into(), Some(key.id()))]
    );

    cluster.stop();
    cluster.start().unwrap();
    let (d1, scheduler) =
        (cluster.node("d1"), cluster.admin().add_identity("other", ClientRole::Scheduler).unwrap());
    reconcile(&scheduler, &[(1, 1, Some("n1")), (2, 2, Some("n[3-4]"))]);
    assert_eq!(peer_access(&d1), ["1: 1", "2: 3 4"]);
    cluster.admin().call(AdminRequest::Revoke("n4".into())).unwrap();
    assert_eq!(peer_access(&d1), ["1: 1"]);
}

#[test]
fn a_new_run_of_a_job_has_used_no_key() {
    let mut cluster = TestCluster::running();
    let [n1, n2] = ["n1", "n2"].map(|name| cluster.enrol(name));
    let (d1, scheduler) = (enrol_enforcer(&cluster, "d1", "n1"), cluster.scheduler());
    let jobs = [(1, "n1"), (2, "n2")].map(|(job, on)| scheduler.start(job, ALICE, on).unwrap());
    let key = create_key(&n1);
    manage(&n1, KeyRequest::Allow(key, Member::Uid(ALICE), None));
    report_key_use(&n1, &jobs[0], key);
    report_key_use(&n2, &jobs[1], key);
    assert_eq!(peer_access(&d1), ["1: 1", "2: 2"]);
    reconcile(&scheduler, &[(1, 1, Some("n1"))]);
    cluster.advance(Duration::from_secs(1));
    scheduler.start(2, ALICE, "n2").unwrap();
    assert_eq!(peer_access(&d1), ["1: 1"]);
    cluster.stop();
    cluster.start().unwrap();
    assert_eq!(peer_access(&cluster.node("d1")), ["1: 1"]);
}

#[test]
fn a_host_that_stalls_its_epilog_keeps_the_job_for_ten_minutes_only() {
    let cluster = TestCluster::running();
    let _nodes = ["n1", "n2"].map(|name| cluster.enrol(name));
    let (d1, scheduler) = (enrol_enforcer(&cluster, "d1", "n1"), cluster.scheduler());
    scheduler.start(7, ALICE, "n[1-2]").unwrap();
    reconcile(&scheduler, &[(7, 7, Some("n[1-2]")), (8, 8, Some("n1")), (8, 9, Some("n2"))]);
    for _minute in 0..10 {
        // One component of job 8 runs on.
        reconcile(&scheduler, &[(7, 7, None), (8, 8, Some("n1")), (8, 9, None)]);
        assert_eq!(peer_access(&d1), ["7: 1 2", "8: 1 2"]);
        cluster.advance(Duration::from_secs(60));
    }
    reconcile(&scheduler, &[(7, 7, None), (8, 8, Some("n1")), (8, 9, None)]);
    assert_eq!(peer_access(&d1), ["8: 1 2"]);
}

#[test]
fn a_users_own_job_keeps_its_paths_through_an_edit_of_the_configuration() {
    let mut cluster = TestCluster::running();
    let [n1, _n2] = ["n1", "n2"].map(|name| cluster.enrol(name));
    let [d1, d2] = [enrol_enforcer(&cluster, "d1", "n1"), enrol_enforcer(&cluster, "d2", "n2")];
    register_user_job(&n1, ALICE, "own", "n2").unwrap();
    assert_eq!([peer_access(&d1), peer_access(&d2)], [["u1000.own: 1 2"]; 2]);
    cluster.stop();
    cluster.config.users.insert(ALICE.to_string(), "n1".to_owned().try_into().unwrap());
    cluster.start().unwrap();
    let [d1, d2] = ["d1", "d2"].map(|name| cluster.node(name));
    assert_eq!([peer_access(&d1), peer_access(&d2)], [["u1000.own: 1 2"]; 2]);
}

#[test]
fn a_host_has_no_say_in_its_enforcers_policy() {
    let cluster = TestCluster::running();
    let [n1, _n2] = ["n1", "n2"].map(|name| cluster.enrol(name));
    let d1 = enrol_enforcer(&cluster, "d1", "n1");
    let rebind = || bind_request("d1", "q", binding("n2"));
    for caller in [&n1, &d1] {
        assert_eq!(refusal(caller.call(rebind())), NotPermitted);
    }
    assert_eq!(refusal(cluster.scheduler().call(rebind())), NotPermitted);
    assert_eq!(refusal(register_user_job(&d1, ALICE, "own", "n[1-2]")), NotPermitted);
    assert_eq!(refusal(d1.certificate()), NotPermitted);
    n1.call(EnforcerRequest::ReportError(Some("lies".into()))).unwrap();
    assert_eq!(enforcers(&cluster)[0].last_error, None);

    register_user_job(&n1, ALICE, "own", "n2").unwrap();
    assert!(peer_access(&n1).is_empty());
    assert_eq!(peer_access(&d1), ["u1000.own: 1 2"]);
    cluster.admin().call(rebind()).unwrap();
}

#[test]
fn an_address_that_is_bound_is_no_other_nodes() {
    let cluster = TestCluster::running();
    let _nodes = ["n1", "n2", "n3"].map(|name| cluster.enrol(name));
    let d1 = enrol_enforcer(&cluster, "d1", "n1");
    cluster.scheduler().start(7, ALICE, "n[1-2]").unwrap();
    assert_eq!(peer_access(&d1), ["7: 1 2"]);
    // n2 named that address itself, and the administrator says that it is n3's.
    cluster.token("d3", true);
    let claim = Binding { addresses: [address("n2")].into(), ..binding("n3") };
    cluster.admin().call(bind_request("d3", "p", claim)).unwrap();
    assert_eq!(peer_access(&d1), ["7: 1"]);
}

#[test]
fn a_binding_that_would_confuse_two_machines_is_refused_whole() {
    let cluster = TestCluster::running();
    let _nodes = ["n1", "n2"].map(|name| cluster.enrol(name));
    let _enforcers = (enrol_enforcer(&cluster, "d1", "n1"), cluster.token("d2", true));
    let (n1, n2) = (binding("n1"), binding("n2"));
    let attempt = |name: &str, binding: &Binding| {
        let entry = |name: &str, port: &str, entry: &Binding| {
            (name.parse().unwrap(), port.parse().unwrap(), entry.clone())
        };
        cluster
            .admin()
            .call(AdminRequest::Bind(vec![entry("d1", "q", &n1), entry(name, "p", binding)]))
    };
    for (name, binding, fault) in [
        ("d2", Binding { macs: n1.macs.clone(), ..n2.clone() }, "can't be both"),
        ("d2", Binding { addresses: n1.addresses.clone(), ..n2.clone() }, "can't be both"),
        ("d2", Binding { macs: [].into(), ..n2.clone() }, "needs a MAC"),
        ("d2", Binding { addresses: [[224, 0, 0, 1].into()].into(), ..n2.clone() }, "unicast"),
        ("d2", binding("n9"), "the host n9 is unknown"),
        ("d9", n2.clone(), "d9 is unknown"),
        ("n2", n1.clone(), "n2 is a host"),
        ("d2", Binding { host: "d1".parse().unwrap(), ..n2.clone() }, "d1 is an enforcer"),
    ] {
        let Err(CallError::Failed(why)) = attempt(name, &binding) else { panic!("{fault}") };
        assert!(why.contains(fault), "{why}");
        assert_eq!(
            enforcers(&cluster).iter().map(|entry| entry.ports.len()).collect::<Vec<_>>(),
            [1]
        );
    }
    attempt("d2", &n2).unwrap();
    assert_eq!(
        enforcers(&cluster).iter().map(|entry| entry.ports.len()).collect::<Vec<_>>(),
        [2, 1]
    );
}

#[test]
fn an_address_is_free_once_no_port_has_it() {
    let cluster = TestCluster::running();
    let _nodes = ["n1", "n2"].map(|name| cluster.enrol(name));
    let _enforcers = ["d1", "d2"].map(|name| enrol_enforcer(&cluster, name, "n1"));
    let admin = cluster.admin();
    let moved = Binding { host: "n2".parse().unwrap(), ..binding("n1") };
    let rebind = || admin.call(bind_request("d1", "p", moved.clone()));
    assert!(rebind().unwrap_err().to_string().contains("both n1's and n2's"));
    admin.call(AdminRequest::Unbind("d2".parse().unwrap(), "p".parse().unwrap())).unwrap();
    rebind().unwrap();
}

#[test]
fn a_host_is_not_forgotten_while_a_port_is_bound_to_it() {
    let cluster = TestCluster::running();
    let (_n1, _d1, admin) =
        (cluster.enrol("n1"), enrol_enforcer(&cluster, "d1", "n1"), cluster.admin());
    admin.call(AdminRequest::Revoke("n1".into())).unwrap();
    let forget = || admin.call(AdminRequest::Forget("n1".into()));
    assert!(forget().unwrap_err().to_string().contains("enforcer unbind"));
    let unbind = || admin.call(AdminRequest::Unbind("d1".parse().unwrap(), "p".parse().unwrap()));
    unbind().unwrap();
    assert!(matches!(unbind(), Ok(Response::NoChange)));
    forget().unwrap();
    assert!(enforcers(&cluster).is_empty());
}

#[test]
fn an_enforcers_error_is_kept_short_and_plain() {
    let cluster = TestCluster::running();
    let (_n1, d1) = (cluster.enrol("n1"), enrol_enforcer(&cluster, "d1", "n1"));
    d1.call(EnforcerRequest::ReportError(Some("a\n\x1b".repeat(1000)))).unwrap();
    let [EnforcerInfo { last_error: Some(last_error), state, .. }] = &enforcers(&cluster)[..]
    else {
        panic!("no error")
    };
    assert_eq!((last_error.len(), &last_error[..4], *state), (512, "a  a", NodeState::Offline));
    d1.call(EnforcerRequest::ReportError(None)).unwrap();
    assert_eq!(enforcers(&cluster)[0].last_error, None);
}

#[test]
fn under_a_boot_policy_a_host_has_paths_only_after_a_good_quote() {
    let cluster = TestCluster::running();
    let [n1, n2] = ["n1", "n2"].map(|name| cluster.enrol(name));
    let (d1, d2) = (enrol_enforcer(&cluster, "d1", "n1"), enrol_enforcer(&cluster, "d2", "n2"));
    let (scheduler, second) = (cluster.scheduler(), Duration::from_secs(1));
    let earlier = scheduler.start(7, ALICE, "n[1-2]").unwrap();
    cluster.advance(second);
    record_boot(&cluster, &n1);
    assert_eq!(peer_access(&d1), ["7: 1 2"], "a running job is not disturbed");

    for (number, before) in [(8, 1), (9, 2)] {
        cluster.advance(second);
        let job = scheduler.start(number, ALICE, "n[1-2]").unwrap();
        assert_eq!(peer_access(&d1).len(), before, "an earlier quote says nothing of this job");
        n1.grant(&job).unwrap();
        assert_eq!(peer_access(&d1).len(), before + 1);
    }

    n2.grant(&earlier).unwrap();
    let mut rebooted = cluster.node("n2");
    rebooted.tpm.pcr = [9; 32];
    assert_eq!(refusal(rebooted.grant(&earlier)), PcrMismatch);
    assert_eq!((peer_access(&d1)[0].as_str(), peer_access(&d2).len()), ("7: 1", 0));
    cluster.node("n2").grant(&earlier).unwrap();
    assert_eq!((peer_access(&d1)[0].as_str(), peer_access(&d2).len()), ("7: 1 2", 3));
}

#[test]
fn beside_enforcers_a_new_node_gets_only_an_address_that_is_bound_to_it() {
    let cluster = TestCluster::running();
    let addresses = |name: &str| {
        let node = cluster.enrol(name);
        Vec::from_iter(
            node.certificate().unwrap().addresses().iter().copied().filter(|ip| !ip.is_loopback()),
        )
    };
    assert_eq!(addresses("n1"), [address("n1")]);
    cluster.token("n2", true);
    enrol_enforcer(&cluster, "d2", "n2");
    assert_eq!((addresses("n2"), addresses("n3").len()), (vec![address("n2")], 0));
}

#[test]
fn a_node_with_ipsec_is_told_of_the_nodes_that_share_a_job_or_a_used_key() {
    let cluster = TestCluster::running();
    let [n1, n2, n3] = ["n1", "n2", "n3"].map(|name| cluster.enrol(name));
    let peers = |request| {
        let update = ask!(n1, request, Response::NodeUpdate(update, _) => update).unwrap();
        Vec::from_iter(
            update.peers.values().flat_map(|job| &job.nodes).map(|node| node.key.clone()),
        )
    };
    let watch = || peers(NodeRequest::WatchWithPeers(Revision::default()));
    let keys = |nodes: &[&SimulatedNode]| Vec::from_iter(nodes.iter().map(|node| node.key.clone()));
    let scheduler = cluster.scheduler();
    let jobs = [(7, "n[1-2]"), (8, "n3")]
        .map(|(number, nodes)| scheduler.start(number, ALICE, nodes).unwrap());
    let key = create_key(&n1);
    manage(&n1, KeyRequest::Allow(key, Member::Uid(ALICE), None));
    report_key_use(&n1, &jobs[0], key);
    assert_eq!(
        (watch(), peers(NodeRequest::Watch(Revision::default()))),
        (keys(&[&n1, &n2]), vec![])
    );
    report_key_use(&n3, &jobs[1], key);
    cluster.admin().call(AdminRequest::Revoke("n2".into())).unwrap();
    assert_eq!(watch(), keys(&[&n1, &n3]));
}

#[test]
fn under_a_boot_policy_a_node_that_gives_no_quote_is_no_ipsec_peer() {
    let cluster = TestCluster::running();
    let [n1, n2] = ["n1", "n2"].map(|name| cluster.enrol(name));
    record_boot(&cluster, &n1);
    let scheduler = cluster.scheduler();
    for number in [7, 8] {
        cluster.advance(Duration::from_secs(1));
        let job = scheduler.start(number, ALICE, "n[1-2]").unwrap();
        let booted = || {
            let request = NodeRequest::WatchWithPeers(Revision::default());
            let update = ask!(n1, request, Response::NodeUpdate(update, _) => update).unwrap();
            Vec::from_iter(update.peers[&job].nodes.iter().map(|node| node.has_booted))
        };
        n1.grant(&job).unwrap();
        assert_eq!(booted(), [true, false]);
        n2.grant(&job).unwrap();
        assert_eq!(booted(), [true, true]);
    }
}
