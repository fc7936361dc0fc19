//! Files with a line for each node, as people, scripts and spreadsheets write them.

mod lines;
mod table;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use anyhow::{Result, anyhow, bail, ensure};
use authkey_cluster::wire::{Admission, Binding, JoinToken};
use authkey_net::Interface;
use authkey_proto::NodeName;
use ipnet::IpNet;

use self::lines::{Row, rows};
use self::table::{Column, Kind, TableRow};

const ADDRESSES: Column = Column {
    titles: &["ip", "ips", "ipv", "address", "addresses", "ipaddress", "ipaddresses", "ipvaddress"],
    kind: Kind::List,
};
const STATE: Column = Column { titles: &["state"], kind: Kind::Optional };
/// These are in the order of a line without a header.
const NODE_COLUMNS: [Column; 4] = [
    Column { titles: &["name", "nodename", "node", "hostname", "host"], kind: Kind::Required },
    Column {
        titles: &["ek", "fingerprint", "ekfingerprint", "endorsementkey", "tpm"],
        kind: Kind::Required,
    },
    ADDRESSES,
    STATE,
];
const BINDING_COLUMNS: [Column; 7] = [
    Column { titles: &["enforcer", "dpu", "name"], kind: Kind::Required },
    Column { titles: &["port", "interface"], kind: Kind::Required },
    Column { titles: &["host", "hostname", "node", "nodename"], kind: Kind::Required },
    Column { titles: &["mac", "macs", "macaddress", "macaddresses"], kind: Kind::List },
    ADDRESSES,
    Column { titles: &["vlan", "vlans", "vlanid", "vlanids"], kind: Kind::List },
    STATE,
];
/// Our own lists also show TPMs that nobody has admitted, or that were shut out.
const UNTRUSTED_STATES: [&str; 3] = ["pending", "uncertified", "revoked"];

pub struct List<T> {
    pub rows: Vec<T>,
    pub ignored_columns: Vec<String>,
}

/// Lines of `NAME FINGERPRINT [IP]...`, or a table with those columns.
pub fn admissions(text: &str) -> Result<List<Admission>> {
    let parse = |fields: &[&str]| {
        let [name, ek, addresses @ ..] = fields else { bail!("write NAME FINGERPRINT [IP]...") };
        let (name, ek) = (name.parse()?, Some(ek.parse()?));
        let address =
            |field: &&str| address(field)?.ok_or_else(|| anyhow!("{field:?} is not an IP address"));
        Ok(Admission { name, ek, addresses: addresses.iter().map(address).collect::<Result<_>>()? })
    };
    let list = parse_list(text, &NODE_COLUMNS, parse)?;
    ensure!(!list.rows.is_empty(), "it lists no node; write lines of NAME FINGERPRINT [IP]...");
    Ok(list)
}

/// Lines of `ENFORCER PORT HOST`, then the host's MAC addresses, IP addresses and VLANs in any order,
/// or a table with those columns.
pub fn bindings(text: &str) -> Result<List<(NodeName, Interface, Binding)>> {
    const FORM: &str = "ENFORCER PORT HOST MAC... IP... [VLAN]...";
    let parse = |fields: &[&str]| {
        let [name, port, host, rest @ ..] = fields else { bail!("write {FORM}") };
        let mut binding = Binding {
            host: host.parse()?,
            macs: [].into(),
            addresses: [].into(),
            vlans: [].into(),
        };
        for field in rest {
            if let Ok(mac) = field.parse() {
                binding.macs.insert(mac);
            } else if let Some(address) = address(field)? {
                binding.addresses.insert(address);
            } else if let Ok(vlan) = field.parse() {
                binding.vlans.insert(vlan);
            } else {
                bail!("{field:?} is not a host's MAC address, an IP address or a VLAN");
            }
        }
        Ok((name.parse()?, port.parse()?, binding))
    };
    let list = parse_list(text, &BINDING_COLUMNS, parse)?;
    ensure!(!list.rows.is_empty(), "it lists no port; write lines of {FORM}");
    Ok(list)
}

/// A token alone on its line, or after the name of `node`.
pub fn token(text: &str, node: &NodeName) -> Result<Option<JoinToken>> {
    for (number, fields) in rows(text)? {
        let token = match &fields[..] {
            [token] => token,
            [name, token] if name == node.as_str() => token,
            _ => continue,
        };
        return token.parse().map(Some).map_err(|why| anyhow!("line {number}: {why}"));
    }
    Ok(None)
}

/// The name that a host has by default, as in Slurm.
pub fn without_domain(name: &NodeName) -> NodeName {
    let is_address = name.as_str().parse::<IpAddr>().is_ok();
    let host = name.as_str().split_once('.').filter(|_| !is_address);
    host.and_then(|(host, _)| host.parse().ok()).unwrap_or_else(|| name.clone())
}

/// A host's address may have its network's prefix length.
fn address(field: &str) -> Result<Option<IpAddr>> {
    let Ok(network) = field.parse::<IpNet>() else { return Ok(field.parse().ok()) };
    let is_host =
        network.addr() != network.network() || network.prefix_len() + 1 >= network.max_prefix_len();
    ensure!(is_host, "{field:?} is a network; write the host's own address");
    Ok(Some(network.addr()))
}

/// `parse` gets each row's fields in the order of `columns`, without the last, which is [`STATE`].
fn parse_list<T>(
    text: &str,
    columns: &[Column],
    parse: impl Fn(&[&str]) -> Result<T>,
) -> Result<List<T>> {
    let parse = |(line, fields): Row| {
        let fields = Vec::from_iter(fields.iter().map(String::as_str));
        let row = match fields.iter().find(|field| field.starts_with('#')) {
            Some(cell) => Err(anyhow!(
                "{cell:?} is a spreadsheet's error; mend that cell, or start a comment with \"# \""
            )),
            None => parse(&fields),
        };
        row.map_err(|why| anyhow!("line {line}: {why}"))
    };
    let Some(table) = table::read(text, columns)? else {
        let rows = rows(text)?.into_iter().map(parse).collect::<Result<_>>()?;
        return Ok(List { rows, ignored_columns: Vec::new() });
    };
    let rows =
        table.rows.into_iter().map(|row| parse(checked_fields(row)?)).collect::<Result<_>>()?;
    Ok(List { rows, ignored_columns: table.ignored })
}

fn checked_fields(TableRow { line, mut values, ignored }: TableRow) -> Result<Row> {
    let state = values.pop().unwrap_or_default().concat().to_lowercase();
    ensure!(
        !UNTRUSTED_STATES.contains(&state.as_str()),
        "line {line}: this node is {state}; remove the line, or change its state if you trust it"
    );
    let fields = values.concat();
    let is_address = |field: &str| matches!(address(field), Ok(Some(_)));
    // Without an address a node would pick its own.
    if !fields.iter().any(|field| is_address(field))
        && let Some((title, _)) =
            ignored.iter().find(|(_, cell)| lines::fields(cell).any(|field| is_address(&field)))
    {
        bail!(
            "line {line}: the column {title:?} has an address, and the node has no other; call that column \"IP\", or remove it"
        );
    }
    Ok((line, fields))
}
