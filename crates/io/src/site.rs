//! The site's configuration, which a job's environment can neither move nor override.

use std::ops::Range;
use std::path::{Path, PathBuf};

use authkey_proto::{Method, Methods, text};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::file::{self, Access, Fault};

pub const PATH: &str = "/etc/authkey/authkey.toml";
const MAX_LEN: usize = 64 * 1024;
/// The tables that only the services read, so that a mistake in one stops no job.
const SERVICES: [&str; 8] =
    ["cluster", "agent", "authority", "users", "slurm", "enforcer", "ipsec", "audit"];
/// The most lines that are left out of the services' tables.
const MAX_FAULTS: usize = 64;
/// The most characters of a key that a message repeats.
const MAX_QUOTED: usize = 40;

/// The part of the configuration that the provider reads.
#[derive(Debug, PartialEq, Eq)]
pub struct Config {
    minimum_method: Method,
}

/// Without a configuration, every method is permitted.
impl Default for Config {
    fn default() -> Self {
        Self { minimum_method: Method::None }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "the site's configuration {path:?} can't be used: {fault}; ask the administrator to fix it"
)]
pub struct ConfigError {
    path: PathBuf,
    fault: String,
}

/// A faulty line in a service's table.
#[derive(Clone, Debug)]
pub struct OmittedLine<E = ConfigError> {
    pub table: &'static str,
    pub text: String,
    pub fault: E,
}

/// A list of methods of which the site permits none.
#[derive(Debug, thiserror::Error)]
#[error(
    "minimum_method in {PATH} is {minimum}, which rules out {asked}; use the {minimum} method, as \
     `authkey run --method {minimum} -- COMMAND` does",
    minimum = minimum.name()
)]
pub struct MethodTooWeak {
    minimum: Method,
    asked: Methods,
}

impl Config {
    /// Reads [`PATH`]. Only a file that doesn't exist gives the defaults.
    pub fn load() -> Result<Self, ConfigError> {
        parse_file(Path::new(PATH), Self::parse)
    }

    /// Those of `asked` that the site permits.
    pub fn permitted(&self, asked: Methods) -> Result<Methods, MethodTooWeak> {
        let minimum = self.minimum_method;
        asked.at_least(minimum).ok_or(MethodTooWeak { minimum, asked })
    }

    fn parse(contents: &[u8]) -> Result<Self, String> {
        let (text, _) = without_faulty_lines(decode(contents)?, check_syntax)?;
        let (text, (table, _)) = (&text, DeTable::parse_recoverable(&text));
        let mut config = Self::default();
        for (key, value) in table.get_ref() {
            config
                .set(key.get_ref(), value.get_ref())
                .map_err(|why| fault_at(text, key.span(), why))?;
        }
        Ok(config)
    }

    fn set(&mut self, key: &str, value: &DeValue<'_>) -> Result<(), &'static str> {
        match key {
            "minimum_method" => {
                let method = value.as_str().and_then(Method::named);
                self.minimum_method = method.ok_or(r#"it must be "tpm", "key" or "none""#)?;
            }
            // A misspelt key, or one under a heading, would otherwise quietly set nothing.
            _ if SERVICES.contains(&key) => match value.as_table() {
                Some(table) if table.keys().any(|key| key.get_ref().starts_with("minimum")) => {
                    return Err("minimum_method must come before every table");
                }
                Some(_) => {}
                None => return Err("it must be a table, under a heading in square brackets"),
            },
            _ => {
                return Err("there is no such key or table; there are minimum_method, [cluster], \
                            [agent], [authority], [users], [slurm], [enforcer] and [audit]");
            }
        }
        Ok(())
    }
}

/// Reads the whole of the configuration at `path`. It leaves out each faulty line in a service's
/// table.
pub fn load_whole<T: DeserializeOwned + Default>(
    path: &Path,
) -> Result<(T, Vec<OmittedLine>), ConfigError> {
    parse_file(path, |contents| {
        Config::parse(contents)?;
        let mut config = T::default();
        let (_, faults) = without_faulty_lines(decode(contents)?, |text| {
            check_syntax(text)?;
            config = toml::from_str(text)
                .map_err(|error| (error.span().unwrap_or_default(), error.message().into()))?;
            Ok(())
        })?;
        let error = |OmittedLine { table, text, fault }| OmittedLine {
            table,
            text,
            fault: ConfigError { path: path.into(), fault },
        };
        Ok((config, faults.into_iter().map(error).collect()))
    })
}

/// Where a fault is, and what.
type Located = (Range<usize>, String);

fn check_syntax(text: &str) -> Result<(), Located> {
    let Err(error) = DeTable::parse(text) else { return Ok(()) };
    let span = error.span().unwrap_or_default();
    // An unclosed list is noticed only in the next table, which is not at fault.
    let mut line_ends = text.rmatch_indices('\n').map(|(at, _)| at).filter(|at| *at < span.start);
    if let Some(end) = line_ends.find(|at| service_of_heading(&text[at + 1..]).is_some())
        && let Err(earlier) = DeTable::parse(&text[..end])
    {
        return Err((earlier.span().unwrap_or_default(), not_toml(&earlier)));
    }
    Err((span, not_toml(&error)))
}

fn not_toml(error: &toml::de::Error) -> String {
    format!("it is not valid TOML ({})", error.message())
}

/// Empties lines of the services' tables until `check` passes, so that a mistake in one service's
/// settings stops nothing else. Any other fault is an error.
fn without_faulty_lines(
    mut text: String,
    mut check: impl FnMut(&str) -> Result<(), Located>,
) -> Result<(String, Vec<OmittedLine<String>>), String> {
    let mut faults: Vec<OmittedLine<String>> = Vec::new();
    while let Err((span, why)) = check(&text) {
        let fault = fault_at(&text, span.clone(), &why);
        let mut lines: Vec<_> = text.split('\n').collect();
        let faulty = faulty_lines(&lines, line_at(&text, span.start) - 1);
        let Some((table, range)) = faulty.filter(|_| faults.len() < MAX_FAULTS) else {
            return Err(faults.into_iter().next().map_or(fault, |first| first.fault));
        };
        faults.push(OmittedLine { table, text: lines[range.clone()].join("\n"), fault });
        lines[range].fill("");
        text = lines.join("\n");
    }
    Ok((text, faults))
}

/// The lines to leave out for a fault that was noticed at `index`, and the service whose they are.
fn faulty_lines(lines: &[&str], index: usize) -> Option<(&'static str, Range<usize>)> {
    let is_heading = |line: &&str| line.trim_start().starts_with('[');
    let is_repeated = lines[..index].iter().any(|line| line.trim() == lines[index].trim());
    let range = if is_heading(&lines[index]) && is_repeated {
        index..index + 1 + lines[index + 1..].iter().take_while(|line| !is_heading(line)).count()
    } else {
        // An unclosed list is noticed only at its table's end.
        let is_setting =
            |line: &&str| !line.trim().is_empty() && service_of_heading(line).is_none();
        let last = lines[..=index].iter().rposition(is_setting)?;
        last..last + 1
    };
    let table = service_of_heading(lines[..=range.start].iter().rfind(|line| is_heading(line))?)?;
    let names_minimum =
        lines[range.clone()].iter().any(|line| line.trim_start().starts_with("minimum"));
    (!names_minimum).then_some((table, range))
}

/// The service whose table, or a part of it, begins with `line`.
fn service_of_heading(line: &str) -> Option<&'static str> {
    let name = line.trim_start().strip_prefix('[')?.trim_start_matches(['[', ' ']);
    SERVICES.into_iter().find(|service| name.split(['.', ']', ' ']).next() == Some(service))
}

fn parse_file<T: Default>(
    path: &Path,
    parse: impl FnOnce(&[u8]) -> Result<T, String>,
) -> Result<T, ConfigError> {
    let contents = file::read_optional(path, Access::NotWorldWritable, MAX_LEN);
    let parsed = match contents.map_err(|error| error.fault) {
        Ok(Some(contents)) => parse(&contents),
        // A link into a file system that isn't mounted must not lift the minimum.
        Ok(None) if path.ancestors().any(|step| step.is_symlink() && !step.exists()) => {
            Err("a symbolic link on the way to it leads nowhere".into())
        }
        Ok(None) => Ok(T::default()),
        Err(Fault::Io(error)) => Err(format!("{error}, and every user must be able to read it")),
        Err(Fault::Exposed(mode)) => {
            Err(format!("every user can write to it (mode {mode:03o}, where 644 would do)"))
        }
        Err(Fault::TooLong(_)) => Err(format!("it is larger than {MAX_LEN} bytes")),
        Err(other) => Err(other.to_string()),
    };
    parsed.map_err(|fault| ConfigError { path: path.into(), fault })
}

fn decode(contents: &[u8]) -> Result<String, String> {
    let text::Decoded { text, has_errors } = text::decode(contents);
    if has_errors {
        let line = line_at(&text, text.find(char::REPLACEMENT_CHARACTER).unwrap_or_default());
        return Err(format!("line {line}: it is not UTF-8 text; save it as UTF-8"));
    }
    if text.trim().is_empty() {
        return Err(
            "it is empty, as a failed copy would leave it; to set nothing, remove it".into()
        );
    }
    Ok(text.to_string())
}

/// The number of the line that holds the byte `at`.
fn line_at(text: &str, at: usize) -> usize {
    1 + text.bytes().take(at).filter(|byte| *byte == b'\n').count()
}

fn fault_at(text: &str, span: Range<usize>, why: &str) -> String {
    let line = line_at(text, span.start);
    let mut why = text::one_line(why);
    // A pasted no-break space or curly quote looks right in an editor, and so does a stray NUL.
    let mut setting =
        text.lines().nth(line - 1).unwrap_or_default().chars().take_while(|c| *c != '#');
    if let Some(odd) = setting.find(|c| !c.is_ascii() || *c == '\0') {
        why += &format!("; the line holds U+{:04X}, so retype it, and save as UTF-8", odd as u32);
    }
    let quote = |text: &str| format!("{:?}", String::from_iter(text.chars().take(MAX_QUOTED)));
    let (table, _) = DeTable::parse_recoverable(text);
    match key_at(table.get_ref(), span.start) {
        Some(key) => format!("line {line}, key {}: {why}", quote(key)),
        None if span.is_empty() => format!("line {line}: {why}"),
        None => format!("line {line}, at {}: {why}", quote(text.get(span).unwrap_or_default())),
    }
}

/// The innermost key whose name or value holds the byte `at`, or ends there.
fn key_at<'a>(table: &'a DeTable<'_>, at: usize) -> Option<&'a str> {
    let holds = |span: Range<usize>| (span.start..=span.end).contains(&at);
    table.iter().find_map(|(key, value)| {
        let is_here = holds(key.span()) || holds(value.span());
        key_within(value, at).or(is_here.then_some(key.get_ref()))
    })
}

fn key_within<'a>(value: &'a Spanned<DeValue<'_>>, at: usize) -> Option<&'a str> {
    match value.get_ref() {
        DeValue::Table(table) => key_at(table, at),
        DeValue::Array(items) => items.iter().find_map(|item| key_within(item, at)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn editors_do_not_change_the_minimum() {
        for text in [
            "minimum_method = \"tpm\"",
            "\u{feff}# ours\r\n\r\n\tminimum_method='TPM' # strict \r\n",
            "\"minimum_method\" = \" tpm \"\n\n",
        ] {
            assert_eq!(Config::parse(text.as_bytes()).unwrap().minimum_method, Method::Tpm);
        }
        let utf16 = "\u{feff}minimum_method = 'tpm'\r\n".encode_utf16();
        for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            let contents: Vec<u8> = utf16.clone().flat_map(bytes).collect();
            assert_eq!(Config::parse(&contents).unwrap().minimum_method, Method::Tpm);
        }
        assert_eq!(Config::parse(b"# nothing yet\n").unwrap(), Config::default());
    }

    #[test]
    fn a_fault_names_its_line_and_key() {
        for (text, start) in [
            (&b"\nminimum_method = \"munge\""[..], r#"line 2, key "minimum_method": it must be"#),
            (b"minimum_method = [\"tpm\"]", r#"line 1, key "minimum_method": it must be"#),
            (b"#\n\nminimum_method = tpm\n", r#"line 3, key "minimum_method": it is not valid"#),
            (b"minimum_method = \"tpm\n", r#"line 1, key "minimum_method": it is not valid"#),
            (
                b"minimum_method='tpm'\nminimum_method='key'",
                r#"line 2, at "minimum_method": it is not valid"#,
            ),
            (b"minimum-method = 'tpm'", r#"line 1, key "minimum-method": there is no such"#),
            (b"[site]\nminimum_method = 'tpm'", r#"line 1, key "site": there is no such"#),
            (b"[agent]\nminimum_method = 'tpm'", r#"line 1, key "agent": minimum_method must"#),
            (b"authority = 'head'", r#"line 1, key "authority": it must be a table"#),
            (b"\x1b[2J = 1", "line 1"),
            (b" \n", "it is empty"),
            (b"\n# caf\xe9\n", "line 2: it is not UTF-8"),
        ] {
            let fault = Config::parse(text).unwrap_err();
            assert!(fault.starts_with(start) && !fault.contains(char::is_control), "{fault}");
        }
        let pasted = Config::parse("minimum_method =\u{a0}'tpm'".as_bytes()).unwrap_err();
        assert!(pasted.contains("U+00A0"), "{pasted}");
    }

    #[test]
    fn a_mistake_in_a_services_table_leaves_the_minimum_in_force() {
        for mistake in [
            "lease = 30m",
            "networks = [\n  '10.0.0.0/8'",
            "a = 1\na = 2",
            "x = \"y",
            "[authority]\na = 1",
        ] {
            for rest in ["", "[slurm]\nlevel = 'observe'\n"] {
                let text = format!("minimum_method = 'tpm'\n[authority]\n{mistake}\n{rest}");
                assert_eq!(Config::parse(text.as_bytes()).unwrap().minimum_method, Method::Tpm);
            }
        }
        for text in ["[agent]\nminimum_method = tpm", "[agent]\n[slurm\n", "[agnet]\na = b"] {
            assert!(Config::parse(text.as_bytes()).is_err(), "{text}");
        }
    }

    #[test]
    fn size_and_nesting_are_bounded() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let load_comment = |len| {
            std::fs::write(&file, vec![b'#'; len]).unwrap();
            parse_file(file.path(), Config::parse)
        };
        assert!(load_comment(MAX_LEN).is_ok());
        assert!(load_comment(MAX_LEN + 1).unwrap_err().fault.starts_with("it is larger than"));
        for (start, step, end) in [("a = ", "[", ""), ("a = ", "{a=", ""), ("", "a.", "a = 1")] {
            let deep = [start, &step.repeat(20_000), end].concat();
            assert!(Config::parse(deep.as_bytes()).unwrap_err().len() < 300);
        }
    }
}
