//! Disables a queue pair of another process.
//!
//! The kernel refuses commands that another user writes to a context (`ib_safe_file_access`), but
//! since Linux 5.0 it takes the same commands from anyone by `ioctl` (`UVERBS_METHOD_INVOKE_WRITE` in
//! uverbs_std_types_device.c). The structures are those of rdma_user_ioctl_cmds.h and ib_user_verbs.h.

use std::os::fd::OwnedFd;
use std::{fs, io, ptr};

use rustix::fs::{FileType, fstat, major, minor};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

const RDMA_VERBS_IOCTL: Opcode = opcode::read_write::<Header>(0x1b, 1);
const UVERBS_OBJECT_DEVICE: u16 = 0;
const UVERBS_METHOD_INVOKE_WRITE: u16 = 0;
const UVERBS_ATTR_CORE_IN: u16 = 0;
const UVERBS_ATTR_WRITE_CMD: u16 = 2;
const UVERBS_ATTR_F_MANDATORY: u16 = 1;
const IB_USER_VERBS_CMD_MODIFY_QP: u64 = 26;
const IB_QP_STATE: u32 = 1;
const IB_QPS_ERR: u8 = 6;
/// This is well above the last `rdma_driver_id`, which is 20 in Linux 6.1.
const MAX_DRIVER_ID: u32 = 63;

/// `ib_uverbs_ioctl_hdr`.
#[derive(Default)]
#[repr(C)]
struct Header {
    length: u16,
    object_id: u16,
    method_id: u16,
    num_attrs: u16,
    reserved1: u64,
    driver_id: u32,
    reserved2: u32,
}

/// `ib_uverbs_attr`.
#[repr(C)]
struct Attribute {
    id: u16,
    len: u16,
    flags: u16,
    reserved: u16,
    data: u64,
}

#[repr(C)]
struct Call {
    header: Header,
    attributes: [Attribute; 2],
}

/// `ib_uverbs_modify_qp`.
#[derive(Default)]
#[repr(C)]
struct ModifyQp {
    destinations: [u64; 8],
    qp_handle: u32,
    attr_mask: u32,
    keys_and_numbers: [u32; 6],
    qp_state: u8,
    path_and_timers: [u8; 15],
}

/// A process's context on an RDMA device. While this is open, the context's queue pairs and pinned
/// memory outlive that process.
#[derive(Debug)]
pub struct Context(OwnedFd);

impl Context {
    /// Refuses any other kind of descriptor, to which the same `ioctl` might mean something else.
    pub fn new(descriptor: OwnedFd) -> Option<Self> {
        let status = fstat(&descriptor).ok()?;
        let device = format!("/sys/dev/char/{}:{}", major(status.st_rdev), minor(status.st_rdev));
        let is_context = FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice
            && fs::read_link(device + "/subsystem").ok()?.ends_with("infiniband_verbs");
        is_context.then_some(Self(descriptor))
    }

    /// Moves a queue pair to the error state, in which the adapter ignores its peer.
    pub fn disable_queue_pair(&self, handle: u32) -> io::Result<()> {
        let command = ModifyQp {
            qp_handle: handle,
            attr_mask: IB_QP_STATE,
            qp_state: IB_QPS_ERR,
            ..ModifyQp::default()
        };
        // A call must name the device's driver, which the descriptor doesn't tell. The kernel checks
        // that before anything else (`ib_uverbs_cmd_verbs`), so each is tried.
        for driver_id in 0..=MAX_DRIVER_ID {
            match self.modify_queue_pair(driver_id, &command) {
                Err(Errno::INVAL) => {}
                result => return Ok(result?),
            }
        }
        Err(Errno::INVAL.into())
    }

    fn modify_queue_pair(&self, driver_id: u32, command: &ModifyQp) -> Result<(), Errno> {
        let attribute = |id, len: usize, data| Attribute {
            id,
            len: len as u16,
            flags: UVERBS_ATTR_F_MANDATORY,
            reserved: 0,
            data,
        };
        let address = ptr::from_ref(command).expose_provenance() as u64;
        let attributes = [
            attribute(UVERBS_ATTR_WRITE_CMD, size_of::<u64>(), IB_USER_VERBS_CMD_MODIFY_QP),
            attribute(UVERBS_ATTR_CORE_IN, size_of::<ModifyQp>(), address),
        ];
        let header = Header {
            length: size_of::<Call>() as u16,
            object_id: UVERBS_OBJECT_DEVICE,
            method_id: UVERBS_METHOD_INVOKE_WRITE,
            num_attrs: attributes.len() as u16,
            driver_id,
            ..Header::default()
        };
        let mut call = Call { header, attributes };
        #[expect(unsafe_code, reason = "no library makes this call on a bare descriptor")]
        // SAFETY: the descriptor is a context, whose driver only reads `call` and `command`.
        unsafe {
            ioctl(&self.0, Updater::<RDMA_VERBS_IOCTL, _>::new(&mut call))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_device_or_a_file_is_no_context() {
        for path in ["/dev/null", "/proc/self/exe"] {
            assert!(Context::new(fs::File::open(path).unwrap().into()).is_none(), "{path}");
        }
    }
}
