//! A wall clock that a test sets, for the programs that it starts. It needs libfaketime.

use std::{fs, path::PathBuf, process::Command};

use crate::{eventually, run};

#[derive(Debug)]
pub struct FakeClock {
    library: String,
    dir: tempfile::TempDir,
}

impl FakeClock {
    /// An offset that puts the clock early in 1970.
    pub fn offset_to_1970() -> i64 {
        60 - std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64
    }

    /// One that is ahead by so many seconds.
    pub fn ahead_by(seconds: i64) -> Self {
        // It fails if a killed program with the same process id has left its semaphore behind.
        let library = eventually("faketime names its library", || {
            let arguments = ["-m", "-f", "+0", "printenv", "LD_PRELOAD"];
            let printed = run(Command::new("faketime").args(arguments)).stdout;
            (!printed.is_empty()).then(|| printed.trim().into())
        });
        let clock = Self {
            library,
            dir: tempfile::tempdir().unwrap(),
        };
        clock.set_ahead_by(seconds);
        clock
    }

    fn file(&self) -> PathBuf {
        self.dir.path().join("offset")
    }

    /// Makes it jump, at once.
    pub fn set_ahead_by(&self, seconds: i64) {
        let next = self.dir.path().join("next");
        fs::write(&next, format!("{seconds:+}")).unwrap();
        fs::rename(next, self.file()).unwrap();
    }

    /// Preloads the library itself: the `faketime` program would stand between the test and the program's signals.
    pub fn for_program(&self, mut command: Command) -> Command {
        command
            .env("LD_PRELOAD", &self.library)
            .env("FAKETIME_TIMESTAMP_FILE", self.file())
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        command
    }
}
