//! `authkey enforcer`.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use authkey_cluster::wire::{AdminRequest, Binding, EnforcerInfo};
use authkey_net::{Interface, MacAddress, Vlan};
use authkey_proto::NodeName;
use serde_json::json;

use crate::admin::{Admin, ENFORCER_TABLES};
use crate::input::read_rows;
use crate::output::{Format, print, say};
use crate::{list_file, service};

#[derive(clap::Args)]
#[command(after_help = "With no command it runs the enforcer. Its rules stay when it stops.")]
pub struct Args {
    #[command(flatten)]
    admin: Admin,
    #[command(flatten)]
    format: Format,
    /// Print the rules that it would apply now, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the cluster's enforcers, and the host behind each of their ports
    List,
    /// Set which host is behind a port of an enforcer, replacing any earlier binding
    Bind(Bind),
    /// Close a port of an enforcer
    Unbind {
        /// The enforcer
        name: NodeName,
        port: Interface,
    },
    /// Remove the stopped enforcer's rules from this kernel, leaving its ports unfiltered
    Remove,
    /// Remove expired offloaded rules while the enforcer is not running; a timer runs this
    Expire,
}

#[derive(clap::Args)]
struct Bind {
    /// The enforcer
    #[arg(required_unless_present = "file")]
    name: Option<NodeName>,
    /// The bridge port or representor that leads to the host
    #[arg(required_unless_present = "file")]
    port: Option<Interface>,
    /// The node behind that port
    #[arg(long, value_name = "NODE", required_unless_present = "file")]
    host: Option<NodeName>,
    /// A MAC address of the host there; may be repeated
    #[arg(long, required_unless_present = "file")]
    mac: Vec<MacAddress>,
    /// An IP address of the host there; may be repeated
    #[arg(long, value_name = "IP", required_unless_present = "file")]
    address: Vec<IpAddr>,
    /// A VLAN that the host may use, besides untagged frames; may be repeated
    #[arg(long)]
    vlan: Vec<Vlan>,
    /// Bind many, from lines of ENFORCER PORT HOST and its MACs, IPs and VLANs, or a table with a header; - for stdin
    #[arg(long, conflicts_with_all = ["name", "port", "host", "mac", "address", "vlan"])]
    file: Option<PathBuf>,
    /// Keep the domains of the file's host names, for nodes whose names have dots
    #[arg(long, requires = "file")]
    full_names: bool,
}

pub fn run(Args { admin, format, dry_run, command }: Args) -> Result<u8> {
    ensure!(!dry_run || command.is_none(), "--dry-run goes with no command; leave one of them out");
    match command {
        None if dry_run => {
            let (rules, why) = authkey_enforcer::dry_run(&admin.config.load(ENFORCER_TABLES)?)?;
            if let Some(why) = why {
                say!("these are the rules that it starts with, with no path: {why}");
            }
            print(&rules)?;
        }
        None => return Ok(service::run(|| Ok(authkey_enforcer::start_from(admin.config.path())?))),
        Some(Command::List) => list(&admin, &format)?,
        Some(Command::Bind(args)) => bind(&admin, &format, args)?,
        Some(Command::Unbind { name, port }) => {
            let changed = admin.change(AdminRequest::Unbind(name.clone(), port.clone()))?;
            format.report(
                changed,
                format!("closed {port} of {name}"),
                format!("{port} of {name} is not bound"),
            )?;
        }
        Some(Command::Remove) => {
            let changed = authkey_enforcer::remove(&admin.config.load(ENFORCER_TABLES)?)?;
            format.report(
                changed,
                "removed the rules; the ports are unguarded",
                "there are no rules",
            )?;
        }
        Some(Command::Expire) => {
            authkey_enforcer::expire(admin.config.load(ENFORCER_TABLES).ok().as_ref())?
        }
    }
    Ok(0)
}

/// JSON has an object for each enforcer, and the table a row for each port.
fn list(admin: &Admin, format: &Format) -> Result<()> {
    let mut rows = Vec::new();
    for EnforcerInfo { name, state, last_error, ports } in admin.enforcers()? {
        let ports = ports.into_iter().map(|(port, Binding { host, macs, addresses, vlans })| {
            json!({"port": port, "host": host, "macs": macs, "addresses": addresses, "vlans": vlans})
        });
        let mut own_rows: Vec<_> = ports.collect();
        if format.json {
            own_rows = vec![json!({"ports": own_rows})];
        }
        for mut row in own_rows {
            row["name"] = json!(name);
            row["state"] = json!(state);
            row["trouble"] = json!(last_error);
            rows.push(row);
        }
    }
    format.print(&["name", "state", "port", "host", "macs", "addresses", "vlans", "trouble"], rows)
}

fn bind(
    admin: &Admin,
    format: &Format,
    Bind { name, port, host, mac, address, vlan, file, full_names }: Bind,
) -> Result<()> {
    let mut all = Vec::new();
    if let Some(file) = file {
        all = read_rows(&file, list_file::bindings)?;
        for (name, _, binding) in all.iter_mut().filter(|_| !full_names) {
            *name = list_file::without_domain(name);
            binding.host = list_file::without_domain(&binding.host);
        }
    } else if let (Some(name), Some(port), Some(host)) = (name, port, host) {
        let macs = mac.into_iter().collect();
        let addresses = address.into_iter().collect();
        all.push((
            name,
            port,
            Binding { host, macs, addresses, vlans: vlan.into_iter().collect() },
        ));
    }
    let message = match &all[..] {
        [(name, port, binding)] => format!("bound {port} of {name} to {}", binding.host),
        all => format!("bound {} ports", all.len()),
    };
    format.report(
        admin.change(AdminRequest::Bind(all))?,
        message,
        "the ports are bound in that way already",
    )
}
