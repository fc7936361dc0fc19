//! What a check found, for people or for programs.

use std::fmt::Display;

use anyhow::Result;
use authkey_proto::text::one_line;
use serde::Serialize;
use serde_json::json;

use crate::output::print_line;

/// The most characters of a detail or a fix, which may quote any program.
const MAX_TEXT: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Jobs may work, or the check could not tell.
    Warning,
    /// A job would fail, or go unprotected.
    Problem,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub detail: String,
    /// Only a warning or a problem has one.
    pub fix: Option<String>,
}

impl Finding {
    pub fn ok(check: &'static str, detail: impl Display) -> Self {
        Self { check, level: Level::Ok, detail: line(detail), fix: None }
    }

    pub fn warning(check: &'static str, detail: impl Display, fix: impl Display) -> Self {
        Self { check, level: Level::Warning, detail: line(detail), fix: Some(line(fix)) }
    }

    pub fn problem(check: &'static str, detail: impl Display, fix: impl Display) -> Self {
        Self { level: Level::Problem, ..Self::warning(check, detail, fix) }
    }

    /// Splits a message of the form "CAUSE; REMEDY". `fix` is used if it has no remedy.
    pub fn from_error(check: &'static str, error: impl Display, fix: &str) -> Self {
        let message = error.to_string();
        let (detail, fix) = message.split_once("; ").unwrap_or((&message, fix));
        Self::problem(check, detail, fix)
    }

    pub fn is_problem(&self) -> bool {
        self.level == Level::Problem
    }
}

fn line(text: impl Display) -> String {
    one_line(text).chars().take(MAX_TEXT).collect()
}

pub fn print_json(findings: &[Finding]) -> Result<()> {
    print_line(json!({"ok": !findings.iter().any(Finding::is_problem), "findings": findings}))
}

pub fn print_text(findings: &[Finding]) -> Result<()> {
    for Finding { check, level, detail, fix } in findings {
        let level = match level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Problem => "PROBLEM",
        };
        print_line(format_args!("{level:9}{check:11}{detail}"))?;
        if let Some(fix) = fix {
            print_line(format_args!("{:20}fix: {fix}", ""))?;
        }
    }
    let total = |level, noun| match findings.iter().filter(|found| found.level == level).count() {
        1 => format!("1 {noun}"),
        many => format!("{many} {noun}s"),
    };
    print_line(total(Level::Problem, "problem") + ", " + &total(Level::Warning, "warning"))
}
