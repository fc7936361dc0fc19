//! `authkey boot`.

use std::collections::BTreeMap;

use anyhow::Result;
use authkey_authority_client::ask;
use authkey_cluster::wire::{AdminRequest, Response};
use authkey_proto::{Label, NodeName};
use authkey_trust::boot::PcrSelection;
use serde_json::json;

use crate::admin::Admin;
use crate::output::Format;
use crate::say;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Allow the state that a good node is in now. With the first state, all others are refused
    Record {
        /// What to call the state
        name: Label,
        /// The node to take a fresh quote from
        #[arg(long)]
        node: NodeName,
        /// The PCRs that count, such as 0,2,4-7
        #[arg(long, value_name = "LIST", default_value = "0-7")]
        pcrs: PcrSelection,
    },
    /// Show the allowed states
    List(Format),
    /// Stop allowing a state. Running jobs keep their nodes. Without any state, every node may join
    Remove { name: Label },
}

pub fn run(admin: &Admin, command: Command) -> Result<()> {
    let states = |request| anyhow::Ok(ask!(admin.link()?, request, Response::Boot(it) => it)?);
    match command {
        Command::Record { name, node, pcrs } => {
            for new in states(AdminRequest::RecordBoot { name, node, selection: pcrs })? {
                say(format_args!("allowed {}: PCRs {pcrs} as on {}", new.name, new.node));
                let blank = new.state.unmeasured();
                if !blank.is_empty() {
                    say(format_args!(
                        "warning: nothing is measured into PCRs {blank:?} there; check that its \
                         firmware has measured boot on"
                    ));
                }
            }
        }
        Command::List(format) => {
            let rows = states(AdminRequest::Boot)?.into_iter().map(|it| {
                let values: BTreeMap<_, _> =
                    it.state.values().map(|(pcr, it)| (pcr, hex::encode(it))).collect();
                let pcrs = it.state.selection().to_string();
                json!({"name": it.name, "node": it.node, "pcrs": pcrs, "values": values})
            });
            format.list(&["name", "node", "pcrs"], rows)?;
        }
        Command::Remove { name } => {
            if states(AdminRequest::RemoveBoot(name))?.is_empty() {
                say("warning: no state is left, so measured boot is no longer checked");
            }
        }
    }
    Ok(())
}
