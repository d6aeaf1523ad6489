//! One sender takes all that it can of the history, and of a box.

use roost_rig::eventually;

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
        let is_small = || house.lab.store_bytes("fleet.db") < 20_000_000 + 400 * jobs;
        eventually("the history has shrunk", || is_small().then_some(()));
        assert_eq!(
            house.lab.ctl_as(&house.ana, "job before").ok().stdout,
            "hi\n"
        );
    }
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
