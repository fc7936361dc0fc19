//! Lists with a header, whose columns are found by their titles.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::{Result, anyhow, ensure};
use authkey_net::MacAddress;
use authkey_trust::Fingerprint;

use super::lines::{Row, fields, is_error_cell, lines, records, without_comment};

/// The header must be within this many lines of the start.
const MAX_HEADER_LINE: usize = 50;

pub struct Column {
    /// Its usual titles, the best first, in lower case and with nothing but letters.
    pub titles: &'static [&'static str],
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Each row has one value.
    Required,
    /// It may be missing or empty.
    Optional,
    /// It may also be repeated, as in `IP 1` and `IP 2`.
    List,
}

pub struct Table {
    pub rows: Vec<TableRow>,
    /// The titles of the columns that were not asked for, and are not empty.
    pub ignored: Vec<String>,
}

pub struct TableRow {
    pub line: u64,
    /// The values of each column that was asked for.
    pub values: Vec<Vec<String>>,
    /// The other cells, each after its title.
    pub ignored: Vec<(String, String)>,
}

/// Gives `None` if no line names all the required `columns`.
pub fn read(text: &str, columns: &[Column]) -> Result<Option<Table>> {
    for (title_lines, line) in lines(text).enumerate().take(MAX_HEADER_LINE) {
        for delimiter in *b"\t;, " {
            let Some((_, header)) = cells([line].into_iter(), delimiter)?.pop() else { continue };
            let Some(places) = find_columns(&header, columns) else { continue };
            let header = Header { titles: header, places, columns, delimiter };
            return header.read_table(text, title_lines).map(Some);
        }
    }
    Ok(None)
}

/// Whether `text` has a fingerprint or a MAC address, as a row does and no title or note need.
fn has_identifier(text: &str) -> bool {
    fields(text)
        .any(|field| field.parse::<Fingerprint>().is_ok() || field.parse::<MacAddress>().is_ok())
}

/// The cells of each row that is not empty or a comment. Blanks divide the tables that we print.
fn cells<'a>(lines: impl Iterator<Item = &'a str>, delimiter: u8) -> Result<Vec<Row>> {
    let mut rows = if delimiter == b' ' {
        let words = |line| without_comment(line).split_whitespace().map(String::from).collect();
        (1..).zip(lines.map(words)).collect()
    } else {
        // A `#` in a cell of notes must not hide the cells after it.
        let is_comment = |line: &str| {
            let start = line.trim_start_matches([' ', '"']);
            start.starts_with('#')
                && !start[1..].starts_with([delimiter.into(), '"'])
                && !is_error_cell(start, true)
        };
        records(lines.map(|line| Cow::from(if is_comment(line) { "" } else { line })), delimiter)?
    };
    rows.retain(|(_, cells)| cells.iter().any(|cell| !cell.is_empty()));
    Ok(rows)
}

/// For each cell of `header`, the index of its column.
fn find_columns(titles_as_written: &[String], columns: &[Column]) -> Option<Vec<Option<usize>>> {
    let letters = |title: &String| title.to_lowercase().replace(|c: char| !c.is_alphabetic(), "");
    let header = Vec::from_iter(titles_as_written.iter().map(letters));
    let mut places = vec![None; header.len()];
    for (index, Column { titles, kind }) in columns.iter().enumerate() {
        let with_title =
            |title| (0..header.len()).filter(|at| header[*at] == title).collect::<Vec<_>>();
        let mut found = Vec::from_iter(titles.iter().copied().flat_map(with_title));
        if *kind == Kind::Required && found.is_empty() {
            return None;
        }
        if *kind != Kind::List {
            found.truncate(1);
        }
        for at in found {
            places[at] = Some(index);
        }
    }
    // A spreadsheet pads a header that is shorter than its rows.
    for at in (1..header.len()).filter(|at| titles_as_written[*at].is_empty()) {
        places[at] = places[at - 1].filter(|index| columns[*index].kind == Kind::List);
    }
    Some(places)
}

struct Header<'a> {
    titles: Vec<String>,
    places: Vec<Option<usize>>,
    columns: &'a [Column],
    delimiter: u8,
}

impl Header<'_> {
    /// `title_lines` precede the header.
    fn read_table(&self, text: &str, title_lines: usize) -> Result<Table> {
        for (index, line) in lines(text).enumerate() {
            let (number, start) = (index + 1, line.trim_start_matches([' ', '"']));
            ensure!(
                index >= title_lines || !has_identifier(&without_comment(line)),
                "line {number}: this row is above the header; move it below"
            );
            let may_be_row =
                self.places[0].is_none() && start.starts_with('#') && !start.starts_with("# ");
            ensure!(
                !(may_be_row && has_identifier(line)),
                "line {number}: this may be a row or a comment; remove the #, or put a blank after it"
            );
        }
        let body =
            std::iter::repeat_n("", title_lines + 1).chain(lines(text).skip(title_lines + 1));
        let mut rows = Vec::new();
        for (line, cells) in cells(body, self.delimiter)? {
            // Lists that were joined together repeat their header.
            if cells != self.titles {
                rows.push(
                    self.read_row(line, &cells).map_err(|why| anyhow!("line {line}: {why}"))?,
                );
            }
        }
        let ignored =
            BTreeSet::from_iter(rows.iter().flat_map(|row| &row.ignored).map(|(title, _)| title));
        Ok(Table { ignored: ignored.into_iter().cloned().collect(), rows })
    }

    fn read_row(&self, line: u64, cells: &[String]) -> Result<TableRow> {
        ensure!(
            self.delimiter != b' '
                || cells.len() >= self.titles.len()
                || !self.places.contains(&None),
            "it has fewer fields than the header has words; write - for an empty one, or use commas"
        );
        let mut row =
            TableRow { line, values: vec![Vec::new(); self.columns.len()], ignored: Vec::new() };
        for (at, cell) in cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            // Cells beyond the header's end continue its last column.
            let at = at.min(self.titles.len() - 1);
            let Some(index) = self.places[at] else {
                ensure!(
                    !(cell.contains(['\n', self.delimiter.into()]) && has_identifier(cell)),
                    "a quote here makes one cell of the next rows; remove it"
                );
                let title = &self.titles[at];
                let title =
                    if title.is_empty() { format!("number {}", at + 1) } else { title.clone() };
                row.ignored.push((title, cell.clone()));
                continue;
            };
            for part in lines(cell) {
                let is_error = part.starts_with('#') && is_error_cell(part, false);
                let value = if is_error { part.into() } else { without_comment(part) };
                row.values[index].extend(fields(&value).filter(|value| value != "-"));
            }
        }
        for (title, index) in self.titles.iter().zip(&self.places) {
            if let Some(index) = *index
                && self.columns[index].kind == Kind::Required
            {
                let count = row.values[index].len();
                ensure!(count == 1, "the column {title:?} must have one value, and has {count}");
            }
        }
        Ok(row)
    }
}
