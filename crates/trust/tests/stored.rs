//! An `authority` file that version 0.1.0 wrote. Its key is public, and guards nothing.

use authkey_trust::SigningAuthority;

#[test]
fn a_stored_authority_keeps_its_key_and_root() {
    let bytes = hex::decode(include_str!("fixtures/authority.hex").replace('\n', "")).unwrap();
    let authority = SigningAuthority::from_bytes(&bytes).unwrap();
    assert_eq!(
        authority.root().fingerprint().to_string(),
        "1fb73c460b556326f840344105b30e256ad6e66934389bb5408973873b7aabb7"
    );
    assert_eq!(*authority.to_bytes().unwrap(), bytes);
}
