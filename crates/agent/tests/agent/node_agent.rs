//! A node's agent, with a real authority on loopback.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use authkey_agent::site::NodeAgent;
use authkey_authority::{AuthorityService, backup, restore};
use authkey_authority_client::enrolment;
use authkey_cluster::config::{Config, ConfigDuration};
use authkey_cluster::control;
use authkey_cluster::wire::{AdminRequest, Admission, NodeReport, NodeSnapshot, NodeUpdate};
use authkey_io::frame;
use authkey_io::host::{self, SystemClock};
use authkey_proto::rpc::{self, Request, Response};
use authkey_proto::{DenyReason, Format, Identity, JobId, Key};
use authkey_simulator::IdentityClient;
use authkey_tpm::Swtpm;
use authkey_trust::{Grant, Roots};
use tempfile::TempDir;

use crate::common::{copy_tpm, eventually};

/// The node n1, which is enrolled and runs one job of this user's.
struct Cluster {
    agent: Option<NodeAgent>,
    authority: Option<AuthorityService>,
    admin: IdentityClient,
    config: Config,
    job: JobId,
    _tpm: Swtpm,
    _scratch: TempDir,
}

impl Cluster {
    fn start() -> Self {
        Self::with(|_| ())
    }

    fn with(configure: impl FnOnce(&mut Config)) -> Self {
        let scratch = TempDir::new().unwrap();
        let path = |name| scratch.path().join(name);
        let tpm = Swtpm::start(&copy_tpm(&path("tpm"))).unwrap();
        let mut config = Config::default();
        config.authority.listen = Some((Ipv4Addr::LOCALHOST, 0).into());
        config.authority.state = path("authority");
        config.authority.audit = path("authority-audit");
        config.authority.manufacturers = path("none");
        config.users.insert(host::uid().to_string(), "n1".to_owned().try_into().unwrap());
        config.cluster.root = path("root.pem");
        config.agent.name = Some("n1".parse().unwrap());
        config.agent.tpm = tpm.device().into();
        config.agent.socket = path("socket");
        config.agent.state = path("state");
        config.agent.audit = path("audit");
        config.agent.cgroups = path("cgroups");

        configure(&mut config);

        let authority = start_authority(&config);
        config.authority.listen = Some(authority.address());
        config.cluster.authority = Some(authority.address().into());
        let admin =
            IdentityClient::open(authority.address(), &config.authority.admin_identity()).unwrap();
        fs::write(&config.cluster.root, admin.roots.to_pem()).unwrap();
        let ek = Some(enrolment::endorsement_key(&config).unwrap());
        let admission = Admission { name: "n1".parse().unwrap(), ek, addresses: Vec::new() };
        admin.call(AdminRequest::Admit(vec![admission])).unwrap();

        let agent = NodeAgent::start(config.clone()).unwrap();
        let register = control::Request::RegisterUserJob {
            name: "j".parse().unwrap(),
            run_id: 1,
            nodes: String::new(),
        };
        eventually(|| control::ask(&config.agent.socket, &register).is_ok());
        let job = format!("u{}.j", host::uid()).parse().unwrap();
        Self {
            agent: Some(agent),
            authority: Some(authority),
            admin,
            config,
            job,
            _tpm: tpm,
            _scratch: scratch,
        }
    }

    fn restart_agent(&mut self) {
        self.agent = None;
        // The old agent's sync thread holds the audit trail until it sees the authority go.
        eventually(|| {
            self.agent = NodeAgent::start(self.config.clone()).ok();
            self.agent.is_some()
        });
    }

    fn status(&self) -> control::Status {
        let Ok(control::Response::Status(status)) =
            control::ask(&self.config.agent.socket, &control::Request::Status)
        else {
            panic!("no status")
        };
        *status
    }

    /// Opens a process's connection for renewals, once the agent serves the job.
    fn connect(&self) -> UnixStream {
        let mut connection = None;
        eventually(|| {
            let stream = connection.insert(UnixStream::connect(&self.config.agent.socket).unwrap());
            let Response::Challenge(nonce) =
                call(stream, Request::Renewals { version: rpc::VERSION })
            else {
                panic!("no challenge")
            };
            call(stream, Request::Echo(nonce, Some(self.job.clone())))
                == Response::Welcome(self.job.clone())
        });
        connection.unwrap()
    }
}

/// Another test's child shares the state folder's lock until it execs.
fn start_authority(config: &Config) -> AuthorityService {
    let mut started = None;
    eventually(|| {
        started.insert(AuthorityService::start(config.clone(), Arc::new(SystemClock))).is_ok()
    });
    started.unwrap().unwrap()
}

fn call(stream: &UnixStream, request: Request) -> Response {
    frame::send(stream, &request).unwrap();
    frame::receive(stream).unwrap()
}

fn renew(stream: &UnixStream) -> Response {
    call(stream, Request::Renew(Key::Default, None))
}

#[test]
fn a_restart_without_the_authority_serves_the_job_from_the_cache() {
    let mut cluster = Cluster::start();
    assert!(matches!(renew(&cluster.connect()), Response::Lease(_)));
    cluster.authority = None;
    cluster.restart_agent();
    assert!(matches!(renew(&cluster.connect()), Response::Lease(_)));
    let Ok(control::Response::Metrics(metrics)) =
        control::ask(&cluster.config.agent.socket, &control::Request::Metrics)
    else {
        panic!("no metrics")
    };
    for sample in ["authority_up 0", "jobs 1", "tpm_sign_duration_seconds_count 1"] {
        assert!(metrics.contains(&format!("\nauthkey_{sample}\n")), "{metrics}");
    }
}

#[test]
fn a_revocation_takes_effect_although_the_cache_cannot_be_written() {
    let cluster = Cluster::start();
    let stream = cluster.connect();
    // A folder in the file's place can be neither replaced nor unlinked.
    let cache = cluster.config.agent.state.join("memory");
    eventually(|| fs::remove_file(&cache).is_ok() && fs::create_dir(&cache).is_ok());
    assert!(matches!(renew(&stream), Response::Lease(_)));

    cluster.admin.call(AdminRequest::Revoke("n1".into())).unwrap();
    eventually(|| renew(&stream) == DenyReason::NodeRevoked.into());
    fs::remove_dir(&cache).unwrap();
    eventually(|| cache.is_file());
}

#[test]
fn a_released_job_loses_its_leases_and_its_processes_are_then_in_no_job() {
    let cluster = Cluster::start();
    let socket = &cluster.config.agent.socket;
    let live_jobs = || cluster.status().jobs.iter().filter(|job| job.valid_until.is_ok()).count();
    let stream = cluster.connect();
    assert!(matches!(renew(&stream), Response::Lease(_)));
    assert_eq!(live_jobs(), 1);

    control::ask(socket, &control::Request::ReleaseUserJob(cluster.job.clone(), 1)).unwrap();
    eventually(|| renew(&stream) == DenyReason::JobEnded.into());
    assert_eq!(live_jobs(), 0);
    let late = UnixStream::connect(socket).unwrap();
    let Response::Challenge(nonce) = call(&late, Request::Hello { version: rpc::VERSION }) else {
        panic!("no challenge")
    };
    assert_eq!(
        call(&late, Request::Echo(nonce, Some(cluster.job.clone()))),
        DenyReason::NotInJob.into()
    );
}

#[test]
fn in_its_grace_a_job_keeps_its_own_rights_through_a_restart_and_no_others() {
    for grace in [600, 0] {
        let mut cluster = Cluster::with(|config| {
            config.authority.lease = ConfigDuration(Duration::from_secs(4));
            config.authority.grace = ConfigDuration(Duration::from_secs(grace));
        });
        let stream = cluster.connect();
        let stranger =
            Identity { job: "other".parse().unwrap(), uid: 1, node: "n2".parse().unwrap() };
        let with_stranger = |stream: &UnixStream| {
            call(stream, Request::Renew(Key::Default, Some(stranger.clone())))
        };
        assert_eq!(with_stranger(&stream), DenyReason::OtherJob.into());
        cluster.authority = None;
        eventually(|| with_stranger(&stream) == DenyReason::GrantExpired.into());
        cluster.restart_agent();
        assert_eq!(matches!(renew(&cluster.connect()), Response::Lease(_)), grace > 0);
        assert_eq!(cluster.status().jobs[0].is_in_grace, grace > 0);
    }
}

#[test]
fn a_cache_of_version_1_serves_its_job() {
    let mut cluster = Cluster::start();
    cluster.connect();
    (cluster.authority, cluster.agent) = (None, None);
    // Version 1 had these fields, and version 2 adds the last update after them.
    type Version1 = (
        Roots,
        Option<NodeSnapshot>,
        Option<(Vec<u8>, u64)>,
        BTreeMap<JobId, (SystemTime, Grant)>,
        NodeReport,
    );
    let format = |version| Format { name: "memory", tag: *b"AKAM", version, max_len: 1 << 20 };
    let path = cluster.config.agent.state.join("memory");
    let (old, _): (Version1, Option<NodeUpdate>) =
        format(2).decode(&fs::read(&path).unwrap()).unwrap();
    fs::write(&path, format(1).encode(&old).unwrap()).unwrap();
    cluster.restart_agent();
    assert!(matches!(renew(&cluster.connect()), Response::Lease(_)));
}

#[test]
fn a_restore_from_before_the_node_enrolled_cuts_nothing() {
    let file = TempDir::new().unwrap();
    let file = file.path().join("backup");
    let mut cluster = Cluster::with(|config| {
        let _empty = start_authority(config);
        backup(config, &file, false).unwrap();
    });
    let stream = cluster.connect();
    let Response::Lease(before) = renew(&stream) else { panic!("no lease") };
    cluster.authority = None;
    for folder in [&cluster.config.authority.state, &cluster.config.authority.audit] {
        fs::remove_dir_all(folder).unwrap();
    }
    eventually(|| cluster.status().offline_reason.is_some());
    restore(&cluster.config, &file, false).unwrap();
    cluster.authority = Some(start_authority(&cluster.config));
    eventually(|| cluster.status().offline_reason.is_none());
    assert!(matches!(renew(&stream), Response::Lease(after) if after.epoch == before.epoch));

    // The administrator's identity was lost with the state folder, and the authority made another.
    let (address, settings) = (cluster.config.authority.listen.unwrap(), &cluster.config.authority);
    let admin = IdentityClient::open(address, &settings.admin_identity()).unwrap();
    admin.call(AdminRequest::RevokeJob(cluster.job.clone(), Duration::from_secs(60))).unwrap();
    eventually(|| renew(&stream) == DenyReason::JobRevoked.into());
}
