//! The status page in a real browser.

use roost_rig::{
    Lab, Proxy, Signal,
    mqtt::{Mqtt, message},
};
use serde_json::json;

use super::{GARAGE, Sensor, browser::Browser};

const TILES: &str =
    "$$('#tiles li').map(tile => tile.dataset.key + ' ' + tile.dataset.state).join(', ')";
const SECTIONS: &str =
    "$$('h2').filter(it => it.checkVisibility()).map(it => it.textContent).join(', ')";
const JOBS: &str = "$$('#jobs summary').map(it => it.children[0].textContent + ' ' + it.children[1].textContent).join(', ')";
/// The tiles that look green.
const LIT: &str = r"$$('#tiles li').filter(tile => {
    const [red, green] = getComputedStyle(tile).backgroundColor.match(/\d+/g);
    return green - red > 10;
}).map(tile => tile.dataset.key).join(', ')";
const BACKGROUND: &str = "getComputedStyle(document.body).backgroundColor";

#[test]
#[ignore = "needs chromium"]
fn a_tile_lights_with_a_heartbeat_and_goes_dark_with_its_box() {
    let lab = Lab::start();
    let mut browser = Browser::open(lab.web);
    browser.log_in(&lab.admin());
    let mut porch = Sensor::add(&lab, "porch");
    browser.wait_for(TILES, "porch never");
    porch.beat(json!({ "load1": 0.0 }));
    porch.beat(json!({ "load1": 2.0, "temp_c": 48.2 }));
    browser.wait_for(
        "$('#tiles .measures').textContent",
        "load\u{a0}2.00 · 48\u{a0}°C",
    );
    assert_eq!(
        browser.eval("$('#tiles polyline').getAttribute('points')"),
        "0,20 59,0"
    );
    browser.wait_for(LIT, "porch");
    porch.beat(json!({ "interval_s": 0.1 }));
    browser.wait_for(TILES, "porch down");
    assert_eq!(browser.eval(LIT), "");

    let mut garage = lab.agent("garage", GARAGE);
    browser.wait_for(TILES, "garage up, porch down");
    garage.kill();
    browser.wait_for(TILES, "garage down, porch down");
    lab.ctl("send garage dim level=7 --detach").ok();
    browser.wait_for("$('#tiles .queued').textContent", "1 queued");
    browser.wait_for(JOBS, "queued garage: dim level=7");
    browser.eval("$('#jobs summary').click()");
    garage.start();
    browser.wait_for("$('#jobs details[open] .stdout').textContent", "7\n");
    browser.wait_for("$('#counts').textContent", "1 of 2 up");
}

#[test]
#[ignore = "needs chromium"]
fn all_tiles_go_dark_when_the_stream_stalls_or_the_broker_dies_and_only_new_heartbeats_light_them()
{
    let mut lab = Lab::start();
    let _garage = lab.agent("garage", GARAGE);
    let mut porch = Sensor::add(&lab, "porch");
    let proxy = Proxy::to(lab.web);
    porch.beat(json!({}));
    let mut browser = Browser::open(proxy.address);
    browser.log_in(&lab.login("wall", "dashboard"));
    browser.wait_for(TILES, "garage up, porch up");
    browser.wait_for(LIT, "garage, porch");

    proxy.judge(|to_server, _| (!to_server).then_some((0, true)));
    browser.wait_for(TILES, "garage unknown, porch unknown");
    assert_eq!(browser.eval(LIT), "");
    proxy.judge(|_, _| None);
    browser.wait_for(TILES, "garage up, porch up");

    lab.broker.end(Signal::KILL);
    browser.wait_for(TILES, "garage unknown, porch unknown");
    assert!(
        browser
            .eval("$('#status').textContent")
            .as_str()
            .unwrap()
            .starts_with("No connection")
    );
    lab.start_broker();
    browser.wait_for("$('[data-key=garage]').dataset.state", "up");
    assert_ne!(browser.eval("$('[data-key=porch]').dataset.state"), "up");
}

#[test]
#[ignore = "needs chromium"]
fn text_from_boxes_stays_text_and_fits_a_phone() {
    let markup = format!(
        "<img src=x onerror=document.title=1></pre><script>{}</script>",
        "w".repeat(90)
    );
    let lab = Lab::start();
    let say = "[actions.say]\nrun = ['sh', '-c', 'echo $0; echo $0 >&2', '{text}']\nargs.text = { pattern = '.+' }";
    let _pi1 = lab.agent("pi1", say);
    let mut porch = Sensor::add(&lab, "porch");
    porch.beat(json!({ "problem": markup, "load1": 1e300, "temp_c": markup }));
    porch.client.publish(message(&markup, ""));
    lab.ctl(&format!("send pi1 say 'text={markup}'")).ok();

    let mut browser = Browser::open(lab.web);
    browser.emulate(360, 740, "light");
    browser.log_in(&lab.admin());
    for place in [
        "[data-key=porch] .warning",
        "#jobs span",
        "#jobs .stdout",
        "#jobs .stderr",
        "#denials span",
    ] {
        browser.wait_for(
            &format!("$('{place}').textContent.includes({})", json!(markup)),
            true,
        );
    }
    browser.eval("$$('details').forEach(it => it.open = true)");
    let state = "[$$('body img, body script').length, document.title, document.documentElement.scrollWidth]";
    assert_eq!(browser.eval(state), json!([0, "Roost", 360]));
}

#[test]
#[ignore = "needs chromium"]
fn a_login_that_is_over_its_share_is_named_first_until_it_is_removed() {
    let lab = Lab::with(roost_rig::Setup {
        roles: "",
        config: "limits.sessions_per_login = 1",
    });
    let plug = lab.login("plug", "device");
    let mut browser = Browser::open(lab.web);
    browser.log_in(&lab.admin());
    browser.wait_for(SECTIONS, "Boxes, Recent jobs, Recent denials");
    for client in ["one", "two"] {
        Mqtt::try_connect(&plug, roost_rig::mqtt::resume(client), None);
    }
    browser.wait_for(
        SECTIONS,
        "Logins over their share, Boxes, Recent jobs, Recent denials",
    );
    assert_eq!(
        browser.eval("$('#excesses span').textContent"),
        "plug: sessions"
    );
    lab.ctl("user remove plug").ok();
    browser.wait_for(SECTIONS, "Boxes, Recent jobs, Recent denials");
}

#[test]
#[ignore = "needs chromium"]
fn the_form_takes_a_broker_login_and_each_role_sees_only_its_own() {
    let lab = Lab::start();
    let _garage = lab.agent("garage", GARAGE);
    let ana = lab.login("ana", "operator");
    lab.ctl("send garage wipe --wait 60s").ok();
    lab.ctl_as(&ana, "send garage ping --wait 60s").ok();
    let mut browser = Browser::open(lab.web);
    browser.submit("ana", "wröng");
    browser.wait_for(
        "$('#status').textContent",
        "The name or the password is wrong.",
    );

    for (login, sections, tiles, jobs) in [
        (
            lab.admin(),
            "Boxes, Recent jobs, Recent denials",
            1,
            "ok garage: ping, ok garage: wipe",
        ),
        (ana.clone(), "Boxes, Recent jobs", 1, "ok garage: ping"),
        (lab.login("wall", "dashboard"), "Boxes", 1, ""),
        (lab.login("plug", "device"), "Boxes", 0, ""),
    ] {
        browser.log_in(&login);
        browser.wait_for(JOBS, jobs);
        assert_eq!(
            browser.eval(&format!("[{SECTIONS}, $$('#tiles li').length]")),
            json!([sections, tiles])
        );
        browser.eval("$('#logout').click()");
        assert_eq!(
            browser.eval("$$('#tiles li, #jobs details').length + sessionStorage.length"),
            0
        );
    }

    browser.log_in(&ana);
    browser.eval("window.old = true; location.reload()");
    browser.wait_for("!window.old && $('#status').textContent", "Live");
    lab.ctl("user remove ana").ok();
    browser.wait_for("$('#login').checkVisibility() && $$('#tiles li').length", 0);
}

/// It also takes the README's picture.
#[test]
#[ignore = "needs chromium"]
fn the_page_follows_the_colour_scheme_and_finds_boxes_by_name_and_state() {
    let lab = Lab::start();
    let _garage = lab.agent("garage", GARAGE);
    let mut shed = lab.agent("shed", GARAGE);
    for (n, name) in ["attic", "boiler", "greenhouse", "kitchen", "porch"]
        .into_iter()
        .enumerate()
    {
        let mut sensor = Sensor::add(&lab, name);
        let n = n as f64;
        for beat in (0..40).map(f64::from) {
            let load =
                0.1 + 0.15 * n * (beat / (2.0 + n)).sin().powi(2) + 0.08 * (beat * (n + 2.0)).sin();
            let temp = 41.0 + 3.0 * n;
            let mem = 58.0 - 7.0 * n;
            sensor.beat(json!({ "load1": load, "temp_c": temp, "mem_used_pct": mem, "disk_used_pct": 9.0 + mem / 3.0 }));
        }
    }
    lab.login("van", "agent");
    shed.stop();
    lab.ctl("send garage dim level=low --wait 60s").exits(3);
    lab.ctl("send garage ping --id morning --wait 60s").ok();
    lab.ctl("send shed open --detach").ok();
    Mqtt::connect(&lab.login("ha", "homeassistant"))
        .publish(message("roost/cmd/garage/wipe/ha", ""));

    let mut browser = Browser::open(lab.web);
    browser.emulate(1000, 640, "light");
    browser.wait_for("$('#login').checkVisibility()", true);
    browser.screenshot("status-page-login");
    browser.log_in(&lab.admin());
    browser.wait_for("$('#counts').textContent", "6 of 8 up · 1 queued");
    browser.eval("$$('#jobs [data-status=ok], #denials details').forEach(it => it.open = true)");
    browser.screenshot("status-page");
    let light = browser.eval(BACKGROUND);
    browser.emulate(360, 900, "dark");
    browser.screenshot("status-page-phone");
    assert_ne!(browser.eval(BACKGROUND), light);

    for (name, state, found) in [
        ("G", "up", "garage up, greenhouse up"),
        ("", "down", "shed down"),
    ] {
        let typed = format!("$('#search').value = '{name}'; $('#state').value = '{state}'");
        browser.eval(&format!(
            "{typed}; $('#search').dispatchEvent(new Event('input', {{ bubbles: true }}))"
        ));
        browser.wait_for(TILES, found);
    }
}
