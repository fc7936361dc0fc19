//! Lists with a header, whose columns are found by their titles.

use std::borrow::Cow;

use anyhow::{Result, anyhow, ensure};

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
    /// How many lines precede the header.
    pub title_lines: usize,
    pub rows: Vec<TableRow>,
    /// The titles of the columns that were not asked for.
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
            let blank_titles = std::iter::repeat_n("", title_lines + 1);
            let mut rows = Vec::new();
            for (line, cells) in
                cells(blank_titles.chain(lines(text).skip(title_lines + 1)), delimiter)?
            {
                // Lists that were joined together repeat their header.
                if cells != header {
                    let row =
                        Header { titles: &header, places: &places, columns }.read(line, &cells);
                    rows.push(row.map_err(|why| anyhow!("line {line}: {why}"))?);
                }
            }
            let ignored = header
                .into_iter()
                .zip(places)
                .filter(|(title, place)| place.is_none() && !title.is_empty());
            return Ok(Some(Table {
                title_lines,
                rows,
                ignored: ignored.map(|(title, _)| title).collect(),
            }));
        }
    }
    Ok(None)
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
fn find_columns(header: &[String], columns: &[Column]) -> Option<Vec<Option<usize>>> {
    let letters = |title: &String| title.to_lowercase().replace(|c: char| !c.is_alphabetic(), "");
    let header = Vec::from_iter(header.iter().map(letters));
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
    Some(places)
}

struct Header<'a> {
    titles: &'a [String],
    places: &'a [Option<usize>],
    columns: &'a [Column],
}

impl Header<'_> {
    fn read(&self, line: u64, cells: &[String]) -> Result<TableRow> {
        let mut row =
            TableRow { line, values: vec![Vec::new(); self.columns.len()], ignored: Vec::new() };
        for (at, cell) in cells.iter().enumerate() {
            // Cells beyond the header's end continue its last column.
            let at = at.min(self.titles.len() - 1);
            let Some(index) = self.places[at] else {
                row.ignored.push((self.titles[at].clone(), cell.clone()));
                continue;
            };
            let value = if cell.starts_with('#') && is_error_cell(cell, false) {
                cell.into()
            } else {
                without_comment(cell)
            };
            row.values[index].extend(fields(&value).filter(|value| value != "-"));
        }
        for (title, index) in self.titles.iter().zip(self.places) {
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
