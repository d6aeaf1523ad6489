//! Running on a broker that is not Roost's, set up by the scripts in `examples/`.

mod fleet;
mod heavy;
mod mock;
mod mosquitto;
mod reaching;

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::Command,
};

use roost_client::Profile;
use roost_rig::{
    Agent, Process, Ran, Signal, binary, eventually, loopback,
    mqtt::{Mqtt, Publish},
    run,
};

use crate::main_job::ACTIONS;

fn in_repository(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)
}

/// An address on which nothing listens.
fn vacant() -> SocketAddr {
    TcpListener::bind((loopback(), 0))
        .unwrap()
        .local_addr()
        .unwrap()
}

/// Skips messages until one has this topic.
fn take_on(client: &mut Mqtt, topic: &str) -> Publish {
    eventually(topic, || {
        Some(client.take()).filter(|message| message.topic == topic)
    })
}

/// A directory with `rules.toml` and `logins.toml`, in which Roost's programs run.
struct Site(tempfile::TempDir);

impl Site {
    /// With the shipped rules, and the logins of an example.
    fn new(example: &str) -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        fs::write(site.path("rules.toml"), roost_acl::SHIPPED).unwrap();
        fs::copy(
            in_repository(&format!("examples/{example}/logins.toml")),
            site.path("logins.toml"),
        )
        .unwrap();
        site
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    fn edit(&self, file: &str, edit: impl FnOnce(String) -> String) {
        fs::write(
            self.path(file),
            edit(fs::read_to_string(self.path(file)).unwrap()),
        )
        .unwrap();
    }

    fn script(&self, script: &str, arguments: &str) -> Command {
        let mut command = Command::new(in_repository(script));
        command
            .args(arguments.split(' '))
            .env("CTL", binary("ctl"))
            .current_dir(&self.0);
        command
    }

    fn command(&self, program: &str, login: &Profile, arguments: &str) -> Command {
        let mut command = Command::new(binary(program));
        command.args(arguments.split(' ')).current_dir(&self.0);
        command
            .env_clear()
            .env("HOME", self.0.path())
            .env("ROOST_URL", login.url());
        command
    }

    #[track_caller]
    fn ctl(&self, login: &Profile, arguments: &str) -> Ran {
        run(&mut self.command("ctl", login, arguments))
    }

    #[track_caller]
    fn agent(&self, login: Profile) -> Agent {
        let mut agent = Agent::new(self.path(&login.name), Some(login), ACTIONS);
        agent.start();
        agent
    }

    /// Starts the fleet service, and gives the address of its status page.
    #[track_caller]
    fn fleet(&self, login: &Profile) -> (Process, SocketAddr) {
        let web = vacant();
        let arguments =
            format!("fleet --data fleet --rules rules.toml --logins logins.toml --web {web}");
        let fleet = Process::spawn(&mut self.command("roost-broker", login, &arguments));
        fleet.wait_for("the fleet service is connected");
        (fleet, web)
    }

    #[track_caller]
    fn wait_until(&self, asker: &Profile, name: &str, state: &str) {
        eventually(&format!("{name} is {state}"), || {
            (self
                .ctl(asker, &format!("--json agents {name}"))
                .ok()
                .json()[0]["state"]
                == state)
                .then_some(())
        });
    }
}

struct Mosquitto {
    process: Process,
    addresses: String,
    site: Site,
}

impl Mosquitto {
    fn start() -> Self {
        Self::on(Site::new("mosquitto"), vacant().to_string())
    }

    fn on(site: Site, addresses: String) -> Self {
        Self {
            process: Self::serve(&site, &addresses),
            addresses,
            site,
        }
    }

    fn serve(site: &Site, addresses: &str) -> Process {
        let arguments = format!("mosquitto rules.toml logins.toml {addresses}");
        let process = Process::spawn(&mut site.script("examples/mosquitto/serve", &arguments));
        process.wait_for(" running");
        process
    }

    /// Stops it cleanly, does something meanwhile, and starts it again.
    fn restart(&mut self, meanwhile: impl FnOnce(&Site)) {
        self.process.end(Signal::TERM).ok();
        meanwhile(&self.site);
        self.process = Self::serve(&self.site, &self.addresses);
    }

    fn login(&self, name: &str) -> Profile {
        Profile::load(&self.site.path(&format!("mosquitto/{name}.toml"))).unwrap()
    }

    /// Runs `ctl` as the admin.
    #[track_caller]
    fn ctl(&self, arguments: &str) -> Ran {
        self.site.ctl(&self.login("admin"), arguments)
    }

    #[track_caller]
    fn agent(&self, name: &str) -> Agent {
        self.site.agent(self.login(name))
    }

    #[track_caller]
    fn fleet(&self) -> (Process, SocketAddr) {
        self.site.fleet(&self.login("fleet"))
    }

    #[track_caller]
    fn wait_until(&self, name: &str, state: &str) {
        self.site.wait_until(&self.login("admin"), name, state);
    }
}
