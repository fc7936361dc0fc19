//! Results, for people or for programs.

use std::time::SystemTime;

use anyhow::Result;
use authkey_proto::text::one_line;
use serde_json::Value;

use crate::print;

/// How to print a list.
#[derive(clap::Args)]
pub struct Format {
    /// Print one JSON array
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints objects whole, or their `columns` as a table.
    pub fn list(&self, columns: &[&str], rows: impl IntoIterator<Item = Value>) -> Result<()> {
        let rows: Vec<_> = rows.into_iter().collect();
        if self.json {
            return print(&format!("{}\n", Value::Array(rows)));
        }
        let heading = columns.iter().map(|column| column.to_uppercase()).collect();
        let cells =
            rows.iter().map(|row| columns.iter().map(|column| text(&row[column])).collect());
        let lines: Vec<Vec<String>> = [heading].into_iter().chain(cells).collect();
        let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
        let widths: Vec<_> = (0..columns.len()).map(width).collect();
        let line = |cells: &Vec<String>| {
            let padded = cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
            padded.collect::<String>().trim_end().to_owned() + "\n"
        };
        print(&lines.iter().map(line).collect::<String>())
    }
}

/// A value as a table shows it.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => one_line(text),
        Value::Array(items) if !items.is_empty() => {
            items.iter().map(text).collect::<Vec<_>>().join(",")
        }
        Value::Null | Value::Array(_) => "-".into(),
        other => other.to_string(),
    }
}

pub fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}
