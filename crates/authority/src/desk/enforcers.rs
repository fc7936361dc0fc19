//! What enforcers ask, and what an administrator says of them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use authkey_audit::Event;
use authkey_cluster::wire::{
    Binding, EnforcerInfo, EnforcerRequest, FilterPolicy, JobAddresses, Response, WATCH_TIMEOUT,
};
use authkey_net::Interface;
use authkey_proto::text::one_line;
use authkey_proto::{Clock, JobId, NodeName};

use super::admin::{Admin, about};
use super::{Desk, Reply, Visit, Wait, enrolment, status};
use crate::Error;
use crate::books::Books;
use crate::books::guards::Changes;
use crate::books::orders::Crew;
use crate::error::ensure;
use crate::store::Batch;

/// Renewals ring no bell, since they come all at once. An enforcer asks so often in each lease.
const POLLS: u32 = 16;
/// The most characters that are kept of an enforcer's trouble.
const MAX_TROUBLE: usize = 512;

/// What was last said on an enforcer's link.
#[derive(Default)]
pub(super) struct Told {
    orders: Option<FilterPolicy>,
    crews: HashMap<JobId, Crew>,
}

impl Told {
    /// Takes `orders` as said. Gives the crews that are new, or nothing if nothing is.
    fn update(&mut self, books: &mut Books, orders: &FilterPolicy) -> Option<JobAddresses> {
        let (mut old, mut new) = (std::mem::take(&mut self.crews), JobAddresses::new());
        for name in orders.ports.values().flat_map(|duty| duty.peer_access.keys()) {
            self.crews.entry(name.clone()).or_insert_with(|| {
                let crew = books.crew(name);
                let is_same = |old: Crew| Crew::ptr_eq(&old, &crew) || old == crew;
                if !old.remove(name).is_some_and(is_same) {
                    new.insert(name.clone(), crew.to_vec());
                }
                crew
            });
        }
        let is_news = !new.is_empty() || self.orders.as_ref() != Some(orders);
        is_news.then(|| self.orders = Some(orders.clone())).map(|()| new)
    }
}

impl Desk {
    /// A node that is bound to no port is told of none.
    pub(super) fn answer_enforcer(
        &self,
        visit: &mut Visit,
        request: EnforcerRequest,
    ) -> Result<Reply, Error> {
        let (mut books, now) = (self.books(), self.clock.now());
        let node = enrolment(&books, visit)?;
        let (name, mut nothing) = (node.name(), Told::default());
        let told = match request {
            EnforcerRequest::Watch => &mut visit.told,
            EnforcerRequest::Fetch => &mut nothing,
            EnforcerRequest::ReportError(last_error) => {
                let short =
                    |text: String| one_line(text.chars().take(MAX_TROUBLE).collect::<String>());
                match last_error.filter(|_| books.guards.is_enforcer(name)) {
                    Some(last_error) => {
                        books.guards.troubles.insert(name.clone(), short(last_error))
                    }
                    None => books.guards.troubles.remove(name),
                };
                return Ok(Reply::Now(Response::Done));
            }
        };
        let orders = books.orders(name, now);
        Ok(match told.update(&mut books, &orders) {
            Some(crews) => Reply::Now(Response::FilterPolicy(orders, crews, now)),
            None => Reply::NoNews(Wait {
                bell: books.newsroom.subscribe(name),
                at_most: WATCH_TIMEOUT.min(self.lease() / POLLS),
                again: EnforcerRequest::Watch.into(),
            }),
        })
    }

    pub(super) fn list_enforcers(&self) -> Vec<EnforcerInfo> {
        let books = self.books();
        let info = books.guards.all.iter().map(|(name, ports)| EnforcerInfo {
            name: name.clone(),
            state: status::state_of(&books, name),
            last_error: books.guards.troubles.get(name).cloned(),
            ports: ports.clone(),
        });
        info.collect()
    }
}

impl Admin<'_> {
    pub(super) fn bind(&self, all: Vec<(NodeName, Interface, Binding)>) -> Result<Response, Error> {
        let (mut books, mut changes) = (self.desk.books(), Changes::new());
        let mut deeds = BTreeMap::new();
        for (name, port, binding) in all {
            let Binding { host, macs, addresses, vlans } = &binding;
            let deed = format!(
                "bound {port} to {host}; MACs {}; addresses {}; VLANs {}",
                listed(macs),
                listed(addresses),
                listed(vlans)
            );
            ensure!(
                deeds.insert((name.clone(), port.clone()), deed).is_none(),
                "{port} of {name} is listed twice; give all its addresses at once"
            );
            let present = |name: &_| books.guards.all.get(name).cloned().unwrap_or_default();
            changes.entry(name).or_insert_with_key(present).insert(port, binding);
        }
        books.check_bindings(&changes)?;
        for ((name, _), deed) in deeds {
            self.desk.permit(about(&name, self.record(Event::Admin, deed)))?;
        }
        books.set_bindings(changes, Batch::default()).map(|()| Response::Done)
    }

    pub(super) fn unbind(&self, name: NodeName, port: &Interface) -> Result<Response, Error> {
        let mut books = self.desk.books();
        let mut ports = books.guards.all.get(&name).cloned().unwrap_or_default();
        let unknown = || format!("{port} of {name} is not bound; see `authkey enforcer list`");
        let Binding { host, .. } = ports.remove(port).ok_or_else(|| Error::Invalid(unknown()))?;
        books.set_bindings([(name.clone(), ports)].into(), Batch::default())?;
        let deed = format!("unbound {port} from {host}");
        self.desk.note(about(&name, self.record(Event::Admin, deed)));
        Ok(Response::Done)
    }
}

fn listed(all: &BTreeSet<impl ToString>) -> String {
    let all: Vec<_> = all.iter().map(ToString::to_string).collect();
    if all.is_empty() { "none".into() } else { all.join(" ") }
}
