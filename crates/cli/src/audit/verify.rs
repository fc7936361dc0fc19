//! `authkey audit verify`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use authkey_audit::{ChainHead, VerifyReport, verify};
use authkey_cluster::control::{self, Request, Response};
use serde_json::json;

use super::default_paths::{self, unreadable};
use crate::admin::ConfigArg;
use crate::output::print_line;
use crate::{agent, input, status};

const MAX_HEADS_LEN: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct VerifyArgs {
    /// The trail's folder [default: that of this host's agent or enforcer, else its authority's]
    folder: Option<PathBuf>,
    /// A JSON array of the trail's heads, the newest last; - for stdin
    #[arg(long, value_name = "FILE")]
    heads: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: VerifyArgs) -> Result<u8> {
    let folder = args.folder.map_or_else(default_paths::to_verify, Ok)?;
    ensure!(
        !folder.is_file(),
        "{folder:?} is a file; name the folder of a service's trail, as only those are chained"
    );
    folder.read_dir().map_err(|error| unreadable(&folder, error))?;
    // Heads come first: one that is newer than what was read would look like a lost end.
    let heads = match &args.heads {
        Some(file) => read_heads(file)?,
        None => heads_from_authority(&folder)?,
    };
    let report = verify(&folder, &heads).map_err(|error| unreadable(&folder, error))?;
    ensure!(
        report.files > 0 || !report.is_intact(),
        "{folder:?} holds no chained trail; name the folder of an agent's or the authority's"
    );
    if args.json {
        let mut object = json!(report);
        object["folder"] = json!(folder.to_string_lossy());
        object["intact"] = json!(report.is_intact());
        object["heads"] = json!(heads.len());
        print_line(object)?;
    } else {
        print_line(text(&folder, &report, heads.len()))?;
    }
    Ok((!report.is_intact()).into())
}

fn read_heads(path: &Path) -> Result<Vec<ChainHead>> {
    let text = input::read_text(path, MAX_HEADS_LEN)
        .map_err(|error| anyhow!("cannot read the heads in {path:?}: {error}; check the path"))?;
    let Some(text) = text else {
        bail!("{path:?} is larger than {} MiB; give only the newer heads", MAX_HEADS_LEN >> 20);
    };
    let remedy = r#"give a JSON array of {"chain": ..., "seq": ..., "hash": ...}"#;
    let heads: Vec<ChainHead> = serde_json::from_str(&text)
        .map_err(|error| anyhow!("cannot read the heads in {path:?}: {error}; {remedy}"))?;
    match heads.iter().position(|head| !head.is_well_formed()) {
        Some(at) => bail!("head {} in {path:?} is malformed; copy the heads again", at + 1),
        None => Ok(heads),
    }
}

/// The authority keeps heads only of the trail of this host's agent or enforcer.
fn heads_from_authority(folder: &Path) -> Result<Vec<ChainHead>> {
    let config = ConfigArg::default().load(&["agent"])?;
    if folder.canonicalize().ok() != Some(config.agent.audit.canonicalize().unwrap_or_default()) {
        return Ok(Vec::new());
    }
    let heads = if status::is_enforcer(&config) {
        authkey_enforcer::heads(&config).map_err(|why| why.to_string())
    } else {
        match control::ask(&config.agent.socket, &Request::Heads) {
            Ok(Response::Heads(heads)) => Ok(heads),
            Ok(_) => bail!(agent::UNEXPECTED_RESPONSE),
            Err(why) => Err(why.to_string()),
        }
    };
    heads.map_err(|why| anyhow!("cannot get the trail's heads: {why}; or pass them in --heads"))
}

fn text(folder: &Path, report: &VerifyReport, heads: usize) -> String {
    let verdict = if report.is_intact() { "intact" } else { "BROKEN" };
    let mut lines = vec![match (report.first, &report.last) {
        (Some(first), Some(ChainHead { chain, seq, .. })) => {
            format!("{folder:?} is {verdict}: records {first} to {seq} of chain {chain}")
        }
        _ => format!("{folder:?} is {verdict}: no records"),
    }];
    lines.extend(report.problems.iter().map(|problem| format!("problem: {problem}")));
    if report.more_problems > 0 {
        lines.push(format!("problems not listed: {}", report.more_problems));
    }
    lines.extend(report.notes.iter().map(|note| format!("note: {note}")));
    let consequence = "so a rewritten trail or a lost end can't be seen";
    match report.vouched {
        Some(seq) => lines.push(format!(
            "heads that match: {} of {heads}, the newest at record {seq}",
            report.heads_matched
        )),
        None if heads == 0 => lines.push(format!("warning: no heads, {consequence}; give --heads")),
        None if report.is_intact() => {
            lines.push(format!("warning: no head could be checked, {consequence}"))
        }
        None => {}
    }
    lines.join("\n")
}
