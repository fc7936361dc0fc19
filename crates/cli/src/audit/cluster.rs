//! The whole cluster's records, a page at a time from the authority.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use authkey_audit::{Entry, Event, Record, ascii};
use authkey_authority_client::{CallError, Connection, ask};
use authkey_cluster::control;
use authkey_cluster::wire::{AdminRequest, AuditPage, AuditQuery, Gap, Response};
use authkey_io::{frame, host};

use crate::admin::Admin;
use crate::agent;
use crate::input::path_var;
use crate::output::{printable, say};

const PAGE_TIMEOUT: Duration = Duration::from_secs(35);
/// How many records of lost records are spelled out.
const MAX_LOSSES_SHOWN: u64 = 8;

/// How this user reaches the authority.
enum Route {
    Administrator(Box<Connection>),
    AuthoritySocket(PathBuf),
    Agent(PathBuf),
}

pub struct ClusterSource {
    route: Route,
    query: AuditQuery,
    page: std::vec::IntoIter<Record>,
    is_last_page: bool,
    /// How many gaps the answer has had so far.
    pub gaps: u64,
}

impl ClusterSource {
    /// Gives `None` on a host of no cluster, and for root on a node, who has that node's own trail.
    pub fn open(admin: &Admin, query: AuditQuery) -> Result<Option<Self>> {
        let config = admin.config.load(&[]).unwrap_or_default();
        let route = if admin.has_identity(&config) {
            let local = |why| anyhow!("{why}. For this host's own records, pass --local");
            Route::Administrator(admin.connect().map_err(local)?.into())
        } else if host::uid() == 0 || path_var("AUTHKEY_HOME").is_some() {
            return Ok(None);
        } else if config.authority.socket.exists() {
            Route::AuthoritySocket(config.authority.socket)
        } else if config.agent.socket.exists() {
            Route::Agent(config.agent.socket)
        } else {
            return Ok(None);
        };
        Ok(Some(Self { route, query, page: Vec::new().into_iter(), is_last_page: false, gaps: 0 }))
    }

    pub fn next(&mut self) -> Result<Option<Entry>> {
        loop {
            if let Some(record) = self.page.next() {
                self.note_loss(&record);
                return Ok(Some(Entry { json: ascii(record.to_line()).trim_end().into(), record }));
            }
            if self.is_last_page {
                return Ok(None);
            }
            let AuditPage { lines, next, gaps } = self.ask()?;
            for gap in gaps {
                match gap {
                    Gap::Running(job) => {
                        say!("job {job} is running, so its latest traffic has yet to be summed up")
                    }
                    Gap::Missing(why) => {
                        say!("INCOMPLETE: {why}");
                        self.gaps += 1;
                    }
                }
            }
            (self.query.after, self.is_last_page) = (next, next.is_none());
            self.page =
                Vec::from_iter(lines.lines().filter_map(|line| Record::from_line(line.as_bytes())))
                    .into_iter();
        }
    }

    /// A gap that names a peer is in that node's own trail, and one that names a job is in its summaries.
    fn note_loss(&mut self, record: &Record) {
        let events = &self.query.events;
        let is_asked =
            record.job.is_none() || events.is_empty() || events.contains(&Event::Traffic);
        if record.event != Event::AuditGap || record.peer_node.is_some() || !is_asked {
            return;
        }
        self.gaps += 1;
        if self.gaps <= MAX_LOSSES_SHOWN {
            let job = record.job.as_ref().map(|job| format!(", job {job}")).unwrap_or_default();
            let why = printable(record.detail.as_deref().unwrap_or("records were lost"));
            say!(
                "INCOMPLETE: {}{job} at {}: {why}",
                printable(&record.node),
                printable(&record.time)
            );
        }
    }

    fn ask(&mut self) -> Result<AuditPage> {
        let query = self.query.clone();
        match &mut self.route {
            Route::Administrator(connection) => {
                Ok(ask!(connection, AdminRequest::Audit(query), Response::AuditPage(page) => page)?)
            }
            Route::Agent(socket) => match control::ask(socket, &control::Request::Audit(query))? {
                control::Response::AuditPage(page) => Ok(page),
                _ => bail!(agent::UNEXPECTED_RESPONSE),
            },
            Route::AuthoritySocket(socket) => match exchange(socket, &query) {
                Ok(Response::AuditPage(page)) => Ok(page),
                Ok(Response::Failed(why) | Response::Unavailable(why)) => bail!(why),
                Ok(_) => bail!(CallError::UnexpectedResponse),
                Err(why) => bail!(
                    "the authority does not answer at {socket:?}: {why}; try again, or pass --local"
                ),
            },
        }
    }
}

fn exchange(socket: &Path, query: &AuditQuery) -> io::Result<Response> {
    let stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(PAGE_TIMEOUT))?;
    frame::write(&stream, query)?;
    frame::read(&stream, frame::MAX_LEN)
}
