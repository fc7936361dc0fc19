//! What commands print: results on stdout, and messages on stderr.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::SystemTime;

use anyhow::{Result, bail};
use authkey_proto::text::one_line;
use serde_json::{Value, json};

/// Formats a message for the user, which no log level hides. Services use `tracing` instead.
macro_rules! say {
    ($($format:tt)*) => { $crate::output::print_message(format_args!($($format)*)) };
}
pub(crate) use say;

/// Messages go to stderr, because under `authkey run` stdout belongs to the job.
pub fn print_message(message: impl Display) {
    // If stderr is closed there is nobody to tell.
    let _ = io::stderr().write_all(format!("authkey: {}\n", one_line(message)).as_bytes());
}

pub fn print(text: &str) -> Result<()> {
    has_reader(io::stdout().write_all(text.as_bytes())).map(drop)
}

pub fn print_line(line: impl Display) -> Result<()> {
    print(&format!("{line}\n"))
}

/// Whether stdout still has a reader. A reader that has had enough, such as `head`, is no error.
pub fn has_reader(written: io::Result<()>) -> Result<bool> {
    match written {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => bail!("cannot write to stdout: {error}; send it somewhere else"),
    }
}

#[derive(clap::Args)]
pub struct Format {
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Format {
    /// Says what a command has done, or with `unchanged` why there was nothing to do.
    pub fn report(&self, changed: bool, done: impl Display, unchanged: impl Display) -> Result<()> {
        self.report_with(changed, done, unchanged, json!({}))
    }

    /// The same, with further `fields` for the JSON.
    pub fn report_with(
        &self,
        changed: bool,
        done: impl Display,
        unchanged: impl Display,
        mut fields: Value,
    ) -> Result<()> {
        let message =
            if changed { done.to_string() } else { format!("nothing changed: {unchanged}") };
        if !self.json {
            print_message(message);
            return Ok(());
        }
        fields["changed"] = changed.into();
        fields["message"] = message.into();
        print_line(fields)
    }

    /// Prints objects whole, or their `columns` as a table.
    pub fn print(&self, columns: &[&str], rows: impl IntoIterator<Item = Value>) -> Result<()> {
        if self.json {
            return print_line(Value::from_iter(rows));
        }
        let mut lines = vec![Vec::from_iter(columns.iter().map(|column| column.to_uppercase()))];
        for row in rows {
            lines.push(columns.iter().map(|column| cell(&row[column])).collect());
        }
        let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
        let widths: Vec<_> = (0..columns.len()).map(width).collect();
        for cells in &lines {
            let padded = cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
            print_line(padded.collect::<String>().trim_end())?;
        }
        Ok(())
    }
}

/// A value as a table shows it.
pub fn cell(value: &Value) -> String {
    match value {
        Value::String(text) => one_line(text),
        Value::Array(items) if !items.is_empty() => join(items.iter().map(cell), ","),
        Value::Null | Value::Array(_) => "-".into(),
        other => other.to_string(),
    }
}

pub fn join(items: impl IntoIterator<Item: ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Text from an audit record, with whatever a terminal would act on escaped.
pub fn printable(text: &str) -> String {
    text.escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\"")
}

pub fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}
