//! What the door's thread shares with the application's.

use std::sync::{Arc, Mutex, MutexGuard};

use super::dialling::Task;
use super::hall::Hall;
use super::{ErrandId, Manner};
use crate::abi::{Errno, Result, lock, lower};
use crate::credentials::Credentials;
use crate::worker::{Rest, Work, Worker};

/// What the application's threads ask for without waiting.
pub enum Order {
    Knock(Box<Task>),
    GiveUp(ErrandId),
}

pub struct Shared {
    /// Stopping it closes the quarantine.
    pub worker: Arc<Worker>,
    /// Held while the thread works, and free while it sleeps. Empty once it has ended.
    hall: Mutex<Option<Hall>>,
    /// Held while waiting for `hall`, so that a busy thread can't take it straight back.
    turnstile: Mutex<()>,
    orders: Mutex<Vec<Order>>,
}

impl Shared {
    pub fn start(fabric: &Arc<lower::Fabric>, manner: Manner) -> Result<Arc<Self>> {
        let shared = Arc::new(Self {
            worker: Worker::new()?,
            hall: Mutex::new(Some(Hall::new(fabric, manner, Credentials::get()?)?)),
            turnstile: Mutex::default(),
            orders: Mutex::default(),
        });
        shared.worker.start("authkey", shared.clone())?;
        Ok(shared)
    }

    pub fn order(&self, order: Order) {
        if self.worker.is_running() {
            lock(&self.orders).push(order);
            self.worker.ring();
        }
    }

    /// Changes the hall between two of the thread's turns.
    pub fn with_hall<T>(&self, change: impl FnOnce(&mut Hall) -> T) -> Result<T> {
        if !self.worker.is_running() {
            return Err(Errno::BADSTATE);
        }
        let result = change(self.hall().as_mut().ok_or(Errno::BADSTATE)?);
        self.worker.ring();
        Ok(result)
    }

    fn hall(&self) -> MutexGuard<'_, Option<Hall>> {
        let _next_in_line = lock(&self.turnstile);
        lock(&self.hall)
    }
}

impl Work for Arc<Shared> {
    fn turn(&mut self) -> Result<Option<Rest>> {
        let orders = std::mem::take(&mut *lock(&self.orders));
        self.hall().as_mut().ok_or(Errno::BADSTATE)?.turn(orders)
    }

    fn finish(&mut self, exiting: bool) {
        let mut hall = self.hall();
        hall.iter().for_each(Hall::flush_audit);
        if !exiting {
            *hall = None;
        }
    }
}
