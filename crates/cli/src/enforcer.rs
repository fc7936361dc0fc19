//! `authkey enforcer`.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use authkey_authority_client::ask;
use authkey_cluster::wire::{AdminRequest, Binding, EnforcerInfo, Response};
use authkey_enforcer::Enforcer;
use authkey_net::{Interface, MacAddress, Vlan};
use authkey_proto::NodeName;
use serde_json::{Value, json};

use crate::admin::Admin;
use crate::nodes::list_file;
use crate::output::Format;
use crate::{print, say, service};

#[derive(clap::Args)]
#[command(after_help = "With no command it runs the enforcer. Its rules stay when it stops.")]
pub struct Args {
    #[command(flatten)]
    admin: Admin,
    /// Print the rules that it would put in force now, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the cluster's enforcers, and the host behind each of their ports
    List(Format),
    /// Say which host is behind a port of an enforcer, in place of what was said before
    Bind(Bind),
    /// Close a port of an enforcer
    Unbind {
        /// The enforcer
        name: NodeName,
        port: Interface,
    },
    /// Take the rules of the stopped enforcer out of this kernel, leaving its ports unguarded
    Remove,
    /// End overdue offloaded paths while the enforcer is not running; a timer runs this
    Expire,
}

#[derive(clap::Args)]
struct Bind {
    /// The enforcer
    #[arg(required_unless_present = "file")]
    name: Option<NodeName>,
    /// Its bridge's port, or its representor, that leads to the host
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
    /// A VLAN that it may use, besides none; may be repeated
    #[arg(long)]
    vlan: Vec<Vlan>,
    /// Bind many, from lines of ENFORCER PORT HOST and its MACs, IPs and VLANs; - for stdin
    #[arg(long, conflicts_with_all = ["name", "port", "host", "mac", "address", "vlan"])]
    file: Option<PathBuf>,
}

pub fn run(Args { admin, dry_run, command }: Args) -> Result<u8> {
    ensure!(!dry_run || command.is_none(), "--dry-run goes with no command; leave one of them out");
    match command {
        None if dry_run => {
            let (rules, why) = authkey_enforcer::dry_run(&admin.site.load()?)?;
            if let Some(why) = why {
                say(format_args!("these are the rules that it starts with, with no path: {why}"));
            }
            print(&rules)?;
        }
        None => return Ok(service::serve(|| Ok(Enforcer::start(admin.site.load()?)?))),
        Some(Command::List(format)) => list(&admin, &format)?,
        Some(Command::Bind(args)) => bind(&admin, args)?,
        Some(Command::Unbind { name, port }) => {
            let deed = format!("closed {port} of {name}");
            ask!(admin.link()?, AdminRequest::Unbind(name, port), Response::Done => say(&deed))?;
        }
        Some(Command::Remove) => {
            authkey_enforcer::remove(&admin.site.load()?)?;
            say("removed the rules; the ports are unguarded");
        }
        Some(Command::Expire) => authkey_enforcer::expire(admin.site.load().ok().as_ref())?,
    }
    Ok(0)
}

pub fn all(admin: &Admin) -> Result<Vec<EnforcerInfo>> {
    Ok(ask!(admin.link()?, AdminRequest::Enforcers, Response::Enforcers(it) => it)?)
}

/// JSON has an object for each enforcer, and the table a row for each port.
fn list(admin: &Admin, format: &Format) -> Result<()> {
    let describe = |EnforcerInfo { name, state, last_error, ports }| -> Vec<Value> {
        let ports = ports.into_iter().map(|(port, Binding { host, macs, addresses, vlans })| {
            json!({"port": port, "host": host, "macs": macs, "addresses": addresses, "vlans": vlans})
        });
        if format.json {
            let ports: Vec<_> = ports.collect();
            return vec![
                json!({"name": name, "state": state, "trouble": last_error, "ports": ports}),
            ];
        }
        let row = |mut row: Value| {
            (row["name"], row["state"], row["trouble"]) =
                (json!(name), json!(state), json!(last_error));
            row
        };
        ports.map(row).collect()
    };
    let columns = ["name", "state", "port", "host", "macs", "addresses", "vlans", "trouble"];
    format.list(&columns, all(admin)?.into_iter().flat_map(describe))
}

fn bind(admin: &Admin, Bind { name, port, host, mac, address, vlan, file }: Bind) -> Result<()> {
    let all = match file {
        Some(file) => {
            list_file::bindings(&list_file::read(&file)?).map_err(list_file::at(&file))?
        }
        None => Vec::from_iter(name.zip(port).zip(host).map(|((name, port), host)| {
            let (macs, vlans) = (mac.into_iter().collect(), vlan.into_iter().collect());
            (name, port, Binding { host, macs, addresses: address.into_iter().collect(), vlans })
        })),
    };
    let deed = match &all[..] {
        [(name, port, binding)] => format!("bound {port} of {name} to {}", binding.host),
        all => format!("bound {} ports", all.len()),
    };
    Ok(ask!(admin.link()?, AdminRequest::Bind(all), Response::Done => say(&deed))?)
}
