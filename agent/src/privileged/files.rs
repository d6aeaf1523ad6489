//! Opening what `[files]` lists.
//!
//! A path is opened first, and the kernel is then asked where that has led. So what is judged is what is used, whatever
//! links there are, and however they change meanwhile.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use roost_proto::errand::Put;
use roost_text::quoted;
use roost_transfer::Landing;
use rustix::fs::{Mode, OFlags};

use super::{Done, Scope};
use crate::{
    config::files::{Grant, Grants},
    join::JOIN_FILES,
    runner::as_user,
};

/// What a path has led to. Holding it opens nothing, not even a device.
struct Found {
    handle: File,
    path: PathBuf,
}

impl Found {
    fn at(path: &Path) -> io::Result<Self> {
        let handle = File::from(rustix::fs::open(
            path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        let path = fs::read_link(Self::link_to(&handle))?;
        // Through /proc it may have led into another mount namespace, where that name means something else.
        let (opened, named) = (handle.metadata()?, path.symlink_metadata()?);
        if (opened.dev(), opened.ino()) != (named.dev(), named.ino()) {
            return Err(io::Error::other(
                "it leads out of the box's own file system, or has just been replaced",
            ));
        }
        Ok(Self { handle, path })
    }

    fn link_to(handle: &File) -> PathBuf {
        format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
    }

    fn open(&self) -> io::Result<File> {
        File::open(Self::link_to(&self.handle))
    }
}

/// The directory of a file that may not exist, and the file's whole path. A link is followed, and not replaced.
fn place_of(typed: &Path) -> io::Result<(Found, PathBuf)> {
    let path = match Found::at(typed) {
        Ok(found) => found.path,
        Err(error) if error.kind() == io::ErrorKind::NotFound => typed.into(),
        Err(error) => return Err(error),
    };
    let (dir, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(io::ErrorKind::IsADirectory)?;
    let dir = Found::at(dir)?;
    if !dir.handle.metadata()?.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    let path = dir.path.join(name);
    Ok((dir, path))
}

struct Access<'a> {
    scope: &'a Scope,
    grants: &'a Grants,
    /// `read` or `write`.
    verb: &'static str,
    typed: &'a Path,
}

impl Access<'_> {
    /// Of a path that is not listed, nothing is told: not even whether it exists.
    fn judge<T>(&self, found: io::Result<(T, PathBuf)>) -> Result<(T, PathBuf, &Grant)> {
        let unlisted = || format!("the box does not list it in `{}` under [files]", self.verb);
        let seems_listed = self.grants.find(self.typed).is_some();
        let (found, path) = match found {
            Ok(found) => found,
            Err(error) if seems_listed => return Err(error.into()),
            Err(_) => bail!(unlisted()),
        };
        let Some(grant) = self.grants.find(&path) else {
            ensure!(seems_listed, unlisted());
            bail!(
                "it leads to {}, and {}",
                quoted(&path.to_string_lossy()),
                unlisted()
            );
        };
        ensure!(
            !self.is_agents_own(&path),
            "it is one of the agent's own files, which no transfer reaches"
        );
        Ok((found, path, grant))
    }

    /// They hold its password, and say what may run.
    fn is_agents_own(&self, path: &Path) -> bool {
        let config = &self.scope.config;
        let real = |own: &Path| Some(place_of(&std::path::absolute(own).ok()?).ok()?.1);
        config.places.covers(path, real)
            || config
                .join_file
                .as_deref()
                .and_then(real)
                .is_some_and(|file| file == path)
            || JOIN_FILES.iter().any(|name| path.ends_with(name))
    }

    /// Looks once to learn whose rights apply, and then again with only those.
    fn run<F, T: Send>(
        &self,
        find: impl Fn(&Path) -> io::Result<(F, PathBuf)> + Sync,
        work: impl FnOnce(F, &Path, &Grant) -> Result<T> + Send,
    ) -> Result<T> {
        let run = || {
            ensure!(self.typed.is_absolute(), "the path must start with /");
            let (_, _, grant) = self.judge(find(self.typed))?;
            let user = match (&grant.user, self.scope.agents_uid) {
                (Some(name), _) => Some(name.clone()),
                (None, uid) => uid
                    .map(crate::runner::authority::name_of_user)
                    .transpose()?,
            };
            let done = as_user(user.as_deref(), || {
                let (found, path, again) = self.judge(find(self.typed))?;
                ensure!(again == grant, "its path has just changed");
                work(found, &path, grant)
            });
            done.map_err(|error| match error.downcast_ref::<io::Error>() {
                Some(it)
                    if it.kind() == io::ErrorKind::PermissionDenied && grant.user.is_none() =>
                {
                    anyhow!("the agent's user may not; give its entry under [files] a `user`")
                }
                _ => error,
            })
        };
        run().with_context(|| {
            format!(
                "cannot {} {}",
                self.verb,
                quoted(&self.typed.to_string_lossy())
            )
        })
    }
}

pub(super) fn open(scope: &Scope, path: &str) -> Result<File> {
    let access = Access {
        scope,
        grants: &scope.config.files.read,
        verb: "read",
        typed: path.as_ref(),
    };
    let find = |path: &Path| {
        let found = Found::at(path)?;
        let path = found.path.clone();
        Ok((found, path))
    };
    access.run(find, |found, _, _| {
        let file = found.handle.metadata()?;
        ensure!(file.is_file(), "it is not a regular file");
        Ok(found.open()?)
    })
}

fn land<T: Send>(
    scope: &Scope,
    put: &Put,
    work: impl FnOnce(Landing, &Grant) -> Result<T> + Send,
) -> Result<T> {
    let access = Access {
        scope,
        grants: &scope.config.files.write,
        verb: "write",
        typed: put.path.as_ref(),
    };
    access.run(place_of, |dir, path, grant| {
        ensure!(!put.path.ends_with('/'), "it is not a regular file");
        work(
            Landing::new(
                dir.open()?,
                path.file_name().unwrap_or_default(),
                put.content,
            ),
            grant,
        )
    })
}

pub(super) fn begin(scope: &Scope, put: &Put, wants_draft: bool) -> Result<(Done, Option<File>)> {
    land(scope, put, |landing, grant| {
        let mode = landing.present()?.map(|it| it.st_mode & 0o7777);
        if (grant.mode.is_none() || grant.mode == mode) && landing.has_arrived()? {
            return Ok((Done::Unchanged, None));
        }
        Ok((
            Done::Ok,
            wants_draft.then(|| landing.open_draft()).transpose()?,
        ))
    })
}

pub(super) fn commit(scope: &Scope, put: &Put) -> Result<()> {
    land(scope, put, |landing, grant| {
        landing.commit(grant.mode, put.mode & 0o755)
    })
}

pub(super) fn discard(scope: &Scope, put: &Put) -> Result<()> {
    land(scope, put, |landing, _| {
        landing.discard();
        Ok(())
    })
}
