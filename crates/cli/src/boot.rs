//! `authkey boot`.

use std::collections::BTreeMap;

use anyhow::Result;
use authkey_authority_client::ask;
use authkey_cluster::wire::{AdminRequest, BootState, Response};
use authkey_proto::{Label, NodeName};
use authkey_trust::boot::PcrSelection;
use serde_json::json;

use crate::admin::Admin;
use crate::output::{ListFormat, say};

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
    List(ListFormat),
    /// Stop allowing a state. Running jobs keep their nodes. Without any state, every node may join
    Remove { name: Label },
}

pub fn run(admin: &Admin, command: Command) -> Result<()> {
    let states = |request| anyhow::Ok(ask!(admin.connect()?, request, Response::Boot(all) => all)?);
    match command {
        Command::Record { name, node, pcrs } => {
            for new in states(AdminRequest::RecordBoot { name, node, selection: pcrs })? {
                say!("allowed {}: PCRs {pcrs} as on {}", new.name, new.node);
                let unmeasured = new.state.unmeasured();
                if !unmeasured.is_empty() {
                    say!(
                        "warning: nothing is measured into PCRs {unmeasured:?} there; check that its \
                         firmware has measured boot on"
                    );
                }
            }
        }
        Command::List(format) => {
            let rows =
                states(AdminRequest::Boot)?.into_iter().map(|BootState { name, node, state }| {
                    let values: BTreeMap<_, _> =
                        state.values().map(|(pcr, value)| (pcr, hex::encode(value))).collect();
                    let pcrs = state.selection().to_string();
                    json!({"name": name, "node": node, "pcrs": pcrs, "values": values})
                });
            format.print(&["name", "node", "pcrs"], rows)?;
        }
        Command::Remove { name } => {
            if states(AdminRequest::RemoveBoot(name))?.is_empty() {
                say!("warning: no state is left, so measured boot is no longer checked");
            }
        }
    }
    Ok(())
}
