//! `authkey audit graph`.

mod join;
mod nodes;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use authkey_audit::{Event, ascii, name_of};
use authkey_cluster::wire::AuditQuery;
use authkey_proto::JobId;
use serde_json::json;

use self::join::{Edge, Joiner, Vertex};
use self::nodes::NodeJoiner;
use super::filter::involves_job;
use super::source::{Paths, Sources};
use super::times::{Period, to_the_second};
use crate::output::{self, print, printable, say};

#[derive(clap::Args)]
pub struct GraphArgs {
    /// The job
    #[arg(long, value_name = "NAME")]
    job: JobId,
    #[command(flatten)]
    paths: Paths,
    #[command(flatten)]
    period: Period,
    /// Print the graph for Graphviz
    #[arg(long, conflicts_with = "json")]
    dot: bool,
    /// Print the graph as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: GraphArgs) -> Result<u8> {
    let job = &args.job;
    args.period.show_zones();
    let query = AuditQuery { jobs: vec![job.clone()], ..args.period.query() };
    let mut sources = Sources::new(args.paths, query, false)?;
    let (mut processes, mut nodes) = (Joiner::default(), NodeJoiner::default());
    // The cluster's records may also have been saved in a file.
    let mut is_of_cluster = sources.is_cluster();
    while let Some(entry) = sources.next()? {
        if involves_job(&entry.record, job) && args.period.contains(&entry.record) {
            is_of_cluster |= entry.record.event == Event::Traffic;
            processes.add(&entry.record)?;
            nodes.add(&entry.record)?;
        }
    }
    let mut edges = if is_of_cluster { nodes.edges() } else { processes.edges() };
    let order = |edge: &Edge| (edge.outcome as u8, edge.reason.map(|reason| reason as u8));
    edges.sort_by(|a, b| (&a.from, &a.to, order(a)).cmp(&(&b.from, &b.to, order(b))));
    if edges.is_empty() {
        let advice = if is_of_cluster { "" } else { " here; check its name and the paths" };
        say!("job {job} has no connections on record{advice}");
    }
    let render = if args.dot {
        dot
    } else if args.json {
        json
    } else {
        text
    };
    print(&render(job, &edges)).map(|()| sources.status())
}

fn text(job: &JobId, edges: &[Edge]) -> String {
    let line = |edge: &Edge| {
        let period = edge.period.as_ref().map(|[first, last]| {
            format!(", from {} to {}", to_the_second(first), to_the_second(last))
        });
        let detail = edge.detail.as_ref().map(|detail| format!(" ({detail})"));
        let more = printable(&String::from_iter(period.into_iter().chain(detail)));
        format!("{} -> {}: {}{more}\n", label(job, &edge.from), label(job, &edge.to), outcome(edge))
    };
    edges.iter().map(line).collect()
}

fn dot(job: &JobId, edges: &[Edge]) -> String {
    let ids = ids(edges);
    let mut text = format!("digraph \"{job}\" {{\n");
    for (vertex, id) in &ids {
        let label = label(job, vertex).replace('\\', r"\\").replace('"', "\\\"");
        text += &format!("  v{id} [label=\"{label}\"];\n");
    }
    for edge in edges {
        let (from, to) = (ids[&*edge.from], ids[&*edge.to]);
        let style = if edge.outcome != Event::Allow { ", color=red, style=dashed" } else { "" };
        text += &format!("  v{from} -> v{to} [label=\"{}\"{style}];\n", outcome(edge));
    }
    text + "}\n"
}

fn json(job: &JobId, edges: &[Edge]) -> String {
    let ids = ids(edges);
    let edge = |edge: &Edge| {
        json!({
            "from": ids[&*edge.from],
            "to": ids[&*edge.to],
            "outcome": edge.outcome,
            "reason": edge.reason,
            "count": edge.count,
            "sent": edge.bytes.map(|bytes| bytes[0]),
            "received": edge.bytes.map(|bytes| bytes[1]),
            "first": edge.period.as_ref().map(|period| &period[0]),
            "last": edge.period.as_ref().map(|period| &period[1]),
            "detail": edge.detail,
        })
    };
    let vertices = json!(Vec::from_iter(ids.keys()));
    let edges = output::join(edges.iter().map(edge), ",");
    ascii(format!(r#"{{"job":"{job}","vertices":{vertices},"edges":[{edges}]}}"#)) + "\n"
}

/// Numbers the vertices in their order.
fn ids(edges: &[Edge]) -> BTreeMap<&Vertex, usize> {
    let vertices: BTreeSet<_> = edges.iter().flat_map(|edge| [&*edge.from, &*edge.to]).collect();
    vertices.into_iter().zip(0..).collect()
}

fn label(ours: &JobId, Vertex { node, pid, step, address, job }: &Vertex) -> String {
    let words = [
        node.clone(),
        pid.map(|pid| format!("pid {pid}")),
        step.as_ref().map(|step| format!("step {step}")),
        address.clone(),
        job.as_ref().filter(|job| *job != ours).map(|job| format!("(job {job})")),
    ];
    let label = output::join(words.into_iter().flatten(), " ");
    if label.is_empty() { "others".into() } else { printable(&label) }
}

fn outcome(edge: &Edge) -> String {
    let (count, reason) = (edge.count, name_of(edge.reason));
    match (edge.outcome, edge.bytes) {
        (Event::Deny, _) => format!("{count} DENIED, {reason}"),
        (Event::Cut, _) => format!("{count} CUT, {reason}"),
        (Event::Unprotected, _) => format!("{count} UNPROTECTED"),
        (_, Some([sent, received])) => {
            format!("{count} allowed, {sent} bytes sent and {received} received")
        }
        _ => format!("{count} allowed"),
    }
}
