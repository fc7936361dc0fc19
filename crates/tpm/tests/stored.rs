//! An enrolment that version 0.1.0 wrote, and the software TPM that it was made with. Their secrets
//! are public, and guard nothing.

use std::fs;

use authkey_tpm::{StoredEnrolment, Swtpm, SwtpmState, Tpm};

fn decode_hex(text: &str) -> Vec<u8> {
    let digits = text.replace('\n', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

#[test]
fn a_stored_enrolment_gives_the_same_keys_in_its_tpm() {
    let bytes = decode_hex(include_str!("fixtures/enrolment.hex"));
    let stored = StoredEnrolment::from_bytes(&bytes).unwrap();
    assert_eq!(stored.record.name().as_str(), "n1");
    assert_eq!(*stored.to_bytes().unwrap(), bytes);

    let folder = tempfile::tempdir().unwrap();
    let state = decode_hex(include_str!("fixtures/swtpm-state.hex"));
    fs::write(folder.path().join("tpm2-00.permall"), state).unwrap();
    let swtpm = Swtpm::start(&SwtpmState::open(folder.path()).unwrap()).unwrap();
    let mut tpm = Tpm::open(swtpm.device()).unwrap();
    let kind = tpm.preferred_ek().unwrap();
    assert_eq!(tpm.ek_fingerprint(kind).unwrap(), stored.record.ek());
    assert_eq!(tpm.node_key(&stored.seed).unwrap().public(), stored.record.node_key());
}
