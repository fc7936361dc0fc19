//! Reads what `nft` lists. Its text is read because it gives milliseconds, and its JSON doesn't.

use std::net::IpAddr;
use std::time::SystemTime;

use super::names::{DROP_SET, path_set};
use crate::drops::Counter;
use crate::rules::Family;
use crate::tool::word_after;
use crate::{Error, Path, Paths};

/// One table's part of a ruleset.
pub(super) fn table<'a>(ruleset: &'a str, name: &str) -> &'a str {
    between(ruleset, &format!("table {name} {{"), "\n}")
}

pub(super) fn chains(table: &str) -> impl Iterator<Item = &str> {
    table.lines().filter_map(|line| line.strip_prefix("\tchain ")?.strip_suffix(" {"))
}

/// `now` is from before the listing, so that no end comes out later than the kernel's. An element
/// with no timeout is not ours, and counts as ended.
pub(super) fn paths(table: &str, now: SystemTime) -> Result<Paths, Error> {
    let path = |element: &str| {
        let port = element.split_whitespace().next()?.trim_matches('"').parse().ok()?;
        let peer = word_after(element, ".")?.parse().ok()?;
        let left =
            humantime::parse_duration(word_after(element, "expires").unwrap_or("0s")).ok()?;
        Some((Path { port, peer }, now.checked_add(left)?))
    };
    let [v4, v6] = Family::ALL.map(|family| elements(table, path_set(family), path));
    Ok(v4?.into_iter().chain(v6?).collect())
}

pub(super) fn counts(listing: &str) -> Result<Vec<(Counter, u64)>, Error> {
    elements(listing, DROP_SET, |text| {
        Some((counter(text)?, word_after(text, "packets")?.parse().ok()?))
    })
}

pub(super) fn dropped_peers(listing: &str, set: &str) -> Result<Vec<(Counter, IpAddr)>, Error> {
    elements(listing, set, |text| Some((counter(text)?, word_after(text, ".")?.parse().ok()?)))
}

fn counter(element: &str) -> Option<Counter> {
    let mark = element.split_whitespace().next()?.strip_prefix("0x")?;
    u32::from_str_radix(mark, 16).ok().map(Counter)
}

fn elements<T>(
    listing: &str,
    set: &str,
    read: impl Fn(&str) -> Option<T>,
) -> Result<Vec<T>, Error> {
    let unreadable = |text: &str| Error::Listing("nft", format!("{:?}", text.trim()));
    element_texts(listing, "set", set)
        .map(|text| read(text).ok_or_else(|| unreadable(text)))
        .collect()
}

/// The keys of a "set" or a "map" whose keys are single words.
pub(super) fn keys<'a>(table: &'a str, kind: &str, name: &str) -> Vec<&'a str> {
    element_texts(table, kind, name).filter_map(|text| text.split_whitespace().next()).collect()
}

fn element_texts<'a>(
    listing: &'a str,
    kind: &str,
    name: &str,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let set = between(listing, &format!("\t{kind} {name} {{"), "\n\t}");
    between(set, "elements = {", "}").split_terminator(',')
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let rest = text.split_once(start).map_or("", |(_, rest)| rest);
    rest.split_once(end).map_or(rest, |(inside, _)| inside)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::nftables::names::TABLE;

    const RULESET: &str = "table bridge other {\n\tchain theirs {\n\t}\n}\n\
        table bridge authkey {\n\tset paths4_v1 {\n\t\ttype ifname . ipv4_addr\n\
        \t\telements = { \"a\" . 10.0.0.2 timeout 2d expires 1d1h1m1s4ms,\n\
        \t\t\t     \"a\" . 10.0.0.3 }\n\t}\n\n\tset paths6_v1 {\n\t}\n\n\tchain ours {\n\t}\n}\n";

    #[test]
    fn reads_ends_to_the_millisecond_and_trusts_no_endless_element() {
        let now = SystemTime::now();
        let ends: Vec<_> = paths(table(RULESET, TABLE), now).unwrap().into_values().collect();
        assert_eq!(ends, [now + Duration::from_millis(90_061_004), now]);
        assert!(paths(&RULESET.replace("4ms", "4xs"), now).is_err());
    }

    #[test]
    fn leaves_other_tables_alone() {
        assert_eq!(chains(table(RULESET, TABLE)).collect::<Vec<_>>(), ["ours"]);
        assert_eq!(table(&RULESET.replace("authkey", "authkey2"), TABLE), "");
    }
}
