//! A box's request to join. Each step can be repeated, so a join that was cut short anywhere is finished by the next try.

use anyhow::{Context, Result, anyhow, ensure};
use roost_acl::{Directory, NewLogin};
use roost_host::report::Hinted;
use roost_proto::{
    Blob, Name, SecretHash,
    verbs::{self, Invitation, Joined, TokenInfo},
};

use super::{
    names,
    tokens::{self, Progress, Use},
};
use crate::{
    boxes::{Boxes, CourierLink, Record},
    link::Link,
    store::Store,
};

/// Nothing else may change logins or tokens meanwhile.
pub(super) async fn join(
    link: &Link,
    store: &Store,
    boxes: &Boxes,
    token: &Name,
    request: verbs::Join,
) -> Result<Joined> {
    let broker = link.own_broker_for("enrolment")?;
    ensure!(
        !request.hash.is_chosen(),
        "a box joins with a generated secret"
    );
    let valid = store.read(tokens::all).await?.valid;
    let own = valid.iter().find(|info| info.invitation.token == *token);
    let own = own
        .context("the token has expired or been revoked")
        .hint("make a new one with `ctl enroll`")?;
    let invitation = &own.invitation;

    let this_use = Use {
        token: token.clone(),
        hash: request.hash.clone(),
    };
    let lookup = this_use.clone();
    let earlier = store.read(move |tx| tokens::progress(tx, &lookup)).await?;
    let progress = choose_name(&link.directory(), own, &valid, &request, earlier)?;
    let note = async |progress: Progress| {
        let this_use = this_use.clone();
        store
            .commit(move |tx| tokens::note_progress(tx, &this_use, &progress))
            .await
    };
    let name = progress.name.clone();
    if !progress.is_complete {
        note(progress.clone()).await?;
        let login = NewLogin {
            name: name.clone().into(),
            role: invitation.role.clone(),
            hash: request.hash,
            replace: invitation.replace,
        };
        broker.add_login(login).await?;
    }
    let welcome = |record: &mut Record| {
        welcome(
            record,
            invitation,
            progress.is_complete,
            request.courier.as_ref(),
        )
    };
    // A person's login has no record.
    let courier = boxes
        .roster()
        .edit_record(&name, welcome)
        .unwrap_or(Ok(None));
    boxes.save().await?;
    note(Progress {
        is_complete: true,
        ..progress
    })
    .await?;
    tracing::info!("`{name}` has joined with the token {token}");
    Ok(Joined {
        name,
        courier: courier?,
    })
}

fn choose_name(
    directory: &Directory,
    TokenInfo {
        invitation, uses, ..
    }: &TokenInfo,
    all: &[TokenInfo],
    request: &verbs::Join,
    earlier: Option<Progress>,
) -> Result<Progress> {
    // Only an agent offers a courier key.
    if request.courier.is_some() && !directory.rules.role(&invitation.role)?.takes_commands() {
        let error = anyhow!(
            "this token is for the role `{}`, which takes no commands",
            invitation.role
        );
        return Err(error.hint("use it with `ctl join`, or make one without --role"));
    }
    let hash_of = |name: &Name| directory.hash_of(name).cloned();
    let is_anothers = |name: &Name| {
        !invitation.replace
            && hash_of(name)
                .is_some_and(|hash| hash != request.hash && hash != SecretHash::unclaimed())
    };
    match earlier {
        None if *uses > 0 && !invitation.reusable => {
            Err(anyhow!("another box has used this token")
                .hint("make one for each box, or one with --reusable"))
        }
        Some(done) if done.is_complete => {
            let name = &done.name;
            let is_unchanged = hash_of(name).as_ref() == Some(&request.hash);
            ensure!(
                is_unchanged,
                "this box joined as `{name}`, and that login has been removed or replaced since"
            );
            Ok(done)
        }
        // A name that a box was about to get may have gone to somebody else while the box was away.
        Some(begun) if !is_anothers(&begun.name) => Ok(begun),
        _ => {
            let name = names::free_name(directory, invitation, &request.host_name, all)?;
            Ok(Progress {
                name,
                is_complete: false,
            })
        }
    }
}

/// Gives this side's half of the courier key, if the box has offered its own.
fn welcome(
    record: &mut Record,
    invitation: &Invitation,
    is_repeat: bool,
    offer: Option<&Blob>,
) -> Result<Option<Blob>> {
    if !is_repeat {
        record.tags.extend(invitation.tags.iter().cloned());
        record.courier = None;
    }
    match offer {
        Some(theirs) => CourierLink::agree(&mut record.courier, theirs),
        None => Ok(None),
    }
}
