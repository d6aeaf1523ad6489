//! Taking a config or an agent that the owner has signed.

use std::{
    fs::{self, File},
    io::{self, Read, Seek},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, anyhow, ensure};
use roost_host::files;
use roost_proto::{
    Content,
    errand::{Errand, MAX_CONFIG_BYTES},
};
use roost_transfer::{Damaged, check_room, content_of};

use super::{Done, Scope, Signed};
use crate::{
    Config,
    config::sources::{PACKAGE_SCRIPTS, Sources, candidate_beside},
    owner::{Identity, Trust},
    runner::authority,
};

struct Accepted<'a> {
    dir: &'a Path,
    sources: Sources,
    /// With the warrant's serial, which is not saved yet.
    trust: Trust,
    pushed_config: Option<String>,
}

pub(super) fn owners_dir(scope: &Scope) -> Result<&Path> {
    let dir = scope.config.places.owner.as_deref();
    dir.context("this agent is part of another program, and takes no config or upgrade")
}

/// The box's own files may have mistakes whose text the sender must not see.
fn without_values(error: anyhow::Error, what: &'static str) -> anyhow::Error {
    anyhow!(Config::cause_of(&error.context(what))).context(what)
}

fn accept<'a>(scope: &'a Scope, signed: &Signed) -> Result<Accepted<'a>> {
    let dir = owners_dir(scope)?;
    let sources = scope.sources()?;
    let own = Config::of_own_and_pushed(&sources, None)
        .map_err(|error| without_values(error, "the box's own config has a mistake"))?;
    let identity = Identity {
        key: own.owner_key.as_ref(),
        name: own.url.as_ref().map_or(&signed.joined_as, |url| &url.name),
    };
    let mut trust = sources.trust()?;
    let pushed_config = trust.config_for(identity.key).map(Into::into);
    trust.accept(&signed.errand, identity, signed.is_resumed)?;
    Ok(Accepted {
        dir,
        sources,
        trust,
        pushed_config,
    })
}

pub(super) fn check(scope: &Scope, signed: &Signed) -> Result<Done> {
    let accepted = accept(scope, signed)?;
    Ok(match signed.errand {
        Errand::ShowConfig(_) => Done::PushedConfig(accepted.pushed_config),
        _ => Done::Ok,
    })
}

pub(super) fn take(scope: &Scope, signed: &Signed, file: File) -> Result<Done> {
    let Accepted {
        dir,
        sources,
        mut trust,
        ..
    } = accept(scope, signed)?;
    match &signed.errand {
        Errand::PushConfig(content, _) => {
            ensure!(
                content.bytes <= MAX_CONFIG_BYTES,
                "it is too large for a config"
            );
            let copy = File::from(rustix::fs::memfd_create(
                "config",
                rustix::fs::MemfdFlags::CLOEXEC,
            )?);
            let text = io::read_to_string(checked_copy(file, copy, content)?)?;
            Config::of_own_and_pushed(&sources, Some(&text))
                .map_err(|error| without_values(error, "it does not load on this box"))?;
            let [own, pushed] =
                [(&sources, None), (&Sources::default(), Some(&*text))].map(|(sources, text)| {
                    Config::of_own_and_pushed(sources, text)
                        .map(|config| config.actions)
                        .unwrap_or_default()
                });
            let overruled = pushed
                .into_keys()
                .filter(|name| own.contains_key(name))
                .collect();
            trust.set_config(text);
            trust.save(dir)?;
            // Runners read the files themselves where the kept copy does not list an action.
            if scope.agents_uid.is_some() {
                _ = authority::keep_system_config();
            }
            Ok(Done::Pushed(overruled))
        }
        Errand::Upgrade(content, _) => {
            trust.save(dir)?;
            let candidate = stage(scope, file, content).inspect_err(|_| _ = abandon(scope))?;
            Ok(Done::Candidate(candidate))
        }
        _ => Err(anyhow!("it brings nothing to take")),
    }
}

/// The agent can still change its own file, so only the copy is checked.
fn checked_copy(mut file: File, mut copy: File, content: &Content) -> Result<File> {
    ensure!(file.metadata()?.is_file(), "its content is not a file");
    check_room(&copy, content.bytes)?;
    file.rewind()?;
    io::copy(&mut file.take(content.bytes), &mut copy)?;
    ensure!(content_of(&copy)? == *content, Damaged);
    copy.sync_all()?;
    copy.rewind()?;
    Ok(copy)
}

fn program(scope: &Scope) -> Result<&Path> {
    scope
        .config
        .places
        .program
        .as_deref()
        .context("the agent cannot tell which file it is")
}

/// Gives the program to try. Nothing has its name until it is checked.
fn stage(scope: &Scope, file: File, content: &Content) -> Result<PathBuf> {
    let program = program(scope)?;
    let is_package = scope.agents_uid.is_some();
    let path = match is_package {
        true => owners_dir(scope)?.join("new.deb"),
        false => candidate_beside(program),
    };
    let draft = path.with_added_extension("part");
    let stage = || {
        _ = fs::remove_file(&draft);
        let copy = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?;
        let mode = program.metadata()?.permissions().mode();
        checked_copy(file, copy, content)?.set_permissions(fs::Permissions::from_mode(mode))?;
        anyhow::Ok(fs::rename(&draft, &path)?)
    };
    stage()
        .inspect_err(|_| _ = fs::remove_file(&draft))
        .with_context(|| format!("cannot write {}", path.display()))?;
    match is_package {
        true => Ok(run_package_script("unpack")?.trim_end().into()),
        false => Ok(path),
    }
}

pub(super) fn install(scope: &Scope) -> Result<()> {
    if scope.agents_uid.is_some() {
        return run_package_script("begin").map(drop);
    }
    let program = program(scope)?;
    File::open(candidate_beside(program))?.sync_all()?;
    fs::rename(candidate_beside(program), program)?;
    Ok(files::sync_parent(program)?)
}

pub(super) fn abandon(scope: &Scope) -> Result<()> {
    if scope.agents_uid.is_some() {
        return run_package_script("abandon").map(drop);
    }
    _ = fs::remove_file(candidate_beside(program(scope)?));
    Ok(())
}

fn run_package_script(step: &str) -> Result<String> {
    let script = Path::new(PACKAGE_SCRIPTS).join("upgrade-package");
    let ran = Command::new(script)
        .arg(step)
        .output()
        .context("cannot start upgrade-package")?;
    ensure!(
        ran.status.success(),
        "{}",
        String::from_utf8_lossy(&ran.stderr).trim()
    );
    Ok(String::from_utf8(ran.stdout)?)
}
