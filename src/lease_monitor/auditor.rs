//! Makes the monitor's other calls to the agent on a thread of their own.
//!
//! Those calls share a connection with knocks, which a stranger can make slow. No cut may wait for that.

use std::sync::mpsc::{self, Receiver, Sender};

use authkey_io::Worker;
use authkey_proto::rpc::Request;

use crate::credentials::Credentials;
use crate::log;

type Call = Box<dyn FnOnce(&Credentials) + Send>;

pub struct Auditor {
    credentials: &'static Credentials,
    /// The thread starts with the first call, and ends when the sender is dropped.
    thread: Option<(Sender<Call>, Worker)>,
}

impl Auditor {
    pub fn new(credentials: &'static Credentials) -> Self {
        Self { credentials, thread: None }
    }

    /// Sends `requests` in order. The result disconnects once that is over.
    pub fn send(&mut self, requests: Vec<Request>) -> Receiver<()> {
        let (pending, done) = mpsc::channel();
        if !requests.is_empty() {
            self.call(move |credentials| {
                for request in &requests {
                    // The failure has been reported, and the rest would fare no better.
                    if credentials.ask(request).is_err() {
                        break;
                    }
                }
                drop(pending);
            });
        }
        done
    }

    /// Runs `call` after the earlier ones. If no thread can be started, it runs at once.
    pub fn call(&mut self, call: impl FnOnce(&Credentials) + Send + 'static) {
        let credentials = self.credentials;
        if self.thread.is_none() {
            let (sender, calls) = mpsc::channel::<Call>();
            let worker = Worker::spawn("authkey-audit", move |_| {
                log::never_block();
                for call in calls {
                    call(credentials);
                }
            });
            self.thread = worker.ok().map(|worker| (sender, worker));
        }
        match &self.thread {
            Some((sender, _)) => _ = sender.send(Box::new(call)),
            None => call(credentials),
        }
    }
}
