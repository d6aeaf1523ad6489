//! Asking a box what a running job has printed. The history has output only once a job is over.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use roost_client::{Client, Message};
use roost_proto::{
    CommandId, Encoding, Incarnation, Name, Reply, Route, Topic, builtin,
    live::{Answer, Ask},
    property,
};
use tokio::{sync::oneshot, time::timeout};

/// Well within the time that `ctl` waits for the fleet service.
const PATIENCE: Duration = Duration::from_secs(5);

/// By the box and the Correlation Data.
type Awaited = HashMap<(Name, String), oneshot::Sender<Reply>>;

#[derive(Default)]
pub(crate) struct Peeks(Mutex<Awaited>);

impl Peeks {
    fn awaited(&self) -> MutexGuard<'_, Awaited> {
        self.0.lock().expect("not poisoned")
    }

    /// `None` if no answer comes in time.
    pub(crate) async fn ask(
        &self,
        client: &Client,
        agent: &Name,
        (sender, incarnation): (&Name, Option<Incarnation>),
        id: CommandId,
    ) -> Option<Reply> {
        let correlation = roost_proto::random_id();
        let topic = Topic::Command(Route {
            agent: agent.clone(),
            action: Name::known(builtin::INFO),
            sender: Name::fleet(),
        });
        let ask = Message {
            correlation: Some(correlation.clone().into()),
            ..Message::encoded(topic, Encoding::Cbor, &Ask::Peek { id })
        }
        .with_property(property::SENDER, Some(sender))
        // Empty for a job from before logins had one.
        .with_property(
            property::SENDERS_LOGIN,
            Some(incarnation.as_deref().unwrap_or_default()),
        );
        let (answer, answered) = oneshot::channel();
        self.awaited().retain(|_, answer| !answer.is_closed());
        self.awaited().insert((agent.clone(), correlation), answer);
        client.announce(ask.live());
        timeout(PATIENCE, answered).await.ok()?.ok()
    }

    pub(crate) fn on_answer(&self, agent: Name, message: &Message) {
        let correlation =
            String::from_utf8_lossy(message.correlation.as_deref().unwrap_or_default());
        if let Some(answer) = self.awaited().remove(&(agent, correlation.into()))
            && let Ok(Answer::Printed(printed)) = Encoding::Cbor.decode(&message.payload)
        {
            _ = answer.send(*printed);
        }
    }
}
