//! The one local link to a rumqttd `Router`.
//!
//! It subscribes once to each filter, with a subscription identifier that names the filter, and publishes one small
//! entry for each topic. The forwards that come back say which filters matched. Payloads never enter the router,
//! whose logs are never emptied.

use std::{
    rc::Rc,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::HashSet;
use rumqttd::{
    Notification, Router, RouterConfig,
    local::{LinkBuilder, LinkError, LinkRx, LinkTx},
    protocol::{Filter, Packet, Publish, QoS, RetainForwardRule, Subscribe, SubscribeProperties},
};

/// rumqttd's smallest. A filter's log has two such segments, so a batch that fits in one is never overwritten unread.
const SEGMENT_BYTES: usize = 1_024;
/// What rumqttd counts for an entry beside its topic: 4, and the payload that holds the topic's index.
const ENTRY_OVERHEAD: usize = 4 + size_of::<usize>();
/// A batch ends with one of these, in turn. When rumqttd pauses a full link it keeps the last marker's filter at the
/// head of its schedule, where the same marker would overtake the next batch's entries.
const MARKERS: [&str; 2] = ["m/0", "m/1"];
/// Beyond the filters that a batch needs. Each is compared with every new topic, and reserves 256 KiB for its log.
const SPARE_FILTERS: usize = 32;
/// rumqttd keeps each topic that it has seen, twice.
const MAX_TOPIC_BYTES: usize = 2 << 20;
/// A router that is silent for this long counts as dead.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Link {
    tx: LinkTx,
    rx: LinkRx,
    /// A filter's subscription identifier is its index here plus one.
    filters: Vec<Rc<str>>,
    subscribed: HashSet<Rc<str>>,
    topic_bytes: usize,
    batches: usize,
}

/// rumqttd panics on a topic whose first character is not ASCII, and matches no `$` topic at all. A fixed first level
/// avoids both, and having two of them keeps wildcards away from `$` topics.
fn prefixed(text: &str) -> String {
    [if text.starts_with('$') { "s/" } else { "t/" }, text].concat()
}

impl Link {
    pub(super) fn start() -> Self {
        let config = RouterConfig {
            max_connections: 1,
            // Above a batch's entries, so that one read drains a filter's log.
            max_outgoing_packet_count: SEGMENT_BYTES as u64,
            max_segment_size: SEGMENT_BYTES,
            max_segment_count: 2,
            ..RouterConfig::default()
        };
        let link = LinkBuilder::new("roost", Router::new(0, config).spawn()).build();
        let (tx, rx, _) = link.expect("a new router takes its first link");
        let link = Self {
            tx,
            rx,
            filters: Vec::new(),
            subscribed: HashSet::default(),
            topic_bytes: 0,
            batches: 0,
        };
        for marker in MARKERS {
            link.subscribe(marker.into(), None);
        }
        link
    }

    fn subscribe(&self, path: String, id: Option<usize>) {
        let qos = QoS::AtMostOnce;
        let retain_forward_rule = RetainForwardRule::Never;
        let filters = vec![Filter {
            path,
            qos,
            nolocal: false,
            preserve_retain: false,
            retain_forward_rule,
        }];
        let properties = SubscribeProperties {
            id,
            user_properties: Vec::new(),
        };
        self.tx.buffer().push_back(Packet::Subscribe(
            Subscribe { pkid: 0, filters },
            Some(properties),
        ));
    }

    pub(super) fn is_overgrown(&self, needed_filters: usize) -> bool {
        self.filters.len() > SPARE_FILTERS + 2 * needed_filters
            || self.topic_bytes > MAX_TOPIC_BYTES
    }

    /// Calls `found` with the index of a topic and each filter that matches it: any of `filters`, or one from before.
    pub(super) fn ask(
        &mut self,
        filters: &[&Rc<str>],
        topics: &[&str],
        mut found: impl FnMut(usize, &Rc<str>),
    ) -> Result<(), Box<LinkError>> {
        if self.batches == 0 {
            // An empty batch leaves the markers' filters parked, where the batches expect them.
            self.finish_batch(&mut found)?;
        }
        for &filter in filters {
            if self.subscribed.insert(filter.clone()) {
                self.filters.push(filter.clone());
                self.subscribe(prefixed(filter), Some(self.filters.len()));
            }
        }
        let mut batch_bytes = 0;
        for (index, topic) in topics.iter().map(|topic| prefixed(topic)).enumerate() {
            let bytes = topic.len() + ENTRY_OVERHEAD;
            // A topic that is longer than a segment goes alone.
            if batch_bytes > 0 && batch_bytes + bytes > SEGMENT_BYTES {
                self.finish_batch(&mut found)?;
                batch_bytes = 0;
            }
            batch_bytes += bytes;
            self.topic_bytes += 2 * topic.len() + 256;
            let entry = Publish::new(
                Bytes::from(topic),
                Bytes::copy_from_slice(&index.to_ne_bytes()),
                false,
            );
            self.tx.buffer().push_back(Packet::Publish(entry, None));
        }
        self.finish_batch(&mut found)
    }

    /// Publishes a marker, which hands the batch over, and reads forwards until the marker returns.
    fn finish_batch(
        &mut self,
        found: &mut impl FnMut(usize, &Rc<str>),
    ) -> Result<(), Box<LinkError>> {
        self.batches += 1;
        self.tx.publish(MARKERS[self.batches % 2], "m")?;
        loop {
            match self.rx.recv_deadline(Instant::now() + PATIENCE)? {
                Some(Notification::Forward(forward)) => {
                    let Some(&id) = forward
                        .properties
                        .as_ref()
                        .and_then(|it| it.subscription_identifiers.first())
                    else {
                        return Ok(());
                    };
                    let index = (*forward.publish.payload)
                        .try_into()
                        .expect("an entry holds its topic's index");
                    found(usize::from_ne_bytes(index), &self.filters[id - 1]);
                }
                Some(Notification::Unschedule) => self.rx.ready()?,
                _ => {}
            }
        }
    }

    /// Ends the router's thread. rumqttd has no call for that, so it is handed a payload that unwinds when dropped.
    pub(super) fn stop(&mut self) {
        _ = self.tx.publish("stop", Bytes::from_owner(UnwindsRouter));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.stop();
    }
}

struct UnwindsRouter;

impl AsRef<[u8]> for UnwindsRouter {
    fn as_ref(&self) -> &[u8] {
        b"stop"
    }
}

impl Drop for UnwindsRouter {
    fn drop(&mut self) {
        // Unlike a panic, this runs no panic hook, so nothing is printed.
        if thread::current().name() == Some("router-0") && !thread::panicking() {
            std::panic::resume_unwind(Box::new(()));
        }
    }
}
