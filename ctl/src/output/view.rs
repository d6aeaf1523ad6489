//! What a send shows while it is under way.

use std::collections::HashMap;

use roost_proto::Name;
use roost_text::printable;
use tokio::sync::watch;

use super::{
    framing::Framing,
    printer::{Backlog, Printer},
    terminal,
    transcript::{Flaw, News, Transcript},
};
use crate::{follow::Update, outcome::Outcome};

/// A line or a JSON object for each box, once it has finished.
pub(crate) struct Results {
    pub(crate) json: bool,
    pub(crate) name_width: usize,
}

impl Results {
    pub(crate) fn show(&self, update: Update<'_>) {
        match update {
            Update::Delayed(outcome) => terminal::note(delay_note(outcome)),
            Update::Settled(outcome) if self.json => terminal::json_lines([outcome.to_json()]),
            Update::Settled(outcome) => terminal::say(outcome.line(self.name_width)),
            Update::Piece(..) | Update::Progress(..) => {}
        }
    }
}

fn delay_note(Outcome { agent, reply, .. }: &Outcome) -> String {
    let why = printable(reply.reason.as_deref().unwrap_or_default());
    format!("note: on {agent}, {why}")
}

#[derive(Default)]
struct Source {
    transcript: Transcript,
    /// Half a line or half a character, of each stream.
    held_back: [Vec<u8>; 2],
}

/// All of each box's output, as it comes.
pub(crate) struct Stream {
    framing: Framing,
    printer: Printer,
    sources: HashMap<Name, Source>,
    /// Of the boxes that have finished.
    flaws: HashMap<Name, Flaw>,
}

impl Stream {
    pub(crate) fn start(framing: Framing) -> Self {
        Self {
            framing,
            printer: Printer::start(),
            sources: HashMap::new(),
            flaws: HashMap::new(),
        }
    }

    pub(crate) fn backlog(&self) -> watch::Receiver<Backlog> {
        self.printer.backlog()
    }

    pub(crate) async fn flush(&self) {
        self.printer.flush().await;
    }

    pub(crate) fn show(&mut self, update: Update<'_>) {
        match update {
            Update::Delayed(outcome) => self.note(delay_note(outcome)),
            Update::Piece(agent, piece) => self.relay(agent, |it| it.on_piece(piece)),
            Update::Progress(agent, reply) => self.relay(agent, |it| it.on_progress(reply)),
            Update::Settled(outcome) => self.settle(outcome),
        }
    }

    /// Takes from a finished box's outcome what has been shown of it, and says what was wrong with that.
    pub(crate) fn amend(&self, outcome: &mut Outcome) {
        outcome.flaw = outcome.flaw.or(self.flaws.get(&outcome.agent).copied());
        outcome.reply.forget_output();
        outcome.reply.truncated = outcome.flaw.is_some();
    }

    fn relay(&mut self, agent: &Name, take: impl FnOnce(&mut Transcript) -> News) {
        let source = self.sources.entry(agent.clone()).or_default();
        let News { flaw, mut output } = take(&mut source.transcript);
        if let Some(flaw) = flaw {
            self.write_held_back(agent);
            self.note(match flaw {
                Flaw::Restart => {
                    format!("note: the action has started again on {agent}, and so does its output")
                }
                _ => format!("note: output of {agent} is missing here"),
            });
        }
        let source = self.sources.entry(agent.clone()).or_default();
        for (stream, (output, held_back)) in
            output.iter_mut().zip(&mut source.held_back).enumerate()
        {
            output.splice(..0, held_back.drain(..));
            *held_back = output.split_off(self.framing.ready_bytes(stream, output));
        }
        self.write(agent, output);
    }

    fn write_held_back(&mut self, agent: &Name) {
        if let Some(source) = self.sources.get_mut(agent) {
            let rest = std::mem::take(&mut source.held_back);
            self.write(agent, rest);
        }
    }

    fn write(&self, agent: &Name, output: [Vec<u8>; 2]) {
        let bytes = output.iter().map(Vec::len).sum();
        if bytes > 0 {
            let (framing, agent) = (self.framing, agent.clone());
            self.printer
                .push(bytes, move || framing.write(&agent, output));
        }
    }

    fn note(&self, line: String) {
        self.printer
            .push(line.len(), move || terminal::try_note(line));
    }

    fn settle(&mut self, outcome: &Outcome) {
        let agent = &outcome.agent;
        if outcome.is_final() {
            self.relay(agent, |it| it.on_final(&outcome.reply));
        }
        self.write_held_back(agent);
        let flaw = self
            .sources
            .remove(agent)
            .and_then(|it| it.transcript.flaw());
        self.flaws.extend(flaw.map(|flaw| (agent.clone(), flaw)));
        let mut rest = outcome.clone();
        self.amend(&mut rest);
        match self.framing {
            Framing::Raw => {}
            Framing::Named(width) => self.note(rest.line(width)),
            Framing::Json => self
                .printer
                .push(0, move || terminal::try_json_lines([rest.to_json()])),
        }
    }
}
