//! Whether a client may come in.

use roost_proto::filter::is_clean_text;

use crate::mqtt::wire::{Code, Fault};

const MAX_CLIENT_ID_BYTES: usize = 1_024;

pub(crate) fn check_client_id(client_id: &str) -> Result<(), Fault> {
    if client_id.len() > MAX_CLIENT_ID_BYTES || !is_clean_text(client_id) {
        let reason = "the client id has control characters, or is longer than 1024 bytes";
        return Err(Fault::new(Code::BadClientId, reason));
    }
    Ok(())
}
