//! The way of replies to the broker.
//!
//! MQTT cannot put a heartbeat into the middle of a packet, and the largest result takes two minutes at 16 kbit/s. So
//! large replies take a connection of their own, which exists only while they do.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use roost_client::{Accepted, Client, Events, Message, Options, Profile, PublishError};
use tokio::time::{Instant, timeout};

/// What is smaller always goes with the heartbeats.
const SMALL_BYTES: usize = 1_024;
/// 16 kbit/s. So many bytes for each second of the heartbeat's interval may be in its way.
const BYTES_PER_SECOND: f64 = 2_000.0;
const MAX_IN_THE_WAY_BYTES: usize = 16 * 1024;
/// Linux doubles this. It bounds how much of a large reply can queue ahead of a heartbeat in a modem.
const SEND_BUFFER_BYTES: u32 = 8 * 1024;
/// After this, a reply takes the first connection after all.
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
const IDLE_LIFE: Duration = Duration::from_secs(10);

struct Side {
    client: Client,
    /// Dropping it ends the connection.
    _events: Events,
}

pub(crate) struct Uplink {
    main: Client,
    profile: Profile,
    /// The sizes of the replies that are under way on `main`.
    on_main: Vec<Weak<usize>>,
    /// With when it was last in use.
    side: Option<(Arc<Side>, Instant)>,
}

impl Uplink {
    pub(crate) fn new(main: Client, profile: Profile) -> Self {
        Self {
            main,
            profile,
            on_main: Vec::new(),
            side: None,
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.main.is_admitted()
    }

    /// Publishes once. `heartbeat` is the interval of the heartbeats that it must not hold up.
    pub(crate) fn publish(
        &mut self,
        message: Message,
        heartbeat: Duration,
    ) -> impl Future<Output = Result<Accepted, PublishError>> + use<> {
        let size = Arc::new(message.payload.len());
        self.on_main.retain(|size| size.strong_count() > 0);
        let in_the_way: usize = self
            .on_main
            .iter()
            .filter_map(Weak::upgrade)
            .map(|size| *size)
            .sum();
        let allowed =
            MAX_IN_THE_WAY_BYTES.min((BYTES_PER_SECOND * heartbeat.as_secs_f64()) as usize);
        let is_large = *size > SMALL_BYTES && in_the_way + *size > allowed;
        let main = self.main.clone();
        let way = match is_large.then(|| self.side()).flatten() {
            Some(side) => Err((side, message)),
            None => {
                self.on_main.push(Arc::downgrade(&size));
                Ok(main.publish(message))
            }
        };
        async move {
            let _counted = size;
            match way {
                Ok(under_way) => under_way.await,
                Err((side, message)) => {
                    match timeout(CONNECT_PATIENCE, side.client.connected()).await {
                        Ok(()) => side.client.publish(message).await,
                        Err(_) => main.publish(message).await,
                    }
                }
            }
        }
    }

    /// Only on Roost's own broker. Another may give each login one client id, and the second would evict the first.
    fn side(&mut self) -> Option<Arc<Side>> {
        self.main.incarnation()?;
        if self.side.is_none() {
            let mut profile = self.profile.clone();
            profile
                .addresses
                .sort_by_key(|address| Some(address) != self.main.address().as_ref());
            let options = Options {
                send_buffer: Some(SEND_BUFFER_BYTES),
                ..Options::new(profile)
            };
            let (client, _events) = Client::start(options).ok()?;
            self.side = Some((Arc::new(Side { client, _events }), Instant::now()));
        }
        let (side, last_used) = self.side.as_mut()?;
        *last_used = Instant::now();
        Some(side.clone())
    }

    /// Ends the second connection once it has been idle for a while.
    pub(crate) fn tidy(&mut self) {
        self.side.take_if(|(side, last_used)| {
            Arc::strong_count(side) == 1 && last_used.elapsed() > IDLE_LIFE
        });
    }
}
