//! What takes too long to show on a running agent: the journal's bounds, on a clock that the test owns.

use std::sync::Arc;

use roost_client::Message;
use roost_courier::PackedCommand;
use roost_proto::{Args, Blob, Name, Reply, Route, Status};
use roost_text::time::from_ms;
use rusqlite::Connection;

use super::{FORMAT, Step, rows};
use crate::{
    Config,
    intake::{arrival::Arrival, deadline::Clock},
    run::outcome::Outcome,
};

const DAY: i64 = 86_400_000;

fn journal() -> (Connection, Step) {
    let db = Connection::open_in_memory().unwrap();
    for sql in FORMAT.migrations.iter() {
        db.execute_batch(sql).unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "actions.work.run = ['true']").unwrap();
    let config = Arc::new(Config::load(Some(file.path())).unwrap());
    (
        db,
        Step::new(Name::known("pi1"), config, Clock::new().now()),
    )
}

fn arrival(id: &str) -> Arrival {
    let [agent, action, sender] = ["pi1", "work", "ana"].map(Name::known);
    let message = Message::new("", format!(r#"{{"id":"{id}"}}"#));
    Arrival::read(
        Route {
            agent,
            action,
            sender,
        },
        &message,
        Default::default(),
        false,
    )
}

/// Takes a command in at an age of the journal, and gives its place if that has started it.
fn run(db: &Connection, idle: &Step, id: &str, age: i64, output: usize) -> Option<rows::Seq> {
    let seq = Step {
        arrivals: vec![arrival(id)],
        ..idle.clone()
    }
    .run(db, "", age)
    .unwrap()
    .starts
    .pop()?
    .seq;
    let reply = Reply {
        stdout: Blob(vec![0; output]),
        ..Reply::new(Status::Ok)
    };
    Step {
        results: vec![(seq, Outcome::Ended(reply))],
        ..idle.clone()
    }
    .run(db, "", age)
    .unwrap();
    Some(seq)
}

fn deliver_replies(db: &Connection) {
    db.execute("DELETE FROM outbox", []).unwrap();
}

#[test]
fn an_id_is_kept_for_31_days_of_running_and_until_its_reply_is_delivered() {
    let (db, idle) = journal();
    run(&db, &idle, "delivered", 0, 0).unwrap();
    deliver_replies(&db);
    run(&db, &idle, "owed", 0, 0).unwrap();
    let is_known = |id| is_known(&db, id);
    run(&db, &idle, "a", 31 * DAY, 0).unwrap();
    assert!(is_known("delivered"));
    run(&db, &idle, "b", 32 * DAY, 0).unwrap();
    assert!(!is_known("delivered") && is_known("owed"));
}

#[test]
fn old_outputs_make_room_and_their_ids_and_statuses_stay() {
    let (db, idle) = journal();
    let finish =
        |n: u32| run(&db, &idle, &n.to_string(), 0, 1 << 20).inspect(|_| deliver_replies(&db));
    let seqs: Vec<_> = (0..40).filter_map(finish).collect();
    let [oldest, newest] = [seqs[0], seqs[39]].map(|seq| rows::reply(&db, seq).unwrap());
    assert_eq!(
        (oldest.status, oldest.truncated, oldest.stdout.0.len()),
        (Status::Ok, true, 0)
    );
    assert_eq!((newest.truncated, newest.stdout.0.len()), (false, 1 << 20));
    assert!(roost_store::db::used_bytes(&db).unwrap() < 34 << 20);
    assert_eq!(finish(0), None);
}

#[test]
fn the_time_that_a_command_waits_for_a_failing_journal_counts_against_its_deadline() {
    let (db, mut later) = journal();
    later.now.own.uptime += 2 * DAY;
    assert_eq!(run(&db, &later, "late", 0, 0), None);
    assert_eq!(rows::reply(&db, 1).unwrap().status, Status::Expired);
}

#[test]
fn a_drive_older_than_the_memory_of_ids_runs_nothing_even_with_the_clock_at_1970() {
    let (db, mut idle) = journal();
    idle.now.own.wall = 0;
    let mut plug_in = |age: i64| {
        let [sender, action] = ["ana", "work"].map(Name::known);
        let id = "old".parse().unwrap();
        let args = Args::default();
        let packed = from_ms(20_000 * DAY);
        let deadline = from_ms(20_030 * DAY);
        let command = PackedCommand {
            sender,
            action,
            id,
            args,
            deadline,
            packed,
            cancelled: false,
            sent: None,
            incarnation: None,
        };
        db.execute(
            "INSERT INTO inbox (command) VALUES (?1)",
            [roost_store::db::cbor(&command)],
        )
        .unwrap();
        let started: Vec<_> = idle
            .run(&db, "", age)
            .unwrap()
            .starts
            .iter()
            .map(|start| start.seq)
            .collect();
        idle.results = started
            .iter()
            .map(|&seq| (seq, Outcome::Ended(Reply::new(Status::Ok))))
            .collect();
        started.len()
    };
    assert_eq!([0, 1, 40 * DAY, 41 * DAY].map(&mut plug_in), [1, 0, 0, 0]);
    assert_eq!(rows::reply(&db, 1).unwrap().status, Status::Interrupted);
}

/// Gives `ana` so many more MiB of finished commands, or of open ones that wait in another lane.
fn add_ballast(db: &Connection, mib: usize, is_open: bool) {
    let column = if is_open { "pending" } else { "reply" };
    let sql = format!(
        "INSERT INTO command (sender, id, action, digest, state, parallel, {column})
         VALUES ('ana', 'ballast', 'work', '', 2, 0, zeroblob({mib} << 20))"
    );
    db.execute_batch(&sql).unwrap();
}

fn is_known(db: &Connection, id: &str) -> bool {
    rows::known(db, &Name::known("ana"), None, &id.parse().unwrap())
        .unwrap()
        .is_some()
}

#[test]
fn a_command_refused_for_a_backlog_stays_refused_when_that_has_drained() {
    let (db, idle) = journal();
    add_ballast(&db, 100, true);
    assert_eq!(run(&db, &idle, "victim", 0, 0), None);
    db.execute_batch("DELETE FROM command WHERE id = 'ballast'")
        .unwrap();
    assert_eq!(run(&db, &idle, "victim", 0, 0), None);
    assert!(run(&db, &idle, "another", 0, 0).is_some());
}

#[test]
fn refused_ids_are_kept_until_their_sender_is_far_over_its_share_and_a_couriers_always() {
    let (db, idle) = journal();
    add_ballast(&db, 85, false);
    assert_eq!(run(&db, &idle, "over", 0, 0), None);
    add_ballast(&db, 10, false);
    assert_eq!(run(&db, &idle, "far over", 0, 0), None);
    let now = from_ms(idle.now.own.wall);
    let carried = PackedCommand {
        sender: Name::known("ana"),
        action: Name::known("ping"),
        id: "carried".parse().unwrap(),
        args: Args::default(),
        deadline: from_ms(idle.now.own.wall + DAY),
        packed: now,
        cancelled: false,
        sent: None,
        incarnation: None,
    };
    db.execute(
        "INSERT INTO inbox (command) VALUES (?1)",
        [roost_store::db::cbor(&carried)],
    )
    .unwrap();
    idle.run(&db, "", 0).unwrap();
    assert_eq!(
        ["over", "far over", "carried"].map(|id| is_known(&db, id)),
        [true, false, true]
    );
}
