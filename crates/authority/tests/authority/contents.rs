//! State with a record of every kind, and the checks that an authority still has all of it.

use std::thread;
use std::time::Duration;

use authkey_audit::ChainHead;
use authkey_authority_client::ask;
use authkey_cluster::wire::{
    AdminRequest, Admission, ClientRole, JoinToken, NodeReport, NodeRequest, NodeState, Response,
};
use authkey_policy::Requester;
use authkey_proto::DenyReason::{NodeRevoked, NotInGrant, PcrMismatch};
use authkey_proto::shared::{KeyRequest, KeyResponse, Member};
use authkey_simulator::{SimulatedNode, SimulatedTpm};
use authkey_trust::boot::PcrSelection;
use authkey_trust::{Root, Roots};

use crate::cluster::{ALICE, BOB, LEASE, TestCluster, address, eventually, refusal};
use crate::enforcers::{binding, enforcers, enrol_enforcer, peer_access, report_key_use};
use crate::rights::register_user_job;

const KEY_LIFETIME: Duration = Duration::from_secs(3600);

/// What the clients of that authority keep.
pub struct Contents {
    /// The root from before any rotation.
    pub first_root: Root,
    /// n4's, which it has not used.
    pub token: JoinToken,
}

impl Contents {
    pub fn create(cluster: &TestCluster) -> Self {
        let first_root = cluster.roots().iter().next().unwrap().clone();
        let ([n1, ..], admin) =
            (["n1", "n2", "n3"].map(|name| cluster.enrol(name)), cluster.admin());
        let (name, ek) = ("n5".parse().unwrap(), Some(SimulatedTpm::new("n5").ek()));
        let listed = Admission { name, ek, addresses: vec![address("n9")] };
        admin.call(AdminRequest::Admit(vec![listed])).unwrap();

        let job = cluster.scheduler().start(7, BOB, "n[1-3]").unwrap();
        let own = register_user_job(&n1, ALICE, "own", "").unwrap();
        admin.call(AdminRequest::Revoke("n3".into())).unwrap();
        let KeyResponse::Created(key) = manage(&n1, KeyRequest::Create(KEY_LIFETIME)) else {
            panic!("no key")
        };
        manage(&n1, KeyRequest::Allow(key, Member::Uid(BOB), None));
        manage(&n1, KeyRequest::Allow(key, Member::Job(own.clone()), None));
        for job in [&job, &own] {
            report_key_use(&n1, job, key);
        }
        enrol_enforcer(cluster, "d2", "n2");
        let report =
            NodeReport { used: [job.clone()].into(), head: Some(head()), ..NodeReport::default() };
        n1.call(NodeRequest::Report(report)).unwrap();
        record_boot(cluster, &n1);
        n1.grant(&job).unwrap();

        for now in [true, false] {
            admin.call(AdminRequest::Rotate { now }).unwrap();
        }
        Self { first_root, token: cluster.token("n4", true) }
    }

    /// It uses up the token.
    pub fn check(&self, cluster: &TestCluster) {
        let (admin, first) = (cluster.admin(), Roots::from(self.first_root.clone()));
        let [n1, mut n2, n3] = ["n1", "n2", "n3"].map(|name| {
            let mut node = cluster.node(name);
            node.roots = first.clone();
            node
        });
        let (job, own) = ("7".parse().unwrap(), "u1000.own".parse().unwrap());

        let (grant, roots) = (n1.grant(&job).unwrap(), cluster.roots());
        assert_eq!((grant.identity().uid, grant.expires()), (BOB, cluster.now() + LEASE));
        assert!(grant.is_signed_by(&roots) && !grant.is_signed_by(&first));
        assert_eq!(roots.iter().count(), 2);
        assert_eq!(
            cluster.overview().rotation,
            Some((cluster.now() + LEASE, cluster.now() + 3 * LEASE))
        );

        assert_eq!(n1.grant(&own).unwrap().identity().uid, ALICE);
        assert_eq!(refusal(n2.grant(&own)), NotInGrant);
        let jobs = ask!(admin, AdminRequest::Jobs, Response::Jobs(jobs) => jobs).unwrap();
        let jobs: Vec<_> =
            jobs.iter().map(|entry| (&entry.job, entry.nodes.len(), entry.used)).collect();
        assert_eq!(jobs, [(&job, 2, true), (&own, 1, false)]);

        n2.grant(&job).unwrap();
        n2.tpm.pcr = [2; 32];
        assert_eq!(refusal(n2.grant(&job)), PcrMismatch);

        assert!(n2.certificate().unwrap().owns(address("n2")));
        assert_eq!(refusal(n3.grant(&job)), NodeRevoked);
        assert_eq!(cluster.state_of("n4"), Some(NodeState::Admitted));
        cluster.apply("n4", SimulatedTpm::new("n4"), Some(&self.token)).unwrap();
        let n5 = cluster.apply("n5", SimulatedTpm::new("n5"), None).unwrap().certificate().unwrap();
        assert!(n5.owns(address("n9")) && !n5.owns(address("n5")));

        let KeyResponse::Next(Some(key)) = manage(&n1, KeyRequest::Next(None)) else {
            panic!("no key")
        };
        assert!(key.members.contains(&(Member::Uid(BOB), cluster.now() + KEY_LIFETIME)));
        assert_eq!(key.members.len(), 2);
        let bound = enforcers(cluster).into_iter().flat_map(|entry| entry.ports.into_values());
        assert_eq!(Vec::from_iter(bound), [binding("n2")]);
        assert_eq!(peer_access(&cluster.node("d2")), ["7: 1 2", "u1000.own: 1"]);
        assert_eq!(
            ask!(n1, NodeRequest::Heads, Response::Heads(heads) => heads).unwrap(),
            [head()]
        );
        let all =
            ask!(admin, AdminRequest::Identities, Response::Identities(identities) => identities)
                .unwrap();
        let mut all: Vec<_> = all.iter().map(|entry| (entry.name.as_str(), entry.role)).collect();
        all.sort_by_key(|(name, _)| *name);
        if !crate::USES_POSTGRESQL {
            assert_eq!(all, [("admin", ClientRole::Admin), ("slurm", ClientRole::Scheduler)]);
        }
        // An instance that shares a database adds an administrator of its own.
        all.dedup_by_key(|(_, role)| *role);
        assert!(matches!(all[..], [(_, ClientRole::Admin), ("slurm", ClientRole::Scheduler)]));
    }
}

fn head() -> ChainHead {
    ChainHead { chain: "ab".repeat(16), seq: 5, hash: "cd".repeat(32) }
}

pub fn manage(node: &SimulatedNode, request: KeyRequest) -> KeyResponse {
    let request = NodeRequest::Keys(Requester { uid: ALICE, job: None }, request);
    ask!(node, request, Response::Keys(keys) => keys).unwrap().unwrap()
}

pub fn record_boot(cluster: &TestCluster, node: &SimulatedNode) {
    let (admin, name, selection) =
        (cluster.admin(), "good".parse().unwrap(), PcrSelection::default());
    let request = AdminRequest::RecordBoot { name, node: node.name.clone(), selection };
    let recording = thread::spawn(move || admin.call(request));
    eventually(|| {
        let quote = node
            .snapshot()
            .unwrap()
            .quote_challenge
            .map(|quote_challenge| node.tpm.quote(quote_challenge));
        quote.map(|quote| node.call(NodeRequest::Attest(quote)).unwrap()).is_some()
    });
    recording.join().unwrap().unwrap();
}
