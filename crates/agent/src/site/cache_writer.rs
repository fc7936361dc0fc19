//! Writes the agent's state to disk from a thread, so that a stalled disk delays no revocation.

use std::io;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use authkey_authority_client::StaleCache;
use authkey_io::{Worker, WorkerContext, lock};
use tracing::error;

/// How often a file that could be neither replaced nor removed is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
#[error(
    "the agent's state is not yet on disk, so after a restart a job that has ended could connect \
     until the authority is reached; check the disk of the state folder"
)]
pub(super) struct NotWritten;

/// Writes the newest value that it has been given. Dropping it writes what is still waiting.
#[derive(Debug)]
pub(super) struct CacheWriter<T> {
    queue: Arc<Queue<T>>,
    worker: Worker,
}

#[derive(Debug)]
struct Queue<T> {
    /// The newest value, until it has been written.
    unwritten: Mutex<Option<Arc<T>>>,
    emptied: Condvar,
}

impl<T: Send + Sync + 'static> CacheWriter<T> {
    pub(super) fn start(
        write: impl FnMut(&T) -> Result<(), StaleCache> + Send + 'static,
    ) -> io::Result<Self> {
        let queue = Arc::new(Queue { unwritten: Mutex::new(None), emptied: Condvar::new() });
        let shared = queue.clone();
        let worker = Worker::spawn("authkey-cache", move |context| shared.run(write, context))?;
        Ok(Self { queue, worker })
    }

    /// Queues `value` in place of any that is waiting. This never waits for the disk.
    pub(super) fn submit(&self, value: Arc<T>) {
        *lock(&self.queue.unwritten) = Some(value);
        self.worker.wake();
    }

    /// Waits until nothing is left to write, for at most `timeout`.
    pub(super) fn flush(&self, timeout: Duration) -> Result<(), NotWritten> {
        let unwritten = lock(&self.queue.unwritten);
        match self.queue.emptied.wait_timeout_while(unwritten, timeout, |value| value.is_some()) {
            Ok((_, wait)) if !wait.timed_out() => Ok(()),
            _ => Err(NotWritten),
        }
    }
}

impl<T> Queue<T> {
    fn run(&self, mut write: impl FnMut(&T) -> Result<(), StaleCache>, context: &WorkerContext) {
        let mut last_failure = None;
        loop {
            let is_last_round = context.is_stopping();
            let newest = lock(&self.unwritten).clone();
            if let Some(value) = newest {
                let failure = write(&value).err();
                match &failure {
                    None => {
                        lock(&self.unwritten).take_if(|newest| Arc::ptr_eq(newest, &value));
                        self.emptied.notify_all();
                    }
                    Some(why) if failure != last_failure => error!("{why}"),
                    Some(_) => {}
                }
                last_failure = failure;
            }
            if is_last_round {
                return;
            }
            context.wait(&[], last_failure.is_some().then_some(RETRY_INTERVAL));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_stalled_disk_holds_up_no_change_and_then_gets_the_newest() {
        let (started, writes) = mpsc::channel();
        let (resume, stall) = mpsc::channel::<()>();
        let writer = CacheWriter::start(move |value: &u32| {
            started.send(*value).unwrap();
            let _ = stall.recv_timeout(Duration::from_secs(30));
            Ok(())
        })
        .unwrap();
        writer.submit(1.into());
        assert_eq!(writes.recv(), Ok(1));
        writer.submit(2.into());
        writer.submit(3.into());
        assert!(writes.try_recv().is_err());
        assert!(writer.flush(Duration::ZERO).is_err());

        drop(resume);
        writer.flush(Duration::from_secs(30)).unwrap();
        assert_eq!(writes.try_iter().collect::<Vec<_>>(), [3]);
    }
}
