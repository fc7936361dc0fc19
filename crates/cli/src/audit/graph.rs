//! `authkey audit graph`.

mod join;

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use authkey_audit::{ascii, name_of};
use authkey_proto::JobId;
use serde_json::json;

use self::join::{Edge, Joiner, Vertex};
use super::filter::{Period, concerns};
use super::printable;
use super::source::{Paths, Sources};
use crate::{print, say};

#[derive(clap::Args)]
pub struct Graph {
    /// The job
    #[arg(long, value_name = "NAME")]
    job: JobId,
    #[command(flatten)]
    paths: Paths,
    #[command(flatten)]
    period: Period,
    /// Print it for Graphviz
    #[arg(long, conflicts_with = "json")]
    dot: bool,
    /// Print it as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Graph) -> Result<()> {
    let (job, mut sources) = (&args.job, Sources::new(args.paths, false)?);
    let mut joiner = Joiner::default();
    while let Some(entry) = sources.next()? {
        if concerns(&entry.record, job) && args.period.holds(&entry.record) {
            joiner.add(&entry.record)?;
        }
    }
    let edges = joiner.edges();
    if edges.is_empty() {
        say(format_args!(
            "job {job} has no connections on record here; check its name and the paths"
        ));
    }
    print(&match (args.dot, args.json) {
        (true, _) => dot(job, &edges),
        (_, true) => json(job, &edges),
        _ => text(job, &edges),
    })
}

fn text(job: &JobId, edges: &[Edge]) -> String {
    let line = |edge: &Edge| {
        format!("{} -> {}: {}\n", label(job, &edge.from), label(job, &edge.to), outcome(edge))
    };
    edges.iter().map(line).collect()
}

fn dot(job: &JobId, edges: &[Edge]) -> String {
    let (ids, mut text) = (ids(edges), format!("digraph \"{job}\" {{\n"));
    for (vertex, id) in &ids {
        let label = label(job, vertex).replace('\\', r"\\").replace('"', "\\\"");
        text += &format!("  v{id} [label=\"{label}\"];\n");
    }
    for edge in edges {
        let (from, to) = (ids[&edge.from], ids[&edge.to]);
        let style = if edge.denied.is_some() { ", color=red, style=dashed" } else { "" };
        text += &format!("  v{from} -> v{to} [label=\"{}\"{style}];\n", outcome(edge));
    }
    text + "}\n"
}

fn json(job: &JobId, edges: &[Edge]) -> String {
    let ids = ids(edges);
    let edge = |edge: &Edge| {
        let edge = json!({
            "from": ids[&edge.from],
            "to": ids[&edge.to],
            "outcome": if edge.denied.is_some() { "deny" } else { "allow" },
            "reason": edge.denied,
            "count": edge.count,
        });
        edge.to_string()
    };
    let vertices = json!(ids.keys().map(|vertex| &***vertex).collect::<Vec<_>>());
    let edges = edges.iter().map(edge).collect::<Vec<_>>().join(",");
    ascii(format!(r#"{{"job":"{job}","vertices":{vertices},"edges":[{edges}]}}"#)) + "\n"
}

/// Numbers the vertices in their order.
fn ids(edges: &[Edge]) -> BTreeMap<&Rc<Vertex>, usize> {
    let ends = edges.iter().flat_map(|edge| [&edge.from, &edge.to]);
    let mut ids: BTreeMap<_, _> = ends.map(|vertex| (vertex, 0)).collect();
    ids.values_mut().zip(0..).for_each(|(id, next)| *id = next);
    ids
}

fn label(ours: &JobId, Vertex { node, pid, step, address, job }: &Vertex) -> String {
    let words = [
        node.clone(),
        pid.map(|pid| format!("pid {pid}")),
        step.as_ref().map(|step| format!("step {step}")),
        address.clone(),
        job.as_ref().filter(|job| *job != ours).map(|job| format!("(job {job})")),
    ];
    let label = words.into_iter().flatten().collect::<Vec<_>>().join(" ");
    if label.is_empty() { "others".into() } else { printable(&label) }
}

fn outcome(edge: &Edge) -> String {
    match edge.denied {
        Some(reason) => format!("{} DENIED, {}", edge.count, name_of(reason)),
        None => format!("{} allowed", edge.count),
    }
}
