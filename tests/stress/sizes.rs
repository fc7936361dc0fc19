//! Messages of awkward sizes.

use authkey_audit::Event;

use crate::stress;
use crate::support::*;

/// One at a time: each takes 4 GiB of memory.
#[test]
fn a_message_above_2_gib_arrives_whole() {
    let site = Site::new();
    each_stack(|stack| {
        let job = site.member("key");
        stress(&job, &["huge"], stack);
        assert_ne!(job.records(Event::Allow), []);
    });
}

/// The sizes are those of ofi_rxm's three protocols: eager, segmented and rendezvous.
#[test]
fn a_message_too_large_for_its_buffer_is_truncated() {
    let site = Site::new();
    each_stack(|stack| {
        for size in ["64", "65536", "4194304"] {
            let job = site.member("key");
            stress(&job, &["truncated", size], stack);
            assert_ne!(job.records(Event::Allow), []);
        }
    });
}
