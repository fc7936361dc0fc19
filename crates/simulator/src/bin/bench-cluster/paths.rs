//! How soon a running enforcer opens and closes a path, as packets find it.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use authkey_cluster::wire::{
    AdminRequest, Binding, ClientRole, JobComponent, JobListing, SchedulerRequest,
};
use authkey_simulator::IdentityClient;
use rustix::thread::move_into_link_name_space;

use crate::cluster::{Cluster, UID, address};

/// The guarded host is in every job, with so many others that are in no other job.
const OTHER_HOSTS: u32 = 10;
const ROCE_PORT: u16 = 4791;
const PROBE_INTERVAL: Duration = Duration::from_micros(500);
const PATH_TIMEOUT: Duration = Duration::from_secs(60);

/// What `bench/enforcer` has set up.
pub struct TestBed {
    /// Where the enforcer `dpu` has its metrics.
    pub metrics: SocketAddr,
    /// A process in the namespace of the first node, which is behind the port `host`.
    pub host: u32,
    /// One in that of the second.
    pub peer: u32,
}

pub fn measure(
    admin: &IdentityClient,
    pid: u32,
    bed: &TestBed,
    jobs: u32,
    rounds: u32,
) -> Result<()> {
    let cluster = Cluster::enrol(admin, pid, (1 + (jobs + 1) * OTHER_HOSTS) as usize)?;
    let binding = Binding {
        host: cluster.nodes[0].name.clone(),
        macs: ["02:00:00:00:00:01".parse()?].into(),
        addresses: [address(0)].into(),
        vlans: [].into(),
    };
    admin.call(AdminRequest::Bind(vec![("dpu".parse()?, "host".parse()?, binding)]))?;

    let mut scheduler = admin.add_identity("paths", ClientRole::Scheduler)?.connect()?;
    let running: Vec<_> = (1..=jobs).map(|job| component(job, job)).collect();
    for component in &running {
        scheduler.call(SchedulerRequest::Start(component.clone()))?;
    }
    let probe = Probe { from: socket(bed.host, 0)?, to: socket(bed.peer, 1)? };
    for round in 1..=rounds {
        wait(|| Ok(paths(bed.metrics)? == jobs * OTHER_HOSTS))?;
        ensure!(!probe.passes()?, "a packet passed with no job");
        // Any moment of the enforcer's own round may be hit.
        thread::sleep(Duration::from_millis(u64::from(round * 37 % 200)));
        let began = Instant::now();
        scheduler.call(SchedulerRequest::Start(component(jobs + round, 0)))?;
        wait(|| probe.passes())?;
        println!("open_ms {}", began.elapsed().as_secs_f64() * 1e3);

        wait(|| Ok(paths(bed.metrics)? == (jobs + 1) * OTHER_HOSTS))?;
        scheduler.call(SchedulerRequest::BeginReconcile)?;
        let began = Instant::now();
        let listing = JobListing {
            components: running.clone(),
            forgotten: vec![jobs + round],
            problem: None,
        };
        scheduler.call(SchedulerRequest::Reconcile(listing, Duration::from_secs(30)))?;
        wait(|| Ok(!probe.passes()?))?;
        println!("close_ms {}", began.elapsed().as_secs_f64() * 1e3);
    }
    println!("paths {}", jobs * OTHER_HOSTS);
    Ok(())
}

/// A job on the first node and on the `group`th group of others. The second node is in group 0.
fn component(job: u32, group: u32) -> JobComponent {
    let first = 2 + group * OTHER_HOSTS;
    let nodes = format!("s[00001,{first:05}-{:05}]", first + OTHER_HOSTS - 1);
    IdentityClient::running(job, UID, &nodes)
}

struct Probe {
    from: UdpSocket,
    to: UdpSocket,
}

impl Probe {
    /// A veth delivers before the sender goes on, unless the kernel is busy.
    fn passes(&self) -> Result<bool> {
        self.from.send_to(&[0], self.to.local_addr()?)?;
        thread::sleep(PROBE_INTERVAL);
        Ok(std::iter::from_fn(|| self.to.recv(&mut [0]).ok()).count() > 0)
    }
}

/// The RoCE socket of the node with this index, in the network namespace of the process `pid`.
fn socket(pid: u32, at: usize) -> Result<UdpSocket> {
    let open = move || {
        move_into_link_name_space(File::open(format!("/proc/{pid}/ns/net"))?.as_fd(), None)?;
        let socket = UdpSocket::bind((address(at), ROCE_PORT))?;
        socket.set_nonblocking(true)?;
        Ok(socket)
    };
    thread::spawn(open).join().expect("it does not panic")
}

fn paths(metrics: SocketAddr) -> Result<u32> {
    let (mut connection, mut text) = (TcpStream::connect(metrics)?, String::new());
    connection.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    connection.read_to_string(&mut text)?;
    thread::sleep(Duration::from_millis(100));
    let count = text.lines().find_map(|line| line.strip_prefix("authkey_paths "));
    Ok(count.context("the metrics lack authkey_paths")?.parse()?)
}

fn wait(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + PATH_TIMEOUT;
    while !is_done()? {
        ensure!(Instant::now() < deadline, "the enforcer did not apply its policy");
    }
    Ok(())
}
