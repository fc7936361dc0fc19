//! A table that closes the ports if the rules are lost, as they are by `nft flush ruleset`.
//!
//! Nothing but its owner can change an owned table, and it lasts only as long as that process. So the
//! rules, which must outlast the enforcer, can't be in one.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use authkey_process::KillOnDrop;

use super::names::FALLBACK_TABLE;
use super::render;
use crate::{Error, Layout, tool};

/// A table that has not appeared after this long is reported.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Fallback {
    /// It ends when its input is closed.
    owner: KillOnDrop,
    script: String,
    /// Since when the table has not been seen, unless it has been.
    awaited: Option<Instant>,
}

impl Fallback {
    /// Makes sure that `current` is a live one for the ports of `layout`.
    pub(super) fn keep(current: &mut Option<Self>, layout: &Layout) -> Result<(), Error> {
        let script = render::fallback(layout);
        current.take_if(|old| old.script != script || old.owner.has_exited());
        match current {
            None => *current = Some(Self::start(script)?),
            Some(Self { awaited: awaited @ Some(_), .. }) => {
                if tool::run("nft", &["list tables"], "")?.contains(FALLBACK_TABLE) {
                    *awaited = None;
                }
            }
            Some(_) => {}
        }
        Ok(())
    }

    pub(super) fn last_error(&self) -> Option<Error> {
        let why = "a flush of the ruleset would open the ports, since nft has made no owned table; use Linux 5.13 and nft 1.0";
        self.awaited.filter(|since| since.elapsed() > TIMEOUT).map(|_| Error::Invalid(why.into()))
    }

    fn start(script: String) -> Result<Self, Error> {
        let spawn = |path: &str| {
            Command::new(path).arg("-i").stdin(Stdio::piped()).stdout(Stdio::null()).spawn()
        };
        let owner = KillOnDrop(tool::find("nft", spawn)?);
        let mut new = Self { owner, script, awaited: Some(Instant::now()) };
        let written =
            new.owner.0.stdin.as_mut().map(|input| input.write_all(new.script.as_bytes()));
        written.transpose().map_err(|error| Error::Run("nft", error))?;
        Ok(new)
    }
}
