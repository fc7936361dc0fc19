//! The period of a query, from times as people type them.

use authkey_audit::Record;
use authkey_cluster::config;
use authkey_cluster::wire::AuditQuery;
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use crate::output::say;

#[derive(clap::Args)]
pub struct Period {
    /// Only from this time, such as "2030-01-31 09:00", a date, 09:00, yesterday, or 2h for two hours
    /// ago. It is in this host's zone unless one follows, such as UTC, +01:00 or Europe/Paris
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse(text, Time::MIN, &ZonedDateTime::now()))]
    since: Option<Moment>,
    /// Only up to this time, or to the end of this date
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse(text, Time::MAX, &ZonedDateTime::now()))]
    until: Option<Moment>,
}

#[derive(Clone, Debug)]
struct Moment {
    time: ZonedDateTime,
    /// Whether the text named no zone, so that this host's was taken.
    is_zone_assumed: bool,
}

impl Period {
    pub fn query(&self) -> AuditQuery {
        let [since, until] = [&self.since, &self.until]
            .map(|moment| moment.as_ref()?.time.timestamp().try_into().ok());
        AuditQuery { since, until, ..AuditQuery::default() }
    }

    /// Records' times are in UTC, so a user must see how theirs was taken.
    pub fn show_zones(&self) {
        for (option, moment) in [("--since", &self.since), ("--until", &self.until)] {
            if let Some(Moment { time, is_zone_assumed: true }) = moment {
                say!("{option} is {}, which is {:.0}", time.strftime("%F %T %Z"), time.timestamp());
            }
        }
    }

    /// A summary is in the period if any of its own is.
    pub fn contains(&self, record: &Record) -> bool {
        let time = |text: &String| text.parse::<Timestamp>().ok();
        let began = record.since.as_ref().unwrap_or(&record.time);
        self.since
            .as_ref()
            .is_none_or(|since| time(&record.time).is_some_and(|end| since.time.timestamp() <= end))
            && self.until.as_ref().is_none_or(|until| {
                time(began).is_some_and(|start| start <= until.time.timestamp())
            })
    }
}

/// A record's time without its fraction.
pub fn to_the_second(time: &str) -> String {
    time.split_once('.').map_or(time.into(), |(time, _)| format!("{time}Z"))
}

/// A date alone means `time_of_day` on it.
fn parse(text: &str, time_of_day: Time, now: &ZonedDateTime) -> Result<Moment, String> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let ago = || now.timestamp().checked_sub(config::duration(text.trim_end_matches(" ago"))?).ok();
    let exact = text.parse().ok().or_else(ago).or((text == "now").then(|| now.timestamp()));
    let moment = |time: Option<ZonedDateTime>, is_zone_assumed| {
        Some(Moment { time: time?, is_zone_assumed })
    };
    let with_zone = || {
        let (civil, zone) = text.rsplit_once(' ')?;
        let zone = if zone.eq_ignore_ascii_case("Z") { "UTC" } else { zone };
        let zone = jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(zone).ok()?;
        moment(parse_civil(civil, time_of_day, &now.with_time_zone(zone)), false)
    };
    moment(exact.map(|time| time.to_zoned_datetime(TimeZone::UTC)), false)
        .or_else(|| moment(parse_civil(&text, time_of_day, now), true))
        .or_else(with_zone)
        .filter(|moment| moment.time.timestamp() >= Timestamp::UNIX_EPOCH)
        .ok_or(r#"give a time such as "2030-01-31 12:00" or "2030-01-31 12:00 UTC", a date, or an age such as 2h"#.into())
}

/// Reads a date, a time of today, or both, in the zone of `now`.
fn parse_civil(text: &str, time_of_day: Time, now: &ZonedDateTime) -> Option<ZonedDateTime> {
    let date = |text: &str| match text.to_ascii_lowercase().as_str() {
        "today" => Some(now.date()),
        "yesterday" => now.date().yesterday().ok(),
        other => Date::strptime("%Y-%m-%d", other.replace('/', "-")).ok(),
    };
    let time = |text: &str| {
        ["%H:%M:%S%.f", "%H:%M"].into_iter().find_map(|format| Time::strptime(format, text).ok())
    };
    let both = || text.rsplit_once([' ', 'T']).and_then(|(day, hour)| date(day).zip(time(hour)));
    let (date, time) =
        date(text).zip(Some(time_of_day)).or(Some(now.date()).zip(time(text))).or_else(both)?;
    date.to_datetime(time).to_zoned_datetime(now.time_zone().clone()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_type_them() {
        let now = "2026-12-30T10:00:00Z"
            .parse::<Timestamp>()
            .unwrap()
            .to_zoned_datetime(TimeZone::fixed(jiff::tz::offset(1)));
        let read = |text| {
            parse(text, Time::MIN, &now)
                .map(|moment| (moment.time.timestamp().to_string(), moment.is_zone_assumed))
        };
        for text in [
            "2026-12-29 09:00",
            " 2026-12-29  9:00:00",
            "2026-12-29T09:00",
            "2026/12/29 09:00",
            "Yesterday 9:00",
        ] {
            assert_eq!(read(text), Ok(("2026-12-29T08:00:00Z".into(), true)), "{text}");
        }
        for text in [
            "2026-12-29T08:00:00Z",
            "2026-12-29 08:00 UTC",
            "2026-12-29 10:00 +02:00",
            "26h",
            "1d 2h ago",
        ] {
            assert_eq!(read(text), Ok(("2026-12-29T08:00:00Z".into(), false)), "{text}");
        }
        assert_eq!(read("2026-12-29").unwrap().0, "2026-12-28T23:00:00Z");
        assert_eq!(read("09:30").unwrap().0, "2026-12-30T08:30:00Z");
        for text in
            ["", "29-12-2026", "12/11/26", "2026-12-29 25:00", "2026-12-29 09:00 Mars", "9999y"]
        {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
