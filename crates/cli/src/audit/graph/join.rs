//! Joins the two ends' records of each connection, and sums connections into edges.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use anyhow::{Result, ensure};
use authkey_audit::{Event, Record};
use authkey_proto::{DenyReason, JobId, Role};
use serde::Serialize;

/// The most connections, counts and vertices, together, that are held in memory.
pub const MAX_ITEMS: usize = 3_000_000;
/// The most characters of a node's or a step's name.
const MAX_NAME: usize = 255;

/// A process, or an address where no record names the process.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Vertex {
    pub node: Option<String>,
    pub pid: Option<u32>,
    pub step: Option<String>,
    pub address: Option<String>,
    pub job: Option<JobId>,
}

/// Connections from a caller to a listener, with one outcome.
pub struct Edge {
    pub from: Rc<Vertex>,
    pub to: Rc<Vertex>,
    /// `Allow`, `Deny`, `Cut` or `Unprotected`.
    pub outcome: Event,
    pub reason: Option<DenyReason>,
    pub count: u64,
    /// The bytes that the caller and the listener sent, where summaries give them.
    pub bytes: Option<[u64; 2]>,
    /// The first and the last time, for an edge between nodes.
    pub period: Option<[String; 2]>,
    pub detail: Option<String>,
}

/// In this module every pair has the caller first, and then the listener.
type Ends = [Rc<Vertex>; 2];

/// All that a count and the other end's records are sure to agree on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Route {
    ips: [Option<IpAddr>; 2],
    denied: Option<DenyReason>,
}

struct Connection {
    route: Route,
    ends: Ends,
    /// What each end recorded.
    recorded: [Option<Event>; 2],
}

/// Records that name no connection, such as the counts that replace a flood of records.
struct Counts {
    ends: Ends,
    by_end: [u64; 2],
}

#[derive(Default)]
pub struct Joiner {
    vertices: HashSet<Rc<Vertex>>,
    connections: HashMap<u64, Connection>,
    counts: HashMap<Route, Counts>,
}

impl Joiner {
    pub fn add(&mut self, record: &Record) -> Result<()> {
        let (Event::Allow | Event::Deny, Some(role)) = (record.event, record.role) else {
            return Ok(());
        };
        ensure!(
            self.vertices.len() + self.connections.len() + self.counts.len() < MAX_ITEMS,
            "the graph has over {MAX_ITEMS} connections; narrow it with --since and --until"
        );
        let own_end = usize::from(role == Role::Listener);
        let mut ips = [record.local, record.peer].map(|end| Some(end?.ip().to_canonical()));
        let mut ends = vertices(record, role).map(|vertex| self.intern(vertex));
        ips.rotate_left(own_end);
        ends.rotate_left(own_end);
        let denied = record.reason.unwrap_or(DenyReason::Unknown);
        let route = Route { ips, denied: (record.event == Event::Deny).then_some(denied) };

        if let Some(id) = record.connection.as_ref().and_then(|id| u64::from_str_radix(id, 16).ok())
        {
            let new = || Connection { route, ends: ends.clone(), recorded: [None; 2] };
            let known = self.connections.entry(id).or_insert_with(new);
            match known.recorded[own_end] {
                None => {
                    known.recorded[own_end] = Some(record.event);
                    known.ends[own_end] = Rc::clone(&ends[own_end]);
                    known.route.denied = known.route.denied.or(route.denied);
                    return Ok(());
                }
                // The same record was read from a trail and from its copy.
                Some(recorded) if recorded == record.event => return Ok(()),
                // A replay has the id of the connection that it copies, and must not hide it.
                Some(_) => {}
            }
        }
        let known = self.counts.get(&route).map(|counts| counts.ends.clone());
        if let Some(known) = known {
            ends = [0, 1].map(|end| self.intern(merge(&known[end], &ends[end], ips[end])));
        }
        let counts =
            self.counts.entry(route).or_insert(Counts { ends: ends.clone(), by_end: [0; 2] });
        counts.by_end[own_end] = counts.by_end[own_end].saturating_add(record.count);
        counts.ends = ends;
        Ok(())
    }

    pub fn edges(mut self) -> Vec<Edge> {
        let mut sums = HashMap::<_, u64>::new();
        for Connection { route, ends, recorded } in self.connections.into_values() {
            *sums.entry((ends, route.denied)).or_default() += 1;
            // An end that has no record of it may have it in a count.
            if let Some(counts) = self.counts.get_mut(&route) {
                for (count, recorded) in counts.by_end.iter_mut().zip(recorded) {
                    *count = count.saturating_sub(recorded.is_none().into());
                }
            }
        }
        for (route, Counts { ends, by_end: [caller, listener] }) in self.counts {
            let sum = sums.entry((ends, route.denied)).or_default();
            *sum = sum.saturating_add(caller.max(listener));
        }
        let mut edges = Vec::new();
        for (([from, to], denied), count) in sums {
            if count > 0 {
                let outcome = if denied.is_some() { Event::Deny } else { Event::Allow };
                edges.push(Edge {
                    from,
                    to,
                    outcome,
                    reason: denied,
                    count,
                    bytes: None,
                    period: None,
                    detail: None,
                });
            }
        }
        edges
    }

    fn intern(&mut self, vertex: Vertex) -> Rc<Vertex> {
        self.vertices.get(&vertex).cloned().unwrap_or_else(|| {
            let vertex = Rc::new(vertex);
            self.vertices.insert(Rc::clone(&vertex));
            vertex
        })
    }
}

/// The record's own end, then its peer.
fn vertices(record: &Record, role: Role) -> [Vertex; 2] {
    let short = |name: &String| name.chars().take(MAX_NAME).collect();
    // A caller's port is new each time, and a count has only its first event's ports.
    let address = |at: Option<SocketAddr>, listens: bool| {
        at.map(|at| if listens && record.count == 1 { at.to_string() } else { at.ip().to_string() })
    };
    let ours = Vertex {
        node: Some(short(&record.node)),
        pid: record.pid,
        step: record.step.as_ref().map(short),
        address: address(record.local, role == Role::Listener).filter(|_| record.pid.is_none()),
        job: record.job.clone(),
    };
    let peer = Vertex {
        node: record.peer_node.as_ref().map(short),
        pid: None,
        step: None,
        address: address(record.peer, role == Role::Caller),
        job: record.peer_job.clone(),
    };
    [ours, peer]
}

/// One vertex for two that have one IP.
fn merge(a: &Vertex, b: &Vertex, ip: Option<IpAddr>) -> Vertex {
    if a == b {
        return a.clone();
    }
    Vertex {
        node: a.node.clone().or_else(|| b.node.clone()),
        pid: None,
        step: None,
        address: ip.map(|ip| ip.to_string()),
        job: a.job.clone().filter(|_| a.job == b.job),
    }
}
