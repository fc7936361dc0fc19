//! Lists of nodes, as Slurm writes them.

use std::collections::BTreeSet;
use std::str::FromStr;

use authkey_proto::{BadNodeName, NodeName};

/// The nodes of an expression such as `n[01-16,20],rack[1-2]gpu[1-4],login`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeList(BTreeSet<NodeName>);

#[derive(Debug, thiserror::Error)]
pub enum BadNodeList {
    #[error("a list of nodes looks like n[01-16,20],login")]
    Syntax,
    #[error("a list names at most {0} nodes")]
    TooMany(usize),
    #[error(transparent)]
    Name(#[from] BadNodeName),
}

impl NodeList {
    pub const MAX: usize = 65_536;

    pub fn names(&self) -> &BTreeSet<NodeName> {
        &self.0
    }

    /// Expands `text`, at a cost in proportion to `max`, the number of names that it may expand to.
    /// No crate for this bounds the expansion.
    pub fn within(text: &str, max: usize) -> Result<Self, BadNodeList> {
        let max = max.min(Self::MAX);
        let mut in_brackets = false;
        let items = text.split(|c: char| {
            in_brackets = (in_brackets || c == '[') && c != ']';
            !in_brackets && (c == ',' || c.is_whitespace())
        });
        let mut names = Vec::new();
        for item in items.filter(|item| !item.is_empty()) {
            names.extend(expand(item, max - names.len(), max)?);
        }
        if names.is_empty() {
            return Err(BadNodeList::Syntax);
        }
        Ok(Self(names.into_iter().map(NodeName::try_from).collect::<Result<_, _>>()?))
    }
}

impl FromStr for NodeList {
    type Err = BadNodeList;

    fn from_str(text: &str) -> Result<Self, BadNodeList> {
        Self::within(text, Self::MAX)
    }
}

/// Expands one item of a list of at most `max` names, in which `room` are left.
fn expand(mut item: &str, room: usize, max: usize) -> Result<Vec<String>, BadNodeList> {
    let mut names = vec![String::new()];
    while !item.is_empty() {
        let (fixed, numbers, rest) = match item.split_once('[') {
            Some((fixed, rest)) => {
                let (ranges, rest) = rest.split_once(']').ok_or(BadNodeList::Syntax)?;
                (fixed, numbers(ranges, max)?, rest)
            }
            None => (item, vec![String::new()], ""),
        };
        if names.len().saturating_mul(numbers.len()) > room {
            return Err(BadNodeList::TooMany(max));
        }
        if names[0].len() + fixed.len() > NodeName::MAX_LEN {
            return Err(BadNodeName.into());
        }
        if let [number] = &numbers[..] {
            for name in &mut names {
                name.extend([fixed, number]);
            }
        } else {
            let longer = |start| numbers.iter().map(move |end| format!("{start}{fixed}{end}"));
            names = names.iter().flat_map(longer).collect();
        }
        item = rest;
    }
    Ok(names)
}

/// Each number of `01-16,20`, as wide as the start of its range. Slurm's have 64 bits.
fn numbers(ranges: &str, max: usize) -> Result<Vec<String>, BadNodeList> {
    let number = |digits: &str| {
        let plain = digits.bytes().all(|byte| byte.is_ascii_digit());
        digits.parse::<u64>().ok().filter(|_| plain).ok_or(BadNodeList::Syntax)
    };
    let mut all = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len();
        let (first, last) = (number(first)?, number(last)?);
        if width > NodeName::MAX_LEN {
            return Err(BadNodeName.into());
        }
        if last.checked_sub(first).ok_or(BadNodeList::Syntax)? >= (max - all.len()) as u64 {
            return Err(BadNodeList::TooMany(max));
        }
        all.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &str) -> Result<String, BadNodeList> {
        let hosts: NodeList = text.parse()?;
        Ok(hosts.names().iter().map(NodeName::as_str).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn lists_expand_as_slurms_do() {
        assert_eq!(names("n[08-10,1],a").unwrap(), "a n08 n09 n1 n10");
        assert_eq!(names("r[1-2]g[1,3]-ib, b\r\nb").unwrap(), "b r1g1-ib r1g3-ib r2g1-ib r2g3-ib");
        assert_eq!(
            names("ip[010020030039-010020030040]").unwrap(),
            "ip010020030039 ip010020030040"
        );
        assert_eq!(names("n[18446744073709551615]").unwrap(), "n18446744073709551615");
    }

    #[test]
    fn bad_and_huge_lists_are_refused() {
        for text in ["", ",", "n[", "n[]", "n[2-1]", "n[a]", "n[+1]", "n[[1]]", "n]", "a/b"] {
            assert!(
                matches!(names(text), Err(BadNodeList::Syntax | BadNodeList::Name(_))),
                "{text}"
            );
        }
        assert_eq!("n[1-65536]".parse::<NodeList>().unwrap().names().len(), NodeList::MAX);
        for text in ["n[0-65536]", "n[1-65536],a", "[1-999][1-999]", "n[1,0-18446744073709551615]"]
        {
            assert!(matches!(names(text), Err(BadNodeList::TooMany(NodeList::MAX))), "{text}");
        }
        assert!(NodeList::within("a,n[1-2][1]", 3).is_ok());
        assert!(matches!(NodeList::within("a,n[1-3]", 3), Err(BadNodeList::TooMany(3))));
    }
}
