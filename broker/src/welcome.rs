//! What the broker says when it has started.

use std::{io::Write, net::SocketAddr};

use roost_broker::{Addresses, Config};
use roost_host::files;

pub(crate) fn print(config: &Config, Addresses { plain, tls, web }: Addresses, first_start: bool) {
    let or_off =
        |address: Option<SocketAddr>| address.map_or("off".into(), |address| address.to_string());
    tracing::info!(
        "listening: mqtt={plain} tls={} web={}",
        or_off(tls),
        or_off(web)
    );
    if !first_start {
        return;
    }
    let data = config.data.display();
    let rules = config.rules_path();
    let port = plain.port();
    let ctl = if config.data == Config::default().data {
        "ctl".into()
    } else if config.data == files::system_data_dir("roost") {
        // A service with a user of its own: nobody else can read its profile.
        "sudo ctl".into()
    } else {
        format!("ctl --profile {data}/admin.toml")
    };
    let mut text = format!(
        "\nRoost is running, with its data in {data}. Next:\n\n  \
         Add a box:           {ctl} enroll pi1\n  \
         Send it a command:   {ctl} send pi1 ping\n  \
         Add Home Assistant:  {ctl} user add homeassistant --role homeassistant\n  \
         Who may do what:     {}\n",
        rules.display()
    );
    if let Some(web) = web {
        text += &format!(
            "  Status page:         http://{web}/ (log in as admin; the password is in admin.toml)\n"
        );
    }
    if plain.ip().is_loopback() {
        text += &format!(
            "\nOnly this machine can connect without TLS. To let in LAN devices that have none, start with\n\
             --listen '[::]:{port}', or set `listen` in the config. They still need a login, which then travels in clear.\n"
        );
    }
    _ = writeln!(std::io::stdout(), "{text}");
}
