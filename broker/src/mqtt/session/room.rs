//! Whether the receivers of a message have room for it.

use foldhash::HashMap;
use rmqtt_codec::types::QoS;
use roost_acl::WhenFull;

use super::{entry::HELD_BYTES, registry::Sessions, state::Session, targets::Target};
use crate::mqtt::{
    limits::Limits,
    shares::{Account, Resource},
    store::bytes_on_disk,
    wire::{Code, Fault},
};

/// For a message at QoS 1 or 2, with its author if it is addressed to this session. One that drops its oldest always has room.
pub(crate) fn check_room(
    session: &Session,
    size: usize,
    author: Option<&Account>,
    limits: &Limits,
) -> Result<(), Fault> {
    if session.when_full() == WhenFull::DropOldest {
        return Ok(());
    }
    let queue = session.queue();
    let author = author.filter(|_| session.is_main());
    if queue.is_full(size, limits)
        && !author.is_some_and(|author| queue.spares_room_for(author, limits))
    {
        author
            .unwrap_or(session.account())
            .note_hit(Resource::Queue);
        let reason = format!("the queue of `{}` is full", session.login());
        return Err(Fault::new(Code::QuotaExceeded, reason).hint(
            "wait until it has caught up, or raise limits.queue_messages and limits.queue_bytes",
        ));
    }
    if !session.is_stored() {
        return session
            .account()
            .check(Resource::Backlog, size as u64 + HELD_BYTES);
    }
    // An author who has filled its share can still reach a receiver that keeps up.
    let keeps_up = session.connection().is_some() && queue.is_clear();
    let payer = author.filter(|_| !keeps_up).unwrap_or(session.account());
    payer.check(Resource::Store, bytes_on_disk(size as u32))?;
    payer.check(Resource::Backlog, 0)
}

/// The retained messages of a new subscription are queued even past the queue's limit. So that this cannot be repeated
/// without end, a queue that is already twice past it is refused, and so is a login whose shares would not hold them.
pub(crate) fn check_room_for_retained(
    session: &Session,
    messages: impl Iterator<Item = (QoS, usize)>,
    stored_so_far: &mut u64,
    limits: &Limits,
) -> Result<(), Fault> {
    let mut on_disk = 0;
    let mut in_memory = 0;
    for (qos, size) in messages {
        if session.is_stored() && qos != QoS::AtMostOnce {
            on_disk += bytes_on_disk(size as u32);
        } else {
            in_memory += size as u64 + HELD_BYTES;
        }
    }
    // All that one SUBSCRIBE stores passes through memory.
    *stored_so_far += on_disk;
    if *stored_so_far > limits.memory() / 4 {
        let reason = "its retained messages would take over a quarter of limits.memory_bytes; subscribe at QoS 0";
        return Err(Fault::new(Code::QuotaExceeded, reason));
    }
    // What drops its oldest makes room for them. They only have to fit the share.
    let account = session.account();
    for (resource, amount) in [(Resource::Store, on_disk), (Resource::Backlog, in_memory)] {
        match session.when_full() {
            _ if amount == 0 => {}
            WhenFull::DropOldest if amount <= account.share(resource) => {}
            _ => account.check(resource, amount)?,
        }
    }
    let twice = Limits {
        queue_messages: 2 * limits.queue_messages,
        queue_bytes: 2 * limits.queue_bytes,
        ..*limits
    };
    if session.queue().is_full(0, &twice) || session.queue().is_live_full(&twice) {
        let reason = "the queue is too full for the retained messages of a subscription";
        return Err(Fault::new(Code::QuotaExceeded, reason));
    }
    Ok(())
}

/// More absent sessions of one login than this, all on one topic, are no house's devices.
pub(crate) const CROWD: usize = 100;

/// Puts the blame for a message's many copies on the login that has asked for them, not on its publisher.
pub(crate) fn note_crowds(targets: &[Target], sessions: &Sessions, publisher: &Account) {
    if targets.len() <= CROWD {
        return;
    }
    let mut absent = HashMap::<_, usize>::default();
    let stored = targets.iter().filter(|target| target.is_stored(sessions));
    for session in stored
        .map(|target| &sessions[target.session])
        .filter(|it| it.connection().is_none())
    {
        let count = absent.entry(session.login()).or_default();
        *count += 1;
        let account = session.account();
        if *count > CROWD && account != publisher {
            publisher.excuse();
        }
        // One burst to many devices that sleep is kept.
        if *count > CROWD
            && session.is_dispensable()
            && account.used(Resource::Store) > account.share(Resource::Store) / 8
        {
            account.note_hit(Resource::Copies);
        }
    }
}

/// Each stored copy of a message passes through memory, all in one commit. So a login with too many sessions for it
/// misses it in some of them, which are taken out of the targets and given back. The absent ones go first.
pub(crate) fn limit_copies(
    targets: &mut Vec<Target>,
    sessions: &Sessions,
    size: usize,
    limits: &Limits,
) -> Result<Vec<Target>, Fault> {
    let fit_in = |bytes: u64| 1 + bytes / size as u64;
    let of_one_login = limits.memory() / 10;
    if (targets.len() * size) as u64 <= of_one_login {
        return Ok(Vec::new());
    }
    targets.sort_by_key(|target| sessions[target.session].connection().is_none());
    let mut copies = HashMap::<_, u64>::default();
    let is_too_many = |target: &mut Target| {
        let count = copies.entry(sessions[target.session].login()).or_default();
        *count += u64::from(target.is_stored(sessions));
        target.is_stored(sessions) && *count > fit_in(of_one_login)
    };
    let missed: Vec<_> = targets.extract_if(.., is_too_many).collect();
    let mut missing = missed.iter().map(|target| &sessions[target.session]);
    let reason =
        if let Some(session) = missing.find(|session| session.when_full() == WhenFull::Refuse) {
            session.account().note_hit(Resource::Backlog);
            format!(
                "login `{}` has too many sessions for a message of this size",
                session.login()
            )
        } else if copies.values().sum::<u64>() - missed.len() as u64 > fit_in(limits.memory() / 4) {
            "its stored copies would take over a quarter of limits.memory_bytes".into()
        } else {
            return Ok(missed);
        };
    Err(Fault::new(Code::QuotaExceeded, reason))
}
