//! The service's one thread, which keeps the kernel in step with the agent's plan.
//!
//! It sleeps until the plan, the kernel or strongSwan changes, or a peer's time ends.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};
use std::{panic, process};

use authkey_cluster::config::{Config, IpsecConfig};
use authkey_cluster::ipsec::{Ends, Plan, Report, SOCKET};
use authkey_io::file::{self, Access, FileError};
use authkey_io::{Worker, WorkerContext, frame};
use authkey_proto::NodeName;
use authkey_trust::PublicKey;
use authkey_trust::ike::Credential;
use tracing::{error, info};

use crate::adapter::{OwnAddresses, own_addresses};
use crate::associations::{self, Associations, Wanted, ends_between};
use crate::charon::Connection;
use crate::guard::Guard;
use crate::kernel::Watch;
use crate::xfrm::{self, State};
use crate::{Error, firewall, peer_policies};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const IO_TIMEOUT: Duration = Duration::from_secs(5);
/// Between two rounds there is a pause as long as the last one took, within these bounds.
const MIN_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_millis(250);

/// Puts the guard in force, and then serves until the result is dropped.
pub fn start(config: &Config) -> Result<Worker, Error> {
    let (guard, own) = (Guard::new(config)?, own_addresses()?);
    match guard.enforce(&own, &xfrm::policies()?) {
        // The first round finds that again, and tells the agent.
        Ok(()) | Err(Error::NoOffload(..)) => guard.store()?,
        Err(why) => return Err(why),
    }
    let mut service = Service {
        config: config.ipsec.clone(),
        guard,
        kernel_changes: [Watch::ipsec()?, Watch::addresses()?],
        firewall_changes: Watch::firewall()?,
        firewall: None,
        listener: listen()?,
        agent: None,
        reported: None,
        credential: None,
        peers: None,
        kept: Wanted::new(),
        associations: None,
    };
    // It should be there before the network is. The first round reports a failure.
    let _ = service.keep_firewall(&own);
    Ok(Worker::spawn("authkey-ipsec", move |context| {
        // With its thread dead, the service would silently miss revocations.
        if panic::catch_unwind(panic::AssertUnwindSafe(|| service.run(context))).is_err() {
            process::abort();
        }
    })?)
}

struct Service {
    config: IpsecConfig,
    guard: Guard,
    kernel_changes: [Watch; 2],
    firewall_changes: Watch,
    firewall: Option<InstalledFirewall>,
    listener: UnixListener,
    agent: Option<UnixStream>,
    reported: Option<Report>,
    credential: Option<Credential>,
    /// Until the first plan comes, an earlier process's associations go on.
    peers: Option<BTreeMap<NodeName, Peer>>,
    /// What the last round left in the kernel.
    kept: Wanted,
    associations: Option<Associations>,
}

struct InstalledFirewall {
    rules: String,
    listing: Option<String>,
}

struct Peer {
    key: PublicKey,
    ends: Vec<Ends>,
    until: Instant,
}

impl Service {
    fn run(&mut self, context: &WorkerContext) {
        let mut last_problem = None;
        while !context.is_stopping() {
            let began = Instant::now();
            self.read_agent();
            for watch in &self.kernel_changes {
                watch.drain();
            }
            let mut report = Report::default();
            report.problem = self.reconcile(&mut report).err().map(|why| why.to_string());
            match &report.problem {
                problem if *problem == last_problem => {}
                Some(why) => error!("{why}"),
                None => info!("IPsec works again"),
            }
            last_problem.clone_from(&report.problem);
            self.tell_agent(report);

            context.sleep(began.elapsed().clamp(MIN_PAUSE, MAX_PAUSE));
            let mut fds = vec![self.firewall_changes.as_fd(), self.listener.as_fd()];
            fds.extend(self.kernel_changes.iter().map(AsFd::as_fd));
            fds.extend(self.agent.as_ref().map(AsFd::as_fd));
            fds.extend(self.associations.as_ref().map(|all| all.charon.as_fd()));
            let ends = self.peers.iter().flat_map(BTreeMap::values).map(|peer| peer.until);
            let next_try = match last_problem {
                Some(_) => Some(began + RETRY_INTERVAL),
                None => self.associations.as_ref().and_then(Associations::next_try),
            };
            context.wait_until(&fds, ends.chain(next_try).min());
        }
    }

    /// A restarted agent takes its predecessor's place. Only the latest plan counts.
    fn read_agent(&mut self) {
        if let Ok((stream, _)) = self.listener.accept() {
            let timeouts = stream
                .set_read_timeout(Some(IO_TIMEOUT))
                .and(stream.set_write_timeout(Some(IO_TIMEOUT)));
            (self.agent, self.reported) = (timeouts.is_ok().then_some(stream), None);
        }
        while let Some(stream) = self.agent.as_ref().filter(|stream| frame::is_readable(stream)) {
            match frame::read(stream, frame::MAX_LEN) {
                Ok((plan, agents_time)) => self.accept(plan, agents_time),
                Err(_) => self.agent = None,
            }
        }
    }

    fn accept(&mut self, Plan { addresses, credential, peers }: Plan, agents_time: SystemTime) {
        self.credential = credential.or(self.credential.take());
        let peers = peers.into_iter().filter_map(|(node, until)| {
            let until = Instant::now().checked_add(until.duration_since(agents_time).ok()?)?;
            let ends = ends_between(&self.config, &addresses, &node.addresses);
            Some((node.name, Peer { key: node.key, ends, until }))
        });
        self.peers = Some(peers.collect());
    }

    fn tell_agent(&mut self, report: Report) {
        if self.reported.as_ref() != Some(&report) {
            self.agent.take_if(|stream| frame::write(&*stream, &report).is_err());
            self.reported = Some(report);
        }
    }

    /// Ending associations comes first, and does not depend on strongSwan.
    fn reconcile(&mut self, report: &mut Report) -> Result<(), Error> {
        self.peers.iter_mut().for_each(|peers| peers.retain(|_, peer| Instant::now() < peer.until));
        let (own, policies, mut states) = (own_addresses()?, xfrm::policies()?, xfrm::states()?);
        let mut wanted = Wanted::new();
        for peer in self.peers.iter().flat_map(BTreeMap::values) {
            for ends in &peer.ends {
                let adapter = own.get(&ends.local).cloned().flatten();
                wanted.insert(*ends, Connection { peer_key: peer.key.clone(), adapter });
            }
        }
        let stays = |ends: &Ends| {
            wanted.get(ends).is_some_and(|new| self.kept.get(ends).is_none_or(|old| old == new))
        };
        let ended = states.extract_if(.., |state| self.peers.is_some() && !stays(&state.ends));
        // strongSwan may have been first. Whatever is left is found in the next round.
        let _ = xfrm::apply(&ended.map(|state| state.removal()).collect::<String>());
        self.kept.clone_from(&wanted);

        let up = associations::up(&wanted, &states);
        report.associations = up.len() as u64;
        let mut guarded = self.guard.enforce(&own, &policies);
        if let Some(peers) = &self.peers {
            let new = peer_policies::policies(&wanted, &up);
            guarded = guarded.and(xfrm::apply(&xfrm::changes(
                &new,
                &policies,
                &peer_policies::PRIORITIES,
            )));
            for (name, peer) in peers {
                report.peers.insert(name.clone(), peer.ends.iter().all(|ends| up.contains(ends)));
            }
        }
        if guarded.is_ok() {
            let is_encrypted = |(ends, connection): &(&Ends, &Connection)| {
                connection.adapter.is_none() || up.contains(ends)
            };
            report.encrypted = wanted.iter().filter(is_encrypted).map(|(ends, _)| *ends).collect();
        }
        guarded.and(self.keep_firewall(&own)).and(self.drive_strongswan(&wanted, &states))
    }

    fn keep_firewall(&mut self, own: &OwnAddresses) -> Result<(), Error> {
        if self.firewall_changes.drain() {
            self.firewall.take_if(|installed| installed.listing != firewall::listing());
        }
        let rules = self.guard.firewall_rules(own);
        if self.firewall.as_ref().is_none_or(|installed| installed.rules != rules) {
            firewall::install(&rules)?;
            self.firewall = Some(InstalledFirewall { rules, listing: firewall::listing() });
        }
        Ok(())
    }

    fn drive_strongswan(&mut self, wanted: &Wanted, states: &[State]) -> Result<(), Error> {
        self.associations.take_if(|all| all.charon.has_exited());
        let associations = match &mut self.associations {
            Some(running) => running,
            None => self.associations.insert(Associations::start()?),
        };
        let Some(credential) = &self.credential else { return Ok(()) };
        let outcome = associations.update(wanted, states, credential, self.config.rekey.0);
        self.associations.take_if(|_| matches!(outcome, Err(Error::Vici(_))));
        outcome
    }
}

/// The agent is in the service's group.
fn listen() -> Result<UnixListener, Error> {
    let path = Path::new(SOCKET);
    file::create_folder(&path.with_file_name(""), Access::Any)?;
    if UnixStream::connect(path).is_ok() {
        return Err(
            FileError::new(path, "the IPsec service is running already; stop it first").into()
        );
    }
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path).map_err(FileError::at(path))?;
    fs::set_permissions(path, Permissions::from_mode(0o660))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
