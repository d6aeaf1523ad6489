//! What a connection has read, and the hub has yet to act on.

use rmqtt_codec::v5::Packet;

use crate::mqtt::{
    hub::Next,
    wire::{Decoder, Fault},
};

pub(super) struct Input {
    decoder: Decoder,
    /// The rest of a read whose turn has ended.
    left_over: Vec<Packet>,
    /// The size of the buffer that they keep alive.
    read_bytes: usize,
    /// What has ended the decoding of the last read.
    decoded: Result<(), Fault>,
}

impl Input {
    pub(super) fn new(
        decoder: Decoder,
        mut left_over: Vec<Packet>,
        decoded: Result<(), Fault>,
    ) -> Self {
        left_over.shrink_to_fit();
        Self {
            decoder,
            left_over,
            read_bytes: 0,
            decoded,
        }
    }

    /// Whether there is work without a read.
    pub(super) fn has_left_over(&self) -> bool {
        !self.left_over.is_empty() || self.decoded.is_err()
    }

    pub(super) fn decode(&mut self, bytes: &[u8], packets: &mut Vec<Packet>) {
        self.read_bytes = self.decoder.bytes_buffered() + bytes.len();
        self.decoded = self.decoder.feed(bytes, packets);
    }

    /// Hands the packets to `receive`, after those that are left over, and keeps what that leaves.
    pub(super) fn pass_on(
        &mut self,
        packets: &mut Vec<Packet>,
        receive: impl FnOnce(&mut std::vec::Drain<'_, Packet>, &Result<(), Fault>),
    ) {
        packets.append(&mut self.left_over);
        let mut each = packets.drain(..);
        receive(&mut each, &self.decoded);
        self.left_over = each.collect();
    }

    /// The memory that it holds.
    pub(super) fn bytes_held(&self) -> usize {
        let packets = match self.left_over.len() {
            0 => 0,
            count => self.read_bytes + count * size_of::<Packet>(),
        };
        self.decoder.bytes_held() + packets
    }

    pub(super) fn next(&self) -> Next<'_> {
        match self.left_over.first() {
            Some(packet) => Next::Act(packet),
            // A packet that has begun gets all its memory at once.
            None => Next::Read(self.decoder.bytes_buffered() + self.bytes_missing()),
        }
    }

    /// Of the packet that has begun.
    pub(super) fn bytes_missing(&self) -> usize {
        self.decoder.bytes_missing()
    }

    pub(super) fn shrink(&mut self) {
        self.decoder.shrink();
    }

    pub(super) fn clear(&mut self) {
        self.left_over = Vec::new();
        self.decoder.clear();
    }
}
