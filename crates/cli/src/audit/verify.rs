//! `authkey audit verify`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use authkey_audit::{ChainHead, VerifyReport, verify};
use serde_json::json;

use super::places::{self, unreadable};
use crate::print;

/// The largest file of heads.
const MAX_HEADS_LEN: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Verify {
    /// The trail's folder [default: that of this host's agent or enforcer, else its authority's]
    folder: Option<PathBuf>,
    /// A JSON array of the trail's heads, the newest last; - for stdin
    #[arg(long, value_name = "FILE")]
    heads: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Verify, kept: impl FnOnce(&Path) -> Result<Option<Vec<ChainHead>>>) -> Result<u8> {
    let folder = args.folder.map_or_else(places::to_verify, Ok)?;
    if folder.is_file() {
        bail!(
            "{folder:?} is a file; name the folder of a service's trail, as only those are chained"
        );
    }
    folder.read_dir().map_err(|error| unreadable(&folder, error))?;
    // Heads come first: one that is newer than what was read would look like a lost end.
    let heads = match &args.heads {
        Some(file) => read_heads(file)?,
        None => kept(&folder)?.unwrap_or_default(),
    };
    let report = verify(&folder, &heads).map_err(|error| unreadable(&folder, error))?;
    if report.files == 0 && report.is_intact() {
        bail!(
            "{folder:?} holds no chained trail; name the folder of an agent's or the authority's"
        );
    }
    if args.json {
        let mut object = json!(report);
        object["folder"] = json!(folder.to_string_lossy());
        object["intact"] = json!(report.is_intact());
        object["heads"] = json!(heads.len());
        print(&format!("{object}\n"))?;
    } else {
        print(&text(&folder, &report, heads.len()))?;
    }
    Ok((!report.is_intact()).into())
}

fn read_heads(path: &Path) -> Result<Vec<ChainHead>> {
    let mut bytes = Vec::new();
    let mut read = |input: &mut dyn Read| input.take(MAX_HEADS_LEN + 1).read_to_end(&mut bytes);
    match path == Path::new("-") {
        true => read(&mut io::stdin()),
        false => File::open(path).and_then(|mut file| read(&mut file)),
    }
    .map_err(|error| anyhow!("cannot read the heads in {path:?}: {error}; check the path"))?;
    if bytes.len() as u64 > MAX_HEADS_LEN {
        bail!("{path:?} is larger than {} MiB; give only the newer heads", MAX_HEADS_LEN >> 20);
    }
    let remedy = r#"give a JSON array of {"chain": ..., "seq": ..., "hash": ...}"#;
    let heads: Vec<ChainHead> = serde_json::from_str(&authkey_proto::text::decode(&bytes).text)
        .map_err(|error| anyhow!("cannot read the heads in {path:?}: {error}; {remedy}"))?;
    match heads.iter().position(|head| !head.is_well_formed()) {
        Some(at) => bail!("head {} in {path:?} is malformed; copy the heads again", at + 1),
        None => Ok(heads),
    }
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
    let blind = "so a rewritten trail or a lost end can't be seen";
    match report.vouched {
        Some(seq) => lines.push(format!(
            "heads that match: {} of {heads}, the newest at record {seq}",
            report.heads_matched
        )),
        None if heads == 0 => lines.push(format!("warning: no heads, {blind}; give --heads")),
        None if report.is_intact() => {
            lines.push(format!("warning: no head could be checked, {blind}"))
        }
        None => {}
    }
    lines.join("\n") + "\n"
}
