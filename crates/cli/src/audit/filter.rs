//! Which records to show.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use authkey_audit::{Event, Record};
use authkey_cluster::config;
use authkey_proto::{DenyReason, JobId};
use nix::unistd::User;
use serde::de::{DeserializeOwned, IntoDeserializer, value};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// A record must pass every option, and matches one that is repeated if it matches any value.
#[derive(clap::Args)]
pub struct Filter {
    /// Only this job's records, and other jobs' records of it
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    job: Vec<JobId>,
    /// Only this user's records, and other users' records of them
    #[arg(long, value_name = "NAME|UID", value_delimiter = ',', value_parser = user)]
    user: Vec<u32>,
    /// Only records whose peer is this IP, IP:PORT, node or job
    #[arg(long, value_delimiter = ',', value_parser = peer)]
    peer: Vec<Peer>,
    #[command(flatten)]
    period: Period,
    /// Only connections that ended up so
    #[arg(long, value_delimiter = ',')]
    outcome: Vec<Outcome>,
    /// Only this event, such as job_start
    #[arg(long, value_delimiter = ',', value_parser = named::<Event>)]
    event: Vec<Event>,
    /// Only denials and cuts with this reason, such as other_job
    #[arg(long, value_delimiter = ',', value_parser = named::<DenyReason>)]
    reason: Vec<DenyReason>,
}

#[derive(clap::Args)]
pub struct Period {
    /// Only from this time: 2030-01-31T12:00:00Z, 2030-01-31 (in UTC), or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = |text: &str| moment(text, "00:00:00"))]
    since: Option<SystemTime>,
    /// Only up to this time, or to the end of this date
    #[arg(long, value_name = "TIME", value_parser = |text: &str| moment(text, "23:59:59.999999"))]
    until: Option<SystemTime>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Outcome {
    Allow,
    Deny,
    Cut,
}

#[derive(Clone)]
enum Peer {
    Ip(IpAddr),
    Address(SocketAddr),
    Name(String),
}

impl Filter {
    pub fn passes(&self, record: &Record) -> bool {
        fn any<T>(wanted: &[T], matches: impl Fn(&T) -> bool) -> bool {
            wanted.is_empty() || wanted.iter().any(matches)
        }
        any(&self.job, |job| concerns(record, job))
            && any(&self.user, |uid| record.uid == *uid || record.peer_uid == Some(*uid))
            && any(&self.peer, |peer| peer.matches(record))
            && any(&self.outcome, |outcome| record.event == outcome.event())
            && any(&self.event, |event| record.event == *event)
            && any(&self.reason, |reason| record.reason == Some(*reason))
            && self.period.holds(record)
    }
}

impl Period {
    pub fn holds(&self, record: &Record) -> bool {
        let time = || rfc3339(&record.time);
        self.since.is_none_or(|since| time().is_some_and(|time| since <= time))
            && self.until.is_none_or(|until| time().is_some_and(|time| time <= until))
    }
}

impl Outcome {
    fn event(self) -> Event {
        match self {
            Self::Allow => Event::Allow,
            Self::Deny => Event::Deny,
            Self::Cut => Event::Cut,
        }
    }
}

impl Peer {
    fn matches(&self, record: &Record) -> bool {
        let is_at =
            |ip: IpAddr| record.peer.filter(|it| it.ip().to_canonical() == ip.to_canonical());
        match self {
            Self::Ip(ip) => is_at(*ip).is_some(),
            Self::Address(at) => is_at(at.ip()).is_some_and(|peer| peer.port() == at.port()),
            Self::Name(name) => {
                record.peer_node.as_ref() == Some(name)
                    || record.peer_job.as_ref().is_some_and(|job| job.as_str() == name)
            }
        }
    }
}

/// Whether `job` is at either end of `record`.
pub fn concerns(record: &Record, job: &JobId) -> bool {
    [&record.job, &record.peer_job].into_iter().flatten().any(|named| named == job)
}

fn user(text: &str) -> Result<u32, String> {
    text.parse().or_else(|_| match User::from_name(text) {
        Ok(Some(user)) => Ok(user.uid.as_raw()),
        Ok(None) => Err("this host knows no such user; give the uid".into()),
        Err(error) => Err(format!("cannot look the user up: {error}; give the uid")),
    })
}

fn peer(text: &str) -> Result<Peer, String> {
    text.parse().map(Peer::Ip).or(text.parse().map(Peer::Address)).or_else(|_| {
        let is_name = !text.is_empty() && !text.contains([':', '/', '[']);
        let remedy = "give an IP, IP:PORT, [IPv6]:PORT, or the name of a node or a job";
        is_name.then(|| Peer::Name(text.into())).ok_or(remedy.into())
    })
}

/// The error lists the names.
fn named<T: DeserializeOwned>(text: &str) -> Result<T, value::Error> {
    T::deserialize(text.into_deserializer())
}

/// A date alone means `time_of_day` on it.
fn moment(text: &str, time_of_day: &str) -> Result<SystemTime, String> {
    let ago = |ago: Duration| SystemTime::now().checked_sub(ago);
    rfc3339(text)
        .or_else(|| rfc3339(&format!("{text}T{time_of_day}Z")))
        .or_else(|| ago(config::duration(text.trim_end_matches(" ago"))?))
        .ok_or("give a time such as 2030-01-31T12:00:00Z, a date, or an age such as 2h".into())
}

fn rfc3339(text: &str) -> Option<SystemTime> {
    OffsetDateTime::parse(text, &Rfc3339).ok().map(Into::into)
}
