//! Lists without a header, whose fields are told apart by their order and their form.

use std::borrow::Cow;

use anyhow::Result;

/// A row's line number, and its fields.
pub type Row = (u64, Vec<String>);

/// Each row that is not blank or a comment.
///
/// A row is a record of CSV. No field holds a blank, a semicolon or a quote, so those divide a
/// cell further.
pub fn rows(text: &str) -> Result<Vec<Row>> {
    let mut rows = records(lines(text).map(without_comment), b',')?;
    for (_, cells) in &mut rows {
        *cells = cells.iter().flat_map(|cell| fields(cell)).collect();
    }
    rows.retain(|(_, fields)| !fields.is_empty());
    Ok(rows)
}

pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'))
}

pub fn fields(cell: &str) -> impl Iterator<Item = String> {
    cell.split(is_separator).filter(|field| !field.is_empty()).map(String::from)
}

/// The cells of each record of CSV.
pub fn records<'a>(lines: impl Iterator<Item = Cow<'a, str>>, delimiter: u8) -> Result<Vec<Row>> {
    // The blank keeps csv from skipping an empty line, and so miscounting the next one.
    let text = String::from_iter(lines.map(|line| line.into_owned() + " \n"));
    // A stray quote would join all the lines after it into one row.
    let has_paired_quotes = text.matches('"').count().is_multiple_of(2);
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter).quoting(has_paired_quotes);
    let mut rows = Vec::new();
    for record in builder.from_reader(text.as_bytes()).records() {
        let record = record?;
        let cells = record.iter().map(|cell| cell.trim().into());
        rows.push((record.position().map_or(0, csv::Position::line), cells.collect()));
    }
    Ok(rows)
}

/// A comment may start within quotes, as a spreadsheet writes one that holds a comma. The open quote
/// is closed, or it would swallow the next line.
pub fn without_comment(line: &str) -> Cow<'_, str> {
    let is_comment =
        |&at: &usize| !is_error_cell(&line[at..], line[..at].chars().all(is_separator));
    match line.find('#').filter(is_comment) {
        Some(at) if line[..at].matches('"').count() % 2 == 1 => format!("{}\"", &line[..at]).into(),
        Some(at) => line[..at].into(),
        None => line.into(),
    }
}

/// Whether `text` starts with what a spreadsheet writes for a failed formula, in whichever language,
/// or for a cell that is too narrow. As a comment that would hide the rest of its line. Where it
/// `is_first` on that line, a word in capitals is more often a comment.
pub fn is_error_cell(text: &str, is_first: bool) -> bool {
    let (word, after) = text.split_at(text.find(is_separator).unwrap_or(text.len()));
    let is_in_capitals = word.contains(char::is_uppercase)
        && !word.contains(|c: char| c.is_lowercase() || matches!(c, '1'..='9'));
    let is_too_narrow = word.len() > 2 && word.bytes().all(|c| c == b'#');
    let is_whole_cell = after.starts_with([',', ';', '\t', '"']);
    if is_first { is_in_capitals && is_whole_cell } else { is_in_capitals || is_too_narrow }
}

fn is_separator(c: char) -> bool {
    c.is_whitespace() || ",;\"".contains(c)
}
