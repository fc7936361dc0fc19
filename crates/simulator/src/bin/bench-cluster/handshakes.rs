//! The sizes of what two nodes get and exchange, in jobs of several sizes.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use authkey_io::host::SystemClock;
use authkey_proto::{JobId, rpc};
use authkey_simulator::SimulatedNode;
use authkey_trust::handshake::TlsEndpoint;
use authkey_trust::{Grace, Grant, JobCredential};

use crate::cluster::{Cluster, UID, address};

/// Signatures differ in length by a byte or two, so each size is a range.
const SAMPLES: usize = 50;

pub fn measure(cluster: &mut Cluster) -> Result<()> {
    let all = cluster.nodes.len();
    for size in [2, 100].into_iter().filter(|size| *size < all).chain([all]) {
        let job = cluster.start(size)?;
        let assignment =
            cluster.nodes[0].snapshot()?.jobs.into_iter().find(|found| found.job == job);
        let assignment = assignment.context("the snapshot lacks the job")?;
        println!("assignment_{size} {}", rpc::encode(&assignment).len());
        for _ in 0..SAMPLES {
            let (caller, ours) = endpoint_and_grant(&cluster.nodes[0], &job)?;
            let (listener, theirs) = endpoint_and_grant(&cluster.nodes[1], &job)?;
            println!("grant_{size} {}", ours.to_bytes()?.len());
            let (calling, first) = caller.call(address(1))?;
            let (answering, second) = listener.answer(address(0), &first)?;
            let (called, third) = calling.reply(&second, ours)?;
            let (_, fourth) = answering.finish(&listener, &third, theirs, |_: &_| Ok(()))?;
            called.finish(&caller, &fourth, |_: &_| Ok(()))?;
            println!("handshake_{size} {}", [first, second, third, fourth].concat().len());
        }
    }
    Ok(())
}

fn endpoint_and_grant(node: &SimulatedNode, job: &JobId) -> Result<(TlsEndpoint, Grant)> {
    let (certificate, now) = (node.certificate()?, SystemTime::now());
    let credential = JobCredential::new(certificate, &mut &node.tpm, job.clone(), UID, now)?;
    Ok((
        TlsEndpoint::new(credential, node.roots.clone(), Grace::NONE, Arc::new(SystemClock))?,
        node.grant(job)?,
    ))
}
