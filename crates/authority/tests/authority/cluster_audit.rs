//! The cluster's audit: what nodes send, who may read it, and what an answer admits that it lacks.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use authkey_audit::{Event, Origin, Record};
use authkey_authority_client::{CallError, ask};
use authkey_cluster::config::{ConfigDuration, InRange};
use authkey_cluster::wire::{AdminRequest, AuditPage, AuditQuery, Gap, NodeRequest, Response};
use authkey_io::{frame, host};
use authkey_proto::DenyReason::NotPermitted;
use authkey_simulator::SimulatedTrail;

use crate::cluster::{ALICE, BOB, TestCluster, eventually, refusal};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

fn record(cluster: &TestCluster, event: Event, job: u32, uid: u32) -> Record {
    let origin = Origin { job: job.to_string().parse().ok(), uid, node: "n1".into() };
    Record::new(cluster.now(), event, &origin)
}

fn of_job(job: u32) -> AuditQuery {
    AuditQuery { jobs: vec![job.to_string().parse().unwrap()], ..AuditQuery::default() }
}

fn of_event(event: Event) -> AuditQuery {
    AuditQuery { events: vec![event], ..AuditQuery::default() }
}

/// Reads every page, and gives the records of `event` and the gaps.
fn read(
    mut query: AuditQuery,
    event: Event,
    ask: impl Fn(AuditQuery) -> Result<AuditPage, CallError>,
) -> (Vec<Record>, Vec<Gap>) {
    let (mut records, mut gaps) = (Vec::new(), Vec::new());
    loop {
        let page = ask(query.clone()).unwrap();
        let all = page.lines.lines().map(|line| Record::from_line(line.as_bytes()).unwrap());
        records.extend(all.filter(|record| record.event == event));
        gaps.extend(page.gaps);
        query.after = page.next;
        if page.next.is_none() {
            return (records, gaps);
        }
    }
}

fn as_admin(cluster: &TestCluster, query: AuditQuery, event: Event) -> (Vec<Record>, Vec<Gap>) {
    read(
        query,
        event,
        |query| ask!(cluster.admin(), AdminRequest::Audit(query), Response::AuditPage(page) => page),
    )
}

fn lacks(gaps: &[Gap], text: &str) -> bool {
    gaps.iter().any(|gap| matches!(gap, Gap::Missing(why) if why.contains(text)))
}

#[test]
fn each_record_is_stored_once_and_survives_a_restart() {
    let mut cluster = TestCluster::running();
    let (n1, mut trail) = (cluster.enrol("n1"), SimulatedTrail::default());
    // Each has a row of its own, so that there are several pages.
    let denial = |uid| Record { pid: Some(uid), ..record(&cluster, Event::Deny, 1, uid) };
    let batch = trail.batch(&Vec::from_iter((0..700).map(denial)));
    for _ in 0..2 {
        trail.stored =
            ask!(n1, NodeRequest::Upload(batch.clone()), Response::Stored(last) => last).unwrap();
        assert_eq!(trail.stored.as_ref().unwrap().seq, 700);
    }
    trail.send(&n1, &[denial(700)]).unwrap();
    cluster.start().unwrap();
    for query in [of_job(1), of_event(Event::Deny), AuditQuery::default()] {
        let mut pids = Vec::from_iter(
            as_admin(&cluster, query, Event::Deny).0.iter().flat_map(|record| record.pid),
        );
        pids.sort();
        assert_eq!(pids, Vec::from_iter(0..=700));
    }
}

#[test]
fn a_node_speaks_only_for_itself_and_not_as_an_administrator() {
    let cluster = TestCluster::running();
    let n2 = cluster.enrol("n2");
    let forged = [Event::Deny, Event::NodeRevoke].map(|event| record(&cluster, event, 1, ALICE));
    SimulatedTrail::default().send(&n2, &forged).unwrap();
    assert_eq!(as_admin(&cluster, of_job(1), Event::Deny).0[0].node, "n2");
    assert_eq!(as_admin(&cluster, AuditQuery::default(), Event::NodeRevoke).0, []);
    cluster.admin().call(AdminRequest::Revoke("n2".into())).unwrap();
    assert_eq!(as_admin(&cluster, of_event(Event::NodeRevoke), Event::NodeRevoke).0.len(), 1);
}

#[test]
fn a_user_sees_only_records_that_have_them_at_one_end() {
    let cluster = TestCluster::running();
    let (n1, n3) = (cluster.enrol("n1"), cluster.enrol("n3"));
    let with = |peer: Option<u32>, record| Record {
        peer_uid: peer,
        peer_job: peer.and("1".parse().ok()),
        ..record
    };
    let me = host::uid();
    let denials = [(1, ALICE, None), (2, BOB, None), (2, BOB, Some(ALICE)), (3, me, None)]
        .map(|(job, uid, peer)| with(peer, record(&cluster, Event::Deny, job, uid)));
    SimulatedTrail::default().send(&n1, &denials).unwrap();

    let ask_at = |node: &authkey_simulator::SimulatedNode, uid, query| ask!(node, NodeRequest::Audit(uid, query), Response::AuditPage(page) => page);
    let of_bob = AuditQuery { users: vec![BOB], ..AuditQuery::default() };
    for (query, count) in
        [(AuditQuery::default(), 2), (of_event(Event::Deny), 2), (of_bob, 2), (of_job(2), 1)]
    {
        let (seen, _) = read(query, Event::Deny, |query| ask_at(&n1, ALICE, query));
        assert!(
            seen.len() == count
                && seen.iter().all(|seen| seen.uid == ALICE || seen.peer_uid == Some(ALICE))
        );
    }
    assert_eq!(refusal(ask_at(&n3, BOB, of_job(2))), NotPermitted);
    cluster.scheduler().start(9, BOB, "n3").unwrap();
    assert_eq!(read(of_job(2), Event::Deny, |query| ask_at(&n3, BOB, query)).0.len(), 2);

    let (own, _) = read(AuditQuery::default(), Event::Deny, |query| {
        let stream = UnixStream::connect(&cluster.config.authority.socket).unwrap();
        frame::write(&stream, &query).unwrap();
        let Response::AuditPage(page) = frame::read(&stream, frame::MAX_LEN).unwrap() else {
            panic!()
        };
        Ok(page)
    });
    assert!(own.contains(&denials[3]) && !own.contains(&denials[1]), "{own:?}");
    assert!(own.iter().all(|seen| seen.job.is_some() || seen.peer_job.is_some()), "{own:?}");
}

#[test]
fn a_jobs_answer_is_complete_once_each_node_has_sent_its_end() {
    let cluster = TestCluster::running();
    let (nodes, scheduler) = (["n1", "n2"].map(|name| cluster.enrol(name)), cluster.scheduler());
    let gaps = |job| as_admin(&cluster, of_job(job), Event::Traffic).1;
    assert!(lacks(&gaps(1), "no job 1"));
    let job = scheduler.start(1, ALICE, "n[1-2]").unwrap();
    assert!(gaps(1).contains(&Gap::Running(job.clone())) && lacks(&gaps(1), "n1, n2"));

    scheduler.reconcile(Vec::new(), vec![1]).unwrap();
    eventually(|| !gaps(1).contains(&Gap::Running(job.clone())));
    let mut trails = [(); 2].map(|()| SimulatedTrail::default());
    for _ in 0..2 {
        trails[0].send(&nodes[0], &[record(&cluster, Event::JobEnd, 1, ALICE)]).unwrap();
        assert!(lacks(&gaps(1), "from n2"));
    }
    trails[1].send(&nodes[1], &[record(&cluster, Event::JobEnd, 1, ALICE)]).unwrap();
    assert_eq!(gaps(1), []);

    // This node's trail has rotated some records out before it could send them.
    cluster.advance(Duration::from_secs(5));
    scheduler.start(2, ALICE, "n1").unwrap();
    trails[0].seq += 10;
    trails[0].send(&nodes[0], &[record(&cluster, Event::JobEnd, 2, ALICE)]).unwrap();
    assert!(lacks(&gaps(2), "n1 lost records") && gaps(1).is_empty());
}

#[test]
fn old_records_go_and_a_query_that_reaches_back_says_so() {
    let mut cluster = TestCluster::stopped();
    cluster.config.authority.audit_retention = ConfigDuration(2 * DAY);
    cluster.start().unwrap();
    let (n1, mut trail, began) = (cluster.enrol("n1"), SimulatedTrail::default(), cluster.now());
    for job in [1, 2] {
        trail.send(&n1, &[record(&cluster, Event::Deny, job, ALICE)]).unwrap();
        cluster.advance(DAY + DAY / 4);
    }
    cluster.start().unwrap();
    let since = |since| {
        as_admin(&cluster, AuditQuery { since: Some(since), ..of_event(Event::Deny) }, Event::Deny)
    };
    eventually(|| since(began).0.len() == 1);
    assert!(
        lacks(&since(began).1, "are not kept") && !lacks(&since(began + DAY).1, "are not kept")
    );
    assert!(lacks(&since(began + DAY).1, "yet to come from n1"), "its agent is not connected");
}

#[test]
fn the_store_keeps_to_its_size_and_a_node_to_its_share() {
    let mut cluster = TestCluster::stopped();
    cluster.config.authority.audit_size_mib = InRange(1);
    cluster.start().unwrap();
    let (n1, n2, mut trail) = (cluster.enrol("n1"), cluster.enrol("n2"), SimulatedTrail::default());
    let flood = |round: u32| {
        cluster.advance(Duration::from_secs(1));
        let noise = |_| hex::encode(host::random::<500>().unwrap());
        let denial = |detail| record(&cluster, Event::Deny, round, ALICE).detailed(detail);
        trail.send(&n1, &Vec::from_iter((0..400).map(noise).map(denial))).is_ok()
    };
    let accepted = (0..20).map(flood).take_while(|is_stored| *is_stored).count() as u32;
    assert!((5..15).contains(&accepted), "{accepted}");
    SimulatedTrail::default().send(&n2, &[record(&cluster, Event::Deny, 99, BOB)]).unwrap();

    cluster.start().unwrap();
    let count = |job| as_admin(&cluster, of_job(job), Event::Deny).0.len();
    eventually(|| count(accepted - 4) == 0);
    assert_eq!([count(0), count(accepted - 1), count(99)], [0, 400, 1]);
}

#[test]
fn records_that_are_sent_again_take_no_more_space() {
    let mut cluster = TestCluster::stopped();
    cluster.config.authority.audit_size_mib = InRange(1);
    cluster.start().unwrap();
    let (n1, mut trail) = (cluster.enrol("n1"), SimulatedTrail::default());
    let denial = |uid| record(&cluster, Event::Deny, 1, uid);
    let mut batch = trail.batch(&Vec::from_iter((0..500).map(denial)));
    for _ in 0..8 {
        let upload = NodeRequest::Upload(batch.clone());
        batch.after = ask!(n1, upload, Response::Stored(last) => last).unwrap();
    }
    // What is beyond the size goes together with this one, which is too old.
    let old = record(&cluster, Event::Deny, 2, BOB).at(cluster.now() - 100 * DAY);
    SimulatedTrail::default().send(&cluster.enrol("n2"), &[old]).unwrap();
    cluster.start().unwrap();
    eventually(|| as_admin(&cluster, of_job(2), Event::Deny).0.is_empty());
    assert_eq!(as_admin(&cluster, of_job(1), Event::Deny).0.len(), 500);
}
