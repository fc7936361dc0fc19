//! What ties each line of a trail to the one before it.

use std::fmt::Write;
use std::io;

use authkey_io::host;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Record;

const ID_LEN: usize = 16;
const HASH_LEN: usize = 32;
/// The largest sequence number: every reader of JSON, and SQLite, holds it exactly.
const MAX_SEQ: u64 = 1 << 53;

/// A line of a trail. Whoever keeps it can tell later whether anything up to that line has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChainHead {
    /// The random id that the trail got when it started from nothing, in 32 hex digits.
    pub chain: String,
    /// The line's number in the chain, from 1.
    pub seq: u64,
    /// The SHA-256 of the line with its newline, in 64 hex digits.
    pub hash: String,
}

impl ChainHead {
    /// Whether a trail could have given it. Such a head is short, and safe to print.
    pub fn is_well_formed(&self) -> bool {
        let is_hex = |text: &str, len: usize| {
            text.len() == 2 * len
                && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        is_hex(&self.chain, ID_LEN)
            && is_hex(&self.hash, HASH_LEN)
            && (1..=MAX_SEQ).contains(&self.seq)
    }

    /// What the first line of a new chain follows.
    pub(crate) fn of_new_chain() -> io::Result<Self> {
        let chain = hex::encode(host::random::<ID_LEN>()?);
        Ok(Self { chain, seq: 0, hash: hex::encode([0; HASH_LEN]) })
    }

    /// Gives the line for `record`, and moves the head on to that line.
    pub(crate) fn extend(&mut self, record: &Record) -> String {
        self.seq += 1;
        let Self { chain, seq, hash: prev } = &*self;
        let mut line = ascii(record.to_line());
        line.truncate(line.len() - "}\n".len());
        let _ = writeln!(line, r#","chain":"{chain}","seq":{seq},"prev":"{prev}"}}"#);
        self.hash = hash(line.as_bytes());
        line
    }
}

/// A line's position in its chain.
pub struct ChainedLine {
    pub head: ChainHead,
    /// The hash that it gives for the line before.
    pub prev: String,
}

impl ChainedLine {
    /// Reads only the chain's fields, so that a later release's events verify too.
    pub fn of(line: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Fields {
            chain: String,
            seq: u64,
            prev: String,
        }
        let Fields { chain, seq, prev } = serde_json::from_slice(line).ok()?;
        let head = ChainHead { chain, seq, hash: hash(line) };
        head.is_well_formed().then_some(Self { head, prev })
    }
}

fn hash(line: &[u8]) -> String {
    hex::encode(Sha256::digest(line))
}

/// The same line of JSON in printable ASCII, which neither a terminal nor a log daemon acts on.
pub fn ascii(json: String) -> String {
    if json.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n')) {
        return json;
    }
    let mut plain = String::new();
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ (b' '..=b'~' | b'\n')) => plain.push(byte.into()),
            // JSON has these only between its tokens.
            Ok(b'\t' | b'\r') => plain.push(' '),
            _ => plain += &format!("\\u{unit:04x}"),
        }
    }
    plain
}
