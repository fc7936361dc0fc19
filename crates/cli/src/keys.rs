//! `authkey key`: shared keys, which let jobs connect to each other.

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use authkey_proto::JobId;
use authkey_proto::shared::{KeyListing, KeyRequest, KeyResponse, MAX_MEMBERS, Member, SharedKey};
use clap::ArgGroup;
use serde_json::{Value, json};

use crate::key_service::{Audit, KeyService};
use crate::output::{Format, print_line, say, time};
use crate::parse;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a key and print it. Inside a job, that job becomes a member
    Create {
        /// How long the key lasts, such as 90s, 2h or 7d
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse::expiry)]
        expires: Duration,
        /// Make this job a member; may be repeated
        #[arg(long, value_name = "NAME")]
        job: Vec<JobId>,
        /// Make every job of this user a member; may be repeated
        #[arg(long, value_name = "N")]
        uid: Vec<u32>,
    },
    /// Make a job or a user a member of a key
    #[command(group(ArgGroup::new("who").args(["job", "uid"]).required(true)))]
    Allow {
        /// The key, as `authkey key create` printed it
        key: SharedKey,
        #[command(flatten)]
        member: MemberArg,
        /// How long the membership lasts [default: as long as the key lasts]
        #[arg(long, value_name = "DURATION", value_parser = parse::expiry)]
        expires: Option<Duration>,
    },
    /// Show your keys that have not ended, and their members
    List(Format),
    /// Revoke a key, or one of its members, and cut the connections that relied on it
    Revoke {
        /// The key, as `authkey key create` printed it
        key: SharedKey,
        #[command(flatten)]
        member: MemberArg,
    },
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct MemberArg {
    /// One job, which need not have started
    #[arg(long, value_name = "NAME")]
    job: Option<JobId>,
    /// Every job of one user
    #[arg(long, value_name = "N")]
    uid: Option<u32>,
}

impl MemberArg {
    fn resolve(self, service: &KeyService) -> Result<Option<Member>> {
        match self.job {
            Some(name) => Ok(Some(Member::Job(service.full_job_name(name)?))),
            None => Ok(self.uid.map(Member::Uid)),
        }
    }
}

pub fn run(command: Command) -> Result<()> {
    let service = KeyService::open(match command {
        Command::Create { .. } | Command::Allow { .. } => Audit::Required,
        Command::List(_) | Command::Revoke { .. } => Audit::BestEffort,
    })?;
    match command {
        Command::Create { expires, job, uid } => {
            let jobs = job.into_iter().map(|name| service.full_job_name(name).map(Member::Job));
            let mut members = jobs.collect::<Result<Vec<_>>>()?;
            members.extend(uid.into_iter().map(Member::Uid));
            create(&service, expires, members)?;
        }
        Command::Allow { key, member, expires } => {
            let Some(member) = member.resolve(&service)? else { bail!("name a --job or a --uid") };
            service.ask(KeyRequest::Allow(key, member.clone(), expires))?;
            say!("{member} is on the list of {}", key.id());
        }
        Command::List(format) => list(&service, &format)?,
        Command::Revoke { key, member } => {
            let member = member.resolve(&service)?;
            service.ask(KeyRequest::Revoke(key, member.clone()))?;
            let whom = member.map_or("everyone".into(), |member| member.to_string());
            say!("revoked {} for {whom}", key.id());
        }
    }
    Ok(())
}

fn create(service: &KeyService, lifetime: Duration, members: Vec<Member>) -> Result<()> {
    ensure!(
        members.len() <= MAX_MEMBERS,
        "a key has at most {MAX_MEMBERS} members; name their user with --uid, or make several keys"
    );
    let KeyResponse::Created(key) = service.ask(KeyRequest::Create(lifetime))? else {
        bail!("the agent made no key; run the same authkey release inside and outside the job");
    };
    if members.is_empty() && !service.is_in_job() {
        say!("no job may use this key yet; list one with `authkey key allow KEY --job NAME`");
    }
    let allow = |member| service.ask(KeyRequest::Allow(key, member, None)).map(drop);
    let outcome = members.into_iter().try_for_each(allow).and_then(|()| print_line(key));
    if outcome.is_err() {
        // Nobody was told of the key. If this fails too, the key is listed until it expires.
        let _ = service.ask(KeyRequest::Revoke(key, None));
    }
    outcome
}

fn list(service: &KeyService, format: &Format) -> Result<()> {
    let mut keys: Vec<KeyListing> = Vec::new();
    while let KeyResponse::Next(Some(next)) =
        service.ask(KeyRequest::Next(keys.last().map(|last| last.key)))?
    {
        keys.push(next);
    }
    keys.sort_by_key(|listing| listing.expires);
    if format.json {
        return print_line(Value::from_iter(keys.into_iter().map(key_to_json)));
    }
    for KeyListing { key, expires, members } in keys {
        print_line(format_args!("{key} until {}", time(expires)))?;
        for (member, until) in members {
            print_line(format_args!("  {member} until {}", time(until)))?;
        }
    }
    Ok(())
}

fn key_to_json(KeyListing { key, expires, members }: KeyListing) -> Value {
    let member = |(member, until): (Member, SystemTime)| match member {
        Member::Job(job) => json!({"job": job, "expires": time(until)}),
        Member::Uid(uid) => json!({"uid": uid, "expires": time(until)}),
    };
    let members = Value::from_iter(members.into_iter().map(member));
    json!({"key": key.to_string(), "id": key.id(), "expires": time(expires), "members": members})
}
