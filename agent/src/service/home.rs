//! Which data directory and config the program uses, and as which user.

use std::{
    fs::File,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, anyhow};
use roost_agent::{Config, Places, Runners, SYSTEM_CONFIG, join};
use roost_host::{files, report::Hinted};

pub(crate) const JOIN_HINT: &str = "run `ctl enroll` on the broker's machine and paste the line that it prints here, or set ROOST_URL";
const NAME: &str = "roost-agent";

pub(crate) struct Home {
    pub(crate) data: PathBuf,
    config: Option<PathBuf>,
    /// As it was at the start. Once the file has been replaced, the kernel no longer tells.
    pub(crate) program: Option<PathBuf>,
}

impl Home {
    /// Where the system's directory belongs to a service's own user, as the package sets it up, root may not return
    /// from this: it starts the program again as that user, so that no action and no file becomes root's by accident.
    pub(crate) fn find(
        data: Option<PathBuf>,
        config: Option<PathBuf>,
        joining: bool,
    ) -> Result<Self> {
        let system = files::system_data_dir(NAME);
        let program = std::env::current_exe().ok();
        let user = rustix::process::geteuid().as_raw();
        let is_meant = data.as_ref().is_none_or(|data| *data == system);
        let service = system
            .metadata()
            .ok()
            .filter(|dir| is_meant && dir.uid() != 0);
        match service {
            Some(dir) if user == 0 || user == dir.uid() => {
                // The service's user can write its data directory, so that must not say what may run.
                let config = config.or(Path::new(SYSTEM_CONFIG).exists().then(|| SYSTEM_CONFIG.into()));
                let home = Self { data: system, config, program };
                if user != 0 || home.is_occupied() {
                    return Ok(home);
                }
                let mut again = Command::new(std::env::current_exe()?);
                again.args(std::env::args_os().skip(1)).env("HOME", &home.data).env("USER", NAME);
                Err(again.uid(dir.uid()).gid(dir.gid()).exec()).context("cannot run as the service's user")
            }
            Some(_) if joining => Err(anyhow!("this box's agent is a system service")
                .hint("put sudo before the line; or name a directory with --data, for an agent of your own")),
            _ => Ok(Self { data: data.unwrap_or_else(|| files::default_data_dir(NAME)), config, program }),
        }
    }

    fn config_file(&self) -> Option<PathBuf> {
        let usual = [self.data.join("agent.toml"), SYSTEM_CONFIG.into()];
        self.config
            .clone()
            .or(usual.into_iter().find(|file| file.exists()))
    }

    pub(crate) fn load_config(&self) -> Result<Config> {
        let mut config = Config::load_from(self.places())?;
        config.runners = self.runners();
        Ok(config)
    }

    fn places(&self) -> Places {
        match self.runners() {
            Runners::Systemd => Places::of_package(),
            _ => Places {
                config: self.config_file(),
                data: Some(self.data.clone()),
                owner: Some(self.data.join(join::OWNER_DIR)),
                program: self.program.clone(),
            },
        }
    }

    fn runners(&self) -> Runners {
        let user = rustix::process::geteuid().as_raw();
        let socket = Path::new(Runners::SOCKET).metadata();
        // With no socket, the service's actions are refused. In its sandbox they would fail in odd ways.
        let is_service = std::env::var_os("ROOST_PACKAGED").is_some();
        let is_packaged = (is_service || socket.is_ok_and(|socket| socket.uid() == user))
            && self
                .config_file()
                .is_some_and(|file| file == Path::new(SYSTEM_CONFIG));
        if is_packaged {
            Runners::Systemd
        } else {
            Runners::Processes
        }
    }

    /// For a config that has failed to load with this error.
    pub(crate) fn salvage_config(&self, error: &anyhow::Error) -> Config {
        let mut config = Config::salvage(self.config_file().as_deref(), error);
        config.places = self.places();
        config.runners = self.runners();
        config
    }

    /// Lets others see that an agent lives here, even while it still waits for a login.
    pub(crate) fn occupy(&self) -> Result<File> {
        let occupy = || {
            files::create_dir(&self.data)?;
            let dir = File::open(&self.data)?;
            dir.lock_shared()?;
            anyhow::Ok(dir)
        };
        (occupy().with_context(|| format!("cannot use {} for data", self.data.display())))
            .hint("check that its disk is writable and that this user owns it, or name another with --data")
    }

    pub(crate) fn is_occupied(&self) -> bool {
        File::open(&self.data).is_ok_and(|dir| dir.try_lock().is_err())
    }
}
