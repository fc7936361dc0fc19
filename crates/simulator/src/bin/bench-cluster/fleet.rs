//! Many nodes: their enrolment, and the start of a job on all of them.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use authkey_authority_client::ask;
use authkey_cluster::wire::{
    AdminRequest, ClientRole, NodeRequest, NodeSnapshot, Request, Response,
};
use authkey_io::frame;
use authkey_proto::{Identity, JobId};
use authkey_simulator::{IdentityClient, SimulatedNode, SimulatedTpm, TlsStream};

use crate::in_parallel;

/// How many nodes dial at once. All have one address, for which the authority admits 64.
const AT_ONCE: usize = 32;
/// The unit of times in `/proc`, on every architecture that Debian has.
const TICK_MS: f64 = 10.0;
pub const UID: u32 = 1000;

pub struct Fleet {
    pub nodes: Vec<SimulatedNode>,
    scheduler: IdentityClient,
    /// The authority's.
    pid: u32,
    /// Every job's number, like every node's, has as many digits.
    last_job: u32,
}

impl Fleet {
    pub fn enrol(admin: &IdentityClient, pid: u32, count: usize) -> Result<Self> {
        ensure!(count >= 2, "a handshake takes two nodes");
        let (began, lifetime) = (Instant::now(), std::time::Duration::from_secs(3600));
        let request = AdminRequest::Tokens { nodes: first(count), pin: true, lifetime };
        let tokens = ask!(admin, request, Response::Tokens(it) => it)?;
        let nodes = in_parallel(AT_ONCE, tokens.into_iter().enumerate(), |(at, (name, token))| {
            let tpm = SimulatedTpm::new(name.as_str());
            Ok(SimulatedNode::enrol(admin, name, tpm, address(at), Some(token))?)
        })?;
        println!("enrol_seconds {}", began.elapsed().as_secs_f64());
        Ok(Self {
            nodes,
            scheduler: admin.add_identity("bench", ClientRole::Scheduler)?,
            pid,
            last_job: 1000,
        })
    }

    /// Starts a job on the first `count` nodes.
    pub fn start(&mut self, count: usize) -> Result<JobId> {
        self.last_job += 1;
        Ok(self.scheduler.start(self.last_job, UID, &first(count))?)
    }

    /// Times jobs on all nodes, from the scheduler's word until each has heard and has its grant.
    pub fn time_grants(&mut self, rounds: u32) -> Result<()> {
        let count = self.nodes.len();
        let mut links = in_parallel(AT_ONCE, self.nodes.iter(), |node| {
            let mut link = node.stream()?;
            listen(&mut link)?;
            hear(&mut link).map(|_| link)
        })?;
        for _ in 0..rounds {
            links.iter_mut().try_for_each(listen)?;
            let (began, spent) = (Instant::now(), self.processor_ms()?);
            let job = self.start(count)?;
            let grants =
                in_parallel(AT_ONCE, self.nodes.iter().zip(&mut links), |(node, link)| {
                    let news = hear(link)?;
                    ensure!(news.jobs.iter().any(|it| it.job == job), "the news lacks the job");
                    Ok(node.grant(&job)?)
                })?;
            let seconds = began.elapsed().as_secs_f64();
            println!("start_seconds {seconds}\ngrant_rate {}", count as f64 / seconds);
            println!("grant_processor_ms {}", (self.processor_ms()? - spent) / count as f64);
            for (node, grant) in self.nodes.iter().zip(grants) {
                let whose = Identity { job: job.clone(), uid: UID, node: node.name.clone() };
                grant.check_live(SystemTime::now())?;
                ensure!(grant.is_for(&whose, &node.key) && grant.is_signed_by(&node.roots));
            }
        }
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid))?;
        let peak = status.split_once("VmHWM:").and_then(|it| it.1.split_whitespace().next());
        println!("memory_mib {}", peak.context("no peak of memory")?.parse::<f64>()? / 1024.0);
        Ok(())
    }

    /// The authority's user and system time so far.
    fn processor_ms(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid))?;
        let fields = stat.rsplit_once(')').context("no name in stat")?.1.split_whitespace();
        Ok(fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? * TICK_MS)
    }
}

/// The address of the node at this place, in the range for benchmarks. Nothing is sent to it.
pub fn address(at: usize) -> IpAddr {
    Ipv4Addr::from(u32::from(Ipv4Addr::new(198, 18, 0, 1)) + at as u32).into()
}

fn first(count: usize) -> String {
    format!("s[00001-{count:05}]")
}

fn listen(link: &mut TlsStream) -> Result<()> {
    Ok(frame::write(link, &Request::from(NodeRequest::Watch))?)
}

fn hear(link: &mut TlsStream) -> Result<NodeSnapshot> {
    loop {
        match frame::read(&mut *link, frame::MAX_LEN)? {
            Response::NodeSnapshot(Some((_, news)), _) => return Ok(news),
            Response::NodeSnapshot(None, _) => listen(link)?,
            other => bail!("the authority answered {other:?}"),
        }
    }
}
