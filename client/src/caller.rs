//! Request and reply: a short-lived connection that can ask the fleet service.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use roost_host::report::Hinted;
use roost_proto::{
    Encoding, Name, Topic,
    needs::Component,
    verbs::{Answer, Verb},
};
use serde::de::DeserializeOwned;

use crate::{
    Accepted, Client, Connected, Event, Events, Failure, Incoming, Message, Options, Profile,
    PublishError,
};

/// Several slow fsyncs and a reconnect.
const PATIENCE: Duration = Duration::from_secs(15);
/// What is kept of other messages while an answer is awaited. Ten thousand boxes beat less often than this.
const MAX_SET_ASIDE: usize = 65_536;

/// How often the first connection may be cut short: by a sick node, or by another `ctl` that is given the same client id.
const FALSE_STARTS: usize = 8;

/// What kept a request from being carried out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AskError {
    #[error("no fleet service is running on this broker")]
    NoFleet,
    #[error("the fleet service did not answer")]
    NoAnswer,
    /// It could not do its work, so nothing is known about what was asked.
    #[error("{0}")]
    Failed(String),
    /// By the broker.
    #[error("the broker refused the request")]
    Denied,
    /// By the fleet service, for this reason.
    #[error("{0}")]
    Declined(String),
}

/// A request that has failed: the kind to branch on, and the error for people, which has that kind among its layers.
#[derive(Debug)]
pub struct Unanswered {
    pub kind: AskError,
    pub report: anyhow::Error,
}

impl AskError {
    fn alone(self) -> Unanswered {
        Unanswered {
            kind: self.clone(),
            report: anyhow!(self),
        }
    }

    fn because(self, cause: anyhow::Error) -> Unanswered {
        Unanswered {
            kind: self.clone(),
            report: cause.context(self),
        }
    }
}

impl Hinted for Unanswered {
    fn hint(self, hint: impl Into<String>) -> Self {
        Self {
            report: self.report.hint(hint),
            ..self
        }
    }
}

impl From<Unanswered> for anyhow::Error {
    fn from(unanswered: Unanswered) -> Self {
        unanswered.report
    }
}

/// Reads what the fleet service has answered.
pub fn read_answer<T: DeserializeOwned>(answer: &Message) -> Result<T, Unanswered> {
    let (kind, hint) = match answer.encoding().decode(&answer.payload) {
        Ok(Answer::Ok(answer)) => return Ok(answer),
        Ok(Answer::Error {
            cause,
            hint,
            failed: true,
        }) => (AskError::Failed(cause), hint),
        Ok(Answer::Error { cause, hint, .. }) => (AskError::Declined(cause), hint),
        Err(unreadable) => (AskError::Failed(unreadable.to_string()), None),
    };
    Err(match hint {
        Some(hint) => kind.alone().hint(hint),
        None => kind.alone(),
    })
}

#[derive(Debug)]
pub struct Caller {
    pub client: Client,
    pub name: Name,
    pub connected: Connected,
    events: Events,
    set_aside: VecDeque<Event>,
}

impl Caller {
    /// Gives up when no address lets it in. The error has a [`Failure`] among its layers.
    pub async fn connect(component: Component, profile: &Profile) -> Result<Self> {
        let options = Options {
            keep_alive: Duration::from_secs(5),
            window: 1_024,
            ..Options::of(component, profile.clone())
        };
        let (client, mut events) = Client::start(options)?;
        let mut false_starts = 0;
        loop {
            match events.next().await {
                Some(Event::Connected(connected)) => {
                    return Ok(Self {
                        client,
                        name: profile.name.clone(),
                        connected,
                        events,
                        set_aside: VecDeque::new(),
                    });
                }
                Some(Event::Disconnected(Failure::CutShort(_) | Failure::TakenOver))
                    if false_starts < FALSE_STARTS =>
                {
                    false_starts += 1
                }
                Some(Event::Disconnected(failure)) => return Err(failure.explain(profile)),
                Some(Event::Message(_)) => {}
                None => anyhow::bail!("the client has stopped"),
            }
        }
    }

    /// The next event that is not the answer to a request. A message is already acknowledged.
    pub async fn next(&mut self) -> Event {
        match self.set_aside.pop_front() {
            Some(event) => event,
            None => self.receive().await,
        }
    }

    async fn receive(&mut self) -> Event {
        match self.events.next().await {
            Some(Event::Message(incoming)) => {
                let transit = incoming.transit;
                Event::Message(Incoming {
                    message: incoming.acknowledged(),
                    receipt: None,
                    transit,
                })
            }
            Some(event) => event,
            None => std::future::pending().await,
        }
    }

    /// Fails if the broker has refused the subscription on which answers arrive.
    pub fn check_can_hear_replies(&self) -> Result<(), Unanswered> {
        let replies = Topic::reply(&self.name, &Name::fleet()).to_string();
        match self
            .connected
            .refused
            .iter()
            .find(|(filter, _)| roost_proto::filter::covers(filter, &replies))
        {
            Some((filter, reason)) => Err(AskError::Denied.because(anyhow!("{reason}")).hint(
                format!("use a login whose role may subscribe to {filter}, such as an operator"),
            )),
            None => Ok(()),
        }
    }

    pub async fn ask<V: Verb>(&mut self, request: &V) -> Result<V::Answer> {
        Ok(self.try_ask(request).await?)
    }

    /// For a caller that branches on the failure.
    pub async fn try_ask<V: Verb>(&mut self, request: &V) -> Result<V::Answer, Unanswered> {
        self.ask_within(PATIENCE, request).await
    }

    /// Asks again after a reconnect: every request is safe to repeat.
    pub async fn ask_within<V: Verb>(
        &mut self,
        patience: Duration,
        request: &V,
    ) -> Result<V::Answer, Unanswered> {
        self.check_can_hear_replies()?;
        let topic = Topic::Request {
            verb: Name::known(V::NAME),
            sender: self.name.clone(),
        };
        let request = Message {
            response_topic: Some(Topic::reply(&self.name, &Name::fleet()).to_string()),
            correlation: Some(Bytes::from(roost_proto::random_id())),
            expiry: Some(patience),
            ..Message::encoded(topic, Encoding::Cbor, request)
        };
        let answer = self
            .client
            .clone()
            .within(patience, self.exchange(request))
            .await;
        let Some(answer) = answer else {
            let hint = "see the broker's log, then try again; beside another broker, check that `roost-broker fleet` runs";
            return Err(AskError::NoAnswer.alone().hint(hint));
        };
        let answer = answer?;
        read_answer(&answer)
    }

    async fn exchange(&mut self, request: Message) -> Result<Message, Unanswered> {
        loop {
            match self.client.deliver(request.clone()).await {
                Ok(Accepted::Taken) => {}
                Ok(Accepted::NobodyListens) => {
                    return Err(AskError::NoFleet
                        .alone()
                        .hint("run `roost-broker fleet` beside a broker that is not Roost's"));
                }
                // The broker's own hint would hand this role an admin's powers.
                Err(PublishError::Refused {
                    kind: crate::Refusal::NotAuthorized,
                    reason,
                    ..
                }) => {
                    return Err(AskError::Denied
                        .because(anyhow!(reason))
                        .hint("use a login whose role may ask this, such as an admin"));
                }
                Err(PublishError::Refused {
                    kind: crate::Refusal::Full,
                    reason,
                    ..
                }) => {
                    return Err(AskError::Failed(reason).alone().hint("try again"));
                }
                Err(error @ PublishError::Refused { .. }) => {
                    return Err(AskError::Denied.because(error.explain()));
                }
                Err(unsendable) => return Err(AskError::Declined(unsendable.to_string()).alone()),
            }
            loop {
                let event = self.receive().await;
                let lost = matches!(event, Event::Disconnected(_));
                match event {
                    Event::Message(Incoming { message, .. })
                        if message.correlation == request.correlation
                            && Some(&message.topic) == request.response_topic.as_ref() =>
                    {
                        return Ok(message);
                    }
                    // It may be a piece of a file, for another `ctl` of this login.
                    Event::Message(incoming) if incoming.message.is_live() => {}
                    Event::Message(_) if self.set_aside.len() >= MAX_SET_ASIDE => {}
                    other => self.set_aside.push_back(other),
                }
                if lost {
                    break;
                }
            }
        }
    }
}
