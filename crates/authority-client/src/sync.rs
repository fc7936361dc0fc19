//! The loop that keeps a service in step with the authority.

use std::thread;
use std::time::Duration;

use authkey_cluster::wire::{Refusal, WATCH_TIMEOUT};
use tracing::debug;

use crate::backoff::Backoff;
use crate::client::Client;
use crate::connection::{CallError, Connection, REQUEST_TIMEOUT};

const FIRST_CONNECT_BACKOFF: Duration = Duration::from_millis(100);

/// What a service does in the [`sync`] loop.
pub trait Subscriber {
    fn is_stopping(&self) -> bool;

    /// Opens a connection. It gives `None` if it has waited for a credential and got none.
    fn connect(&mut self) -> Result<Option<Connection>, Refusal>;

    /// [Waits](Client::watch) for the authority's next answer, and acts on it.
    fn poll(&mut self, connection: &mut Connection) -> Result<(), CallError>;

    /// The authority no longer honours the service's enrolment, so all that rests on that must end.
    fn on_enrolment_ended(&mut self, why: &Refusal);

    /// The client's [offline reason](Client::offline_reason) has changed.
    fn on_status_change(&mut self) {}

    /// The longest pause before the next attempt to connect.
    fn max_backoff(&self) -> Duration;
}

/// Connects, polls, and after a failure backs off and connects again, until `subscriber` stops.
pub fn sync(client: &Client, mut subscriber: impl Subscriber) {
    let mut max_backoff = subscriber.max_backoff();
    let mut backoff = Backoff::new(FIRST_CONNECT_BACKOFF, max_backoff);
    while !subscriber.is_stopping() {
        let Err(why) = poll_until_failure(client, &mut subscriber, &mut backoff) else { continue };
        if subscriber.is_stopping() {
            return;
        }
        if why.ends_enrolment() {
            subscriber.on_enrolment_ended(&why);
        }
        if client.set_offline_reason(Some(why)) {
            subscriber.on_status_change();
        }
        if subscriber.max_backoff() != max_backoff {
            max_backoff = subscriber.max_backoff();
            backoff = Backoff::new(FIRST_CONNECT_BACKOFF, max_backoff);
        }
        let delay = backoff.next_delay();
        debug!("trying the authority again in {} ms", delay.as_millis());
        thread::sleep(delay);
    }
}

/// Polls on one connection until that fails or `subscriber` stops.
fn poll_until_failure(
    client: &Client,
    subscriber: &mut impl Subscriber,
    backoff: &mut Backoff,
) -> Result<(), Refusal> {
    let Some(mut connection) = subscriber.connect()? else { return Ok(()) };
    loop {
        subscriber.poll(&mut connection)?;
        if subscriber.is_stopping() {
            return Ok(());
        }
        if client.set_offline_reason(None) {
            subscriber.on_status_change();
        }
        backoff.reset();
        // The first answer comes at once, and later ones only with a change or after a while.
        connection.set_timeout(WATCH_TIMEOUT + REQUEST_TIMEOUT);
    }
}
