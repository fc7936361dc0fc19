//! Everything that the door's thread tends, and one turn of its work.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use authkey_proto::listener::Listener;

use super::answering::{Guests, Station};
use super::dialling::Dials;
use super::quarantine::Quarantine;
use super::thread::Order;
use super::{Deliver, Port};
use crate::abi::{Errno, Event, Result, lower};
use crate::credentials::Credentials;

/// The most events that one source gets in a turn, so that a flood on one starves no other.
const BATCH: usize = 32;

/// What to sleep on.
pub struct Rest {
    pub fds: Vec<RawFd>,
    pub until: Option<Instant>,
}

pub struct Hall {
    stations: Vec<Station>,
    dials: Dials,
    guests: Guests,
    quarantine: Quarantine,
    fabric: Arc<lower::Fabric>,
    credentials: &'static Credentials,
}

impl Hall {
    pub fn new(fabric: &Arc<lower::Fabric>, credentials: &'static Credentials) -> Result<Self> {
        Ok(Self {
            stations: Vec::new(),
            dials: Dials::new(credentials),
            guests: Guests::new(credentials),
            quarantine: Quarantine::new(fabric)?,
            fabric: fabric.clone(),
            credentials,
        })
    }

    pub fn add_listener(&mut self, port: Arc<Port>, protocol: Listener, deliver: Deliver) {
        if !self.stations.iter().any(|station| Arc::ptr_eq(&station.port, &port)) {
            self.stations.push(Station { port, protocol, deliver });
        }
    }

    pub fn remove_listener(&mut self, port: &Arc<Port>) {
        for station in self.stations.extract_if(.., |station| Arc::ptr_eq(&station.port, port)) {
            // The core forgets to free requests that are still queued.
            let events = std::iter::from_fn(|| station.port.queue().ok()?.next().ok()?);
            for event in events.take(BATCH * BATCH) {
                if let Event::Request { info, .. } = event {
                    self.quarantine.turn_away(&station.port, info, &[]);
                }
            }
        }
    }

    /// Does what there is to do now. Gives what to sleep on, unless there may be more.
    pub fn turn(&mut self, orders: Vec<Order>) -> Result<Option<Rest>> {
        for order in orders {
            match order {
                Order::Knock(task) => self.dials.knock(&mut self.quarantine, task),
                Order::GiveUp(errand) => self.dials.give_up(&mut self.quarantine, errand),
            }
        }
        // One source's failure must not keep the others waiting.
        let mut failure = self.serve_quarantine().err();
        for station in &mut self.stations {
            failure = failure.or(serve(station, &mut self.guests, &mut self.quarantine).err());
        }
        if let Some(errno) = failure {
            return Err(errno);
        }
        match self.rest() {
            Err(Errno::AGAIN) => Ok(None),
            rest => rest.map(Some),
        }
    }

    fn serve_quarantine(&mut self) -> Result<()> {
        for _ in 0..BATCH {
            let Some((link, news)) = self.quarantine.next()? else { break };
            if self.dials.owns(link) {
                self.dials.hear(&mut self.quarantine, link, news);
            } else {
                self.guests.hear(&mut self.quarantine, link, news);
            }
        }
        Ok(())
    }

    fn rest(&self) -> Result<Rest> {
        let audit_due = self.credentials.flush_audit(false);
        let mut fds = self.quarantine.try_wait()?;
        for station in &self.stations {
            let queue = station.port.queue()?;
            self.fabric.try_wait(queue)?;
            fds.push(queue.wait_fd()?.as_raw_fd());
        }
        Ok(Rest { fds, until: self.quarantine.deadline().into_iter().chain(audit_due).min() })
    }
}

fn serve(station: &mut Station, guests: &mut Guests, quarantine: &mut Quarantine) -> Result<()> {
    for _ in 0..BATCH {
        match station.port.queue()?.next()? {
            Some(Event::Request { info, data, .. }) => {
                guests.receive(quarantine, station, info, &data)
            }
            // A caller gave up before its request was answered.
            Some(_) => {}
            None => break,
        }
    }
    Ok(())
}

impl Drop for Hall {
    fn drop(&mut self) {
        self.credentials.flush_audit(true);
    }
}
