//! The receivers of one message.

use rmqtt_codec::types::QoS;

use super::registry::Sessions;
use crate::mqtt::{
    ids::SessionId, message::SendOptions, publication::Publication, store::SubscriptionOptions,
};

#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) session: SessionId,
    pub(crate) options: SendOptions,
}

impl Target {
    pub(crate) fn is_stored(&self, sessions: &Sessions) -> bool {
        self.options.qos != QoS::AtMostOnce && sessions[self.session].is_stored()
    }
}

/// One is used for all messages, so that none allocates.
#[derive(Default)]
pub(crate) struct Targets {
    list: Vec<Target>,
    /// By session: where it was last in the list.
    places: Vec<usize>,
}

impl Targets {
    /// A session with several matching subscriptions gets the message once, at the highest QoS, with all their
    /// identifiers.
    #[inline]
    pub(super) fn merge(
        &mut self,
        session: SessionId,
        subscription: SubscriptionOptions,
        publication: &Publication,
    ) {
        if self.places.len() <= session.0 {
            self.places.resize(session.0 + 1, 0);
        }
        let place = &mut self.places[session.0];
        let Some(target) = self
            .list
            .get_mut(*place)
            .filter(|target| target.session == session)
        else {
            *place = self.list.len();
            return self.push(session, subscription, publication);
        };
        let more = subscription.for_message(publication.qos, publication.retain);
        target.options.qos = target.options.qos.max(more.qos);
        target.options.retain |= more.retain;
        target
            .options
            .subscription_ids
            .extend(more.subscription_ids);
    }

    /// Adds a copy of its own.
    #[inline]
    pub(super) fn push(
        &mut self,
        session: SessionId,
        subscription: SubscriptionOptions,
        publication: &Publication,
    ) {
        let options = subscription.for_message(publication.qos, publication.retain);
        self.list.push(Target { session, options });
    }

    pub(crate) fn take(&mut self) -> Vec<Target> {
        std::mem::take(&mut self.list)
    }

    /// Has the list's memory used again.
    pub(crate) fn give_back(&mut self, mut list: Vec<Target>) {
        list.clear();
        self.list = list;
    }
}
