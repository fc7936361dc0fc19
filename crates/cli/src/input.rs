//! What commands read besides their arguments: variables, and files or stdin.

use std::env;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use authkey_proto::text;

use crate::list_file::List;
use crate::output::say;

const MAX_LIST_LEN: u64 = 32 << 20;

/// An empty variable counts as unset.
pub fn path_var(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub fn var(name: &str) -> Option<String> {
    path_var(name).map(|value| value.to_string_lossy().into_owned())
}

/// The text of the file at `path`, or of stdin for `-`. Gives `None` if it is above `limit` bytes.
pub fn read_text(path: &Path, limit: u64) -> io::Result<Option<String>> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    Ok((bytes.len() as u64 <= limit).then(|| text::decode(&bytes).text.to_string()))
}

/// Reads a [list](crate::list_file), and names its file in any error.
pub fn read_list<T>(path: &Path, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
    let text = read_text(path, MAX_LIST_LEN)
        .map_err(|error| anyhow!("cannot read {path:?}: {error}; name another file"))?
        .ok_or_else(|| anyhow!("{path:?} is longer than {MAX_LIST_LEN} bytes; split it"))?;
    ensure!(!text.contains('\0'), "{path:?} is not plain text; save it as UTF-8");
    parse(&text).map_err(|error| anyhow!("{path:?}: {error}"))
}

/// The same for a list that may have columns, and says which of them were not read.
pub fn read_rows<T>(path: &Path, parse: fn(&str) -> Result<List<T>>) -> Result<Vec<T>> {
    let List { rows, ignored_columns } = read_list(path, parse)?;
    if !ignored_columns.is_empty() {
        say!("{path:?}: the columns {ignored_columns:?} are not read");
    }
    Ok(rows)
}
