//! Judges each step of one job by its traffic, and acts as its level says.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use authkey_audit::Event;
use authkey_cluster::NodeList;
use authkey_cluster::config::{Config, Level, Levels};
use authkey_cluster::control::{self, Request, Response, StepFinding};
use authkey_io::{Worker, host};
use authkey_observer::{Observation, Scanner, Transport};
use authkey_proto::NodeName;
use tracing::{error, warn};

use super::step::Step;
use crate::admin::ConfigArg;
use crate::slurm::job_file::JobFile;

/// After the agent or the authority has failed, it is not asked again for this long.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Findings wait this long for the agent after their job has ended, and are then only in the log.
const LAST_AUDIT_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// Beyond this many, the oldest findings that wait for the agent are only in the log, and what is
/// remembered of steps and addresses is forgotten.
const MAX_REMEMBERED: usize = 4096;

pub fn watch(file: JobFile, config_arg: ConfigArg) -> Result<Worker> {
    let config = config_arg.load(&[]).unwrap_or_default();
    let mut cgroups = file.cgroups(&config);
    let mut scanner = Scanner::new(file.uid, move || Ok(cgroups.processes()))?;
    scanner.variable = Levels::VARIABLE;
    let mut judge = Judge {
        nodes: file.nodes.as_ref().and_then(|nodes| nodes.parse().ok()),
        file,
        config,
        config_arg,
        peers: HashMap::new(),
        judged: HashSet::new(),
        unaudited: VecDeque::new(),
        writers: Arc::default(),
        next_lookup: Instant::now(),
        next_audit: Instant::now(),
    };
    Ok(Worker::spawn("authkey-job", move |context| {
        let last = scanner.run(context, |observations| judge.judge_all(observations));
        (judge.next_lookup, judge.next_audit) = (Instant::now(), Instant::now());
        judge.judge_all(
            last.unwrap_or_default().iter().map(|observation| (observation, false)).collect(),
        );
        let deadline = Instant::now() + LAST_AUDIT_TIMEOUT;
        while !judge.unaudited.is_empty() && Instant::now() < deadline {
            thread::sleep(RETRY_INTERVAL);
            judge.audit();
        }
    })?)
}

struct Judge {
    file: JobFile,
    nodes: Option<NodeList>,
    config: Config,
    config_arg: ConfigArg,
    /// For each address that has been looked up, the other node of this job that has it, if any.
    peers: HashMap<IpAddr, Option<NodeName>>,
    /// Each step gets each kind of record once.
    judged: HashSet<(Option<String>, Event)>,
    unaudited: VecDeque<StepFinding>,
    writers: Arc<()>,
    next_lookup: Instant,
    next_audit: Instant,
}

/// What an observation shows.
enum Verdict {
    /// Data has gone between nodes, and if that is known, to which.
    BetweenNodes(Option<SocketAddr>, Option<NodeName>),
    NotYet,
    /// Whose an address is can't be found out now.
    Unknown,
}

impl Judge {
    /// Gives for each observation whether to keep it. Each comes with whether it may still grow.
    fn judge_all(&mut self, observations: Vec<(&Observation, bool)>) -> Vec<bool> {
        let mut ended = HashSet::new();
        let judge = |(observation, may_grow): (&Observation, bool)| match self.verdict(observation)
        {
            Verdict::BetweenNodes(peer, peer_node) => {
                self.act(observation, peer, peer_node, &mut ended);
                false
            }
            Verdict::NotYet => may_grow,
            Verdict::Unknown => true,
        };
        let keep = observations.into_iter().map(judge).collect();
        self.audit();
        keep
    }

    fn verdict(
        &mut self,
        Observation { transport, has_remote_ranks, evidence, .. }: &Observation,
    ) -> Verdict {
        if evidence.bypasses_by_adapter {
            return Verdict::BetweenNodes(None, None);
        }
        let mut verdict = Verdict::NotYet;
        for (&ip, &peer) in &evidence.data_peers {
            match self.node_at(ip) {
                Some(Some(node)) => return Verdict::BetweenNodes(Some(peer), Some(node)),
                // A program's own port may serve anyone, such as a browser. UCX's serves only ranks.
                _ if *transport == Transport::Ucx && *has_remote_ranks && !is_own(ip) => {
                    return Verdict::BetweenNodes(Some(peer), None);
                }
                Some(None) => {}
                None => verdict = Verdict::Unknown,
            }
        }
        verdict
    }

    /// The authority knows nodes' enrolled addresses, and the resolver may know their others.
    fn node_at(&mut self, ip: IpAddr) -> Option<Option<NodeName>> {
        if let Some(known) = self.peers.get(&ip) {
            return Some(known.clone());
        }
        if Instant::now() < self.next_lookup {
            return None;
        }
        let enrolled = match control::ask(&self.config.agent.socket, &Request::FindNode(ip)) {
            Ok(Response::NodeAt(node)) => Some(node),
            _ => None,
        };
        let is_in_job =
            |node: &NodeName| self.nodes.as_ref().is_none_or(|nodes| nodes.names().contains(node));
        let resolved = || {
            // The owner of a public address can give it any name.
            let is_private = match ip {
                IpAddr::V4(ip) => ip.is_private(),
                IpAddr::V6(ip) => ip.is_unique_local(),
            };
            let name =
                (is_private && self.nodes.is_some()).then(|| dns_lookup::lookup_addr(&ip))?.ok()?;
            let short = name.split('.').next().unwrap_or_default();
            [name.as_str(), short].into_iter().filter_map(|name| name.parse().ok()).find(is_in_job)
        };
        let node = enrolled
            .clone()
            .flatten()
            .or_else(resolved)
            .filter(|node| is_in_job(node) && !is_own(ip));
        if node.is_none() && enrolled.is_none() {
            self.next_lookup = Instant::now() + RETRY_INTERVAL;
            return None;
        }
        if self.peers.len() >= MAX_REMEMBERED {
            self.peers.clear();
        }
        self.peers.insert(ip, node.clone());
        Some(node)
    }

    /// `ended` has the steps that have just been ended.
    fn act(
        &mut self,
        observation: &Observation,
        peer: Option<SocketAddr>,
        peer_node: Option<NodeName>,
        ended: &mut HashSet<Option<String>>,
    ) {
        let Observation { process, transport, evidence, .. } = observation;
        let levels = self.file.present_levels(&self.config_arg);
        let choice = evidence.variable.as_deref().and_then(Levels::parse_choice);
        let level = choice.filter(|choice| levels.allow(*choice)).unwrap_or(levels.level);
        let with =
            peer_node.as_ref().map(ToString::to_string).or(peer.map(|peer| peer.ip().to_string()));
        let with = with.map(|with| format!(", with {with}")).unwrap_or_default();
        let used = format!("{process} on {} used {transport}{with}", host::node_name());
        let (event, detail) = match (level, evidence.obstacle) {
            (Level::Off, _) => return,
            (Level::Require, _) => (Event::Unprotected, format!("{used}; the step was ended")),
            (Level::Protect, _) => (Event::Unprotected, used.clone()),
            _ if level < levels.level => {
                (Event::Unprotected, format!("{used}; the step had opted out"))
            }
            (Level::Observe, Some(why)) => (Event::Unprotectable, format!("{why}: {used}")),
            (Level::Observe, None) => (Event::Protectable, used.clone()),
        };
        if self.judged.len() >= MAX_REMEMBERED {
            self.judged.clear();
        }
        let is_new = self.judged.insert((evidence.step.clone(), event));
        let step = Step {
            config: &self.config,
            file: &self.file,
            name: evidence.step.as_deref(),
            writers: &self.writers,
        };
        // Steps such as `extern` may get new processes, so each is ended as often as it is found.
        if level == Level::Require && ended.insert(evidence.step.clone()) {
            step.tell(evidence.pid, &format!(
                "ending this step, because its level is require and data went around authkey: {used}. \
                 `authkey doctor` in a step shows why"
            ));
            step.end();
        } else if level == Level::Protect && is_new {
            step.tell(
                evidence.pid,
                &format!("UNPROTECTED: {used}. `authkey doctor` in a step shows why"),
            );
        }
        if is_new {
            let JobFile { job, uid, .. } = self.file.clone();
            if event == Event::Unprotected {
                warn!("job {job}, step {}: {detail}", evidence.step.as_deref().unwrap_or("none"));
            }
            if self.unaudited.len() >= MAX_REMEMBERED {
                self.unaudited.pop_front();
            }
            self.unaudited.push_back(StepFinding {
                event,
                job,
                uid,
                step: evidence.step.clone(),
                pid: evidence.pid,
                peer,
                peer_node,
                detail,
            });
        }
    }

    fn audit(&mut self) {
        while let Some(finding) =
            self.unaudited.front().filter(|_| self.next_audit <= Instant::now())
        {
            match control::ask(
                &self.config.agent.socket,
                &Request::AuditStep(finding.clone().into()),
            ) {
                Ok(_) => drop(self.unaudited.pop_front()),
                Err(why) => {
                    error!(
                        "cannot yet audit that in job {}, {}: {why}",
                        finding.job, finding.detail
                    );
                    self.next_audit = Instant::now() + 8 * RETRY_INTERVAL;
                }
            }
        }
    }
}

fn is_own(ip: IpAddr) -> bool {
    host::addresses(usize::MAX).is_ok_and(|own| own.contains(&ip))
}
