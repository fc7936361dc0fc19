//! The thread that enrols, and waits for the authority's orders.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use authkey_agent::site;
use authkey_cluster::wire::{EnforcerRequest, NodeRequest, QUIET, Refusal, Report, Response};
use authkey_cluster::{CallError, Dialler, Link, SteadyClock, log};
use authkey_io::host;
use authkey_monitor::Head;
use authkey_proto::audit::{Event, Record};
use authkey_proto::{Denial, DenyReason};
use authkey_trust::link::Credential;
use authkey_trust::{Clock, Roots, SystemClock};

use crate::keeper::Message;
use crate::lag::Reading;
use crate::policy::Policy;
use crate::station::Station;

/// How long the authority may take over each step of a request.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Revocations go unheard meanwhile.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Each try to enrol costs the TPM seconds.
const LONGEST_PAUSE_TO_ENROL: Duration = Duration::from_secs(8);
/// How often the head of the audit trail is reported, if it has moved.
const HEAD_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Listener {
    station: Arc<Station>,
    keeper: Sender<Message>,
    /// The authority's time, as this machine counts it between answers.
    clock: SteadyClock,
    roots: Roots,
    credential: Option<Credential>,
    /// Whether the stored enrolment is known to be void.
    is_disowned: bool,
    /// What was last said of the authority, which is `None` while it is heard.
    cut_off: Option<Refusal>,
    pause: Duration,
}

/// What the authority has been told on one link.
struct Told {
    trouble: Option<Option<String>>,
    head: Option<Head>,
    head_due: Instant,
}

impl Listener {
    pub(crate) fn new(station: Arc<Station>, roots: Roots, keeper: Sender<Message>) -> Self {
        let path = station.config.agent.state.join("clock");
        Self {
            clock: SteadyClock::open(Arc::new(SystemClock), path, None),
            station,
            keeper,
            roots,
            credential: None,
            is_disowned: false,
            cut_off: Some(DenyReason::NoAuthority.into()),
            pause: FIRST_PAUSE,
        }
    }

    pub(crate) fn run(mut self) {
        while !self.is_stopping() {
            let outcome = match self.credential.clone() {
                Some(credential) => self.follow(&credential).map_err(Refusal::from),
                None => self.equip().map_err(Refusal::from),
            };
            if let Err(why) = outcome
                && !self.is_stopping()
            {
                self.give_up(why);
            }
        }
    }

    fn is_stopping(&self) -> bool {
        self.station.state().stopping
    }

    fn equip(&mut self) -> Result<(), site::Error> {
        let station = &self.station;
        if !self.is_disowned {
            self.credential = site::credential(&station.config)?;
        }
        if self.credential.is_none() {
            site::enrol_unaddressed(&station.config, &self.roots, None)?;
            station.note(station.record(Event::Enrol));
            log(format_args!("enrolled {}", station.name));
            self.is_disowned = false;
            let made = site::credential(&station.config)?;
            self.credential = Some(made.ok_or(Refusal::from(DenyReason::WrongTpm))?);
        }
        station.note(station.record(Event::TpmSign));
        Ok(())
    }

    fn follow(&mut self, credential: &Credential) -> Result<(), CallError> {
        let dialler = Dialler::new(self.station.authority.clone(), &self.roots, Some(credential))?;
        let (mut link, mut last) = (dialler.dial(PATIENCE)?, None);
        let mut told = Told { trouble: None, head: None, head_due: Instant::now() };
        while !self.is_stopping() {
            let asked = self.clock.uptime();
            let (policy, theirs) = match link.call(EnforcerRequest::Listen)? {
                Response::Orders(orders, crews, time) => {
                    self.roots = orders.roots.clone();
                    last = Some(Policy::new(orders, crews, last.as_ref())?);
                    (last.clone(), time)
                }
                Response::News(None, time) if last.is_some() => (None, time),
                _ => return Err(CallError::Confused),
            };
            let reading = self.read_clock(theirs, asked);
            let (done, wait) = mpsc::channel();
            let _ = self.keeper.send(Message::Heard(policy, reading, done));
            let _ = wait.recv();
            if self.is_stopping() {
                break;
            }
            self.set_cut_off(None);
            self.report(&mut link, &mut told)?;
            self.pause = FIRST_PAUSE;
            link.set_patience(QUIET + PATIENCE)?;
        }
        Ok(())
    }

    fn read_clock(&self, theirs: SystemTime, asked: Duration) -> Reading {
        self.station.state().skew = match theirs.duration_since(SystemTime::now()) {
            Ok(ahead) => ahead.as_secs_f64(),
            Err(behind) => -behind.duration().as_secs_f64(),
        };
        self.clock.follow(theirs, asked);
        Reading(self.clock.now(), Instant::now())
    }

    fn report(&self, link: &mut Link, told: &mut Told) -> Result<(), CallError> {
        let trouble = self.station.state().trouble.clone();
        if told.trouble.replace(trouble.clone()).as_ref() != Some(&trouble) {
            link.call(EnforcerRequest::Trouble(trouble))?;
        }
        if told.head_due <= Instant::now() {
            told.head_due = Instant::now() + HEAD_INTERVAL;
            let head = self.station.trail.head();
            if head != told.head {
                link.call(NodeRequest::Report(Report { head: head.clone(), ..Report::default() }))?;
                told.head = head;
            }
        }
        Ok(())
    }

    /// Takes the consequences of a failure, and pauses before the next try.
    fn give_up(&mut self, why: Refusal) {
        if why.disowns() && self.credential.take().is_some() {
            self.is_disowned = true;
            let _ = self.keeper.send(Message::Disowned);
        }
        self.set_cut_off(Some(why));
        let longest = self.credential.as_ref().map_or(LONGEST_PAUSE_TO_ENROL, |_| LONGEST_PAUSE);
        // So that a cluster's enforcers don't all come back at once.
        let share = host::random().map_or(1.0, |[byte]| 0.5 + f64::from(byte) / 512.0);
        thread::sleep(self.pause.min(longest).mul_f64(share));
        self.pause = longest.min(self.pause * 2);
    }

    /// Notes whether the authority is being heard, and says so when that changes.
    fn set_cut_off(&mut self, why: Option<Refusal>) {
        let Station { name, authority, .. } = &*self.station;
        match &why {
            _ if why == self.cut_off => return,
            None => log(format_args!("enforcer {name} hears the authority at {authority}")),
            Some(why) if why.reason == DenyReason::NoAuthority => log(why),
            Some(why) => {
                log(why);
                let record = self.station.record(Event::Deny).because(Denial::ours(why.reason));
                self.station.note(Record { detail: why.detail.clone(), ..record });
            }
        }
        self.station.state().hears_authority = why.is_none();
        self.cut_off = why;
    }
}
