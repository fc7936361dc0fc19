//! One quarantine domain, with its completion queue and the only memory registered in it.

use std::collections::HashMap;
use std::sync::Arc;

use authkey_proto::wire::MAX_MESSAGE;

use super::Link;
use crate::abi::{Info, InfoRef, Result, lower, sys};
use crate::door::MAX_GUESTS;

/// The operations that a link has posted at once, in each direction, with room to spare.
const QUEUE_DEPTH: usize = 4;

/// A copy of `info` cut down to what a knock needs: two messages each way, and no RMA.
pub fn confine(info: InfoRef<'_>) -> Result<Info> {
    let (send, receive) =
        (u64::from(sys::FI_MSG | sys::FI_SEND), u64::from(sys::FI_MSG | sys::FI_RECV));
    let mut info = info.duplicate()?;
    info.fields().caps = send | receive;
    let tx = info.tx_attr();
    (tx.caps, tx.op_flags, tx.size) = (send, 0, QUEUE_DEPTH);
    let rx = info.rx_attr();
    (rx.caps, rx.op_flags, rx.size) = (receive, 0, QUEUE_DEPTH);
    let endpoint = info.ep_attr();
    (endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt) = (1, 1);
    info.domain_attr().threading = sys::FI_THREAD_SAFE;
    info.set_data_progress(sys::FI_PROGRESS_MANUAL);
    Ok(info)
}

/// A finished operation.
pub struct Completion {
    pub link: Link,
    /// What was received, or `None` for a send.
    pub result: Result<Option<Vec<u8>>>,
}

struct Operation {
    /// The provider's scratch space. It is not in `region`, which a peer might write.
    context: Box<[usize; 8]>,
    region: lower::Region,
    link: Link,
    sends: bool,
}

pub struct Cell {
    /// By the address of the context.
    posted: HashMap<usize, Operation>,
    /// Regions are reused and never freed: verbs caches registrations, which must not come to
    /// cover memory of the application's.
    spare: Vec<lower::Region>,
    regions: u64,
    pub queue: lower::CompletionQueue,
    pub domain: Arc<lower::Domain>,
}

impl Cell {
    pub fn new(fabric: &Arc<lower::Fabric>, info: &Info) -> Result<Self> {
        let domain = fabric.domain(info)?;
        let queue = lower::CompletionQueue::pollable(&domain, 4 * QUEUE_DEPTH * MAX_GUESTS)?;
        Ok(Self { posted: HashMap::new(), spare: Vec::new(), regions: 0, queue, domain })
    }

    /// Sends `message`, or with `None` posts a receive. `endpoint` must be of this cell's domain.
    pub fn post(
        &mut self,
        link: Link,
        endpoint: &lower::Endpoint,
        message: Option<&[u8]>,
    ) -> Result<()> {
        let region = match self.spare.pop() {
            Some(region) => region,
            None => {
                self.regions += 1;
                lower::Region::new(&self.domain, MAX_MESSAGE, self.regions)?
            }
        };
        let mut operation =
            Operation { context: Box::default(), region, link, sends: message.is_some() };
        let context = operation.context.as_mut_ptr();
        let posted = operation.region.fill(message.unwrap_or_default()).and_then(|()| {
            // SAFETY: the operation stays in `posted` until it completes or `reclaim` is called.
            unsafe { endpoint.post(&operation.region, message.map(<[u8]>::len), context.cast()) }
        });
        match posted {
            Ok(()) => drop(self.posted.insert(context.addr(), operation)),
            Err(_) => self.spare.push(operation.region),
        }
        posted
    }

    pub fn next(&mut self) -> Result<Option<Completion>> {
        while let Some((context, len)) = self.queue.next()? {
            if let Some(Operation { region, link, sends, .. }) = self.posted.remove(&context) {
                let result = len.map(|len| (!sends).then(|| region.contents(len)));
                self.spare.push(region);
                return Ok(Some(Completion { link, result }));
            }
        }
        Ok(None)
    }

    /// Takes back the operations of a link whose endpoint is closed, once the queue is drained.
    pub fn reclaim(&mut self, link: Link) {
        let lost = self.posted.extract_if(|_, operation| operation.link == link);
        self.spare.extend(lost.map(|(_, operation)| operation.region));
    }
}
