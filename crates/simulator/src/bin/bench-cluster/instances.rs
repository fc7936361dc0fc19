//! Two instances on PostgreSQL: a large job, its revocation, and the loss of an instance.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use authkey_authority_client::{Connection, Instances, REQUEST_TIMEOUT, ask};
use authkey_cluster::config::AuthorityList;
use authkey_cluster::wire::{AdminRequest, NodeRequest, Response, Revision, WATCH_TIMEOUT};
use authkey_io::file::{self, Access};
use authkey_policy::Policy;
use authkey_simulator::{IdentityClient, Postgres, SimulatedNode};
use rustix::process::{Pid, Signal, kill_process};

use crate::cluster::{Cluster, MAX_PARALLEL, UID, print_peak_memory, receive_snapshot};
use crate::in_parallel;

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// This many nodes follow an agent's steps when their instance stops answering.
const FAILOVER_NODES: usize = 16;

/// It is killed when dropped.
struct Instance {
    process: Child,
    admin: IdentityClient,
}

impl Instance {
    fn start(authkey: &Path, folder: &Path, postgres: &Postgres, number: u16) -> Result<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 7470 + number));
        let path = |name: &str| folder.join(format!("{name}-{number}"));
        let [state, audit, none] = ["state", "audit", "none"].map(path);
        let database = postgres.url();
        fs::write(
            path("config"),
            format!(
                "agent.name = 'head{number}'\ncluster.root = {none:?}\nslurm.identity = {none:?}\n[authority]\n\
                 listen = '{address}'\ndatabase = {database:?}\nstate = {state:?}\naudit = {audit:?}\nmanufacturers = {none:?}"
            ),
        )?;
        file::create_folder(&state, Access::Private)?;
        if number > 1 {
            fs::copy(folder.join("state-1/database.key"), state.join("database.key"))?;
        }
        let mut command = Command::new(authkey);
        command
            .args(["authority", "serve", "--config"])
            .arg(path("config"))
            .stderr(File::create(path("log"))?);
        let (mut process, began) = (command.spawn()?, Instant::now());
        loop {
            match IdentityClient::open(address, &state.join("admin.pem")) {
                Ok(admin) if admin.connect().is_ok() => return Ok(Self { process, admin }),
                _ if began.elapsed() > START_TIMEOUT => process.kill()?,
                _ => thread::sleep(Duration::from_millis(50)),
            }
            ensure!(process.try_wait()?.is_none(), "{}", fs::read_to_string(path("log"))?);
        }
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub fn measure(
    authkey: &Path,
    folder: &Path,
    nodes: usize,
    job_nodes: usize,
    rounds: u32,
) -> Result<()> {
    let postgres = Postgres::start(&folder.join("database"), folder, &[])?;
    let first = Instance::start(authkey, folder, &postgres, 1)?;
    let second = Instance::start(authkey, folder, &postgres, 2)?;
    let mut cluster = Cluster::enrol(&first.admin, first.process.id(), nodes)?;
    for node in cluster.nodes.iter_mut().step_by(2) {
        node.authority = second.admin.address;
    }
    let mut connections = cluster.watch()?;
    for _ in 0..rounds {
        let job = cluster.time_grants(&mut connections[..job_nodes], 1)?;
        let began = Instant::now();
        first.admin.call(AdminRequest::RevokeJob(job.clone(), WATCH_TIMEOUT))?;
        // Every node is told of an administrator's revocation, and the job's nodes act on it.
        let acted = in_parallel(MAX_PARALLEL, connections.iter_mut(), |connection| {
            let mut policies = receive_snapshot(connection)?
                .jobs
                .into_iter()
                .map(|job| Policy::from(job.job_policy));
            Ok(policies.any(|policy| policy.revoked_jobs().contains_key(&(UID, job.clone()))))
        })?;
        println!("revoke_seconds {}", began.elapsed().as_secs_f64());
        ensure!(acted.into_iter().filter(|acted| *acted).count() == job_nodes);
    }

    let list = AuthorityList::from(first.admin.address).and(&[second.admin.address.into()]);
    for _ in 0..rounds {
        time_failover(&cluster.nodes[..FAILOVER_NODES], &list, &first)?;
        first.signal(Signal::CONT)?;
        while first.admin.connect().is_err() {
            thread::sleep(Duration::from_millis(50));
        }
    }

    drop((connections, first));
    let began = Instant::now();
    let _connections = in_parallel(MAX_PARALLEL, cluster.nodes.iter(), |node| {
        watch(node, &Instances::new(list.clone(), 0))
    })?;
    println!("reconnect_seconds {}", began.elapsed().as_secs_f64());
    print_peak_memory(second.process.id())
}

fn watch(node: &SimulatedNode, instances: &Instances) -> Result<Connection> {
    let mut connection = node.connector(instances.clone())?.connect(REQUEST_TIMEOUT)?;
    ask!(connection, NodeRequest::Watch(Revision::default()), Response::NodeUpdate(..) => ())?;
    connection.set_timeout(WATCH_TIMEOUT);
    Ok(connection)
}

/// Stops the instance that `nodes` watch, which is the failure that takes longest to notice.
fn time_failover(nodes: &[SimulatedNode], list: &AuthorityList, watched: &Instance) -> Result<()> {
    let connected = Barrier::new(nodes.len());
    let times = in_parallel(nodes.len(), nodes.iter(), |node| {
        let instances = Instances::new(list.clone(), 0);
        let connection = watch(node, &instances);
        connected.wait();
        let began = Instant::now();
        watched.signal(Signal::STOP)?;
        ensure!(
            connection?
                .call(NodeRequest::Watch(Revision::default()))
                .is_err_and(|error| error.is_outage())
        );
        watch(node, &instances).map(|_| began.elapsed())
    })?;
    println!("failover_seconds {}", times.into_iter().max().unwrap_or_default().as_secs_f64());
    Ok(())
}
