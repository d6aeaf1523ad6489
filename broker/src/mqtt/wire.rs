//! MQTT on the wire. The rest of the broker sees MQTT 5 only: 3.1.1 is translated here.

mod decode;
mod encode;
mod fault;

pub(crate) use self::{
    decode::{Decoder, MAX_CONNECT_BYTES},
    encode::{AckKind, Dialect, Header, TopicForm},
    fault::{Code, Fault, NO_MATCHING_SUBSCRIBERS, PACKET_ID_NOT_FOUND},
};
