//! The peer for what a user feels: Debian's sshd with its own defaults, and a key.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    process::Command,
};

use roost_rig::{Process, eventually, run};
use tempfile::TempDir;

use crate::server::free_address;

pub(crate) struct Sshd {
    address: SocketAddr,
    _process: Process,
    dir: TempDir,
}

impl Sshd {
    pub(crate) fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let address = free_address();
        for key in ["host", "user"] {
            let arguments = ["-q", "-t", "ed25519", "-N", "", "-f", key];
            run(Command::new("ssh-keygen").current_dir(&dir).args(arguments)).ok();
        }
        let at = dir.path().display();
        let config = format!(
            "ListenAddress {address}\nHostKey {at}/host\nAuthorizedKeysFile {at}/user.pub\nStrictModes no\nPidFile none\nSubsystem sftp /usr/lib/openssh/sftp-server\n"
        );
        let config_file = dir.path().join("sshd_config");
        fs::write(&config_file, config).unwrap();
        // sshd wants this directory when it runs as root.
        _ = fs::create_dir_all("/run/sshd");
        let process = Process::spawn(
            Command::new("/usr/sbin/sshd")
                .args(["-D", "-e", "-f"])
                .arg(config_file),
        );
        eventually("sshd listens", || TcpStream::connect(address).ok());
        Self {
            address,
            _process: process,
            dir,
        }
    }

    fn client(&self, program: &str) -> Command {
        let options = "-F none -i user -o StrictHostKeyChecking=no -o UserKnownHostsFile=known -o BatchMode=yes";
        let mut command = Command::new(program);
        command.current_dir(&self.dir).args(options.split(' '));
        command.arg(format!("-oPort={}", self.address.port()));
        command
    }

    /// One of the paths starts with a colon, and is the server's.
    pub(crate) fn scp(&self, paths: [&str; 2]) -> Command {
        let mut command = self.client("scp");
        command.args(paths.map(|path| match path.starts_with(':') {
            true => format!("{}{path}", self.address.ip()),
            false => path.into(),
        }));
        command
    }

    pub(crate) fn ssh(&self, script: &str) -> Command {
        let mut command = self.client("ssh");
        command.arg(self.address.ip().to_string()).arg(script);
        command
    }
}
