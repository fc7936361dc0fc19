//! The entries of the core's completion queue that rxm reads.

use std::collections::VecDeque;
use std::ptr;

use libfabric_sys as sys;

use crate::cq::{Cq, Read, ReadError};
use crate::error::{Errno, Result};
use crate::object::Id;
use crate::table::call;

/// How many entries rxm reads at a time.
const BATCH: usize = 32;

/// An entry or an error entry.
#[derive(Clone, Copy)]
pub struct Completion {
    pub context: Id,
    pub len: usize,
    pub error: Option<Errno>,
    flags: u64,
    data: u64,
    provider_errno: i32,
}

impl Completion {
    fn new(context: Id, flags: u32) -> Self {
        Self { context, len: 0, error: None, flags: flags.into(), data: 0, provider_errno: 0 }
    }

    pub fn sent(context: Id) -> Self {
        Self::new(context, sys::FI_MSG | sys::FI_SEND)
    }

    pub fn received(context: Id) -> Self {
        Self::new(context, sys::FI_MSG | sys::FI_RECV)
    }

    pub fn read(context: Id) -> Self {
        Self::new(context, sys::FI_RMA | sys::FI_READ)
    }

    pub fn failed(self, errno: Errno) -> Self {
        Self { error: Some(errno), ..self }
    }

    /// Whether the core has matched a tag itself. Then rxm has made the header, from the true length.
    pub fn is_tagged(&self) -> bool {
        self.flags & u64::from(sys::FI_TAGGED) != 0
    }

    /// Whether it is for one of the peer's reads or writes.
    pub fn is_remote(&self) -> bool {
        self.flags & u64::from(sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE) != 0
    }
}

impl Read<'_> {
    /// Adds the core's next entries to `entries`, and tells whether it had any.
    pub fn fetch(&self, entries: &mut Vec<Completion>) -> Result<bool> {
        let queue = self.data_queue()?;
        let mut batch = [sys::fi_cq_data_entry::default(); BATCH];
        // SAFETY: the batch has room for this many entries of the queue's format.
        match unsafe { queue.read_into(batch.as_mut_ptr().cast(), BATCH) } {
            Ok(count) => entries.extend(batch.iter().take(count).map(|entry| Completion {
                context: Id::of(entry.op_context),
                len: entry.len,
                error: None,
                flags: entry.flags,
                data: entry.data,
                provider_errno: 0,
            })),
            Err(Errno::AVAIL) => entries.push(next_error(queue)?),
            Err(Errno::AGAIN) => return Ok(false),
            Err(errno) => return Err(errno),
        }
        Ok(true)
    }

    /// Answers this read with the first of `entries`, as far as an error.
    pub fn answer(&self, entries: &mut VecDeque<Completion>) -> Result<usize> {
        self.data_queue()?;
        if entries.front().ok_or(Errno::AGAIN)?.error.is_some() {
            return Err(Errno::AVAIL);
        }
        let count =
            entries.iter().take(self.count).take_while(|entry| entry.error.is_none()).count();
        for (index, Completion { context, len, flags, data, .. }) in
            entries.drain(..count).enumerate()
        {
            let op_context = context.as_ptr().cast();
            let entry =
                sys::fi_cq_data_entry { op_context, flags, len, buf: ptr::null_mut(), data };
            // SAFETY: the buffer has room for `self.count` entries of this type.
            unsafe { self.buffer.cast::<sys::fi_cq_data_entry>().add(index).write(entry) };
        }
        Ok(count)
    }

    fn data_queue(&self) -> Result<&Cq> {
        if self.queue.has_data_entries() { Ok(self.queue) } else { Err(Errno::NOSYS) }
    }
}

fn next_error(queue: &Cq) -> Result<Completion> {
    // The entry has grown since the release whose headers we have, so there is room behind it.
    let mut room = [sys::fi_cq_err_entry::default(); 2];
    // SAFETY: the queue is open, and the entry asks for no copy of the error's data.
    unsafe { call!(queue.tables.ops, readerr(queue.as_ptr(), room.as_mut_ptr(), 0)) }?;
    let sys::fi_cq_err_entry { op_context, flags, len, data, err, prov_errno, .. } = room[0];
    let (context, error) = (Id::of(op_context), Some(Errno(err)));
    Ok(Completion { context, len, error, flags, data, provider_errno: prov_errno })
}

impl ReadError<'_> {
    /// Answers this read with `entry`, which has failed.
    pub fn answer(&self, entry: Completion) -> Result<usize> {
        let errno = entry.error.ok_or(Errno::AGAIN)?;
        // SAFETY: the entry is rxm's, which has zeroed it, and every release has these fields.
        unsafe {
            (*self.entry).op_context = entry.context.as_ptr().cast();
            (*self.entry).flags = entry.flags;
            (*self.entry).err = errno.0;
            (*self.entry).prov_errno = entry.provider_errno;
        }
        Ok(1)
    }

    /// If the application has just read the error of a receive that [was made to
    /// fail](super::Packet::fail), puts its true cause there.
    pub fn restore_cause(&self) {
        // SAFETY: the entry is the application's, and every release has these fields.
        unsafe {
            if Errno((*self.entry).err) == Errno::TRUNC
                && let Some(Errno(errno)) = Errno::of_failed_receive((*self.entry).len)
            {
                ((*self.entry).err, (*self.entry).prov_errno) = (errno, errno);
                ((*self.entry).len, (*self.entry).olen) = (0, 0);
            }
        }
    }
}
