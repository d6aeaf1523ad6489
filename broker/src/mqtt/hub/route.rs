//! Finding every receiver of a message before any of them gets it, so that its answer can be honest.

use rmqtt_codec::types::QoS;
use roost_text::quoted;

use super::parts::Parts;
use crate::mqtt::{
    delivery::{Address, Offer},
    policy::{Envelope, Routing},
    publication::{Origin, Publication},
    session::{self, Sessions, Target},
    shares::Resource,
    store::Commit,
    wire::Fault,
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Routed {
    pub(super) is_matched: bool,
    /// What its acknowledgement must wait for.
    pub(super) commit: Option<Commit>,
}

/// For a message that has passed the gate. It reaches all its receivers, or none.
pub(super) fn route(parts: &mut Parts, publication: &mut Publication) -> Result<Routed, Fault> {
    let routing = parts.policy.admit(publication, parts.clock.now())?;
    parts.subscriptions.find_targets(
        publication,
        &parts.sessions,
        &parts.limits,
        &mut parts.targets,
    );
    let mut targets = parts.targets.take();
    let routed = route_to(parts, publication, &routing, &mut targets);
    parts.targets.give_back(targets);
    routed
}

/// Publishes the wills and notices that have gathered.
#[inline]
pub(super) fn publish_own(parts: &mut Parts) {
    while !parts.own_publications.is_empty() {
        for mut publication in std::mem::take(&mut parts.own_publications) {
            if let Err(fault) = route(parts, &mut publication) {
                let topic = quoted(&publication.message.topic);
                parts.complain(format_args!(
                    "dropped a will or notice on {topic}: {}",
                    fault.reason
                ));
            }
        }
    }
}

fn route_to(
    parts: &mut Parts,
    publication: &Publication,
    routing: &Routing,
    targets: &mut Vec<Target>,
) -> Result<Routed, Fault> {
    let mut envelope = None;
    match routing {
        Routing::Plain | Routing::Bulk => {}
        Routing::HiddenFrom(login) => {
            targets.retain(|target| **parts.sessions[target.session].login() != **login)
        }
        Routing::Addressed(addressed, refusal) => {
            if !targets
                .iter()
                .any(|target| is_addressee(&parts.sessions, target, addressed))
            {
                return Err(refusal(&addressed.addressee));
            }
            envelope = Some(addressed);
        }
    }
    if publication.origin == Origin::Broker && envelope.is_none() {
        pass_over_full(parts, publication, targets);
    }
    let is_matched = !targets.is_empty();
    check_room(parts, publication, envelope, targets)?;
    let has_stored = match routing {
        Routing::Bulk if !publication.retain => {
            deliver_each(parts, offer_of(publication).bulk(), targets)
        }
        _ => fan_out(parts, publication, envelope, targets),
    };
    let commit = if has_stored {
        parts.store.barrier()
    } else {
        None
    };
    Ok(Routed { is_matched, commit })
}

/// Whether the target is a session of the addressee that can take the message.
fn is_addressee(sessions: &Sessions, target: &Target, envelope: &Envelope) -> bool {
    let session = &sessions[target.session];
    *session.login() == envelope.addressee
        && (target.options.qos != QoS::AtMostOnce || session.connection().is_some())
}

/// Refuses the message for everybody if anybody who refuses when full has no room for it.
fn check_room(
    parts: &mut Parts,
    publication: &Publication,
    envelope: Option<&Envelope>,
    targets: &mut Vec<Target>,
) -> Result<(), Fault> {
    if publication.retain {
        parts.retained.check_room(publication)?;
    }
    if publication.qos == QoS::AtMostOnce || publication.origin == Origin::Unlimited {
        return Ok(());
    }
    for target in targets.iter() {
        check_target(parts, publication, envelope, target)?;
    }
    session::note_crowds(targets, &parts.sessions, &publication.payer);
    let size = publication.message.size();
    for missed in session::limit_copies(targets, &parts.sessions, size, &parts.limits)? {
        parts.sessions[missed.session]
            .account()
            .note_hit(Resource::Backlog);
        parts.sender().note_drop(missed.session);
    }
    Ok(())
}

fn check_target(
    parts: &Parts,
    publication: &Publication,
    envelope: Option<&Envelope>,
    target: &Target,
) -> Result<(), Fault> {
    if target.options.qos == QoS::AtMostOnce {
        return Ok(());
    }
    let session = &parts.sessions[target.session];
    let is_addressed = envelope.is_some_and(|envelope| envelope.addressee == *session.login());
    let author = is_addressed.then_some(&publication.payer);
    session::check_room(session, publication.message.size(), author, &parts.limits)?;
    match parts.store.failing() {
        // What nobody waits for is kept in memory until it can be stored, so that must not go on without end.
        Some(fault) if session.is_stored() && !publication.origin.is_refusable() => {
            Err(fault.clone())
        }
        _ => Ok(()),
    }
}

/// Nobody can send a will again, so a receiver that cannot take it must not keep it from the others.
fn pass_over_full(parts: &mut Parts, will: &Publication, targets: &mut Vec<Target>) {
    targets.retain(|target| {
        let Err(fault) = check_target(parts, will, None, target) else {
            return true;
        };
        let login = parts.sessions[target.session].login().clone();
        let topic = quoted(&will.message.topic);
        parts.complain(format_args!(
            "login {login} misses the will or notice on {topic}: {}",
            fault.reason
        ));
        false
    });
}

/// Retains and delivers the message. True if that has written what its publisher must wait for.
fn fan_out(
    parts: &mut Parts,
    publication: &Publication,
    envelope: Option<&Envelope>,
    targets: &mut Vec<Target>,
) -> bool {
    let is_exactly_once = publication.qos == QoS::ExactlyOnce;
    let must_be_sure = publication.origin.is_refusable() && (is_exactly_once || envelope.is_some());
    let is_behind = parts.postponed.has(&publication.message.topic);
    let addressees = |envelope| {
        targets
            .iter()
            .filter(|target| is_addressee(&parts.sessions, target, envelope))
            .count()
    };
    let has_one_addressee = envelope.is_some_and(|envelope| addressees(envelope) == 1);
    let mut unstored = Vec::new();
    if must_be_sure || is_behind {
        unstored.extend(targets.extract_if(.., |target| !target.is_stored(&parts.sessions)));
    }

    let has_retained = publication.retain
        && parts
            .retained
            .keep(publication, &mut parts.store, parts.clock.now());
    let has_queued = match envelope {
        Some(envelope) => {
            deliver_addressed(parts, publication, envelope, has_one_addressee, targets)
        }
        None => deliver_each(parts, offer_of(publication), targets),
    };
    let has_stored = has_queued || has_retained;
    if unstored.is_empty() {
        return has_stored;
    }

    // The publisher's session stores the packet id of a QoS 2 message, in the same commit.
    let publisher = publication.origin.publisher();
    let is_noted =
        is_exactly_once && publisher.is_some_and(|publisher| parts.sessions[publisher].is_stored());
    let commit = (must_be_sure && (has_stored || is_noted)).then(|| parts.store.next_commit());
    if commit.is_some() || is_behind {
        let receiver = |target: Target| (parts.sessions.refer_to(target.session), target.options);
        parts.postponed.push(
            commit,
            publication,
            unstored.into_iter().map(receiver).collect(),
        );
    } else {
        deliver_each(parts, offer_of(publication), &unstored);
    }
    has_stored
}

#[inline]
fn offer_of(publication: &Publication) -> Offer<'_> {
    Offer::new(
        &publication.message,
        publication.origin,
        Some(&publication.payer),
    )
}

/// True if it is stored for any of them.
#[inline]
fn deliver_each(parts: &mut Parts, mut offer: Offer<'_>, targets: &[Target]) -> bool {
    let mut sender = parts.sender();
    let mut has_stored = false;
    for target in targets {
        has_stored |= offer
            .deliver(&mut sender, target.session, &target.options)
            .is_some();
    }
    has_stored
}

/// The addressee goes first: the key of its row tells a witness which copy a later notice means. That holds only if
/// no other session of the addressee gets one.
fn deliver_addressed(
    parts: &mut Parts,
    publication: &Publication,
    envelope: &Envelope,
    has_one_addressee: bool,
    targets: &mut [Target],
) -> bool {
    let Publication {
        message,
        origin,
        payer,
        ..
    } = publication;
    let is_vouched = origin
        .publisher()
        .is_some_and(|publisher| *parts.sessions[publisher].login() == envelope.author);
    let mut offer = Offer::new(message, *origin, Some(payer)).addressed(Address {
        addressee: &envelope.addressee,
        is_vouched,
        is_spare: !has_one_addressee,
    });
    targets.sort_by_key(|target| !is_addressee(&parts.sessions, target, envelope));
    let mut has_stored = false;
    let mut only_copy = None;
    for target in targets {
        let row = match only_copy {
            Some(row) if parts.sessions[target.session].is_witness() => {
                let marked = parts.policy.for_witness(message, row);
                let mut offer = Offer::new(&marked, *origin, Some(payer));
                offer.deliver(&mut parts.sender(), target.session, &target.options)
            }
            _ => offer.deliver(&mut parts.sender(), target.session, &target.options),
        };
        if has_one_addressee && is_addressee(&parts.sessions, target, envelope) {
            only_copy = row;
        }
        has_stored |= row.is_some();
    }
    has_stored
}
