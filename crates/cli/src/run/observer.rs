//! Watches which transports the command and its descendants use.

use std::io;
use std::sync::mpsc::{self, Receiver};

use authkey_io::{Worker, host};
use authkey_observer::{Observation, Scanner, procfs};

pub struct Observer {
    worker: io::Result<Worker>,
    observations: Receiver<io::Result<Vec<Observation>>>,
}

impl Observer {
    pub fn start() -> Self {
        let (sender, observations) = mpsc::channel();
        let processes = || Ok(procfs::descendants()?.into_iter().map(|pid| (pid, None)).collect());
        let worker = Scanner::new(host::uid(), processes).and_then(|scanner| {
            Worker::spawn("authkey-observer", move |context| {
                let _ = sender.send(scanner.run(context, |_| Vec::new()));
            })
        });
        Self { worker, observations }
    }

    pub fn finish(self) -> io::Result<Vec<Observation>> {
        self.worker?.stop();
        self.observations.recv().unwrap_or_else(|_| Err(io::Error::other("the observer panicked")))
    }
}
