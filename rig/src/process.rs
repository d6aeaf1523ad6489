//! Child processes that end with their owner, and waiting for what they do.

use std::{
    fs::{self, File},
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
    sync::LazyLock,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// How long anything may take on a busy machine. Nothing waits this long unless it is about to fail.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `check` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, check: impl FnMut() -> Option<T>) -> T {
    poll(check).unwrap_or_else(|| panic!("gave up waiting until {what}"))
}

/// For a deadline that must be over. Nothing else is waited for by the clock.
pub fn let_pass(seconds: u64) {
    std::thread::sleep(Duration::from_secs(seconds));
}

fn poll<T>(mut check: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        if let Some(value) = check() {
            return Some(value);
        }
        std::thread::sleep(
            (started.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)),
        );
    }
    None
}

/// A loopback address of its own, so that nobody takes a port while its server restarts.
pub fn loopback() -> Ipv4Addr {
    Ipv4Addr::new(
        127,
        fastrand::u8(1..=254),
        fastrand::u8(..),
        fastrand::u8(1..=254),
    )
}

/// One of the three programs, built in the caller's profile. `ROOST_BIN_DIR` names installed ones instead.
pub fn binary(name: &str) -> PathBuf {
    static DIR: LazyLock<PathBuf> = LazyLock::new(|| {
        if let Some(dir) = std::env::var_os("ROOST_BIN_DIR") {
            return dir.into();
        }
        let mut build = Command::new(env!("CARGO"));
        build
            .args(["build", "--quiet", "--workspace", "--bins"])
            .arg(if cfg!(debug_assertions) {
                "--examples"
            } else {
                "--release"
            });
        // Cargo sets these for the caller, and build scripts that see them change would run again.
        for (key, _) in std::env::vars()
            .filter(|(key, _)| key.starts_with("CARGO_PKG_") || key.starts_with("CARGO_MANIFEST_"))
        {
            build.env_remove(key);
        }
        assert!(
            build
                .current_dir(env!("CARGO_MANIFEST_DIR"))
                .status()
                .unwrap()
                .success(),
            "cannot build the binaries"
        );
        let caller = std::env::current_exe().unwrap();
        caller
            .ancestors()
            .find(|dir| dir.join("roost-broker").is_file())
            .expect("the target directory")
            .into()
    });
    DIR.join(name)
}

/// A process whose output goes to files. It is killed when this is dropped.
#[derive(Debug)]
pub struct Process {
    child: Child,
    name: String,
    outputs: tempfile::TempDir,
}

/// A process that has ended.
#[derive(Clone, Debug)]
pub struct Ran {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub raw_stdout: Vec<u8>,
}

/// Runs a command to its end.
#[track_caller]
pub fn run(command: &mut Command) -> Ran {
    Process::spawn(command).wait()
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_input(command, Stdio::null())
    }

    #[track_caller]
    pub fn spawn_with_input(command: &mut Command, input: Stdio) -> Self {
        Self::spawn_with(command, input, Into::into)
    }

    /// Its stdout goes only as fast as the caller reads it.
    #[track_caller]
    pub fn spawn_piped(command: &mut Command) -> (Self, ChildStdout) {
        let mut process = Self::spawn_with(command, Stdio::null(), |_| Stdio::piped());
        let stdout = process.child.stdout.take().unwrap();
        (process, stdout)
    }

    #[track_caller]
    fn spawn_with(command: &mut Command, input: Stdio, output: fn(File) -> Stdio) -> Self {
        let outputs = tempfile::tempdir().unwrap();
        let name = Path::new(command.get_program()).display().to_string();
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|stream| File::create(outputs.path().join(stream)).unwrap());
        let child = command
            .stdin(input)
            .stdout(output(stdout))
            .stderr(stderr)
            .spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")),
            name,
            outputs,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn output(&self, stream: &str) -> Vec<u8> {
        fs::read(self.outputs.path().join(stream)).unwrap()
    }

    /// Its stdout so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.output("stdout")).into()
    }

    /// Its stderr so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.output("stderr")).into()
    }

    /// Gives the first line of either output that has the text.
    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        self.wait_for_nth(text, 1)
    }

    /// Gives the `n`th whole line of its outputs that has the text, counting from 1.
    #[track_caller]
    pub fn wait_for_nth(&self, text: &str, n: usize) -> String {
        let found = poll(|| {
            let ended = self
                .status_field("State")
                .is_none_or(|state| state.starts_with('Z'));
            let outputs = [self.log(), self.stdout()];
            let lines = outputs
                .iter()
                .flat_map(|output| output.split_inclusive('\n'))
                .filter_map(|line| line.strip_suffix('\n'));
            let line = lines
                .filter(|line| line.contains(text))
                .nth(n - 1)
                .map(String::from);
            (line.is_some() || ended).then_some(line)
        });
        found
            .flatten()
            .unwrap_or_else(|| panic!("{} never said {text:?}", self.name))
    }

    fn status_field(&self, name: &str) -> Option<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).ok()?;
        status
            .lines()
            .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into()))
    }

    /// A size in KiB from its status, such as `VmRSS` or `VmHWM`.
    pub fn memory_kib(&self, field: &str) -> u64 {
        self.status_field(field)
            .and_then(|size| size.strip_suffix(" kB")?.parse().ok())
            .expect("a running process")
    }

    /// The bytes that it has caused to be written to disk.
    pub fn written_bytes(&self) -> u64 {
        let io = fs::read_to_string(format!("/proc/{}/io", self.pid())).unwrap();
        let bytes = io
            .lines()
            .find_map(|line| line.strip_prefix("write_bytes: "));
        bytes.unwrap().parse().unwrap()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&mut self, signal: Signal) {
        if !self.has_ended() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    #[track_caller]
    pub fn wait(&mut self) -> Ran {
        let status = poll(|| self.child.try_wait().unwrap())
            .unwrap_or_else(|| panic!("{} has not ended", self.name));
        Ran {
            code: status.code(),
            stdout: self.stdout(),
            stderr: self.log(),
            raw_stdout: self.output("stdout"),
        }
    }

    /// Sends a signal, and waits for the end.
    #[track_caller]
    pub fn end(&mut self, signal: Signal) -> Ran {
        self.signal(signal);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            let said = self.stdout() + &self.log();
            let last: Vec<_> = said
                .lines()
                .rev()
                .take(30)
                .map(|line| &line[..line.floor_char_boundary(300)])
                .collect();
            eprintln!(
                "--- {} said last:\n{}",
                self.name,
                last.into_iter().rev().collect::<Vec<_>>().join("\n")
            );
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.code,
            Some(code),
            "stdout: {:.2000}\nstderr: {:.2000}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// Asserts that one of its outputs has the text.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no {text:?} in\n{:.2000}\n{:.2000}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// Its stdout, as one JSON value a line.
    #[track_caller]
    pub fn json(&self) -> Vec<Value> {
        self.stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
            .collect()
    }
}
