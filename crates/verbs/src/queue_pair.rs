//! Finds the queue pair behind an endpoint of libfabric's verbs provider.
//!
//! libfabric has no call for that, and its own structures change with each release. But an endpoint
//! points to its `rdma_cm_id`, which points back (`vrb_open_ep` in verbs_ep.c), and rdma-core's
//! structures are a stable interface. So each word of the endpoint is tried as that pointer. The
//! kernel does the reading, which makes a wrong guess harmless.

use std::io::IoSliceMut;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

const WORD: usize = size_of::<usize>();
/// How many words of an endpoint are tried. The pointer follows a `util_ep`, which is far shorter.
const MAX_WORDS: usize = 256;

// The offsets of fields of `rdma_cm_id` in rdma_cma.h, and of `ibv_qp` and `ibv_context` in verbs.h.
const ID_VERBS: usize = 0;
const ID_CONTEXT: usize = 2 * WORD;
const ID_QP: usize = 3 * WORD;
const QP_CONTEXT: usize = 0;
const QP_HANDLE: usize = 6 * WORD;
const CONTEXT_CMD_FD: usize = 33 * WORD;

/// The kernel's name for a queue pair.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueuePair {
    /// The descriptor of its device context.
    pub context: RawFd,
    /// Its number in that context, which another queue pair gets once this one is destroyed.
    pub handle: u32,
}

impl QueuePair {
    /// The queue pair of the connected `fid_ep` at the address `endpoint`, if it has one.
    pub fn of_endpoint(endpoint: usize) -> Option<Self> {
        static LAST_FOUND: AtomicUsize = AtomicUsize::new(0);
        for index in [LAST_FOUND.load(Ordering::Relaxed)].into_iter().chain(0..MAX_WORDS) {
            let id = read_pointer(endpoint, index * WORD);
            if let Some(queue_pair) = id.and_then(|id| Self::of_id(id, endpoint)) {
                LAST_FOUND.store(index, Ordering::Relaxed);
                return Some(queue_pair);
            }
        }
        None
    }

    /// The queue pair of `id`, if that is the address of the `rdma_cm_id` of `endpoint`.
    fn of_id(id: usize, endpoint: usize) -> Option<Self> {
        if read_pointer(id, ID_CONTEXT)? != endpoint {
            return None;
        }
        let context = read_pointer(id, ID_VERBS)?;
        let queue_pair = read_pointer(id, ID_QP)?;
        if read_pointer(queue_pair, QP_CONTEXT)? != context {
            return None;
        }
        Some(Self {
            context: RawFd::from_ne_bytes(read(context, CONTEXT_CMD_FD)?),
            handle: u32::from_ne_bytes(read(queue_pair, QP_HANDLE)?),
        })
    }
}

/// A field of the structure at `address`, unless it is null or unreadable.
fn read_pointer(address: usize, offset: usize) -> Option<usize> {
    read(address, offset).map(usize::from_ne_bytes).filter(|pointer| *pointer != 0)
}

fn read<const N: usize>(address: usize, offset: usize) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    let source = RemoteIoVec { base: address.checked_add(offset)?, len: N };
    let len = process_vm_readv(Pid::this(), &mut [IoSliceMut::new(&mut bytes)], &[source]);
    (len == Ok(N)).then_some(bytes)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn only_an_id_that_points_back_is_followed() {
        let [endpoint, id, queue_pair, context] = &[(); 4].map(|()| vec![Cell::new(0); MAX_WORDS]);
        let address = |words: &[Cell<usize>]| words.as_ptr().expose_provenance();
        // These words are no addresses.
        endpoint[0].set(1);
        endpoint[1].set(usize::MAX);
        endpoint[40].set(address(id));
        id[ID_VERBS / WORD].set(address(context));
        id[ID_QP / WORD].set(address(queue_pair));
        queue_pair[QP_CONTEXT / WORD].set(address(context));
        queue_pair[QP_HANDLE / WORD].set(7);
        context[CONTEXT_CMD_FD / WORD].set(5);
        assert_eq!(QueuePair::of_endpoint(address(endpoint)), None);

        id[ID_CONTEXT / WORD].set(address(endpoint));
        let found = QueuePair::of_endpoint(address(endpoint));
        assert_eq!(found, Some(QueuePair { context: 5, handle: 7 }));
    }
}
