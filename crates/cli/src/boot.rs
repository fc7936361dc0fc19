//! `authkey boot`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use authkey_authority_client::CallError;
use authkey_cluster::wire::{AdminRequest, BootState, Response};
use authkey_proto::{Label, NodeName};
use authkey_trust::boot::{PcrSelection, PcrValues};
use hex::FromHex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::admin::Admin;
use crate::input::read_list;
use crate::output::{Format, print_line, say};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Allow the boot state that a node is in now. Once any state is allowed, all others are refused
    Record {
        /// What to call the state
        name: Label,
        /// The node to take a fresh quote from
        #[arg(long)]
        node: NodeName,
        /// The PCRs to compare, such as 0,2,4-7
        #[arg(long, value_name = "LIST", default_value = "0-7")]
        pcrs: PcrSelection,
    },
    /// Show the allowed states
    List,
    /// Print the allowed states as JSON, for `import`
    Export,
    /// Allow the states that `export` has printed, besides those that are allowed
    Import {
        /// - for stdin
        file: PathBuf,
    },
    /// Stop allowing a state. Running jobs keep their nodes. Without any state, every node may join
    Remove { name: Label },
}

/// A state as it is listed and exported.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Exported {
    name: Label,
    node: NodeName,
    pcrs: String,
    /// Each PCR's value in hexadecimal, by its number.
    values: BTreeMap<u8, String>,
}

impl From<BootState> for Exported {
    fn from(BootState { name, node, state }: BootState) -> Self {
        let values = state.values().map(|(pcr, value)| (pcr, hex::encode(value))).collect();
        Self { name, node, pcrs: state.selection().to_string(), values }
    }
}

impl TryFrom<Exported> for BootState {
    type Error = anyhow::Error;

    fn try_from(Exported { name, node, pcrs, values }: Exported) -> Result<Self> {
        let selection: PcrSelection = pcrs.parse().map_err(|why| anyhow!("state {name}: {why}"))?;
        let digests: Result<Vec<[u8; 32]>, _> =
            values.values().map(|value| FromHex::from_hex(value.trim())).collect();
        let is_whole = selection.indexes().eq(values.keys().copied());
        let state = digests
            .ok()
            .filter(|_| is_whole)
            .and_then(|digests| PcrValues::new(selection, &digests));
        let state = state.ok_or_else(|| {
            anyhow!("state {name} needs 64 hexadecimal digits for each of the PCRs {pcrs}")
        })?;
        Ok(Self { name, node, state })
    }
}

pub fn run(admin: &Admin, format: &Format, command: Command) -> Result<()> {
    // The authority gives no states if nothing has changed.
    let ask = |request| match admin.connect()?.call(request)? {
        Response::Boot(states) => Ok(Some(states)),
        Response::NoChange => Ok(None),
        _ => Err(anyhow!(CallError::UnexpectedResponse)),
    };
    let listed = || anyhow::Ok(ask(AdminRequest::Boot)?.into_iter().flatten().map(Exported::from));
    match command {
        Command::Record { name, node, pcrs } => {
            let done = format!("allowed {name}: PCRs {pcrs} as on {node}");
            let new = ask(AdminRequest::RecordBoot { name, node, selection: pcrs })?;
            let unmeasured: Vec<_> =
                new.iter().flatten().flat_map(|new| new.state.unmeasured()).collect();
            if !unmeasured.is_empty() {
                say!(
                    "warning: nothing is measured into PCRs {unmeasured:?} there; check that its \
                     firmware has measured boot on"
                );
            }
            format.report(new.is_some(), done, "that state is allowed already")
        }
        Command::List => {
            format.print(&["name", "node", "pcrs"], listed()?.map(|state| json!(state)))
        }
        Command::Export => print_line(serde_json::to_string_pretty(&Vec::from_iter(listed()?))?),
        Command::Import { file } => {
            let changed =
                admin.change(AdminRequest::ImportBoot(read_list(&file, parse_states)?))?;
            format.report(
                changed,
                format!("allowed the states in {file:?}"),
                "they are allowed already",
            )
        }
        Command::Remove { name } => {
            let left = ask(AdminRequest::RemoveBoot(name.clone()))?;
            if left.as_ref().is_some_and(Vec::is_empty) {
                say!("warning: no state is left, so measured boot is no longer checked");
            }
            format.report(
                left.is_some(),
                format!("removed {name}"),
                format!("there is no state {name}"),
            )
        }
    }
}

fn parse_states(text: &str) -> Result<Vec<BootState>> {
    const REMEDY: &str = "give what `authkey boot export` prints";
    let all: Vec<Exported> =
        serde_json::from_str(text).map_err(|why| anyhow!("{why}; {REMEDY}"))?;
    ensure!(!all.is_empty(), "it holds no state; {REMEDY}");
    all.into_iter().map(BootState::try_from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_is_imported_only_whole() {
        let (a, b) = ("0a".repeat(32), "0B".repeat(32));
        let file = |pcrs: &str, second: &str| {
            parse_states(&json!([{"name": "s", "node": "n1", "pcrs": pcrs, "values": {"10": a, "2": second}}]).to_string())
        };
        let state = file("2,10", &b).unwrap().remove(0);
        assert_eq!(Vec::from_iter(state.state.values()), [(2, [11; 32]), (10, [10; 32])]);
        assert_eq!(
            parse_states(&json!([Exported::from(state.clone())]).to_string()).unwrap(),
            [state]
        );
        for (pcrs, second) in [("2,9", &*b), ("2", &b), ("2,10", "0b")] {
            assert!(
                file(pcrs, second).unwrap_err().to_string().starts_with("state s needs"),
                "{pcrs}"
            );
        }
    }
}
