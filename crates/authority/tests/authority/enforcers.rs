//! What enforcers are told, and who may have a say in it.

use std::time::Duration;

use authkey_audit::Event;
use authkey_authority_client::{CallError, ask};
use authkey_cluster::wire::{
    AdminRequest, Binding, ClientRole, EnforcerInfo, EnforcerRequest, JobAttempt, JobComponent,
    NodeRequest, NodeState, Response, SchedulerRequest,
};
use authkey_proto::DenyReason::{NodeRevoked, NotPermitted};
use authkey_proto::JobId;
use authkey_proto::shared::{KeyRequest, KeyResponse, Member, SharedKey};
use authkey_simulator::{IdentityClient, SimulatedNode, SimulatedTpm};

use crate::contents::manage;
use crate::rights::{hold, records};
use crate::site::{ALICE, BOB, LEASE, Site, address, refusal};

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
pub fn guard(site: &Site, name: &str, host: &str) -> SimulatedNode {
    let token = site.token(name, true);
    site.admin().call(bind_request(name, "p", binding(host))).unwrap();
    site.apply(name, SimulatedTpm::new(name), Some(&token)).unwrap()
}

/// Each job that the enforcer's hosts may reach, with the last numbers of its addresses.
pub fn peer_access(enforcer: &SimulatedNode) -> Vec<String> {
    let request = EnforcerRequest::Fetch;
    let (orders, crews) =
        ask!(enforcer, request, Response::FilterPolicy(a, b, _) => (a, b)).unwrap();
    let jobs = orders.ports.values().flat_map(|duty| duty.peer_access.keys());
    let line = |job: &JobId| {
        let hosts = crews[job].iter().map(|ip| ip.to_string().replace("192.0.2.", " "));
        format!("{job}:{}", hosts.collect::<String>())
    };
    jobs.map(line).collect()
}

pub fn uses(node: &SimulatedNode, job: &JobId, key: SharedKey) {
    let since = node.snapshot().unwrap().jobs.iter().find(|it| it.job == *job).unwrap().since;
    node.call(NodeRequest::ReportKeyUse(job.clone(), since, key)).unwrap();
}

pub fn enforcers(site: &Site) -> Vec<EnforcerInfo> {
    ask!(site.admin(), AdminRequest::Enforcers, Response::Enforcers(it) => it).unwrap()
}

/// Tells of these jobs, each with its nodes or as finishing, and ends the rest.
fn survey(scheduler: &IdentityClient, jobs: &[(u32, u32, Option<&str>)]) {
    let part = |&(job, id, nodes): &(u32, u32, Option<&str>)| JobComponent {
        job,
        attempt: JobAttempt { id, run: 0 },
        uid: ALICE,
        nodes: nodes.map(Into::into),
    };
    let mut link = scheduler.connect().unwrap();
    link.call(SchedulerRequest::BeginReconcile).unwrap();
    link.call(SchedulerRequest::Reconcile(jobs.iter().map(part).collect())).unwrap();
}

fn create_key(node: &SimulatedNode) -> SharedKey {
    let KeyResponse::Created(key) = manage(node, KeyRequest::Create(2 * LEASE)) else { panic!() };
    key
}

#[test]
fn a_host_reaches_the_hosts_of_its_live_jobs() {
    let site = Site::running();
    let _nodes = ["n1", "n2", "n3", "n4"].map(|name| site.enrol(name));
    let (d1, scheduler) = (guard(&site, "d1", "n1"), site.scheduler());
    assert!(peer_access(&d1).is_empty());
    scheduler.start(7, ALICE, "n[1-3]").unwrap();
    scheduler.start(8, BOB, "n[2-4]").unwrap();
    assert_eq!(peer_access(&d1), ["7: 1 2 3"]);

    site.admin().call(AdminRequest::Revoke("n3".into())).unwrap();
    assert_eq!(peer_access(&d1), ["7: 1 2"]);
    site.advance(LEASE / 2);
    scheduler.start(9, BOB, "n[1,4]").unwrap();
    assert_eq!(peer_access(&d1), ["7: 1 2", "9: 1 4"]);
    site.advance(LEASE / 2);
    assert_eq!(peer_access(&d1), ["9: 1 4"]);
    site.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
    assert!(peer_access(&d1).is_empty());
}

#[test]
fn a_listener_hears_of_each_change_and_of_each_crew_once() {
    let site = Site::running();
    let [n1, _n2] = ["n1", "n2"].map(|name| site.enrol(name));
    let (d1, scheduler) = (guard(&site, "d1", "n1"), site.scheduler());
    let mut link = d1.connect().unwrap();
    let mut listen = || {
        let heard = ask!(link, EnforcerRequest::Watch, Response::FilterPolicy(a, b, _) => (a, b));
        heard.map(|(orders, crews)| {
            let ends = orders.ports.values().flat_map(|duty| duty.peer_access.values());
            (ends.map(|it| it.until).collect::<Vec<_>>(), crews.len())
        })
    };
    assert_eq!(listen().unwrap(), (vec![], 0));
    let end = site.now() + LEASE;
    scheduler.start(7, ALICE, "n[1-2]").unwrap();
    assert_eq!(listen().unwrap(), (vec![end], 1));
    let job = scheduler.start(8, ALICE, "n[1-2]").unwrap();
    assert_eq!(listen().unwrap(), (vec![end, end], 1));
    manage(&n1, KeyRequest::RevokeJob(job, LEASE));
    assert_eq!(listen().unwrap(), (vec![end], 0));
    survey(&scheduler, &[]);
    assert_eq!(listen().unwrap(), (vec![], 0));
    site.admin().call(AdminRequest::Revoke("d1".into())).unwrap();
    assert_eq!(refusal(listen()), NodeRevoked);
}

#[test]
fn a_shared_key_opens_paths_once_both_jobs_use_it() {
    let site = Site::running();
    let [n1, n2, n3] = ["n1", "n2", "n3"].map(|name| site.enrol(name));
    let ([d1, d2], scheduler) =
        ([guard(&site, "d1", "n1"), guard(&site, "d2", "n2")], site.scheduler());
    let ours = scheduler.start(1, ALICE, "n1").unwrap();
    let theirs = scheduler.start(2, BOB, "n2").unwrap();
    let unlisted = scheduler.start(3, BOB + 1, "n3").unwrap();
    let (key, brief) = (create_key(&n1), Duration::from_secs(60));
    manage(&n1, KeyRequest::Allow(key, Member::Job(ours.clone()), None));
    manage(&n1, KeyRequest::Allow(key, Member::Uid(BOB), Some(brief)));
    let both = || [peer_access(&d1), peer_access(&d2)].map(|all| all.join(", "));

    uses(&n1, &ours, key);
    uses(&n3, &unlisted, key);
    // No node speaks for a job that it is not in.
    let since = n2.snapshot().unwrap().jobs[0].since;
    n1.call(NodeRequest::ReportKeyUse(theirs.clone(), since, key)).unwrap();
    assert_eq!(both(), ["1: 1", "2: 2"]);
    uses(&n2, &theirs, key);
    assert_eq!(both(), ["1: 1, 2: 2"; 2]);

    site.advance(brief);
    assert_eq!(both(), ["1: 1", "2: 2"]);
    manage(&n1, KeyRequest::Allow(key, Member::Uid(BOB), None));
    assert_eq!(both(), ["1: 1, 2: 2"; 2]);
    manage(&n1, KeyRequest::Revoke(key, Some(Member::Job(theirs))));
    assert_eq!(both(), ["1: 1", "2: 2"]);
}

#[test]
fn a_use_counts_only_while_a_node_that_told_of_it_is_in_the_job() {
    let mut site = Site::running();
    let [n1, n2, _n3, n4] = ["n1", "n2", "n3", "n4"].map(|name| site.enrol(name));
    let (_d1, scheduler) = (guard(&site, "d1", "n1"), site.scheduler());
    let ours = scheduler.start(1, ALICE, "n1").unwrap();
    let theirs = scheduler.start(2, ALICE, "n[2-4]").unwrap();
    let key = create_key(&n1);
    manage(&n1, KeyRequest::Allow(key, Member::Uid(ALICE), None));
    for (node, job) in [(&n1, &ours), (&n2, &theirs), (&n4, &theirs)] {
        uses(node, job, key);
    }
    let told = records(&site).into_iter().filter(|it| it.event == Event::KeyUse);
    let told: Vec<_> = told.map(|it| (it.job.unwrap(), it.peer_node.unwrap(), it.key_id)).collect();
    assert_eq!(told, [(ours, "n1".into(), Some(key.id())), (theirs, "n2".into(), Some(key.id()))]);

    site.stop();
    site.start().unwrap();
    let (d1, scheduler) =
        (site.node("d1"), site.admin().add_identity("other", ClientRole::Scheduler).unwrap());
    survey(&scheduler, &[(1, 1, Some("n1")), (2, 2, Some("n[3-4]"))]);
    assert_eq!(peer_access(&d1), ["1: 1", "2: 3 4"]);
    site.admin().call(AdminRequest::Revoke("n4".into())).unwrap();
    assert_eq!(peer_access(&d1), ["1: 1"]);
}

#[test]
fn a_new_run_of_a_job_has_used_no_key() {
    let mut site = Site::running();
    let [n1, n2] = ["n1", "n2"].map(|name| site.enrol(name));
    let (d1, scheduler) = (guard(&site, "d1", "n1"), site.scheduler());
    let jobs = [(1, "n1"), (2, "n2")].map(|(job, on)| scheduler.start(job, ALICE, on).unwrap());
    let key = create_key(&n1);
    manage(&n1, KeyRequest::Allow(key, Member::Uid(ALICE), None));
    uses(&n1, &jobs[0], key);
    uses(&n2, &jobs[1], key);
    assert_eq!(peer_access(&d1), ["1: 1", "2: 2"]);
    survey(&scheduler, &[(1, 1, Some("n1"))]);
    site.advance(Duration::from_secs(1));
    scheduler.start(2, ALICE, "n2").unwrap();
    assert_eq!(peer_access(&d1), ["1: 1"]);
    site.stop();
    site.start().unwrap();
    assert_eq!(peer_access(&site.node("d1")), ["1: 1"]);
}

#[test]
fn a_host_that_stalls_its_epilog_keeps_the_job_for_ten_minutes_only() {
    let site = Site::running();
    let _nodes = ["n1", "n2"].map(|name| site.enrol(name));
    let (d1, scheduler) = (guard(&site, "d1", "n1"), site.scheduler());
    scheduler.start(7, ALICE, "n[1-2]").unwrap();
    survey(&scheduler, &[(7, 7, Some("n[1-2]")), (8, 8, Some("n1")), (8, 9, Some("n2"))]);
    for _minute in 0..10 {
        // One component of job 8 runs on.
        survey(&scheduler, &[(7, 7, None), (8, 8, Some("n1")), (8, 9, None)]);
        assert_eq!(peer_access(&d1), ["7: 1 2", "8: 1 2"]);
        site.advance(Duration::from_secs(60));
    }
    survey(&scheduler, &[(7, 7, None), (8, 8, Some("n1")), (8, 9, None)]);
    assert_eq!(peer_access(&d1), ["8: 1 2"]);
}

#[test]
fn a_users_own_job_loses_the_hosts_that_the_user_has_lost() {
    let mut site = Site::running();
    let [n1, _n2] = ["n1", "n2"].map(|name| site.enrol(name));
    let [d1, d2] = [guard(&site, "d1", "n1"), guard(&site, "d2", "n2")];
    hold(&n1, ALICE, "own", "n2").unwrap();
    assert_eq!([peer_access(&d1), peer_access(&d2)], [["u1000.own: 1 2"]; 2]);
    site.stop();
    site.config.users.insert(ALICE.to_string(), "n1".to_owned().try_into().unwrap());
    site.start().unwrap();
    let [d1, d2] = ["d1", "d2"].map(|name| site.node(name));
    assert_eq!((peer_access(&d1), peer_access(&d2)), (vec!["u1000.own: 1".into()], vec![]));
}

#[test]
fn a_host_has_no_say_in_its_enforcers_orders() {
    let site = Site::running();
    let [n1, _n2] = ["n1", "n2"].map(|name| site.enrol(name));
    let d1 = guard(&site, "d1", "n1");
    let rebind = || bind_request("d1", "q", binding("n2"));
    for caller in [&n1, &d1] {
        assert_eq!(refusal(caller.call(rebind())), NotPermitted);
    }
    assert_eq!(refusal(site.scheduler().call(rebind())), NotPermitted);
    assert_eq!(refusal(hold(&d1, ALICE, "own", "n[1-2]")), NotPermitted);
    assert_eq!(refusal(d1.certificate()), NotPermitted);
    n1.call(EnforcerRequest::ReportError(Some("lies".into()))).unwrap();
    assert_eq!(enforcers(&site)[0].last_error, None);

    hold(&n1, ALICE, "own", "n2").unwrap();
    assert!(peer_access(&n1).is_empty());
    assert_eq!(peer_access(&d1), ["u1000.own: 1 2"]);
    site.admin().call(rebind()).unwrap();
}

#[test]
fn an_address_that_is_bound_is_no_other_nodes() {
    let site = Site::running();
    let _nodes = ["n1", "n2", "n3"].map(|name| site.enrol(name));
    let d1 = guard(&site, "d1", "n1");
    site.scheduler().start(7, ALICE, "n[1-2]").unwrap();
    assert_eq!(peer_access(&d1), ["7: 1 2"]);
    // n2 named that address itself, and the administrator says that it is n3's.
    site.token("d3", true);
    let claim = Binding { addresses: [address("n2")].into(), ..binding("n3") };
    site.admin().call(bind_request("d3", "p", claim)).unwrap();
    assert_eq!(peer_access(&d1), ["7: 1"]);
}

#[test]
fn a_binding_that_would_confuse_two_machines_is_refused_whole() {
    let site = Site::running();
    let _nodes = ["n1", "n2"].map(|name| site.enrol(name));
    let _enforcers = (guard(&site, "d1", "n1"), site.token("d2", true));
    let (n1, n2) = (binding("n1"), binding("n2"));
    let attempt = |name: &str, binding: &Binding| {
        let entry = |name: &str, port: &str, it: &Binding| {
            (name.parse().unwrap(), port.parse().unwrap(), it.clone())
        };
        site.admin()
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
        assert_eq!(enforcers(&site).iter().map(|it| it.ports.len()).collect::<Vec<_>>(), [1]);
    }
    attempt("d2", &n2).unwrap();
    assert_eq!(enforcers(&site).iter().map(|it| it.ports.len()).collect::<Vec<_>>(), [2, 1]);
}

#[test]
fn a_host_is_not_forgotten_while_a_port_is_bound_to_it() {
    let site = Site::running();
    let (_n1, _d1, admin) = (site.enrol("n1"), guard(&site, "d1", "n1"), site.admin());
    admin.call(AdminRequest::Revoke("n1".into())).unwrap();
    let forget = || admin.call(AdminRequest::Forget("n1".into()));
    assert!(forget().unwrap_err().to_string().contains("enforcer unbind"));
    let unbind = || admin.call(AdminRequest::Unbind("d1".parse().unwrap(), "p".parse().unwrap()));
    unbind().unwrap();
    assert!(unbind().unwrap_err().to_string().contains("is not bound"));
    forget().unwrap();
    assert!(enforcers(&site).is_empty());
}

#[test]
fn an_enforcers_trouble_is_kept_short_and_plain() {
    let site = Site::running();
    let (_n1, d1) = (site.enrol("n1"), guard(&site, "d1", "n1"));
    d1.call(EnforcerRequest::ReportError(Some("a\n\x1b".repeat(1000)))).unwrap();
    let [EnforcerInfo { last_error: Some(last_error), state, .. }] = &enforcers(&site)[..] else {
        panic!("no trouble")
    };
    assert_eq!((last_error.len(), &last_error[..4], *state), (512, "a  a", NodeState::Offline));
    d1.call(EnforcerRequest::ReportError(None)).unwrap();
    assert_eq!(enforcers(&site)[0].last_error, None);
}
