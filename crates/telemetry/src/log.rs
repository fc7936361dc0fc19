//! Prints the events of `tracing` on stderr, one line each.

use std::{env, fmt, io};

use authkey_proto::text::one_line;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::registry::LookupSpan;

/// Names the least severe level that is printed.
const LEVEL_VARIABLE: &str = "AUTHKEY_LOG";

/// Starts the log of this process. A second call changes nothing.
pub fn init() {
    let setting = env::var_os(LEVEL_VARIABLE).unwrap_or_default();
    let level = parse_level(&setting.to_string_lossy());
    let subscriber = subscriber(level.unwrap_or(Level::INFO), is_journal(), io::stderr);
    if tracing::subscriber::set_global_default(subscriber).is_ok() && level.is_none() {
        tracing::warn!(
            "{LEVEL_VARIABLE} is {setting:?}, so info is used; set it to error, warn, info or debug"
        );
    }
}

fn parse_level(name: &str) -> Option<Level> {
    match name.trim().to_ascii_lowercase().as_str() {
        "error" => Some(Level::ERROR),
        "warn" => Some(Level::WARN),
        "info" | "" => Some(Level::INFO),
        "debug" => Some(Level::DEBUG),
        _ => None,
    }
}

/// Whether stderr is the stream that systemd connected to the journal. See systemd.exec(5).
fn is_journal() -> bool {
    let Ok(stderr) = rustix::fs::fstat(io::stderr()) else { return false };
    env::var("JOURNAL_STREAM")
        .is_ok_and(|stream| stream == format!("{}:{}", stderr.st_dev, stderr.st_ino))
}

fn subscriber<W>(level: Level, is_journal: bool, writer: W) -> impl Subscriber
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    // If stderr is closed there is nobody to tell.
    let builder = tracing_subscriber::fmt().log_internal_errors(false);
    builder
        .with_max_level(level)
        .with_writer(writer)
        .event_format(LineFormat { is_journal })
        .finish()
}

struct LineFormat {
    is_journal: bool,
}

impl<S, N> FormatEvent<S, N> for LineFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if self.is_journal {
            // The journal takes this prefix as the line's priority. See sd-daemon(3).
            line.write_str(match *event.metadata().level() {
                Level::ERROR => "<3>",
                Level::WARN => "<4>",
                Level::INFO => "<6>",
                _ => "<7>",
            })?;
        }
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        writeln!(line, "authkey: {}", one_line(message))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn printed(level: &str, is_journal: bool) -> String {
        let (reader, writer) = io::pipe().unwrap();
        let subscriber = subscriber(parse_level(level).unwrap(), is_journal, Arc::new(writer));
        tracing::subscriber::with_default(subscriber, || {
            tracing::error!("a\n<0>b");
            tracing::info!("c");
            tracing::debug!("d");
        });
        io::read_to_string(reader).unwrap()
    }

    #[test]
    fn each_event_at_or_above_the_level_is_one_line() {
        assert_eq!(printed("", false), "authkey: a <0>b\nauthkey: c\n");
        assert_eq!(printed("WARN", false), "authkey: a <0>b\n");
        assert_eq!(printed("debug", true), "<3>authkey: a <0>b\n<6>authkey: c\n<7>authkey: d\n");
        assert_eq!(parse_level("loud"), None);
    }
}
