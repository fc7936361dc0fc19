//! Files with a line for each node, as people, scripts and spreadsheets write them.

use std::borrow::Cow;

use anyhow::{Result, anyhow, bail, ensure};
use authkey_cluster::wire::{Admission, Binding, JoinToken};
use authkey_net::Interface;
use authkey_proto::NodeName;

/// What a spreadsheet writes for a failed formula. As a comment it would hide the rest of its line.
const ERROR_CELLS: [&str; 8] =
    ["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"];

/// Lines of `NAME FINGERPRINT [IP]...`.
pub fn admissions(text: &str) -> Result<Vec<Admission>> {
    let parse = |fields: &[&str]| {
        let [name, ek, addresses @ ..] = fields else { bail!("write NAME FINGERPRINT [IP]...") };
        let address = |ip: &&str| ip.parse().map_err(|_| anyhow!("{ip:?} is not an IP address"));
        let addresses = addresses.iter().map(address).collect::<Result<_>>()?;
        Ok(Admission { name: name.parse()?, ek: Some(ek.parse()?), addresses })
    };
    let all = parse_rows(text, parse)?;
    ensure!(!all.is_empty(), "it lists no node; write lines of NAME FINGERPRINT [IP]...");
    Ok(all)
}

/// Lines of `ENFORCER PORT HOST`, then the host's MAC addresses, IP addresses and VLANs in any order.
pub fn bindings(text: &str) -> Result<Vec<(NodeName, Interface, Binding)>> {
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
            } else if let Ok(address) = field.parse() {
                binding.addresses.insert(address);
            } else if let Ok(vlan) = field.parse() {
                binding.vlans.insert(vlan);
            } else {
                bail!("{field:?} is not a host's MAC address, an IP address or a VLAN");
            }
        }
        Ok((name.parse()?, port.parse()?, binding))
    };
    let all = parse_rows(text, parse)?;
    ensure!(!all.is_empty(), "it lists no port; write lines of {FORM}");
    Ok(all)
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

fn parse_rows<T>(text: &str, parse: impl Fn(&[&str]) -> Result<T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    for (number, fields) in rows(text)? {
        let fields: Vec<_> = fields.iter().map(String::as_str).collect();
        all.push(parse(&fields).map_err(|why| anyhow!("line {number}: {why}"))?);
    }
    Ok(all)
}

/// The line number and the fields of each row that is not blank or a comment.
///
/// A row is a record of CSV. No field holds a blank, a semicolon or a quote, so those divide a
/// cell further.
fn rows(text: &str) -> Result<Vec<(u64, Vec<String>)>> {
    let mut records = String::new();
    for line in text.replace("\r\n", "\n").split(['\r', '\n']) {
        // The blank keeps csv from skipping an empty line, and so miscounting the next one.
        records.extend([&without_comment(line), " \n"]);
    }
    // A stray quote would join all the lines after it into one row.
    let has_paired_quotes = records.matches('"').count().is_multiple_of(2);
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).quoting(has_paired_quotes);
    let mut reader = builder.from_reader(records.as_bytes());
    let mut rows = Vec::new();
    for record in reader.records() {
        let record = record?;
        let fields = record
            .iter()
            .flat_map(|cell| cell.split(|c: char| c.is_whitespace() || ",;\"".contains(c)));
        let fields: Vec<_> = fields.filter(|field| !field.is_empty()).map(String::from).collect();
        if !fields.is_empty() {
            rows.push((record.position().map_or(0, csv::Position::line), fields));
        }
    }
    Ok(rows)
}

/// A comment may start within quotes, as a spreadsheet writes one that holds a comma. The open quote
/// is closed, or it would swallow the next line.
fn without_comment(line: &str) -> Cow<'_, str> {
    let is_comment = |&at: &usize| !ERROR_CELLS.iter().any(|cell| line[at..].starts_with(cell));
    match line.match_indices('#').map(|(at, _)| at).find(is_comment) {
        Some(at) if line[..at].matches('"').count() % 2 == 1 => format!("{}\"", &line[..at]).into(),
        Some(at) => line[..at].into(),
        None => line.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spreadsheets_error_is_no_comment() {
        let (node, port) = (format!("n1,{}", "ab".repeat(32)), "dpu1,p0,n1,02:00:00:00:00:01");
        assert_eq!(admissions(&format!("{node},#none,192.0.2.1")).unwrap().len(), 1);
        assert_eq!(bindings(&format!("{port},192.0.2.1,# was #N/A")).unwrap().len(), 1);
        let errors = [
            admissions(&format!("{node},#N/A,192.0.2.1")).unwrap_err(),
            bindings(&format!("{port},192.0.2.1\t#REF!")).unwrap_err(),
        ];
        for (error, cell) in errors.iter().zip(["#N/A", "#REF!"]) {
            assert!(error.to_string().starts_with(&format!("line 1: {cell:?} is not")), "{error}");
        }
    }

    #[test]
    fn a_list_may_come_from_a_spreadsheet() {
        let ek = "aB".repeat(32);
        let expected = admissions(&format!("n1 {ek} 192.0.2.1 ::2")).unwrap();
        assert_eq!((expected.len(), expected[0].addresses.len()), (1, 2));
        for text in [
            format!("\"# a, b\",,\nn1,{ek},192.0.2.1,::2\n"),
            format!("# ours\n\n\"n1\",\"{ek}\",192.0.2.1,::2,\n"),
            format!("n1,{ek},\"192.0.2.1\r\n::2\"\r\n"),
            format!("\"n1\";\"{ek}\";\"192.0.2.1\";\"::2\"\r# a, \"b\r"),
            format!("n1;{}\t192.0.2.1 ::2 # rack 4", ["AB"; 32].join(":")),
        ] {
            assert_eq!(admissions(&text).unwrap(), expected);
        }
        for (text, fault) in
            [("", "it lists no"), ("\nn1 abc", "line 2: a fingerprint"), ("n1", "line 1")]
        {
            assert!(admissions(text).unwrap_err().to_string().starts_with(fault), "{text}");
        }
    }

    #[test]
    fn a_stray_quote_hides_no_line() {
        let ek = "ab".repeat(32);
        assert_eq!(admissions(&format!("n1,\"{ek}\nn2,{ek}\n")).unwrap().len(), 2);
    }

    #[test]
    fn a_bindings_fields_are_told_apart_by_their_form() {
        let all = bindings("d1,pf0hpf,n1,10.0.0.1,7,02:00:00:00:00:01,fd00::1 # rack 4").unwrap();
        let [(name, port, Binding { host, macs, addresses, vlans })] = &all[..] else { panic!() };
        assert_eq!(format!("{name} {port} {host}"), "d1 pf0hpf n1");
        assert_eq!((macs.len(), addresses.len(), vlans.len()), (1, 2, 1));
        for (text, fault) in [
            ("# none", "it lists no"),
            ("d1 p0", "line 1: write"),
            ("\nd1 p0 n1 4096", "line 2: \"4096\" is not"),
            ("d1 p0 n1 10.0.0.0/8", "line 1: \"10.0.0.0/8\" is not"),
        ] {
            assert!(bindings(text).unwrap_err().to_string().starts_with(fault), "{text}");
        }
    }

    #[test]
    fn a_node_takes_its_own_token_and_no_error_repeats_one() {
        let text = |digit: &str| format!("authkey-token-1-{}", digit.repeat(64));
        let of = |list: &str| {
            token(list, &"n2".parse().unwrap())
                .map(|token| token.map(|token| token.reveal()).unwrap_or_default())
        };
        assert_eq!(of(&format!("n1 {}\nn2 {}\n", text("1"), text("2"))).unwrap(), text("2"));
        assert_eq!(of(&text("3")).unwrap(), text("3"));
        assert_eq!(of(&format!("n1 {}", text("7"))).unwrap(), "");
        for bad in [format!("n2 {}7", text("7")), text("7") + "7"] {
            assert!(!of(&bad).unwrap_err().to_string().contains("777"));
        }
    }
}
