//! One sender takes all that it can of the history, and of a box.

use roost_rig::{Signal, eventually};

use super::*;

#[test]
fn large_commands_prune_only_their_own_senders_jobs_whether_they_are_taken_or_refused() {
    for (role, bytes) in [
        ("operator", 125_000),
        ("operator", 3_000),
        ("device", 125_000),
    ] {
        let house = House::with("[history]\nmax_bytes = 4_000_000");
        let flood = house.flood(role, Kind::Commands { bytes });
        house.assert_named("history");
        house.assert_unharmed();
        drop(flood);
        let store = rusqlite::Connection::open(house.lab.path("broker/fleet.db")).unwrap();
        let jobs: u64 = store
            .query_row("SELECT count(*) FROM job", [], |row| row.get(0))
            .unwrap();
        // Beside the limit: the log, the free space that a store keeps, and what is left of each pruned job.
        let is_small = || house.lab.store_bytes("fleet.db") < 4_000_000 + (14 << 20) + 600 * jobs;
        eventually("the history has shrunk", || is_small().then_some(()));
        assert_eq!(
            house.lab.ctl_as(&house.ana, "job before").ok().stdout,
            "hi\n"
        );
    }
}

#[test]
fn what_is_left_of_a_floods_pruned_jobs_costs_no_other_sender_a_job_and_has_a_bound_too() {
    let mut house = House::with("[history]\nmax_bytes = 4_000_000");
    house.lab.login("flood", "operator");
    house.lab.broker.end(Signal::TERM);
    let store = rusqlite::Connection::open(house.lab.path("broker/fleet.db")).unwrap();
    let fill = "WITH RECURSIVE count(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM count LIMIT 80000)
                INSERT INTO job (id, sender, agent, action, digest, sent, deadline, status, finished, from_agent, copies, caller, args, outcome)
                SELECT printf('%064d', n), 'flood', agent, printf('%063d', 0), digest, sent, deadline, status, finished, 1, copies, caller, args, outcome
                FROM count, (SELECT * FROM job WHERE id = 'before')";
    assert_eq!(store.execute(fill, []), Ok(80_000));
    house.lab.start_broker();
    // From 66 MB. Its log may keep 8 MiB.
    eventually("the history has shrunk", || {
        (house.lab.store_bytes("fleet.db") < 36_000_000 + (8 << 20)).then_some(())
    });
    house.assert_named("history");
    house.lab.wait_until(BOX, "up");
    house.assert_unharmed();
    assert!(!house.lab.broker.log().contains("login ana is over"));
}

#[test]
fn cancelling_in_a_loop_asks_a_box_once_and_leaves_nothing_in_its_journal() {
    let mut house = House::with("");
    house.pi1.process().signal(Signal::STOP);
    house
        .lab
        .ctl_as(&house.ana, "send pi1 hello --id doomed --detach")
        .ok();
    let mut script = Mqtt::connect(&house.ana);
    let mut answers = Mqtt::connect(&house.ana);
    answers.subscribe("roost/reply/ana/fleet");
    for _ in 0..20 {
        script.publish(message("roost/fleet/cancel/ana", r#"{"id":"doomed"}"#));
        assert_eq!(answers.take().payload, r#"{"ok":"doomed"}"#);
    }
    assert_eq!(
        house.lab.ctl("--json clients pi1").ok().json()[0]["clients"][0]["queued"],
        2
    );
    house.pi1.process().signal(Signal::CONT);
    let journal = rusqlite::Connection::open(house.pi1.dir.join("journal.db")).unwrap();
    eventually("the box has forgotten the question", || {
        house.lab.ctl("send pi1 hello").ok();
        let own = journal.query_row(
            "SELECT count(*) FROM command WHERE sender = 'fleet'",
            [],
            |row| row.get(0),
        );
        (own == Ok(0)).then_some(())
    });
}

/// As if the flood had been going for an hour.
fn fill_journal(house: &mut House, commands: usize) -> rusqlite::Connection {
    house.pi1.stop();
    let journal = rusqlite::Connection::open(house.pi1.dir.join("journal.db")).unwrap();
    let fill = "WITH RECURSIVE count(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM count LIMIT ?1)
                INSERT INTO command (sender, id, action, digest, state, parallel, finished_at, reply)
                SELECT 'flood', printf('old%061d', n), action, digest, 2, 0, finished_at, reply
                FROM count, (SELECT * FROM command WHERE id = 'before')";
    assert_eq!(journal.execute(fill, [commands]), Ok(commands));
    house.pi1.start();
    journal
}

#[test]
fn pings_with_long_ids_do_not_fill_a_boxs_journal() {
    let mut house = House::with("");
    let journal = fill_journal(&mut house, 150_000);
    let flood = house.flood("operator", Kind::Commands { bytes: 0 });
    flood.wait_until_sent(5_000);
    house
        .lab
        .ctl(&format!("job {:064}", 3_000))
        .ok()
        .says("pong");
    house.assert_unharmed();
    drop(flood);
    eventually("the box has forgotten the pings", || {
        house.lab.ctl("send pi1 hello").ok();
        let pings = journal.query_row(
            "SELECT count(*) FROM command WHERE action = 'ping'",
            [],
            |row| row.get(0),
        );
        (pings == Ok(0)).then_some(())
    });
}

#[test]
fn a_sender_that_has_filled_its_share_of_a_journal_is_refused_by_name_and_the_others_are_not() {
    let mut house = House::with("");
    fill_journal(&mut house, 300_000);
    let flood = house.lab.login("flood", "operator");
    let refused = house.lab.ctl_as(&flood, "send pi1 hello").exits(3);
    refused.says("login `flood` is over its share of this box's journal");
    house.assert_named("journal");
    house.lab.ctl_as(&flood, "send pi1 ping").ok();
    house.assert_unharmed();
}

#[test]
fn a_sender_that_fills_the_queues_of_absent_boxes_leaves_room_in_each_and_in_the_store() {
    let house = House::with("queue_bytes = 4_000_000\nstore_bytes = 20_000_000");
    let flood = house.lab.login("flood", "operator");
    let mut script = Mqtt::connect(&flood);
    let reasons: Vec<_> = (0..6)
        .map(|away| {
            house.lab.login(&format!("away{away}"), "agent");
            let topic = format!("roost/cmd/away{away}/ping/flood");
            let command = |n| {
                message(
                    &topic,
                    format!(r#"{{"id":"{n}","args":{{"a":"{:30000}"}}}}"#, ""),
                )
            };
            let mut answers = (0..200).map(|n| script.publish(command(n)));
            let refusal = answers.find(|ack| ack.reason != PubAckReason::Success);
            refusal.unwrap().properties.unwrap().reason_string.unwrap()
        })
        .collect();
    assert_eq!(reasons[0], "the queue of `away0` is full");
    assert!(
        reasons[5].starts_with("login `flood` has used its share of store_bytes"),
        "{reasons:?}"
    );
    let large = format!("send 'away*' ping a={} --detach", "x".repeat(50_000));
    house.lab.ctl_as(&house.ana, &large).ok();
    house.lab.ctl_as(&flood, "send pi1 ping").ok();
    house.assert_unharmed();
}
