//! Running one action as a process group.

use std::{
    os::unix::process::ExitStatusExt,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use roost_proto::{Blob, Reply, Status};
use roost_text::time::Span;
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    sync::{oneshot, watch},
    time::{Instant, interval_at, sleep_until, timeout},
};
use uzers::os::unix::UserExt;

use crate::{
    run::{
        action::Invocation,
        output::{HEAD_BYTES, Output},
    },
    system,
};

/// How long a group has between SIGTERM and SIGKILL, and again to be gone.
const GRACE: Duration = Duration::from_secs(1);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// All that an action inherits. The agent's own environment may hold its password.
const INHERITED: [&str; 6] = ["PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ"];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What the dispatcher wants of a running action.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Run,
    Cancel,
    /// The agent is about to stop. The action may finish.
    WindDown,
    /// The agent stops now.
    Abandon,
}

/// What a running action has to tell before its end.
pub(crate) enum Sign {
    /// It has outlasted a moment.
    Running,
    /// A piece of output, as a `running` reply. The next piece waits until the sender has been dropped.
    Output(Box<Reply>, oneshot::Sender<()>),
    /// It has asked for its reboot, or the box is going down while it runs.
    Rebooting,
}

pub(crate) fn spawn(Invocation { action, argv, env }: &Invocation) -> Result<Child> {
    let mut command = Command::new(&argv[0]);
    command
        .args(&argv[1..])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0);
    command.env_clear().env("PATH", DEFAULT_PATH).envs(
        INHERITED
            .into_iter()
            .filter_map(|key| Some((key, std::env::var_os(key)?))),
    );
    if let Some(name) = &action.user {
        let user = uzers::get_user_by_name(name)
            .with_context(|| format!("the box has no user `{name}`"))?;
        command.env("HOME", user.home_dir()).env("USER", name);
        if user.uid() != geteuid().as_raw() {
            ensure!(
                geteuid().is_root(),
                "only an agent that runs as root can run it as `{name}`; use sudo in `run` instead"
            );
            command.uid(user.uid()).gid(user.primary_group_id());
        }
    }
    let dir = action.dir.as_deref().unwrap_or("/".as_ref());
    ensure!(
        dir.is_dir(),
        "its directory {} does not exist",
        dir.display()
    );
    command
        .current_dir(dir)
        .envs(env.iter().cloned())
        .spawn()
        .with_context(|| format!("cannot start `{}`", argv[0]))
}

/// Ends what an agent that died left running, so that it neither outlives its time limit nor overlaps the next command.
pub(crate) fn end_orphan(pid: i32, started: i64) {
    // An id is not given to a new process while a group has it, so with no leader any such group is the action's.
    if let Some(group) =
        Pid::from_raw(pid).filter(|_| system::process_start(pid).is_none_or(|now| now == started))
    {
        _ = kill_process_group(group, Signal::KILL);
    }
}

struct Process {
    child: Child,
    outputs: [Output; 2],
    buffers: [Vec<u8>; 2],
}

impl Process {
    /// Reads until both pipes are closed, then waits for the exit. Safe to cancel.
    ///
    /// In this order the leader is not reaped while its group may still have to be killed.
    async fn finish(&mut self) -> std::io::Result<ExitStatus> {
        async fn drain(
            pipe: &mut Option<impl AsyncReadExt + Unpin>,
            buffer: &mut Vec<u8>,
            output: &mut Output,
        ) {
            while let Some(open) = pipe
                && open.read_buf(buffer).await.is_ok_and(|length| length > 0)
            {
                output.push(buffer);
                buffer.clear();
            }
            *pipe = None;
        }
        let Self {
            child,
            outputs: [out, err],
            buffers: [out_buffer, err_buffer],
        } = self;
        tokio::join!(
            drain(&mut child.stdout, out_buffer, out),
            drain(&mut child.stderr, err_buffer, err)
        );
        child.wait().await
    }

    /// The output that has come since the last call, as a `running` reply.
    fn news(&mut self) -> Option<Reply> {
        let [(out_at, stdout), (err_at, stderr)] = self.outputs.each_mut().map(Output::take_news);
        let offsets = Some([out_at, err_at]);
        (stdout.len() + stderr.len() > 0).then(|| Reply {
            stdout: Blob(stdout),
            stderr: Blob(stderr),
            offsets,
            ..Reply::new(Status::Running)
        })
    }

    /// False if something outlived it: a process that left the group, or that belongs to root.
    async fn kill(&mut self) -> bool {
        let Some(group) = self.child.id().and_then(|id| Pid::from_raw(id as i32)) else {
            return true;
        };
        _ = kill_process_group(group, Signal::TERM);
        _ = timeout(GRACE, self.finish()).await;
        _ = kill_process_group(group, Signal::KILL);
        timeout(GRACE, self.finish()).await.is_ok()
    }
}

/// Follows an action to its end.
/// `None` if the outcome is left to the journal's next start.
pub(crate) async fn follow(
    child: Child,
    invocation: Invocation,
    mut orders: watch::Receiver<Order>,
    tell: impl Fn(Sign),
) -> Option<Reply> {
    let action = invocation.action;
    let started = Instant::now();
    let mut process = Process {
        child,
        outputs: Default::default(),
        buffers: [(); 2].map(|()| Vec::with_capacity(64 * 1024)),
    };
    let mut ticks = interval_at(started + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
    let mut awaits_reboot = false;
    let mut piece_under_way: Option<oneshot::Receiver<()>> = None;
    let mut has_ticked = false;
    let mut has_seen_shutdown = false;
    let mut reply = loop {
        let order = *orders.borrow_and_update();
        match (order, awaits_reboot) {
            (Order::Abandon, _) | (Order::WindDown, true) => {
                process.kill().await;
                return None;
            }
            (Order::WindDown, false) if action.reboots && !has_seen_shutdown => {
                has_seen_shutdown = true;
                if crate::system::may_be_going_down().await {
                    tell(Sign::Rebooting);
                }
            }
            (Order::Cancel, true) => {
                let reason =
                    "it had ended, and the box no longer waits for the reboot that it asked for";
                break Reply {
                    started: Some(true),
                    ..Reply::because(Status::Cancelled, reason)
                };
            }
            (Order::Cancel, false) => {
                let reply = killed(
                    Status::Cancelled,
                    "it was killed on request".into(),
                    process.kill().await,
                );
                break Reply {
                    started: Some(true),
                    ..reply
                };
            }
            _ => {}
        }
        let exit = tokio::select! {
            biased;
            () = sleep_until(started + action.timeout.0) => None,
            Ok(()) = orders.changed() => continue,
            _ = ticks.tick(), if !awaits_reboot => {
                if !std::mem::replace(&mut has_ticked, true) {
                    tell(Sign::Running);
                }
                piece_under_way.take_if(|sent| sent.try_recv() != Err(oneshot::error::TryRecvError::Empty));
                if piece_under_way.is_none() && let Some(piece) = process.news() {
                    let (done, sent) = oneshot::channel();
                    piece_under_way = Some(sent);
                    tell(Sign::Output(piece.into(), done));
                }
                continue;
            }
            exit = process.finish(), if !awaits_reboot => Some(exit),
        };
        break match exit.map(|exit| exit.map(|exit| (exit.code(), exit.signal()))) {
            None => {
                let what = if awaits_reboot {
                    "it ended, but the box did not reboot within"
                } else {
                    "it was killed at"
                };
                let why = format!("{what} its time limit of {}", Span(action.timeout.0));
                killed(Status::Timeout, why, process.kill().await)
            }
            // `reboot` returns before the box goes down. Only a new boot means `ok`.
            Some(Ok((Some(0), _))) if action.reboots => {
                tell(Sign::Running);
                tell(Sign::Rebooting);
                awaits_reboot = true;
                continue;
            }
            // Or it is killed by that, which may reach the agent a moment later.
            Some(Ok((None, _))) if action.reboots && is_shutting_down(&mut orders).await => {
                tell(Sign::Rebooting);
                return None;
            }
            // A shutdown kills the action along with the agent.
            Some(Ok((None, _))) if *orders.borrow() == Order::WindDown => return None,
            Some(Ok((Some(code), _))) => Reply {
                exit_code: Some(code),
                ..Reply::new(if code == 0 {
                    Status::Ok
                } else {
                    Status::Failed
                })
            },
            Some(Ok((None, signal))) => Reply::because(
                Status::Failed,
                format!("it was ended by signal {}", signal.unwrap_or(0)),
            ),
            Some(Err(error)) => Reply::because(
                Status::Interrupted,
                format!("the agent lost track of it: {error}"),
            ),
        };
    };
    let [(stdout, out_missing), (stderr, err_missing)] = process.outputs.map(Output::finish);
    reply.stdout = Blob(stdout);
    reply.stderr = Blob(stderr);
    reply.duration_ms = Some(started.elapsed().as_millis() as u64);
    reply.truncated = out_missing + err_missing > 0;
    if reply.truncated {
        reply.reason.get_or_insert(format!(
            "{} bytes of output are left out, after the first {HEAD_BYTES}",
            out_missing + err_missing
        ));
    }
    Some(reply)
}

async fn is_shutting_down(orders: &mut watch::Receiver<Order>) -> bool {
    let told = orders.wait_for(|order| matches!(order, Order::WindDown | Order::Abandon));
    let was_told = timeout(2 * GRACE, told).await.is_ok();
    was_told && crate::system::may_be_going_down().await
}

fn killed(status: Status, why: String, gone: bool) -> Reply {
    Reply::because(
        status,
        if gone {
            why
        } else {
            format!("{why}, but part of it may still be running")
        },
    )
}
