//! Commands and results on a drive: the key that protects them, their format and their place.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use ring::{aead, agreement, hkdf, rand::SystemRandom};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use roost_proto::{
    Args, Blob, CommandId, Encoding, Incarnation, Invalid, JobNumber, Name, Reply, random_bytes,
};

/// Starts every file, and names its format version.
const MAGIC: &[u8; 8] = b"ROOSTC01";
/// Twice the largest result.
pub const MAX_FILE_BYTES: u64 = 1024 * 1024;

/// One of the two directories in a box's directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Commands,
    Results,
}

impl Queue {
    fn name(self) -> &'static str {
        match self {
            Self::Commands => "commands",
            Self::Results => "results",
        }
    }

    pub fn dir(self, drive: &Path, agent: &Name) -> PathBuf {
        // Windows cannot open a directory named after a DOS device. No name starts with `_`.
        let stem = agent.trim_end_matches(|c: char| c.is_ascii_digit());
        let device = matches!(
            (stem, agent.len()),
            ("con" | "prn" | "aux" | "nul", 3) | ("com" | "lpt", 4)
        );
        drive
            .join(format!("{}{agent}", if device { "_" } else { "" }))
            .join(self.name())
    }

    /// The job's number in the history names its file in both queues.
    pub fn file(self, drive: &Path, agent: &Name, job: JobNumber) -> PathBuf {
        self.dir(drive, agent).join(format!("{job:08}.msg"))
    }
}

/// The box that a directory on the drive belongs to. FAT may hand names back in upper case.
pub fn agent_of_dir(dir_name: &str) -> Option<Name> {
    dir_name.trim_start_matches('_').parse().ok()
}

/// The job that a file in a queue belongs to. `None` for what desktops leave on drives, and for temporary files.
pub fn job_of_file(file_name: &str) -> Option<JobNumber> {
    file_name
        .to_ascii_lowercase()
        .strip_suffix(".msg")?
        .parse()
        .ok()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackedCommand {
    pub sender: Name,
    pub action: Name,
    pub id: CommandId,
    pub args: Args,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent: Option<Timestamp>,
    pub deadline: Timestamp,
    /// The box knows that it is at least this late.
    pub packed: Timestamp,
    /// It travels only to fetch its outcome: a box that has not taken it yet never runs it.
    #[serde(default)]
    pub cancelled: bool,
    /// Of the sender, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incarnation: Option<Incarnation>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackedResult {
    pub sender: Name,
    pub reply: Reply,
    /// As in the command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incarnation: Option<Incarnation>,
}

/// One side's half of an X25519 agreement. Only the public part travels.
pub struct KeyOffer(agreement::EphemeralPrivateKey);

impl KeyOffer {
    pub fn generate() -> Self {
        Self(
            agreement::EphemeralPrivateKey::generate(&agreement::X25519, &SystemRandom::new())
                .expect("random bytes"),
        )
    }

    pub fn public(&self) -> Blob {
        Blob(
            self.0
                .compute_public_key()
                .expect("every X25519 key has one")
                .as_ref()
                .into(),
        )
    }

    pub fn agree(self, other_public: &Blob) -> Result<Key, Invalid> {
        let other = agreement::UnparsedPublicKey::new(&agreement::X25519, &other_public.0);
        let derive = |shared: &[u8]| {
            let mut key = [0; 32];
            let material = hkdf::Salt::new(hkdf::HKDF_SHA256, MAGIC).extract(shared);
            material
                .expand(&[], hkdf::HKDF_SHA256)?
                .fill(&mut key)
                .map(|()| Key(data_encoding::HEXLOWER.encode(&key)))
        };
        agreement::agree_ephemeral(self.0, &other, derive)
            .flatten()
            .map_err(|_| Invalid("bad courier key".into()))
    }
}

/// The ChaCha20-Poly1305 key of one box, in hex.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key(pub String);

/// Where a file belongs. It is authenticated, so a file that was moved or renamed does not open.
#[derive(Clone, Copy, Debug)]
pub struct Slot<'a> {
    pub agent: &'a Name,
    pub queue: Queue,
    pub job: JobNumber,
}

impl Slot<'_> {
    fn aad(self) -> aead::Aad<String> {
        aead::Aad::from(format!("{}/{}/{}", self.agent, self.queue.name(), self.job))
    }
}

impl Key {
    fn cipher(&self) -> Result<aead::LessSafeKey, Invalid> {
        let bytes = data_encoding::HEXLOWER
            .decode(self.0.as_bytes())
            .unwrap_or_default();
        let key = aead::UnboundKey::new(&aead::CHACHA20_POLY1305, &bytes);
        key.map(aead::LessSafeKey::new)
            .map_err(|_| Invalid("the courier key is not 64 hex digits".into()))
    }

    /// The magic, a random nonce, then the sealed CBOR of `content`.
    pub fn seal(&self, slot: Slot<'_>, content: &impl Serialize) -> Result<Vec<u8>, Invalid> {
        let nonce = random_bytes::<{ aead::NONCE_LEN }>();
        let mut body = Encoding::Cbor.encode(content);
        (self.cipher()?.seal_in_place_append_tag(
            aead::Nonce::assume_unique_for_key(nonce),
            slot.aad(),
            &mut body,
        ))
        .map_err(|_| Invalid("too large to seal".into()))?;
        Ok([MAGIC.as_slice(), &nonce, &body].concat())
    }

    pub fn open<T: DeserializeOwned>(&self, slot: Slot<'_>, file: &[u8]) -> Result<T, Invalid> {
        let Some((nonce, body)) = file
            .strip_prefix(MAGIC)
            .and_then(|rest| rest.split_first_chunk())
        else {
            return Err(Invalid(
                "it is cut short, or is not a courier file of format 1".into(),
            ));
        };
        let mut body = body.to_vec();
        let plain = (self.cipher()?.open_in_place(
            aead::Nonce::assume_unique_for_key(*nonce),
            slot.aad(),
            &mut body,
        ))
        .map_err(|_| Invalid("it is damaged, altered, renamed or sealed for another box".into()))?;
        Encoding::Cbor
            .decode(plain)
            .map_err(|error| Invalid(error.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_opens_only_whole_in_its_own_slot_and_under_its_own_key() {
        let ours = KeyOffer::generate();
        let theirs = KeyOffer::generate();
        let our_public = ours.public();
        let their_public = theirs.public();
        let key = ours.agree(&their_public).unwrap();
        let same_key = theirs.agree(&our_public).unwrap();
        let pi1 = Name::known("pi1");
        let pi2 = Name::known("pi2");
        let slot = Slot {
            agent: &pi1,
            queue: Queue::Commands,
            job: JobNumber(7),
        };
        let file = key.seal(slot, &"reboot").unwrap();
        assert_eq!(same_key.open(slot, &file), Ok("reboot".to_owned()));

        for at in 0..file.len() {
            let mut altered = file.clone();
            altered[at] ^= 1;
            assert!(key.open::<String>(slot, &altered).is_err());
            assert!(key.open::<String>(slot, &file[..at]).is_err());
        }
        for other in [
            Slot {
                agent: &pi2,
                ..slot
            },
            Slot {
                queue: Queue::Results,
                ..slot
            },
            Slot {
                job: JobNumber(8),
                ..slot
            },
        ] {
            assert!(key.open::<String>(other, &file).is_err());
        }
        assert!(
            KeyOffer::generate()
                .agree(&our_public)
                .unwrap()
                .open::<String>(slot, &file)
                .is_err()
        );
    }

    #[test]
    fn names_that_dos_reserves_get_another_directory() {
        for (name, dir) in [
            ("con", "_con"),
            ("com1", "_com1"),
            ("com", "com"),
            ("con1", "con1"),
            ("pi1", "pi1"),
        ] {
            assert_eq!(
                Queue::Results.dir(Path::new(""), &Name::known(name)),
                Path::new(dir).join("results")
            );
            assert_eq!(agent_of_dir(&dir.to_uppercase()), Some(Name::known(name)));
        }
    }
}
