//! `authkey audit graph`.

mod join;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use authkey_audit::{ascii, name_of};
use authkey_proto::JobId;
use serde_json::json;

use self::join::{Edge, Joiner, Vertex};
use super::filter::{Period, involves_job};
use super::source::{Paths, Sources};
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

pub fn run(args: GraphArgs) -> Result<()> {
    let job = &args.job;
    let mut sources = Sources::new(args.paths, false)?;
    let mut joiner = Joiner::default();
    while let Some(entry) = sources.next()? {
        if involves_job(&entry.record, job) && args.period.contains(&entry.record) {
            joiner.add(&entry.record)?;
        }
    }
    let edges = joiner.edges();
    if edges.is_empty() {
        say!("job {job} has no connections on record here; check its name and the paths");
    }
    let render = if args.dot {
        dot
    } else if args.json {
        json
    } else {
        text
    };
    print(&render(job, &edges))
}

fn text(job: &JobId, edges: &[Edge]) -> String {
    let line = |edge: &Edge| {
        format!("{} -> {}: {}\n", label(job, &edge.from), label(job, &edge.to), outcome(edge))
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
        let style = if edge.denied.is_some() { ", color=red, style=dashed" } else { "" };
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
            "outcome": if edge.denied.is_some() { "deny" } else { "allow" },
            "reason": edge.denied,
            "count": edge.count,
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
    match edge.denied {
        Some(reason) => format!("{} DENIED, {}", edge.count, name_of(reason)),
        None => format!("{} allowed", edge.count),
    }
}
