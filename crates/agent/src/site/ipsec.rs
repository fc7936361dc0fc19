//! Keeps the node's IPsec service told of the plan, and answers from its reports.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use authkey_cluster::control::IpsecStatus;
use authkey_cluster::ipsec::{Ends, SOCKET};
use authkey_cluster::wire::Refusal;
use authkey_io::{Wakeup, Worker, WorkerContext, frame};
use authkey_proto::DenyReason::NoIpsec;
use authkey_proto::{Clock, JobId};

use super::ipsec_plan::{peers_of, plan};
use super::node::Node;
use super::state::State;

const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);
const IO_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a job's start waits for its associations, at each try.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const NO_SERVICE: &str = "the IPsec service does not answer; see `systemctl status authkey-ipsec`";
const NO_ADDRESS: &str = "none of the node's enrolled addresses is in the `networks` under [ipsec]; add its own with \
    `authkey node admit --address`, or list it in `except` to let its jobs run in the clear";

pub(super) fn start(node: Arc<Node>) -> io::Result<Worker> {
    // The jobs in the cache must be in the first plan, or their associations would end.
    node.notify();
    Worker::spawn_with("authkey-ipsec", node.ipsec_waker.clone(), move |context| {
        while !context.is_stopping() {
            if UnixStream::connect(SOCKET)
                .is_ok_and(|stream| exchange(&node, &stream, context).is_err())
            {
                node.update(|state| state.ipsec = None);
            }
            context.sleep(RECONNECT_INTERVAL);
        }
    })
}

fn exchange(node: &Node, stream: &UnixStream, context: &WorkerContext) -> io::Result<()> {
    stream.set_read_timeout(Some(IO_TIMEOUT))?;
    stream.set_write_timeout(Some(IO_TIMEOUT))?;
    let mut sent = None;
    while !context.is_stopping() {
        let now = node.client.clock.now();
        let plan = plan(&node.state(), now);
        if sent.as_ref() != Some(&plan) {
            frame::write(stream, &(&plan, now))?;
            sent = Some(plan);
        }
        if context.wait(&[stream.as_fd()], None) == Wakeup::Ready {
            let report = frame::read(stream, frame::MAX_LEN)?;
            node.update(|state| state.ipsec = Some(report));
        }
    }
    Ok(())
}

/// Why the node can't give jobs the IPsec that it is set to use.
pub(super) fn problem(node: &Node, state: &State) -> Option<String> {
    let config = &node.client.config.ipsec;
    if !config.is_on() {
        return None;
    }
    let Some(report) = &state.ipsec else { return Some(NO_SERVICE.into()) };
    let is_named = |ip: &IpAddr| config.network_of(*ip).is_some() || config.is_excepted(*ip);
    let is_left_out =
        state.cache.certificate().is_some_and(|ours| !ours.addresses().iter().any(is_named));
    report.problem.clone().or(is_left_out.then(|| NO_ADDRESS.into()))
}

/// Waits until the job has its associations.
pub(super) fn await_job(node: &Node, name: &JobId) -> Result<(), Refusal> {
    if !node.client.config.ipsec.is_on() {
        return Ok(());
    }
    let obstacle = |state: &State| {
        if let Some(why) = problem(node, state) {
            return Some(why);
        }
        let peers =
            state.jobs.get(name).and_then(|job| peers_of(state, job, node.client.clock.now()));
        let (Some(report), Some(peers)) = (&state.ipsec, peers) else {
            return Some(format!("job {name} has no grant on this node; see `authkey status`"));
        };
        let (down, _) =
            peers.iter().find(|(peer, _)| report.peers.get(&peer.name) != Some(&true))?;
        Some(format!(
            "IPsec is not up between {} and {}; run `authkey status` on both",
            node.client.name, down.name
        ))
    };
    let has_fault =
        |state: &State| state.ipsec.as_ref().is_some_and(|report| report.problem.is_some());
    node.wait_for(START_TIMEOUT, |state| {
        (has_fault(state) || obstacle(state).is_none()).then_some(())
    });
    obstacle(&node.state()).map_or(Ok(()), |why| Err(Refusal::new(NoIpsec, why)))
}

pub(super) fn is_encrypted(node: &Node, local: SocketAddr, peer: SocketAddr) -> bool {
    let (IpAddr::V4(local_ip), IpAddr::V4(remote)) =
        (local.ip().to_canonical(), peer.ip().to_canonical())
    else {
        return false;
    };
    let ends = Ends { local: local_ip, remote };
    if !node.state().ipsec.as_ref().is_some_and(|report| report.encrypted.contains(&ends)) {
        return false;
    }
    let clear_ports = node.client.config.clear_ports();
    !clear_ports.contains(&local.port()) && !clear_ports.contains(&peer.port())
}

/// Those of `addresses` that IPsec is set to protect.
pub(super) fn protected(node: &Node, addresses: &[IpAddr]) -> Vec<IpAddr> {
    let config = &node.client.config.ipsec;
    addresses.iter().copied().filter(|address| config.network_of(*address).is_some()).collect()
}

pub(super) fn status(node: &Node, state: &State) -> Option<IpsecStatus> {
    let report =
        node.client.config.ipsec.is_on().then(|| state.ipsec.clone().unwrap_or_default())?;
    Some(IpsecStatus {
        addresses: protected(node, &state.cache.addresses()),
        associations: report.associations,
        peers: report.peers.len() as u64,
        peers_down: report
            .peers
            .into_iter()
            .filter(|(_, is_up)| !is_up)
            .map(|(name, _)| name)
            .collect(),
        problem: problem(node, state),
    })
}
