//! What the passing of time means for the boxes: silent ones go down, and all are told the date.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use roost_client::Message;
use roost_proto::{Clock, Encoding, Topic};
use roost_store::clock::EARLIEST_DATE_MS;

use super::keeper::Boxes;
use crate::{link::Link, store::Store};

const TICK: Duration = Duration::from_millis(200);
const INTERVAL: Duration = Duration::from_secs(30);
/// A box that has just come up wants the time. Every box gets it, so it is not sent more often than this.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) async fn keep_time(link: Link, store: Store, boxes: Arc<Boxes>) {
    let mut last_sent = None;
    loop {
        store.tend_clock();
        let now = Instant::now();
        // Also without a connection, or the status page would stay lit.
        boxes.roster().expire(now);
        let time = store.now();
        let clock = Clock {
            time: time.show(time.stamp()),
            unsure: time.date().is_none(),
        };
        let is_wanted = boxes.roster().is_time_wanted();
        if link.client().is_connected() && is_due(clock, last_sent, is_wanted, now) {
            last_sent = Some((now, clock));
            boxes.roster().note_time_sent();
            let message = Message::encoded(Topic::Clock, Encoding::Json, &clock);
            link.client().announce(Message {
                expiry: Some(SHORTEST_PAUSE),
                ..message
            });
        }
        tokio::time::sleep(TICK).await;
    }
}

fn is_due(
    clock: Clock,
    last_sent: Option<(Instant, Clock)>,
    is_wanted: bool,
    now: Instant,
) -> bool {
    if clock.time.as_millisecond() < EARLIEST_DATE_MS {
        return false;
    }
    let pause = if is_wanted { SHORTEST_PAUSE } else { INTERVAL };
    last_sent.is_none_or(|(at, sent)| now >= at + pause || (sent.unsure && !clock.unsure))
}
