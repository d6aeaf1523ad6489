//! Whether a client may come in.

use roost_acl::{Credentials, Directory};
use roost_proto::{LoginName, filter::is_clean_text};

use crate::mqtt::wire::{Code, Fault};

const MAX_CLIENT_ID_BYTES: usize = 1_024;

#[derive(Debug)]
pub(crate) enum Identity {
    /// It has proved this login's password.
    Proved(Credentials),
    Anonymous,
}

impl Identity {
    pub(crate) fn login(&self) -> LoginName {
        match self {
            Self::Proved((login, _)) => login.clone(),
            Self::Anonymous => LoginName::anonymous(),
        }
    }

    pub(super) fn check(&self, directory: &Directory) -> Result<(), Fault> {
        match self {
            Self::Proved((login, hash)) if directory.hash_of(login) != Some(hash) => {
                Err(Fault::new(Code::BadLogin, "the login has been removed"))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) fn check_client_id(client_id: &str) -> Result<(), Fault> {
    if client_id.len() > MAX_CLIENT_ID_BYTES || !is_clean_text(client_id) {
        let reason = "the client id has control characters, or is longer than 1024 bytes";
        return Err(Fault::new(Code::BadClientId, reason));
    }
    Ok(())
}
