//! One box and one token, with things going wrong on the way.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use roost_proto::{Pin, Token};
use roost_rig::{Lab, Proxy, Setup, Signal, eventually, loopback, run};

use super::{
    assert_answers, blank, boxes, enroll, join_command, joined, refused, saved_login, via,
};

#[test]
fn the_printed_line_joins_a_box_which_from_then_on_starts_with_no_arguments() {
    let lab = Lab::start();
    let line = lab.ctl("enroll pi1 --tag garage").ok().stdout;
    let (program, arguments) = line
        .trim_end()
        .trim_start_matches("sudo ")
        .split_once(' ')
        .unwrap();
    assert_eq!((program, line.lines().count()), ("roost-agent", 1));
    let mut pi1 = blank(&lab, "pi1");
    pi1.spawn(lab.command(program, &format!("--data pi1 {arguments}")))
        .wait_for("up as `pi1`");
    assert_answers(&lab, "@garage");
    pi1.stop();
    pi1.start();
    assert_answers(&lab, "pi1");
}

#[test]
fn a_boxs_secret_is_its_own_and_is_found_nowhere_on_the_broker() {
    let lab = Lab::start();
    let token = enroll(&lab, "pi1");
    let mut pi1 = joined(&lab, "pi1", &token);
    let password = saved_login(&pi1).password;
    assert_ne!(password, token.secret);
    for file in ["login.toml", "login.join", "courier.key"] {
        assert_eq!(
            fs::metadata(pi1.dir.join(file))
                .unwrap()
                .permissions()
                .mode()
                & 0o777,
            0o600,
            "{file}"
        );
    }
    let stored = fs::read_dir(lab.path("broker"))
        .unwrap()
        .filter_map(|file| fs::read(file.unwrap().path()).ok());
    let all = String::from_utf8_lossy(&stored.flatten().collect::<Vec<_>>()).into_owned()
        + &lab.broker.log()
        + &pi1.process().log();
    assert!(all.contains(&*password.hash().to_string()));
    assert!(!all.contains(&password.0) && !all.contains(&token.secret.0));
}

#[test]
fn a_broker_with_another_ca_is_sent_no_login() {
    let lab = Lab::start();
    let token = enroll(&lab, "pi1");
    let proxy = Proxy::to(lab.tls);
    // A CONNECT with the token's name and secret is a TLS record of over 80 bytes; an alert is one of 24.
    let sent_data = Arc::new(AtomicBool::new(false));
    let seen = sent_data.clone();
    proxy.judge(move |to_server, piece| {
        seen.fetch_or(
            to_server && piece[0] != 0x16 && piece.len() > 80,
            Ordering::Relaxed,
        );
        None
    });
    let token = via(proxy.address, &token);
    refused(
        &lab,
        "pi1",
        &Token {
            pin: Pin::of(b"another CA"),
            ..token.clone()
        },
    )
    .says("its CA is not the one in the pin")
    .says("not the broker that made the token");
    assert!(!sent_data.load(Ordering::Relaxed));
    assert!(!lab.path("pi1/login.join").exists());

    joined(&lab, "pi1", &token);
    assert!(sent_data.load(Ordering::Relaxed));
}

/// Loses, once, what the broker sends after the request to join: the only encrypted piece of over 200 bytes.
fn lose_the_answer(proxy: &Proxy, stall: bool) {
    let mut asked = false;
    let mut lost = false;
    proxy.judge(move |to_server, piece| {
        asked |= to_server && piece[0] == 0x17 && piece.len() > 200;
        (!to_server && asked && !std::mem::replace(&mut lost, true)).then_some((0, stall))
    });
}

#[test]
fn a_join_whose_connection_breaks_before_the_answer_asks_again_and_gives_one_box() {
    let lab = Lab::start();
    let proxy = Proxy::to(lab.tls);
    lose_the_answer(&proxy, false);
    let _pi = joined(
        &lab,
        "pi",
        &via(proxy.address, &enroll(&lab, "pi --reusable")),
    );
    lab.broker.wait_for_nth("`pi` has joined", 2);
    assert_eq!(boxes(&lab), ["pi"]);
}

#[test]
fn a_join_is_repeated_after_both_sides_lose_power_before_the_answer_arrives() {
    let mut lab = Lab::start();
    let proxy = Proxy::to(lab.tls);
    let mut pi1 = blank(&lab, "pi1");
    let token = via(proxy.address, &enroll(&lab, "pi1"));
    lose_the_answer(&proxy, true);
    pi1.spawn(join_command(&pi1, &token));
    lab.broker.wait_for("`pi1` has joined");
    pi1.kill();
    lab.restart_broker(Signal::KILL);
    assert!(!pi1.dir.join("login.toml").exists());
    pi1.spawn(join_command(&pi1, &token))
        .wait_for("up as `pi1`");
    assert_answers(&lab, "pi1");
}

#[test]
fn a_box_that_is_killed_at_each_step_of_its_join_still_gets_one_name() {
    let lab = Lab::start();
    let proxy = Proxy::to(lab.tls);
    let mut pi = blank(&lab, "pi");
    let token = via(proxy.address, &enroll(&lab, "pi --reusable"));
    // The handshake, CONNACK, SUBACK, PUBACK and the answer.
    for nth in 1..=5 {
        let reached = Arc::new(AtomicBool::new(false));
        let mut count = 0;
        let tell = reached.clone();
        proxy.judge(move |to_server, _| {
            count += usize::from(!to_server);
            (!to_server && count == nth).then(|| (0, !tell.swap(true, Ordering::Relaxed)))
        });
        pi.spawn(join_command(&pi, &token));
        eventually("it is at that step", || {
            reached.load(Ordering::Relaxed).then_some(())
        });
        pi.kill();
    }
    pi.spawn(join_command(&pi, &token)).wait_for("up as `pi`");
    assert_eq!(boxes(&lab), ["pi"]);
}

#[test]
fn a_reusable_token_gives_a_box_that_never_saved_the_answer_the_same_name_again() {
    let lab = Lab::start();
    let token = enroll(&lab, "pi --reusable");
    let mut agent = joined(&lab, "pi", &token);
    let first = saved_login(&agent);
    agent.kill();
    fs::remove_file(agent.dir.join("login.toml")).unwrap();
    agent
        .spawn(join_command(&agent, &token))
        .wait_for("up as `pi`");
    assert_eq!(
        (saved_login(&agent), boxes(&lab)),
        (first, vec!["pi".into()])
    );
}

#[test]
fn the_same_line_works_again_after_its_token_is_gone_but_never_undoes_a_later_join() {
    let lab = Lab::start();
    let old = enroll(&lab, "old");
    let mut agent = joined(&lab, "box", &old);
    agent.stop();
    lab.ctl(&format!("token revoke {}", old.login)).ok();
    agent
        .spawn(join_command(&agent, &old))
        .wait_for("up as `old`");
    agent.stop();
    joined(&lab, "box", &enroll(&lab, "new")).stop();
    run(&mut join_command(&agent, &old))
        .exits(1)
        .says("has joined as `new` with a later token");
    assert_eq!(&*saved_login(&agent).name, "new");
}

#[test]
fn a_damaged_token_and_a_missing_broker_say_so_without_showing_the_secret() {
    let mut lab = Lab::start();
    let token = enroll(&lab, "pi1");
    let word = token.encode();
    let cut = run(blank(&lab, "pi1")
        .command()
        .args(["--join", &word[..word.len() - 9]]))
    .exits(1);
    assert!(
        !cut.says("damaged")
            .says("hint:")
            .stderr
            .contains(&word[..40])
    );
    run(&mut blank(&lab, "pi1").command())
        .exits(1)
        .says("has not joined")
        .says("ctl enroll");
    lab.broker.end(Signal::TERM).ok();
    refused(&lab, "pi1", &token)
        .says(&lab.tls.to_string())
        .says("advertise");
}

#[test]
fn a_box_follows_the_broker_to_another_advertised_address_by_itself() {
    let first = loopback();
    let second = loopback();
    let mut lab = Lab::with(Setup {
        config: &format!("advertise = ['{first}', '{second}']"),
        ..Setup::default()
    });
    let token = enroll(&lab, "pi1");
    lab.tls.set_ip(first.into());
    lab.restart_broker(Signal::TERM);
    let _pi1 = joined(&lab, "pi1", &token);
    lab.tls.set_ip(second.into());
    lab.restart_broker(Signal::TERM);
    assert_answers(&lab, "pi1");
}

#[test]
fn a_broker_at_an_unforeseen_address_needs_only_that_address_in_the_running_boxs_login() {
    let mut lab = Lab::start();
    let mut pi1 = joined(&lab, "pi1", &enroll(&lab, "pi1"));
    let old = lab.tls;
    lab.tls = (loopback(), 0).into();
    lab.restart_broker(Signal::TERM);
    let new = lab
        .broker
        .wait_for("listening:")
        .split(' ')
        .find_map(|word| word.strip_prefix("tls="))
        .unwrap()
        .to_owned();
    let login = pi1.lines("login.toml").join("\n");

    lab.write(
        "pi1/login.toml",
        login.replace(&old.to_string(), "new place"),
    );
    pi1.process().wait_for("the old login stays in force");
    lab.write("pi1/login.toml", login.replace(&old.to_string(), &new));
    assert_answers(&lab, "pi1");
}
