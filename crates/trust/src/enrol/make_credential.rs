//! `TPM2_MakeCredential` without a TPM (TPM 2.0 Library, Part 1, "Credential Protection").

use aws_lc_rs::agreement::{self, EphemeralPrivateKey, UnparsedPublicKey};
use aws_lc_rs::cipher::{EncryptingKey, EncryptionContext, UnboundCipherKey};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::rsa::{OAEP_SHA256_MGF1SHA256, OaepPublicEncryptingKey, PublicEncryptingKey};
use aws_lc_rs::{hmac, kdf, rand};
use zeroize::Zeroizing;

use super::Challenge;
use super::endorsement::{EndorsementKey, Material, Suite};

const IDENTITY: &[u8] = b"IDENTITY\0";
const STORAGE: &[u8] = b"STORAGE\0";
const INTEGRITY: &[u8] = b"INTEGRITY\0";

/// Wraps `secret` so that `ek`'s TPM releases it only while it holds the key called `name`.
pub(super) fn challenge(
    ek: &EndorsementKey,
    name: &[u8],
    secret: &[u8],
) -> Result<Challenge, Unspecified> {
    let suite = ek.suite;
    let mut seed = Zeroizing::new(vec![0; suite.digest_len]);
    let encrypted_seed = match &ek.material {
        Material::Rsa(key) => seed_by_oaep(key, &mut seed)?,
        Material::Ecc(key) => seed_by_ecdh(key, suite, &mut seed)?,
    };

    let cipher_key = kdf_a(suite, &seed, STORAGE, name, suite.cipher_key_len)?;
    let mut identity = Zeroizing::new(sized(secret)?);
    // The key encrypts this one message, so the specification fixes the IV at zero.
    EncryptingKey::cfb128(UnboundCipherKey::new(suite.cipher, &cipher_key)?)?
        .less_safe_encrypt(&mut identity, EncryptionContext::Iv128([0; 16].into()))?;

    let hmac_key = kdf_a(suite, &seed, INTEGRITY, &[], suite.digest_len)?;
    let integrity =
        hmac::sign(&hmac::Key::new(*suite.hmac, &hmac_key), &[&identity, name].concat());
    Ok(Challenge {
        credential_blob: [&sized(integrity.as_ref())?[..], &identity].concat(),
        encrypted_seed,
    })
}

/// Fills `seed`, and returns its encryption.
fn seed_by_oaep(key: &PublicEncryptingKey, seed: &mut [u8]) -> Result<Vec<u8>, Unspecified> {
    rand::fill(seed)?;
    let key = OaepPublicEncryptingKey::new(key.clone())?;
    let mut encrypted = vec![0; key.ciphertext_size()];
    key.encrypt(&OAEP_SHA256_MGF1SHA256, seed, &mut encrypted, Some(IDENTITY))?;
    Ok(encrypted)
}

/// Fills `seed` by KDFe, which is SP 800-56C's one-step KDF, and returns our `TPMS_ECC_POINT`.
fn seed_by_ecdh(
    key: &UnparsedPublicKey<Vec<u8>>,
    suite: &Suite,
    seed: &mut [u8],
) -> Result<Vec<u8>, Unspecified> {
    let private = EphemeralPrivateKey::generate(key.algorithm(), &rand::SystemRandom::new())?;
    let public = private.compute_public_key()?;
    let (our_x, our_y) = coordinates(public.as_ref());
    let (their_x, _) = coordinates(key.bytes());
    let algorithm = kdf::get_sskdf_digest_algorithm(suite.kdf_e).ok_or(Unspecified)?;
    agreement::agree_ephemeral(private, key, Unspecified, |shared| {
        kdf::sskdf_digest(algorithm, shared, &[IDENTITY, our_x, their_x].concat(), seed)
    })?;
    Ok([sized(our_x)?, sized(our_y)?].concat())
}

/// KDFa, which is SP 800-108's counter mode.
fn kdf_a(
    suite: &Suite,
    seed: &[u8],
    label: &[u8],
    context: &[u8],
    len: usize,
) -> Result<Zeroizing<Vec<u8>>, Unspecified> {
    let algorithm = kdf::get_kbkdf_ctr_hmac_algorithm(suite.kdf_a).ok_or(Unspecified)?;
    let bits = u32::try_from(len * 8)?.to_be_bytes();
    let mut key = Zeroizing::new(vec![0; len]);
    kdf::kbkdf_ctr_hmac(algorithm, seed, &[label, context, &bits].concat(), &mut key)?;
    Ok(key)
}

fn coordinates(uncompressed: &[u8]) -> (&[u8], &[u8]) {
    uncompressed[1..].split_at(uncompressed.len() / 2)
}

/// A `TPM2B`.
fn sized(bytes: &[u8]) -> Result<Vec<u8>, Unspecified> {
    Ok([&u16::try_from(bytes.len())?.to_be_bytes(), bytes].concat())
}
