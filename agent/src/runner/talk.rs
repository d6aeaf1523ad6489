//! A runner's side of its connection to one agent.

use std::time::Instant;

use roost_proto::{
    Blob,
    live::{Ask, Read},
};
use tokio::sync::watch;

use super::{
    record::Record,
    supervise::Progress,
    wire::{Channel, Order, Report},
};

pub(super) struct Talk<'a> {
    progress: &'a watch::Sender<Progress>,
    cancel: &'a watch::Sender<bool>,
    has_told_start: bool,
    has_told_ending: bool,
    /// At most one for each of the spool's readers, with where its answer goes.
    waiting: Vec<(Read, Blob)>,
}

impl<'a> Talk<'a> {
    pub(super) fn new(
        progress: &'a watch::Sender<Progress>,
        cancel: &'a watch::Sender<bool>,
    ) -> Self {
        Self {
            progress,
            cancel,
            has_told_start: false,
            has_told_ending: false,
            waiting: Vec::new(),
        }
    }

    /// Until the agent hangs up.
    pub(super) async fn run(mut self, mut channel: Channel) {
        let mut changes = self.progress.subscribe();
        loop {
            changes.mark_unchanged();
            while let Some(report) = self.next_report() {
                channel.send(&report).await;
            }
            tokio::select! {
                order = channel.receive() => {
                    let Some(order) = order else { return };
                    if let Some(report) = self.obey(order) {
                        channel.send(&report).await;
                    }
                }
                _ = changes.changed() => {}
            }
        }
    }

    fn next_report(&mut self) -> Option<Report> {
        let progress = self.progress.borrow();
        if let Some(record) = &progress.ending {
            let is_news = !std::mem::replace(&mut self.has_told_ending, true);
            return is_news.then(|| Report::Ended(record.clone().into()));
        }
        if progress.has_started && !std::mem::replace(&mut self.has_told_start, true) {
            return Some(Report::Started);
        }
        let spool = &progress.spool;
        self.waiting
            .retain(|(read, _)| spool.has_reader(read.reader));
        let ready = self
            .waiting
            .iter()
            .position(|(read, _)| spool.can_answer(read))?;
        let (read, address) = self.waiting.remove(ready);
        Some(Report::Piece(spool.piece(&read), address))
    }

    fn obey(&mut self, order: Order) -> Option<Report> {
        match order {
            Order::Cancel => _ = self.cancel.send_replace(true),
            Order::Read(offsets) => {
                return Some(Report::Output(
                    self.progress.borrow().spool.heads_from(offsets),
                ));
            }
            Order::Ask(Ask::Read(read), address) => {
                self.progress
                    .send_modify(|it| it.spool.hear(&read, Instant::now()));
                self.waiting
                    .retain(|(earlier, _)| earlier.reader != read.reader);
                self.waiting.push((read, address));
            }
            Order::Ask(Ask::Leave { reader, .. }, _) => {
                self.progress.send_modify(|it| it.spool.leave(reader));
            }
            Order::Ask(Ask::Compare(_), _) => {}
            Order::Ask(Ask::Peek { .. }, address) => {
                let mut record = Box::<Record>::default();
                self.progress.borrow().spool.copy_excerpts_to(&mut record);
                return Some(Report::Printed(record, address));
            }
        }
        None
    }
}
