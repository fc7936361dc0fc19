//! What a check found, for people or for programs.

use std::fmt::Display;

use authkey_proto::text::one_line;
use serde::Serialize;
use serde_json::json;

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
    /// Present unless all is well.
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

    /// From one of our messages, "CAUSE; REMEDY". `fix` serves if it has no remedy.
    pub fn from_error(check: &'static str, error: impl Display, fix: &str) -> Self {
        let message = error.to_string();
        let (detail, fix) = message.split_once("; ").unwrap_or((&message, fix));
        Self::problem(check, detail, fix)
    }

    pub fn late(check: &'static str, why: impl Display) -> Self {
        let fix = "look for a stopped process or a stalled file system; on a slow host, raise \
                   --time-limit";
        Self::problem(check, format_args!("the check {why}"), fix)
    }
}

fn line(text: impl Display) -> String {
    one_line(text).chars().take(MAX_TEXT).collect()
}

fn count(findings: &[Finding], level: Level) -> usize {
    findings.iter().filter(|finding| finding.level == level).count()
}

pub fn json(findings: &[Finding]) -> String {
    format!("{}\n", json!({"ok": count(findings, Level::Problem) == 0, "findings": findings}))
}

pub fn text(findings: &[Finding]) -> String {
    let lines = |Finding { check, level, detail, fix }: &Finding| {
        let level = match level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Problem => "PROBLEM",
        };
        let fix = fix.as_ref().map(|fix| format!("{:20}fix: {fix}\n", "")).unwrap_or_default();
        format!("{level:9}{check:11}{detail}\n{fix}")
    };
    let total = |level, noun| match count(findings, level) {
        1 => format!("1 {noun}"),
        many => format!("{many} {noun}s"),
    };
    let (problems, warnings) = (total(Level::Problem, "problem"), total(Level::Warning, "warning"));
    format!("{}{problems}, {warnings}\n", findings.iter().map(lines).collect::<String>())
}
