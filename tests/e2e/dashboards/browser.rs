//! Headless Chromium, driven through its DevTools pipe.

use std::{
    io::{BufRead, BufReader, Write},
    net::SocketAddr,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Command,
};

use roost_client::Profile;
use roost_rig::{PATIENCE, Process, eventually};
use serde_json::{Value, json};

const FLAGS: [&str; 12] = [
    "--headless",
    "--remote-debugging-pipe",
    "--hide-scrollbars",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
];

pub(super) struct Browser {
    pipe: BufReader<UnixStream>,
    tab: Value,
    calls: u64,
    /// The page's uncaught exceptions.
    exceptions: Vec<Value>,
    _process: Process,
    _home: tempfile::TempDir,
}

impl Browser {
    pub(super) fn open(server: SocketAddr) -> Self {
        let home = tempfile::tempdir().unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        let mut command = Command::new("sh");
        // It reads calls from descriptor 3, and answers on 4.
        command
            .args([
                "-c",
                r#"exec "${CHROMIUM:-chromium}" "$@" 3<&0 4>&0 </dev/null"#,
                "sh",
            ])
            .args(FLAGS);
        command.args(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        );
        command
            .arg(format!("--user-data-dir={}", home.path().display()))
            .envs(["HOME", "TMPDIR"].map(|key| (key, home.path())));
        let process = Process::spawn_with_input(&mut command, OwnedFd::from(theirs).into());
        // It holds a copy of the pipe's other end, which would hide Chromium's exit.
        drop(command);
        let pipe = BufReader::new(ours);
        let exceptions = Vec::new();
        let mut browser = Self {
            pipe,
            tab: Value::Null,
            calls: 0,
            exceptions,
            _process: process,
            _home: home,
        };
        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": target["targetId"], "flatten": true });
        browser.tab = browser.call("Target.attachToTarget", attach)["sessionId"].take();
        browser.call("Runtime.enable", json!({}));
        browser.call(
            "Page.navigate",
            json!({ "url": format!("http://{server}/") }),
        );
        browser
    }

    fn send(&mut self, method: &str, params: Value) -> std::io::Result<()> {
        self.calls += 1;
        let mut call = json!({ "id": self.calls, "method": method, "params": params });
        if self.tab.is_string() {
            call["sessionId"] = self.tab.clone();
        }
        self.pipe
            .get_mut()
            .write_all(format!("{call}\0").as_bytes())
    }

    /// Gives null for a call that failed, as one does while the page loads.
    pub(super) fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params).expect("a running chromium");
        loop {
            let mut bytes = Vec::new();
            self.pipe
                .read_until(0, &mut bytes)
                .expect("an answer from chromium");
            assert_eq!(bytes.pop(), Some(0), "chromium has ended");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == self.calls {
                assert_eq!(self.exceptions, [] as [Value; 0]);
                return message["result"].take();
            } else if message["method"] == "Runtime.exceptionThrown" {
                self.exceptions.push(message);
            }
        }
    }

    /// The value of a script, in which `$` and `$$` select one element and all. Null if it throws.
    pub(super) fn eval(&mut self, script: &str) -> Value {
        let expression = format!(
            "{{ const $ = s => document.querySelector(s), $$ = s => [...document.querySelectorAll(s)]; {script} }}"
        );
        let mut answer = self.call(
            "Runtime.evaluate",
            json!({ "expression": expression, "returnByValue": true }),
        );
        if answer["exceptionDetails"].is_null() {
            answer["result"]["value"].take()
        } else {
            Value::Null
        }
    }

    #[track_caller]
    pub(super) fn wait_for(&mut self, script: &str, wanted: impl Into<Value>) {
        let wanted = wanted.into();
        let mut last = Value::Null;
        eventually(&format!("{script} is {wanted}"), || {
            let value = self.eval(script);
            if value != last {
                println!("{script} is {:.500}", value.to_string());
            }
            last = value;
            (last == wanted).then_some(())
        });
    }

    /// Fills in the form and sends it.
    #[track_caller]
    pub(super) fn submit(&mut self, name: &str, password: &str) {
        self.wait_for("$('#login').checkVisibility()", true);
        let name = json!(name);
        let password = json!(password);
        self.eval(&format!(
            "$('#name').value = {name}; $('#password').value = {password}; $('#login button').click()"
        ));
    }

    #[track_caller]
    pub(super) fn log_in(&mut self, login: &Profile) {
        self.submit(&login.name, &login.password.0);
        self.wait_for("$('#status').textContent", "Live");
    }

    /// Sets the size of the window, and `light` or `dark`.
    pub(super) fn emulate(&mut self, width: u32, height: u32, scheme: &str) {
        let screen = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600 });
        self.call("Emulation.setDeviceMetricsOverride", screen);
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        self.call(
            "Emulation.setEmulatedMedia",
            json!({ "features": features }),
        );
    }

    /// Saves what the window shows as `target/tmp/<name>.png`.
    pub(super) fn screenshot(&mut self, name: &str) {
        let shot = self.call("Page.captureScreenshot", json!({}));
        let png = data_encoding::BASE64
            .decode(shot["data"].as_str().unwrap().as_bytes())
            .unwrap();
        std::fs::write(format!("{}/{name}.png", env!("CARGO_TARGET_TMPDIR")), png).unwrap();
    }
}

impl Drop for Browser {
    /// Killed outright, its child processes would go on writing to the directory while that is removed.
    fn drop(&mut self) {
        self.tab = Value::Null;
        _ = self.send("Browser.close", json!({}));
        _ = std::io::copy(&mut self.pipe, &mut std::io::sink());
    }
}
