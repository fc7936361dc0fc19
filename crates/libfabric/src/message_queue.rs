//! Sends and receives small messages of the provider's own, in a domain that holds no other memory.

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use authkey_io::lock;
use libfabric_sys as sys;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::cq::{Cq, CqRequest};
use crate::ep::{Ep, EpOrigin, EpRequest};
use crate::error::{Errno, Result};
use crate::info::Info;
use crate::object::{AsFid, Domain, Fid, Id, Object, class};
use crate::table::call;
use crate::wait::{Waitable, clear_errno};

class!(fid_mr, (), MrTables {});

/// A completion queue, together with the buffers of the operations that complete there.
pub struct MessageQueue {
    buffers: Mutex<Buffers>,
    queue: Cq,
    domain: Arc<Domain>,
    max_message: usize,
}

#[derive(Default)]
struct Buffers {
    /// By the address of the operation's context.
    posted: HashMap<usize, Operation>,
    /// Buffers are reused and never freed, because verbs caches registrations. One that outlived
    /// its pages could come to cover the application's memory.
    spare: Vec<Buffer>,
    count: u64,
}

struct Operation {
    /// The provider's scratch space. It is not in the buffer, which a peer might write.
    context: Box<[usize; 8]>,
    buffer: Buffer,
    endpoint: Id,
    is_send: bool,
}

/// A finished operation.
pub struct Completion {
    pub endpoint: Id,
    /// What was received, or `None` for a send.
    pub result: Result<Option<Vec<u8>>>,
}

/// An endpoint of a [`MessageQueue`].
pub struct MessageEndpoint {
    pub lower: Ep,
    queue: Arc<MessageQueue>,
}

impl MessageQueue {
    /// Opens a queue of `size` entries, for messages of at most `max_message` bytes.
    pub fn open(domain: Arc<Domain>, size: usize, max_message: usize) -> Result<Arc<Self>> {
        let (format, wait_obj) = (sys::FI_CQ_FORMAT_MSG, sys::FI_WAIT_FD);
        let mut attr = sys::fi_cq_attr { size, format, wait_obj, ..Default::default() };
        let queue = CqRequest { attr: &mut attr, context: ptr::null_mut() }.open_in(&domain)?;
        Ok(Arc::new(Self { buffers: Mutex::default(), queue, domain, max_message }))
    }

    pub fn open_endpoint(
        self: &Arc<Self>,
        info: Info,
        origin: EpOrigin<'_>,
    ) -> Result<MessageEndpoint> {
        let lower = EpRequest::default().open_in(&self.domain, info, origin)?;
        lower.bind(self.clone(), (sys::FI_SEND | sys::FI_RECV).into())?;
        Ok(MessageEndpoint { lower, queue: self.clone() })
    }

    pub fn wait_fd(&self) -> Result<BorrowedFd<'_>> {
        Waitable::wait_fd(&self.queue).ok_or(Errno::OTHER)
    }

    /// Takes all the completions that there are.
    pub fn drain(&self) -> Result<Vec<Completion>> {
        let mut buffers = lock(&self.buffers);
        let mut completions = Vec::new();
        while let Some((context, len)) = self.next()? {
            if let Some(operation) = buffers.posted.remove(&context) {
                let result =
                    len.map(|len| (!operation.is_send).then(|| operation.buffer.read(len)));
                completions.push(Completion { endpoint: operation.endpoint, result });
                buffers.spare.push(operation.buffer);
            }
        }
        Ok(completions)
    }

    /// The next entry: the address of its context, and the length received or the error.
    fn next(&self) -> Result<Option<(usize, Result<usize>)>> {
        let (ops, queue) = (self.queue.tables.ops, self.queue.as_ptr());
        let mut entry = sys::fi_cq_msg_entry::default();
        clear_errno();
        // SAFETY: the queue is open, and has this format.
        match unsafe { call!(ops, read(queue, (&raw mut entry).cast(), 1)) } {
            Ok(0) | Err(Errno::AGAIN) => Ok(None),
            Ok(_) => Ok(Some((entry.op_context.addr(), Ok(entry.len)))),
            Err(Errno::AVAIL) => {
                let mut entries = [sys::fi_cq_err_entry::default(); 2];
                // SAFETY: the error entry grows from release to release, so it has twice the room.
                unsafe { call!(ops, readerr(queue, entries.as_mut_ptr(), 0)) }?;
                Ok(Some((entries[0].op_context.addr(), Err(Errno(entries[0].err)))))
            }
            Err(errno) => Err(errno),
        }
    }
}

impl AsFid for MessageQueue {
    fn as_fid(&self) -> Result<Fid<'_>> {
        self.queue.as_fid()
    }
}

impl MessageEndpoint {
    pub fn queue(&self) -> &Arc<MessageQueue> {
        &self.queue
    }

    /// Sends `message`, or with `None` posts a receive.
    pub fn post(&self, message: Option<&[u8]>) -> Result<()> {
        let MessageQueue { buffers, domain, max_message, .. } = &*self.queue;
        if message.is_some_and(|message| message.len() > *max_message) {
            return Err(Errno::TOOSMALL);
        }
        let mut buffers = lock(buffers);
        let buffer = match buffers.spare.pop() {
            Some(buffer) => buffer,
            None => {
                buffers.count += 1;
                Buffer::new(domain, *max_message, buffers.count)?
            }
        };
        let is_send = message.is_some();
        let mut operation =
            Operation { context: Box::default(), buffer, endpoint: self.lower.id(), is_send };
        let context = operation.context.as_mut_ptr().cast::<c_void>();
        let start = operation.buffer.pages.start.as_ptr();
        // SAFETY: the message fits. The operation stays in `posted` until it completes or the
        // endpoint has closed, and the endpoint keeps this queue alive.
        let posted = unsafe {
            let endpoint = self.lower.as_ptr();
            let descriptor = (*operation.buffer.region.as_ptr()).mem_desc;
            match message {
                Some(message) => {
                    start.copy_from_nonoverlapping(message.as_ptr().cast(), message.len());
                    call!(
                        (*endpoint).msg,
                        send(endpoint, start, message.len(), descriptor, 0, context)
                    )
                }
                None => call!(
                    (*endpoint).msg,
                    recv(endpoint, start, *max_message, descriptor, u64::MAX, context)
                ),
            }
        };
        if let Err(errno) = posted {
            buffers.spare.push(operation.buffer);
            return Err(errno);
        }
        buffers.posted.insert(context.addr(), operation);
        Ok(())
    }

    /// Whether any of its operations has yet to be taken from the queue.
    pub fn has_posted(&self) -> bool {
        let buffers = lock(&self.queue.buffers);
        buffers.posted.values().any(|operation| operation.endpoint == self.lower.id())
    }

    /// Closes the endpoint, and takes back its buffers. The provider may flush its operations to the
    /// queue, so that is drained first, and this gives the completions of other endpoints.
    pub fn close(self) -> Vec<Completion> {
        if !self.has_posted() {
            return Vec::new();
        }
        let id = self.lower.id();
        drop(self.lower);
        let Ok(mut completions) = self.queue.drain() else { return Vec::new() };
        completions.retain(|completion| completion.endpoint != id);
        let Buffers { posted, spare, .. } = &mut *lock(&self.queue.buffers);
        let lost = posted.extract_if(|_, operation| operation.endpoint == id);
        spare.extend(lost.map(|(_, operation)| operation.buffer));
        completions
    }
}

/// Registered memory with whole pages to itself. verbs opens whatever it caches to remote access,
/// so nothing else may ever live in these pages.
struct Buffer {
    region: Object<sys::fid_mr>,
    pages: Pages,
}

impl Buffer {
    /// `key` must be unique in `domain`.
    fn new(domain: &Arc<Domain>, len: usize, key: u64) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: this is a new mapping.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?;
        let pages = Pages { start: NonNull::new(start).ok_or(Errno::NOMEM)?, len };
        let parent = domain.get()?;
        let access = (sys::FI_SEND | sys::FI_RECV).into();
        // SAFETY: the domain is open, and the pages outlive the region.
        let region = unsafe {
            Object::open(Some(domain.clone()), (), |out| {
                let context = ptr::null_mut();
                call!(
                    parent.tables.mr,
                    reg(parent.fid(), start, len, access, 0, key, 0, out, context)
                )
            })
        }?;
        Ok(Self { region, pages })
    }

    /// Copies out the first `len` bytes, so that a peer can't change them while they are parsed.
    fn read(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len.min(self.pages.len)];
        // SAFETY: the length is held to the mapping's.
        unsafe { self.pages.start.as_ptr().cast::<u8>().copy_to(bytes.as_mut_ptr(), bytes.len()) };
        bytes
    }
}

struct Pages {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: we mapped the pages, and their region is closed.
        let _ = unsafe { munmap(self.start.as_ptr(), self.len) };
    }
}
