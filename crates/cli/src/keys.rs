//! `authkey key`: shared keys, which let jobs connect to each other.

mod listing;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use authkey_proto::JobId;
use authkey_proto::shared::{KeyListing, KeyRequest, KeyResponse, MAX_MEMBERS, Member, SharedKey};
use clap::ArgGroup;

use crate::desk::{Authority, Purpose};
use crate::{parse, print, say};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a key and print it. Inside a job, that job is on its list
    Create {
        /// How long the key lasts, such as 90s, 2h or 7d
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse::expiry)]
        expires: Duration,
        /// Put this job on its list; may be repeated
        #[arg(long, value_name = "NAME")]
        job: Vec<JobId>,
        /// Put every job of this user on its list; may be repeated
        #[arg(long, value_name = "N")]
        uid: Vec<u32>,
    },
    /// Put a job or a user on a key's list
    #[command(group(ArgGroup::new("who").args(["job", "uid"]).required(true)))]
    Allow {
        /// The key, as `authkey key create` printed it
        key: SharedKey,
        #[command(flatten)]
        who: Who,
        /// How long it stays there [default: as long as the key lasts]
        #[arg(long, value_name = "DURATION", value_parser = parse::expiry)]
        expires: Option<Duration>,
    },
    /// Show your live keys, and who may use them
    List {
        /// Print one JSON array
        #[arg(long)]
        json: bool,
    },
    /// End a key, or shut one job or user out of it, and cut the connections that relied on that
    Revoke {
        /// The key, as `authkey key create` printed it
        key: SharedKey,
        #[command(flatten)]
        who: Who,
    },
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Who {
    /// One job, which need not have started
    #[arg(long, value_name = "NAME")]
    job: Option<JobId>,
    /// Every job of one user
    #[arg(long, value_name = "N")]
    uid: Option<u32>,
}

impl Who {
    fn member(self, authority: &Authority) -> Result<Option<Member>> {
        let job = self.job.map(|name| authority.job(name)).transpose()?;
        Ok(job.map(Member::Job).or(self.uid.map(Member::Uid)))
    }
}

pub fn run(command: Command) -> Result<()> {
    let authority = Authority::open(match command {
        Command::Create { .. } | Command::Allow { .. } => Purpose::Give,
        Command::List { .. } | Command::Revoke { .. } => Purpose::ListOrTake,
    })?;
    match command {
        Command::Create { expires, job, uid } => {
            let jobs = job.into_iter().map(|name| authority.job(name).map(Member::Job));
            let members = jobs.chain(uid.into_iter().map(Member::Uid).map(Ok));
            create(&authority, expires, members.collect::<Result<_>>()?)
        }
        Command::Allow { key, who, expires } => {
            let Some(member) = who.member(&authority)? else { bail!("name a --job or a --uid") };
            authority.ask(KeyRequest::Allow(key, member.clone(), expires))?;
            say(format_args!("{member} is on the list of {}", key.id()));
            Ok(())
        }
        Command::List { json } => {
            let keys = list(&authority)?;
            print(&if json { listing::json(&keys) } else { listing::text(&keys) })
        }
        Command::Revoke { key, who } => {
            let member = who.member(&authority)?;
            authority.ask(KeyRequest::Revoke(key, member.clone()))?;
            let whom = member.map_or("everyone".into(), |member| member.to_string());
            say(format_args!("revoked {} for {whom}", key.id()));
            Ok(())
        }
    }
}

fn create(authority: &Authority, lifetime: Duration, members: Vec<Member>) -> Result<()> {
    ensure!(
        members.len() <= MAX_MEMBERS,
        "a key has at most {MAX_MEMBERS} members; name their user with --uid, or make several keys"
    );
    let KeyResponse::Created(key) = authority.ask(KeyRequest::Create(lifetime))? else {
        bail!("the agent made no key; run the same authkey release inside and outside the job");
    };
    if members.is_empty() && !authority.in_job() {
        say("no job may use this key yet; list one with `authkey key allow KEY --job NAME`");
    }
    let allow = |member| authority.ask(KeyRequest::Allow(key, member, None)).map(drop);
    members.into_iter().try_for_each(allow).and_then(|()| print(&format!("{key}\n"))).inspect_err(
        // Nobody was told of it. If this fails too, it shows in the list until it expires.
        |_| drop(authority.ask(KeyRequest::Revoke(key, None))),
    )
}

fn list(authority: &Authority) -> Result<Vec<KeyListing>> {
    let mut keys: Vec<KeyListing> = Vec::new();
    while let KeyResponse::Next(Some(next)) =
        authority.ask(KeyRequest::Next(keys.last().map(|last| last.key)))?
    {
        keys.push(next);
    }
    keys.sort_by_key(|listing| listing.expires);
    Ok(keys)
}
