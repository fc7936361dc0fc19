//! Many nodes: their enrolment, and the start of a job on all of them.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use authkey_authority_client::ask;
use authkey_cluster::wire::{
    AdminRequest, ClientRole, NodeRequest, NodeSnapshot, Request, Response, Revision,
};
use authkey_io::frame;
use authkey_proto::{Identity, JobId};
use authkey_simulator::{IdentityClient, SimulatedNode, SimulatedTpm, TlsStream};

use crate::in_parallel;

/// How many nodes connect at once. All have one address, for which the authority admits 64.
pub const MAX_PARALLEL: usize = 32;
/// The unit of times in `/proc`, on every architecture that Debian has.
const TICK_MS: f64 = 10.0;
pub const UID: u32 = 1000;

pub struct Cluster {
    pub nodes: Vec<SimulatedNode>,
    scheduler: IdentityClient,
    authority_pid: u32,
    /// Every job's number, like every node's, has as many digits.
    last_job: u32,
}

impl Cluster {
    pub fn enrol(admin: &IdentityClient, pid: u32, count: usize) -> Result<Self> {
        ensure!(count >= 2, "a handshake takes two nodes");
        let (began, lifetime) = (Instant::now(), std::time::Duration::from_secs(3600));
        let request =
            AdminRequest::Tokens { nodes: first(count), pin: true, replace: true, lifetime };
        let tokens = ask!(admin, request, Response::Tokens(all) => all)?;
        let nodes =
            in_parallel(MAX_PARALLEL, tokens.into_iter().enumerate(), |(at, (name, token))| {
                let tpm = SimulatedTpm::new(name.as_str());
                Ok(SimulatedNode::enrol(admin, name, tpm, address(at), Some(token))?)
            })?;
        println!("enrol_seconds {}", began.elapsed().as_secs_f64());
        Ok(Self {
            nodes,
            scheduler: admin.add_identity("bench", ClientRole::Scheduler)?,
            authority_pid: pid,
            last_job: 1000,
        })
    }

    /// Starts a job on the first `count` nodes.
    pub fn start(&mut self, count: usize) -> Result<JobId> {
        self.last_job += 1;
        Ok(self.scheduler.start(self.last_job, UID, &first(count))?)
    }

    /// Connects every node, and has it wait for a change.
    pub fn watch(&self) -> Result<Vec<TlsStream>> {
        in_parallel(MAX_PARALLEL, self.nodes.iter(), |node| {
            let mut connection = node.stream()?;
            send_watch(&mut connection)?;
            receive_snapshot(&mut connection).map(|_| connection)
        })
    }

    /// Times jobs on the nodes of `connections`, from the scheduler's request until each node has its
    /// grant. Gives the last job.
    pub fn time_grants(&mut self, connections: &mut [TlsStream], rounds: u32) -> Result<JobId> {
        let count = connections.len();
        for _ in 0..rounds {
            let (began, spent) = (Instant::now(), self.processor_ms()?);
            let job = self.start(count)?;
            let grants = in_parallel(
                MAX_PARALLEL,
                self.nodes.iter().zip(&mut *connections),
                |(node, connection)| {
                    let snapshot = receive_snapshot(connection)?;
                    ensure!(
                        snapshot.jobs.iter().any(|assigned| assigned.job == job),
                        "the snapshot lacks the job"
                    );
                    Ok(node.grant(&job)?)
                },
            )?;
            let seconds = began.elapsed().as_secs_f64();
            println!("start_seconds {seconds}\ngrant_rate {}", count as f64 / seconds);
            println!("grant_processor_ms {}", (self.processor_ms()? - spent) / count as f64);
            for (node, grant) in self.nodes.iter().zip(grants) {
                let whose = Identity { job: job.clone(), uid: UID, node: node.name.clone() };
                grant.check_live(SystemTime::now())?;
                ensure!(grant.is_for(&whose, &node.key) && grant.is_signed_by(&node.roots));
            }
        }
        Ok(self.last_job.to_string().parse()?)
    }

    /// The authority's user and system time so far.
    fn processor_ms(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.authority_pid))?;
        let fields = stat.rsplit_once(')').context("no name in stat")?.1.split_whitespace();
        Ok(fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? * TICK_MS)
    }
}

pub fn print_peak_memory(pid: u32) -> Result<()> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let peak = status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next());
    println!("memory_mib {}", peak.context("no peak of memory")?.parse::<f64>()? / 1024.0);
    Ok(())
}

/// The address of the node with this index, in the range for benchmarks. Nothing is sent to it.
pub fn address(at: usize) -> IpAddr {
    Ipv4Addr::from(u32::from(Ipv4Addr::new(198, 18, 0, 1)) + at as u32).into()
}

fn first(count: usize) -> String {
    format!("s[00001-{count:05}]")
}

fn send_watch(connection: &mut TlsStream) -> Result<()> {
    Ok(frame::write(connection, &Request::from(NodeRequest::Watch(Revision::default())))?)
}

/// Gives the next snapshot, and asks for the one after it.
pub fn receive_snapshot(connection: &mut TlsStream) -> Result<NodeSnapshot> {
    loop {
        match frame::read(&mut *connection, frame::MAX_LEN)? {
            Response::NodeUpdate(update, _) => {
                return send_watch(connection).map(|()| update.snapshot);
            }
            Response::Unchanged(_) => send_watch(connection)?,
            Response::Keepalive => {}
            other => bail!("the authority answered {other:?}"),
        }
    }
}
