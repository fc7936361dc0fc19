//! The load behind the benchmarks of a cluster. It prints `NAME VALUE` for each sample.

mod audit;
mod authorizations;
mod cluster;
mod handshakes;
mod instances;
mod paths;

use std::env;
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use anyhow::{Result, bail};
use authkey_io::lock;
use authkey_simulator::IdentityClient;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::cluster::{Cluster, print_peak_memory};

const USAGE: &str = "usage: bench-cluster grants ADDRESS ADMIN_IDENTITY PID NODES ROUNDS
       bench-cluster enrol ADDRESS ADMIN_IDENTITY NODES
       bench-cluster audit ADDRESS ADMIN_IDENTITY NODES DAYS JOBS_PER_DAY
       bench-cluster instances AUTHKEY FOLDER NODES JOB_NODES ROUNDS
       bench-cluster paths ADDRESS ADMIN_IDENTITY PID METRICS HOST_PID PEER_PID JOBS ROUNDS
       bench-cluster authorize THREADS CONNECTIONS
       bench-cluster greet";

fn main() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let args: Vec<_> = env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["grants", address, identity, pid, nodes, rounds] => {
            let admin = IdentityClient::open(address.parse()?, Path::new(identity))?;
            let mut cluster = Cluster::enrol(&admin, pid.parse()?, nodes.parse()?)?;
            cluster.time_grants(&mut cluster.watch()?, rounds.parse()?)?;
            print_peak_memory(pid.parse()?)?;
            handshakes::measure(&mut cluster)
        }
        ["enrol", address, identity, nodes] => {
            let admin = IdentityClient::open(address.parse()?, Path::new(identity))?;
            Cluster::enrol(&admin, 0, nodes.parse()?).map(drop)
        }
        ["audit", address, identity, nodes, days, jobs] => {
            let admin = IdentityClient::open(address.parse()?, Path::new(identity))?;
            audit::fill(
                &Cluster::enrol(&admin, 0, nodes.parse()?)?.nodes,
                days.parse()?,
                jobs.parse()?,
            )
        }
        ["instances", authkey, folder, nodes, job_nodes, rounds] => instances::measure(
            authkey.as_ref(),
            folder.as_ref(),
            nodes.parse()?,
            job_nodes.parse()?,
            rounds.parse()?,
        ),
        ["paths", address, identity, pid, metrics, host, peer, jobs, rounds] => {
            let admin = IdentityClient::open(address.parse()?, Path::new(identity))?;
            let (host, peer) = (host.parse()?, peer.parse()?);
            let bed = paths::TestBed { metrics: metrics.parse()?, host, peer };
            paths::measure(&admin, pid.parse()?, &bed, jobs.parse()?, rounds.parse()?)
        }
        ["authorize", threads, connections] => {
            authorizations::measure(threads.parse()?, connections.parse()?)
        }
        ["greet"] => authorizations::connect_to_agent().map(drop),
        _ => bail!(USAGE),
    }
}

/// Does `work` on each item, in this many threads, and keeps the items' order.
fn in_parallel<T: Send, U: Send>(
    threads: usize,
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let (items, done) = (Mutex::new(items.enumerate()), Mutex::new(Vec::new()));
    let next = || lock(&items).next();
    let worker = || {
        while let Some((at, item)) = next() {
            let outcome = work(item)?;
            lock(&done).push((at, outcome));
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("no worker panics"))
    })?;
    let mut done = std::mem::take(&mut *lock(&done));
    done.sort_by_key(|(at, _)| *at);
    Ok(done.into_iter().map(|(_, outcome)| outcome).collect())
}
