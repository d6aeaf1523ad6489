//! One action's process group and its pipes.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::fd::AsFd,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::{Child, ChildStderr, ChildStdout, Command},
    time::timeout,
};
use uzers::{User, os::unix::UserExt};

use super::wire::Program;

/// How long a group has between SIGTERM and SIGKILL, and again to be gone.
pub(super) const GRACE: Duration = Duration::from_secs(1);
/// All that an action inherits. The agent's own environment may hold its password.
const INHERITED: [&str; 6] = ["PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ"];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const READ_BYTES: usize = 64 * 1024;

pub(crate) fn inherited_env() -> impl Iterator<Item = (&'static str, OsString)> {
    INHERITED
        .into_iter()
        .filter_map(|key| Some((key, std::env::var_os(key)?)))
}

/// Where output goes. Stream 0 is stdout.
pub(super) trait Sink {
    fn push(&self, stream: usize, bytes: &[u8]);

    /// Only a live action waits for this. What an ended one has left in its pipes is pushed regardless.
    async fn room(&self, _stream: usize) {}
}

struct Nowhere;

impl Sink for Nowhere {
    fn push(&self, _: usize, _: &[u8]) {}
}

struct Pipe<R> {
    stream: usize,
    /// `None` once it is closed.
    reader: Option<R>,
    buffer: Vec<u8>,
}

impl<R: AsyncRead + AsFd + Unpin> Pipe<R> {
    fn new(stream: usize, reader: Option<R>) -> Self {
        let buffer = Vec::with_capacity(READ_BYTES);
        Self {
            stream,
            reader,
            buffer,
        }
    }

    /// How many bytes have come. `None` once it is closed. Safe to cancel.
    async fn read(&mut self, sink: &impl Sink) -> Option<u64> {
        self.buffer.clear();
        match self.reader.as_mut()?.read_buf(&mut self.buffer).await {
            Ok(0) | Err(_) => self.reader = None,
            Ok(_) => sink.push(self.stream, &self.buffer),
        }
        self.reader.as_ref().map(|_| self.buffer.len() as u64)
    }

    async fn read_as_there_is_room(&mut self, sink: &impl Sink) {
        while self.reader.is_some() {
            sink.room(self.stream).await;
            self.read(sink).await;
        }
    }

    async fn read_until_closed(&mut self, sink: &impl Sink) {
        while self.read(sink).await.is_some() {}
    }

    async fn read_what_is_there(&mut self, sink: &impl Sink) {
        let waiting = self.reader.as_ref().map(rustix::io::ioctl_fionread);
        let mut left = waiting.and_then(Result::ok).unwrap_or(0);
        while left > 0
            && let Some(length) = self.read(sink).await
        {
            left = left.saturating_sub(length);
        }
    }
}

pub(super) struct Process {
    child: Child,
    group: Pid,
    stdout: Pipe<ChildStdout>,
    stderr: Pipe<ChildStderr>,
}

impl Process {
    pub(super) fn spawn(program: &Program, input: Option<File>) -> Result<Self> {
        let Program {
            argv,
            env,
            dir,
            user,
            ..
        } = program;
        let (path, arguments) = argv.split_first().context("it names no program")?;
        let mut command = Command::new(path);
        command.args(arguments).process_group(0);
        command
            .stdin(input.map_or(Stdio::null(), Into::into))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command.env_clear().env("PATH", DEFAULT_PATH);
        command.envs(inherited_env());
        if let Some(name) = user {
            command
                .env("HOME", user_named(name)?.home_dir())
                .env("USER", name);
        }
        ensure!(
            dir.is_dir(),
            "its directory {} does not exist",
            dir.display()
        );
        command.current_dir(dir).envs(env.iter().cloned());
        let runtime = tokio::runtime::Handle::current();
        // A child has the user and the groups of the thread that starts it. `Command` has no stable way to give it groups.
        let mut child = as_user(user.as_deref(), || {
            let _runtime = runtime.enter();
            command
                .spawn()
                .with_context(|| format!("cannot start `{path}`"))
        })?;
        let group = child.id().and_then(|id| Pid::from_raw(id as i32));
        Ok(Self {
            group: group.context("it has no process id")?,
            stdout: Pipe::new(0, child.stdout.take()),
            stderr: Pipe::new(1, child.stderr.take()),
            child,
        })
    }

    pub(super) fn id(&self) -> i32 {
        self.group.as_raw_pid()
    }

    pub(super) fn has_exited(&mut self) -> bool {
        self.child.try_wait().is_ok_and(|exit| exit.is_some())
    }

    /// Reads until its own process exits, whatever that leaves behind. Safe to cancel.
    pub(super) async fn finish(&mut self, sink: &impl Sink) -> io::Result<ExitStatus> {
        let Self {
            child,
            stdout,
            stderr,
            ..
        } = self;
        let closed = async {
            tokio::join!(
                stdout.read_as_there_is_room(sink),
                stderr.read_as_there_is_room(sink)
            )
        };
        tokio::select! {
            _ = child.wait() => {}
            _ = closed => {}
        }
        stdout.read_what_is_there(sink).await;
        stderr.read_what_is_there(sink).await;
        child.wait().await
    }

    async fn read_until_closed(&mut self, sink: &impl Sink) {
        tokio::join!(
            self.stdout.read_until_closed(sink),
            self.stderr.read_until_closed(sink)
        );
    }

    pub(super) async fn discard_output(&mut self) {
        self.read_until_closed(&Nowhere).await;
    }

    /// Kills what is left of its group, and returns only once its own process has gone.
    pub(super) async fn finish_off(&mut self) {
        _ = kill_process_group(self.group, Signal::KILL);
        _ = self.child.wait().await;
    }

    /// False if something outlived it: a process that left the group, or that belongs to root.
    pub(super) async fn kill(&mut self, sink: &impl Sink) -> bool {
        let mut is_gone = false;
        for signal in [Signal::TERM, Signal::KILL] {
            _ = kill_process_group(self.group, signal);
            let gone = async {
                self.read_until_closed(sink).await;
                self.child.wait().await
            };
            is_gone = timeout(GRACE, gone).await.is_ok();
        }
        is_gone
    }
}

/// For a runner inside a program that ends: nobody would keep the time limit.
impl Drop for Process {
    fn drop(&mut self) {
        if self.child.id().is_some() {
            _ = kill_process_group(self.group, Signal::KILL);
        }
    }
}

fn user_named(name: &str) -> Result<User> {
    uzers::get_user_by_name(name).with_context(|| format!("the box has no user `{name}`"))
}

/// Works with a user's rights and groups, on a thread of its own if those are not this one's.
pub(crate) fn as_user<T: Send>(
    name: Option<&str>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let user = name.map(user_named).transpose()?;
    let Some(user) = user.filter(|user| user.uid() != geteuid().as_raw()) else {
        return work();
    };
    ensure!(
        geteuid().is_root(),
        "only the packaged service, or an agent that runs as root, can act as `{}`",
        user.name().display()
    );
    let work = || {
        roost_program::service::act_as(&user)?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(work).join().expect("it does not panic"))
}
