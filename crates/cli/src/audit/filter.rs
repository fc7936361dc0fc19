//! Which records to show.

use std::net::{IpAddr, SocketAddr};

use authkey_audit::{Event, Record};
use authkey_cluster::wire::AuditQuery;
use authkey_proto::{DenyReason, JobId};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use nix::unistd::User;
use serde::de::{DeserializeOwned, IntoDeserializer, value};

use super::times::Period;

/// A record must pass every option, and matches one that is repeated if it matches any value.
#[derive(clap::Args)]
pub struct Filter {
    /// Only this job's records, and other jobs' records of it
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    job: Vec<JobId>,
    /// Only this user's records, and other users' records of them
    #[arg(long, value_name = "NAME|UID", value_delimiter = ',', value_parser = parse_user)]
    user: Vec<u32>,
    /// Only records whose peer is this IP, IP:PORT, node or job
    #[arg(long, value_delimiter = ',', value_parser = parse_peer)]
    peer: Vec<Peer>,
    #[command(flatten)]
    pub period: Period,
    /// Only connections with this outcome
    #[arg(long, value_delimiter = ',', value_parser = outcome_parser())]
    outcome: Vec<Event>,
    /// Only this event, such as job_start
    #[arg(long, value_delimiter = ',', value_parser = parse_name::<Event>)]
    event: Vec<Event>,
    /// Only denials and cuts with this reason, such as other_job
    #[arg(long, value_delimiter = ',', value_parser = parse_name::<DenyReason>)]
    reason: Vec<DenyReason>,
}

#[derive(Clone)]
enum Peer {
    Ip(IpAddr),
    Address(SocketAddr),
    Name(String),
}

impl Filter {
    /// What the authority can narrow the records down by.
    pub fn query(&self) -> AuditQuery {
        let mut events = self.event.clone();
        if events.is_empty() {
            events.clone_from(&self.outcome);
            events.extend(self.outcome.contains(&Event::Allow).then_some(Event::Traffic));
        }
        if events.is_empty() && !self.reason.is_empty() {
            events = vec![Event::Deny, Event::Cut];
        }
        AuditQuery {
            jobs: self.job.clone(),
            users: self.user.clone(),
            events,
            ..self.period.query()
        }
    }

    pub fn matches(&self, record: &Record) -> bool {
        fn any<T>(wanted: &[T], matches: impl Fn(&T) -> bool) -> bool {
            wanted.is_empty() || wanted.iter().any(matches)
        }
        any(&self.job, |job| involves_job(record, job))
            && any(&self.user, |uid| record.uid == *uid || record.peer_uid == Some(*uid))
            && any(&self.peer, |peer| peer.matches(record))
            && any(&self.outcome, |outcome| *outcome == outcome_of(record))
            && any(&self.event, |event| record.event == *event)
            && any(&self.reason, |reason| record.reason == Some(*reason))
            && self.period.contains(record)
    }
}

impl Peer {
    fn matches(&self, record: &Record) -> bool {
        let is_at = |ip: IpAddr, peer: SocketAddr| peer.ip().to_canonical() == ip.to_canonical();
        match self {
            Self::Ip(ip) => record.peer.is_some_and(|peer| is_at(*ip, peer)),
            Self::Address(address) => record
                .peer
                .is_some_and(|peer| is_at(address.ip(), peer) && peer.port() == address.port()),
            Self::Name(name) => {
                record.peer_node.as_ref() == Some(name)
                    || record.peer_job.as_ref().is_some_and(|job| job.as_str() == name)
            }
        }
    }
}

/// A summary is of connections that were allowed.
fn outcome_of(record: &Record) -> Event {
    if record.event == Event::Traffic { Event::Allow } else { record.event }
}

/// Whether `job` is at either end of `record`.
pub fn involves_job(record: &Record, job: &JobId) -> bool {
    [&record.job, &record.peer_job].into_iter().flatten().any(|named| named == job)
}

fn outcome_parser() -> impl TypedValueParser<Value = Event> {
    PossibleValuesParser::new(["allow", "deny", "cut"]).try_map(|name| parse_name(&name))
}

fn parse_user(text: &str) -> Result<u32, String> {
    text.parse().or_else(|_| match User::from_name(text) {
        Ok(Some(user)) => Ok(user.uid.as_raw()),
        Ok(None) => Err("this host knows no such user; give the uid".into()),
        Err(error) => Err(format!("cannot look the user up: {error}; give the uid")),
    })
}

fn parse_peer(text: &str) -> Result<Peer, String> {
    if let Ok(ip) = text.parse() {
        Ok(Peer::Ip(ip))
    } else if let Ok(address) = text.parse() {
        Ok(Peer::Address(address))
    } else if !text.is_empty() && !text.contains([':', '/', '[']) {
        Ok(Peer::Name(text.into()))
    } else {
        Err("give an IP, IP:PORT, [IPv6]:PORT, or the name of a node or a job".into())
    }
}

/// Parses a name from the audit records' format. serde's error lists the valid ones.
fn parse_name<T: DeserializeOwned>(text: &str) -> Result<T, value::Error> {
    T::deserialize(text.into_deserializer())
}
