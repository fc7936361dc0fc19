//! The door: a thread that makes and answers knocks, so that neither waits for the application to
//! poll. It touches only listeners and the quarantine, never the application's endpoints or memory.
//!
//! There is one for each fabric of the core. It starts at the first `fi_listen` or `fi_connect`,
//! and sleeps in `poll` when there is nothing to do.

mod answering;
mod dialling;
mod hall;
mod port;
mod quarantine;
mod relay;
mod thread;
mod waiting;
mod watchdog;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use authkey_proto::Denial;
use authkey_proto::caller::{Answered, ConnectParams};
use authkey_proto::listener::{Admitted, Listener};

pub use self::port::Port;
use self::thread::{Order, Shared};
use crate::abi::{Errno, Info, Result, lock, lower};

/// The most strangers that a door holds a connection or a handshake for. One more pushes another out.
const MAX_GUESTS: usize = 256;
/// How long each may stay.
const MAX_STAY: Duration = Duration::from_secs(10);

/// How a listener answers a caller that has proved nothing yet.
#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    /// In accept data, on a connection in quarantine that can then carry the agents' handshake.
    /// verbs 1.17 leaks at every reject, and 55 bytes at a time would be too slow for TLS.
    ByAccept,
    /// In reject data, the handshake too. tcp's data path trusts its peer, in this process: on an
    /// accepted connection, 16 bytes from a stranger crash it, whatever the domain.
    ByReject,
}

/// How a knock ended.
pub enum Outcome {
    /// The listener has proved itself.
    Proved(Box<Answered>),
    /// One end refused the other.
    Denied(Denial),
    /// The core failed, as it would have without us. Nothing was decided.
    Failed(Errno),
}

/// A request that has passed, for the application.
pub struct Admission {
    pub admitted: Admitted,
    /// The core's, with its handle.
    pub info: Info,
    /// The calling application's connect data.
    pub data: Vec<u8>,
}

type Reply = Box<dyn FnOnce(ErrandId, Outcome) + Send>;
type Deliver = Box<dyn Fn(Admission) -> Result<()> + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ErrandId(u64);

/// A knock in progress. Dropping it gives up.
pub struct Errand(ErrandId, Option<Arc<Shared>>);

impl Errand {
    pub fn id(&self) -> ErrandId {
        self.0
    }

    /// Drops one that has replied, without waking the door to give it up.
    pub fn done(mut self) {
        self.1 = None;
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        if let Some(door) = &self.1 {
            door.order(Order::GiveUp(self.0));
        }
    }
}

pub struct Door {
    fabric: Arc<lower::Fabric>,
    manner: Manner,
    running: Mutex<Option<Arc<Shared>>>,
}

impl Door {
    pub fn new(fabric: &Arc<lower::Fabric>, manner: Manner) -> Self {
        Self { fabric: fabric.clone(), manner, running: Mutex::default() }
    }

    /// Knocks from a domain like `pattern`'s. `reply` is called once, on the door's thread.
    pub fn knock(&self, pattern: Arc<Info>, dial: ConnectParams, reply: Reply) -> Result<Errand> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (shared, id) = (self.started()?, ErrandId(NEXT.fetch_add(1, Ordering::Relaxed)));
        shared.order(Order::Knock(Box::new(dialling::Task::new(id, pattern, dial, reply))));
        Ok(Errand(id, Some(shared)))
    }

    /// Starts to listen on `port`. `deliver` is called on the door's thread.
    pub fn listen(&self, port: &Arc<Port>, protocol: Listener, deliver: Deliver) -> Result<()> {
        let shared = self.started()?;
        port.listen(&self.fabric)?;
        shared.with_hall(|hall| hall.add_listener(port.clone(), protocol, deliver))?
    }

    /// When this returns, nothing more is delivered for `port`.
    pub fn stop_listening(&self, port: &Arc<Port>) {
        let running = lock(&self.running).clone();
        if let Some(shared) = running {
            // It fails only if the door has stopped, which comes to the same.
            let _ = shared.with_hall(|hall| hall.remove_listener(port));
        }
    }

    fn started(&self) -> Result<Arc<Shared>> {
        let mut running = lock(&self.running);
        match &*running {
            Some(shared) if shared.worker.is_running() => Ok(shared.clone()),
            _ => Ok(running.insert(Shared::start(&self.fabric, self.manner)?).clone()),
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if let Some(shared) = lock(&self.running).take() {
            shared.worker.stop();
        }
    }
}
