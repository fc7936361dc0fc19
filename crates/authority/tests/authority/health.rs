//! What the authority shows of its nodes' health.

use authkey_authority_client::ask;
use authkey_cluster::wire::{AdminRequest, NodeHealth, NodeInfo, NodeRequest, Response, Revision};
use authkey_simulator::SimulatedNode;

use crate::cluster::{TestCluster, eventually};

/// Gives whether the node is told that its clock is wrong.
fn report(node: &SimulatedNode, skew: i64, problem: Option<&str>) -> bool {
    let health = NodeHealth { version: "9.9".into(), skew, problem: problem.map(Into::into) };
    ask!(node, NodeRequest::ReportHealth(health), Response::ClockIsWrong(is_wrong) => is_wrong)
        .unwrap()
}

fn first(cluster: &TestCluster) -> NodeInfo {
    ask!(cluster.admin(), AdminRequest::Nodes, Response::Nodes(mut all) => all.remove(0)).unwrap()
}

#[test]
fn a_nodes_last_report_is_shown_even_after_it_has_gone() {
    let mut cluster = TestCluster::running();
    let n1 = cluster.enrol("n1");
    let mut watch = n1.connect().unwrap();
    watch.call(NodeRequest::Watch(Revision::default())).unwrap();
    report(&n1, 5, Some("no TPM\n\x1b[2J"));
    let problem = first(&cluster).problem.unwrap();
    assert!(problem.starts_with("no TPM") && !problem.contains(char::is_control), "{problem:?}");
    report(&n1, 7, None);
    assert_eq!(first(&cluster).problem, None);

    drop(watch);
    eventually(|| first(&cluster).problem.is_some_and(|why| why.contains("not connected")));
    cluster.start().unwrap();
    let NodeInfo { version, skew, last_contact, .. } = first(&cluster);
    assert_eq!(
        (version.as_deref(), skew, last_contact),
        (Some("9.9"), Some(7), Some(cluster.now()))
    );
}

#[test]
fn a_clock_that_most_nodes_share_is_not_their_fault() {
    let cluster = TestCluster::running();
    let nodes = ["n1", "n2", "n3"].map(|name| cluster.enrol(name));
    let report_all = |skews: [i64; 3]| [0, 1, 2].map(|at| report(&nodes[at], skews[at], None));
    assert_eq!(report_all([0, 30_000, -90_000]), [false, false, true]);
    report_all([90_000; 3]);
    assert_eq!(report_all([90_000; 3]), [false; 3]);
    assert_eq!(report_all([90_000, 90_000, i64::MIN]), [false, false, true]);
}
