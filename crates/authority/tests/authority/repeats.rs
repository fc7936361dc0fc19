//! An administrator's command can be given twice, and tokens displace nothing by accident.

use std::time::Duration;

use authkey_authority::backup;
use authkey_authority_client::ask;
use authkey_cluster::wire::{AdminRequest, Admission, BootState, Response};
use authkey_proto::DenyReason::NotAdmitted;
use authkey_simulator::SimulatedTpm;
use authkey_trust::boot::PcrValues;

use crate::cluster::{LEASE, TestCluster, refusal};

#[test]
fn the_second_time_nothing_changes() {
    let cluster = TestCluster::running();
    cluster.scheduler();
    cluster.token("n2", true);
    let admission = || Admission {
        name: "n1".parse().unwrap(),
        ek: Some(SimulatedTpm::new("n1").ek()),
        addresses: Vec::new(),
    };
    let boot = || BootState {
        name: "good".parse().unwrap(),
        node: "n1".parse().unwrap(),
        state: PcrValues::new("7".parse().unwrap(), &[[1; 32]]).unwrap(),
    };
    let requests: [&dyn Fn() -> AdminRequest; 12] = [
        &|| AdminRequest::Admit(vec![admission()]),
        &|| AdminRequest::Revoke("n1".into()),
        &|| AdminRequest::Reinstate(admission()),
        &|| AdminRequest::Revoke("n1".into()),
        &|| AdminRequest::Forget("n1".into()),
        &|| AdminRequest::CancelTokens("n[1-2]".into()),
        &|| AdminRequest::ImportBoot(vec![boot()]),
        &|| AdminRequest::RemoveBoot(boot().name),
        &|| AdminRequest::RemoveIdentity("slurm".parse().unwrap()),
        &|| AdminRequest::RevokeJob("7".parse().unwrap(), LEASE),
        &|| AdminRequest::ReinstateJob("7".parse().unwrap()),
        &|| AdminRequest::Rotate { now: false },
    ];
    let file = cluster.path("backup");
    for request in requests {
        let changes = || {
            let response = cluster.admin().call(request()).unwrap();
            let is_said =
                !matches!(response, Response::NoChange | Response::Admitted { changed: 0, .. });
            cluster.advance(Duration::from_secs(1));
            // A backup is rewritten only if the database has changed.
            [is_said, backup(&cluster.config, &file, true).unwrap()]
        };
        assert_eq!([changes(), changes()], [[true; 2], [false; 2]], "{:?}", request());
    }
}

#[test]
fn a_token_displaces_a_node_only_if_it_was_made_for_that() {
    let cluster = TestCluster::running();
    let n1 = cluster.enrol("n1");
    let tokens = |replace| {
        let request =
            AdminRequest::Tokens { nodes: "n[1-2]".into(), pin: true, replace, lifetime: LEASE };
        ask!(cluster.admin(), request, Response::Tokens(all) => all).unwrap()
    };
    let listed = || {
        let all =
            ask!(cluster.admin(), AdminRequest::UnusedTokens, Response::UnusedTokens(all) => all);
        Vec::from_iter(
            all.unwrap().into_iter().map(|token| (token.node.to_string(), token.replace)),
        )
    };
    let [(name, for_n2)] = &tokens(false)[..] else { panic!() };
    assert_eq!((name.as_str(), listed()), ("n2", vec![("n2".into(), false)]));
    cluster.admin().call(AdminRequest::CancelTokens("n2".into())).unwrap();
    assert_eq!(refusal(cluster.apply("n2", SimulatedTpm::new("n2"), Some(for_n2))), NotAdmitted);
    assert_eq!(listed(), []);
    n1.snapshot().unwrap();

    let replacing = tokens(true).remove(0).1;
    cluster.apply("n1", SimulatedTpm::new("spare"), Some(&replacing)).unwrap();
    n1.snapshot().unwrap_err();
}

#[test]
fn a_cancelled_token_stays_so_after_a_restore() {
    let mut cluster = TestCluster::running();
    let [cancelled, kept] = ["n1", "n2"].map(|name| cluster.token(name, true));
    let file = cluster.backup();
    cluster.admin().call(AdminRequest::CancelTokens("n1".into())).unwrap();
    cluster.lose_database();
    cluster.restore(&file);
    assert_eq!(
        refusal(cluster.apply("n1", SimulatedTpm::new("n1"), Some(&cancelled))),
        NotAdmitted
    );
    cluster.apply("n2", SimulatedTpm::new("n2"), Some(&kept)).unwrap();
}
