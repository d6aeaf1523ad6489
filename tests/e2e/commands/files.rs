//! `ctl put`, `ctl get` and `ctl send --stdin`.

use std::{
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use roost_proto::{CommandId, Content, Encoding, content::Step, live::Answer, verbs::Files};
use roost_rig::{Process, Setup, Signal, run};
use serde_json::json;

use super::*;

const FILES: &str = "[files]\nread = ['$DIR/pub/**']\nwrite = ['$DIR/pub/**']\n";

/// Gives the directory that it shares.
fn share(agent: &Agent) -> PathBuf {
    let dir = agent.dir.join("pub");
    fs::create_dir_all(&dir).unwrap();
    dir
}

fn files_below(dir: &Path) -> Vec<(PathBuf, u64)> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    let found = entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)));
    found
        .flat_map(|(path, it)| {
            if it.is_dir() {
                files_below(&path)
            } else {
                vec![(path, it.len())]
            }
        })
        .collect()
}

fn bytes_below(dir: &Path) -> u64 {
    files_below(dir).iter().map(|(_, bytes)| bytes).sum()
}

#[track_caller]
fn wait_for_empty_spool(lab: &Lab) {
    eventually("the spool is empty", || {
        files_below(&lab.path("broker/spool"))
            .is_empty()
            .then_some(())
    });
}

#[test]
fn a_file_goes_there_and_back_whole_keeps_its_permissions_and_is_not_sent_twice() {
    let lab = Lab::start();
    let config = "[files]\nread = ['$DIR/pub/*', '/proc/version']\nwrite = [{ path = '$DIR/pub/*.key', mode = '0400' }, '$DIR/pub/*']";
    let (pi1, boxes_link) = box_behind_proxy(&lab, "pi1", config);
    let own_link = Proxy::to(lab.plain);
    let admin = own_link.reroute(&lab.admin());
    let dir = share(&pi1);
    let there = dir.display();
    let mode = |path: PathBuf| path.metadata().unwrap().permissions().mode() & 0o777;
    let data = write_random(&lab, "data", 3_000_000);
    fs::set_permissions(lab.path("data"), fs::Permissions::from_mode(0o770)).unwrap();
    lab.wait_until("pi1", "up");
    lab.ctl(&format!("put pi1 data {there}/ --id first"))
        .ok()
        .says("2.9 MiB written");
    assert!(fs::read(dir.join("data")).unwrap() == data);
    assert_eq!(mode(dir.join("data")), 0o750);
    lab.ctl("jobs").ok().says("put (2.9 MiB)");
    wait_for_empty_spool(&lab);

    let before = boxes_link.carried(false);
    assert_eq!(
        lab.ctl_as(&admin, &format!("put pi1 data {there}/data"))
            .ok()
            .stdout,
        "unchanged\n"
    );
    assert!(own_link.carried(true) + boxes_link.carried(false) - before < 10_000);

    lab.write("empty", "");
    fs::set_permissions(dir.join("data"), fs::Permissions::from_mode(0o604)).unwrap();
    lab.ctl(&format!("get pi1 {there}/data back"))
        .ok()
        .says("2.9 MiB written to");
    assert!(fs::read(lab.path("back")).unwrap() == data);
    lab.ctl(&format!("put pi1 empty {there}/data")).ok();
    lab.ctl(&format!("put pi1 empty {there}/a.key")).ok();
    assert_eq!(
        [
            mode(dir.join("data")),
            mode(dir.join("a.key")),
            mode(lab.path("back"))
        ],
        [0o604, 0o400, 0o600]
    );
    lab.ctl(&format!("put pi1 data {there}/ --id first"))
        .ok()
        .says("nothing has run");
    assert_eq!((files_below(&dir).len(), bytes_below(&dir)), (2, 0));
    lab.ctl(&format!("get pi1 {there}/data back")).ok();
    assert_eq!(fs::read(lab.path("back")).unwrap(), b"");
    assert_eq!(
        lab.ctl("get pi1 /proc/version -").ok().stdout,
        fs::read_to_string("/proc/version").unwrap()
    );
    wait_for_empty_spool(&lab);
}

/// Lets so many more bytes cross a link, and then stalls it.
fn let_through(link: &Proxy, mut bytes: usize) {
    let (stalled, wait) = std::sync::mpsc::channel();
    link.judge(move |_, piece| {
        let is_large = piece.len() > 4_096;
        bytes = bytes.saturating_sub(piece.len());
        (is_large && bytes == 0).then(|| {
            _ = stalled.send(());
            (0, true)
        })
    });
    wait.recv_timeout(roost_rig::PATIENCE).unwrap();
}

#[test]
fn a_hundred_megabytes_cross_each_way_once_in_flat_memory_while_each_party_is_killed() {
    let mut lab = Lab::start();
    let (mut pi1, boxes_link) = box_behind_proxy(&lab, "pi1", FILES);
    let own_link = Proxy::to(lab.plain);
    let admin = own_link.reroute(&lab.admin());
    let data = write_random(&lab, "data", 100_000_000);
    let remote = share(&pi1).join("big");
    fs::write(&remote, "old").unwrap();
    let hold = |link: &Proxy| link.judge(|_, piece| (piece.len() > 4_096).then_some((0, true)));
    let free = |link: &Proxy| {
        link.judge(|_, _| None);
        link.cut();
    };
    let is_flat = |process: &Process| process.memory_kib("RssAnon") < 30_000;
    let put = format!("put pi1 data {} --id put --wait 300s", remote.display());
    let get = format!("get pi1 {} back --id get --wait 300s", remote.display());
    for (line, is_put) in [(put, true), (get, false)] {
        let start = |lab: &Lab| Process::spawn(&mut lab.ctl_command(&admin, &line));
        hold(&own_link);
        hold(&boxes_link);
        let mut ctl = start(&lab);
        for is_own_leg in [is_put, !is_put] {
            let link = if is_own_leg { &own_link } else { &boxes_link };
            let_through(link, 20_000_000);
            assert!(is_flat(&ctl) && is_flat(pi1.process()) && is_flat(&lab.broker));
            lab.restart_broker(Signal::KILL);
            link.cut();
            let_through(link, 20_000_000);
            if is_own_leg {
                ctl.end(Signal::KILL);
                ctl = start(&lab);
            } else {
                pi1.kill();
                pi1.start();
            }
            assert!(!is_put || fs::read(&remote).unwrap() == b"old");
            assert!(!lab.path("back").exists());
            free(link);
        }
        ctl.wait().ok();
    }
    assert!(fs::read(&remote).unwrap() == data && fs::read(lab.path("back")).unwrap() == data);
    for link in [&own_link, &boxes_link] {
        assert!(
            [true, false]
                .iter()
                .all(|&way| link.carried(way) < 105_000_000)
        );
    }
    assert_eq!(files_below(&share(&pi1)).len(), 1);
    assert_eq!(column(&lab.ctl("--json jobs").json(), "status"), "ok ok");
    wait_for_empty_spool(&lab);
}

#[test]
fn a_put_to_twenty_boxes_of_which_half_are_away_is_stored_once_and_cleared_at_the_end() {
    let mut lab = Lab::start();
    let data = write_random(&lab, "data", 2_000_000);
    // They share a machine, so each has its own directory behind one path.
    let config = "files.write = ['$DIR/copy']";
    let mut boxes: Vec<_> = (0..20)
        .map(|n| lab.agent(&format!("pi{n}"), config))
        .collect();
    boxes[10..]
        .iter_mut()
        .for_each(|agent| take_away(&lab, agent));
    let lines = lab
        .ctl("--json put * data /proc/self/cwd/copy --id all")
        .exits(4)
        .json();
    assert_eq!(lines.iter().filter(|it| it["status"] == "ok").count(), 10);
    lab.restart_broker(Signal::KILL);
    assert_eq!(bytes_below(&lab.path("broker/spool")), 2_000_000);
    assert!(lab.store_bytes("fleet.db") < 2_000_000);
    boxes[10..].iter_mut().for_each(Agent::start);
    lab.ctl("job all --wait").ok();
    assert!(
        boxes
            .iter()
            .all(|agent| fs::read(agent.dir.join("copy")).unwrap() == data)
    );
    wait_for_empty_spool(&lab);
}

#[test]
fn no_path_leads_out_of_the_list_or_to_anything_but_a_regular_file() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", FILES);
    let dir = share(&pi1);
    let secret = lab.write("pi1/private/secret", "secret");
    lab.write("pi1/pub/real", "real");
    lab.write("new", "new");
    for (link, target) in [
        ("file", "../private/secret"),
        ("dir", "../private"),
        ("dangling", "../private/new"),
        ("null", "/dev/null"),
        ("inside", "real"),
    ] {
        symlink(target, dir.join(link)).unwrap();
    }
    run(Command::new("mkfifo").arg(dir.join("fifo"))).ok();
    fs::create_dir(dir.join("sub")).unwrap();
    let unlisted = "does not list it";
    for (path, why) in [
        ("../private/secret", unlisted),
        ("../private/none", unlisted),
        ("../public", unlisted),
        ("sub/../../private/secret", unlisted),
        ("file", unlisted),
        ("dir/secret", unlisted),
        ("null", unlisted),
        ("dangling", "cannot"),
        ("fifo", "not a regular file"),
        ("sub", "not a regular file"),
        ("none/new", "No such file"),
    ] {
        let remote = dir.join(path);
        lab.ctl(&format!("put pi1 new {}", remote.display()))
            .exits(3)
            .says(why);
        lab.ctl(&format!("get pi1 {} got", remote.display()))
            .exits(3)
            .says(why);
    }
    lab.ctl("get pi1 pub/real got")
        .exits(2)
        .says("must start with /");
    lab.ctl(&format!("put pi1 - {}/", dir.display()))
        .exits(2)
        .says("has no name");
    assert!(!lab.path("got").exists());
    assert_eq!(files_below(&pi1.dir.join("private")), [(secret, 6)]);
    lab.ctl(&format!("put pi1 new {}/sub/../inside", dir.display()))
        .ok();
    assert!(dir.join("inside").is_symlink() && pi1.lines("pub/real") == ["new"]);
}

#[test]
fn a_link_that_is_swapped_in_while_a_file_arrives_leads_it_nowhere() {
    let lab = Lab::start();
    let (pi1, link) = box_behind_proxy(&lab, "pi1", FILES);
    let (dir, private) = (share(&pi1).join("sub"), pi1.dir.join("private"));
    fs::create_dir(&dir).unwrap();
    write_random(&lab, "data", 2_000_000);
    link.throttle(Some(2_000));
    lab.ctl(&format!(
        "put pi1 data {}/x --id raced --detach",
        dir.display()
    ))
    .ok();
    eventually("it arrives", || (bytes_below(&dir) > 0).then_some(()));
    fs::rename(&dir, &private).unwrap();
    symlink(&private, &dir).unwrap();
    link.throttle(None);
    lab.ctl("job raced --wait")
        .exits(1)
        .says("does not list it");
    assert!(!private.join("x").exists());
}

#[test]
fn the_agents_own_files_are_out_of_reach_whatever_is_listed() {
    let lab = Lab::start();
    own(&lab);
    let token = lab.ctl("enroll pi1 --managed").ok().stdout;
    let mut pi1 = Agent::new(
        lab.path("pi1"),
        None,
        "files = { read = ['/**'], write = ['/**'] }",
    );
    lab.write("pi1/roost-join.txt", token);
    lab.write("pi1/agent.d/more.toml", "");
    pi1.start();
    let own_files = files_below(&pi1.dir).into_iter().map(|(path, _)| path);
    let more =
        ["agent.d/new.toml", "roost-join.txt", "upgrade.json"].map(|name| pi1.dir.join(name));
    lab.write("new", "");
    for path in own_files.chain(more) {
        lab.ctl(&format!("put pi1 new {}", path.display()))
            .exits(3)
            .says("the agent's own");
        lab.ctl(&format!("get pi1 {} got", path.display())).exits(3);
    }
}

#[test]
fn a_box_fetches_only_what_is_addressed_to_it_and_a_login_collects_only_its_own() {
    let lab = Lab::start();
    let [away, nosy] = ["away", "nosy"].map(|name| lab.login(name, "agent"));
    lab.write("data", "the secret");
    lab.ctl("put away data /x --id 7 --detach").ok();
    let content: Content = job(&lab, "7")["args"]["@content"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    let id: CommandId = "7".parse().unwrap();
    let read = |job| Files {
        job,
        content,
        step: Step::Read {
            offset: 0,
            max_bytes: 100,
        },
    };
    let ask = |login: &Profile, topics: [String; 2], payload: Vec<u8>| {
        let mut client = Mqtt::connect(login);
        client.subscribe(&topics[1]);
        let properties = PublishProperties {
            content_type: Some("application/cbor".into()),
            user_properties: vec![("roost-live".into(), String::new())],
            ..Default::default()
        };
        client.publish(Publish {
            properties: Some(properties),
            ..message(&topics[0], payload)
        });
        has(&client.take().payload, "the secret")
    };
    let as_box = |login: &Profile| {
        let topics = [
            format!("roost/reply/fleet/{}", login.name),
            format!("roost/cmd/{}/info/fleet", login.name),
        ];
        let request = Answer::Files(read(Some(("admin".parse().unwrap(), id.clone()))));
        ask(login, topics, Encoding::Cbor.encode(&request))
    };
    assert!(as_box(&away) && !as_box(&nosy));
    let topics = ["roost/fleet/files/ana".into(), "roost/reply/ana/#".into()];
    assert!(!ask(
        &lab.login("ana", "operator"),
        topics,
        Encoding::Cbor.encode(&read(None))
    ));
    lab.ctl("cancel 7").ok();
    assert!(!as_box(&away));
    wait_for_empty_spool(&lab);
}

#[test]
fn a_file_that_is_too_large_for_the_limit_a_share_or_a_disk_is_refused_with_that_cause() {
    let lab = Lab::with(Setup {
        config: "[files]\nmax_bytes = 900_000\nspool_bytes = 2_000_000",
        ..Default::default()
    });
    lab.login("away", "agent");
    for bytes in [600_000, 600_001, 900_001] {
        write_random(&lab, &bytes.to_string(), bytes);
    }
    lab.ctl("put away 900001 /x").exits(3).says("`max_bytes`");
    lab.ctl("put away 600000 /x").exits(4);
    lab.ctl("put away 600000 /y").exits(4);
    lab.ctl("put away 600001 /x")
        .exits(3)
        .says("its share of the broker's spool");
    lab.ctl("clients").ok().says("spool");
    lab.ctl_as(&lab.login("ana", "operator"), "put away 600001 /x")
        .exits(4);

    let pi1 = box_with(&lab, "pi1", FILES);
    let huge = Content {
        hash: [0; 32],
        bytes: 1 << 60,
    };
    let args = json!({ "@path": share(&pi1).join("x"), "@mode": "644", "@content": huge });
    let reply =
        Sender::new(&lab.admin()).ask("put", &json!({ "id": "huge", "args": args }).to_string());
    assert!(
        reply["status"] == "refused"
            && reply["reason"]
                .as_str()
                .unwrap()
                .contains("the disk is too full")
    );
    assert_eq!(files_below(&share(&pi1)), []);
}

#[test]
fn a_put_that_is_damaged_or_cancelled_leaves_the_old_file_and_puts_of_one_path_keep_their_order() {
    let lab = Lab::start();
    let (mut pi1, link) = box_behind_proxy(&lab, "pi1", FILES);
    let remote = lab.write("pi1/pub/x", "old");
    let put = |file: &str, id: &str| {
        lab.ctl(&format!(
            "put pi1 {file} {} --id {id} --detach",
            remote.display()
        ))
        .ok()
    };
    write_random(&lab, "data", 3_000_000);
    take_away(&lab, &mut pi1);
    put("data", "damaged");
    fs::write(
        &files_below(&lab.path("broker/spool"))[0].0,
        vec![0; 3_000_000],
    )
    .unwrap();
    pi1.start();
    lab.ctl("job damaged --wait")
        .exits(1)
        .says("does not match its hash");
    assert_eq!(files_below(&share(&pi1)), [(remote.clone(), 3)]);

    write_random(&lab, "data", 3_000_001);
    link.throttle(Some(500));
    put("data", "cancelled");
    eventually("it arrives", || {
        (bytes_below(&share(&pi1)) > 3).then_some(())
    });
    lab.ctl("cancel cancelled").ok();
    assert_eq!(files_below(&share(&pi1)), [(remote.clone(), 3)]);

    lab.write("small", "last");
    put("data", "large");
    put("small", "small");
    lab.ctl("send pi1 note n=meanwhile").ok();
    link.throttle(None);
    lab.ctl("job small --wait").ok();
    assert_eq!(
        (job(&lab, "large")["status"].as_str(), pi1.lines("pub/x")),
        (Some("ok"), vec!["last".into()])
    );
}

#[test]
fn on_a_slow_link_a_file_arrives_each_way_and_other_commands_pass_it() {
    let lab = Lab::start();
    let (pi1, link) = box_behind_proxy(&lab, "pi1", &format!("heartbeat = '2s'\n{FILES}"));
    let data = write_random(&lab, "data", 60_000);
    let remote = share(&pi1).join("x");
    lab.wait_until("pi1", "up");
    link.throttle(Some(64));
    for (line, to_server) in [
        (format!("put pi1 data {}", remote.display()), false),
        (format!("get pi1 {} back", remote.display()), true),
    ] {
        let start = link.carried(to_server);
        let mut ctl = lab.spawn_ctl(&line);
        eventually("it is under way", || {
            (link.carried(to_server) > start + 10_000).then_some(())
        });
        lab.ctl("send pi1 note n=a").ok();
        assert!(link.carried(to_server) < start + 50_000);
        ctl.wait().ok();
    }
    assert!(fs::read(lab.path("back")).unwrap() == data);
}

#[test]
fn a_get_from_an_absent_box_is_collected_later_and_an_own_action_keeps_its_name() {
    let lab = Lab::start();
    let mut pi1 = box_with(
        &lab,
        "pi1",
        &format!("actions.put.run = ['echo', 'mine']\n{FILES}"),
    );
    let remote = lab.write("pi1/pub/log", "a line");
    take_away(&lab, &mut pi1);
    let get = format!("get pi1 {} . --id later", remote.display());
    lab.ctl(&get)
        .exits(4)
        .says(&format!("collect the file with `ctl {get}`"));
    pi1.start();
    lab.ctl("job later --wait").ok();
    take_away(&lab, &mut pi1);
    (0..2).for_each(|_| _ = lab.ctl(&get).ok());
    assert_eq!(fs::read(lab.path("log")).unwrap(), b"a line");
    wait_for_empty_spool(&lab);
    fs::remove_file(lab.path("log")).unwrap();
    lab.ctl(&get)
        .exits(7)
        .says("the broker does not have the file");

    pi1.start();
    assert_eq!(lab.ctl("send pi1 put --wait 60s").ok().stdout, "mine\n");
    lab.ctl(&format!("put pi1 pi1/agent.toml {}", remote.display()))
        .exits(3)
        .says("an action of its own");
}

#[test]
fn an_action_reads_a_secret_that_stays_in_no_store_and_a_restart_while_that_arrives_runs_it_once() {
    let lab = Lab::start();
    let config = "[actions.keep]\nrun = ['sh', '-c', 'cat > kept; echo ran >> effects']\ndir = '$DIR'\nstdin = true";
    let (mut pi1, link) = box_behind_proxy(&lab, "pi1", config);
    let send = |file: &str, line: &str| {
        let input = fs::File::open(lab.path(file)).unwrap();
        Process::spawn_with_input(&mut lab.ctl_command(&lab.admin(), line), input.into()).wait()
    };
    lab.write("secret", "hunter2-hunter2");
    send("secret", "send pi1 keep --stdin --id a --wait 60s").ok();
    send("secret", "send pi1 keep --stdin --id a")
        .ok()
        .says("nothing has run");
    send("secret", "send pi1 note n=a --stdin")
        .exits(3)
        .says("`stdin = true`");
    assert_eq!(pi1.lines("kept"), ["hunter2-hunter2"]);
    fs::remove_file(pi1.dir.join("kept")).unwrap();
    wait_for_empty_spool(&lab);
    for (file, _) in [files_below(&lab.path("broker")), files_below(&pi1.dir)].concat() {
        assert!(!has(&fs::read(&file).unwrap(), "hunter2"), "{file:?}");
    }
    let plain = roost_proto::SecretHash::of_generated(b"hunter2-hunter2");
    assert!(
        !job(&lab, "a")
            .to_string()
            .contains(&plain["sha256:".len()..])
    );

    let data = write_random(&lab, "data", 3_000_000);
    link.throttle(Some(2_000));
    send("data", "send pi1 keep --stdin --id b --detach").ok();
    eventually("it arrives", || {
        (bytes_below(&pi1.dir.join("runs")) > 50_000).then_some(())
    });
    pi1.kill();
    link.throttle(None);
    pi1.start();
    lab.ctl("job b --wait").ok();
    assert!(fs::read(pi1.dir.join("kept")).unwrap() == data);
    assert_eq!(effects(&pi1), "ran ran");
}

#[test]
fn an_action_whose_input_arrives_after_its_deadline_does_not_start() {
    let lab = Lab::start();
    let config = "[actions.late]\nrun = ['touch', '$DIR/effects']\nstdin = true\nttl = '3s'";
    let (pi1, link) = box_behind_proxy(&lab, "pi1", config);
    write_random(&lab, "data", 3_000_000);
    lab.wait_until("pi1", "up");
    link.throttle(Some(500));
    let input = fs::File::open(lab.path("data")).unwrap();
    let mut send = Process::spawn_with_input(
        &mut lab.ctl_command(&lab.admin(), "send pi1 late --stdin"),
        input.into(),
    );
    eventually("it arrives", || {
        (bytes_below(&pi1.dir.join("runs")) > 0).then_some(())
    });
    roost_rig::let_pass(3);
    link.throttle(None);
    send.wait().exits(3).says("expired");
    assert!(!pi1.dir.join("effects").exists());
}

#[test]
fn a_plan_puts_and_gets_and_undoes_a_put() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", FILES);
    let remote = share(&pi1).join("x").display().to_string();
    lab.write("plans/new", "new");
    lab.write("plans/old", "old");
    lab.write("pi1/broken-a", "");
    lab.write(
        "plans/plan.toml",
        format!(
            "[[steps]]\ntarget = 'pi1'\nput = {{ from = 'new', to = '{remote}' }}\nundo.put = {{ from = 'old', to = '{remote}' }}\n\
             [[steps]]\ntarget = 'pi1'\nget = {{ from = '{remote}', to = 'seen' }}\nno_undo = true\n\
             [[steps]]\ntarget = 'pi1'\naction = 'note'\nargs.n = 'a'"
        ),
    );
    lab.ctl("run plans/plan.toml").exits(1).says("is undone");
    let plan = fs::read_to_string(lab.path("plans/plan.toml")).unwrap();
    lab.write("plans/stale.toml", plan.replace("'old'", "'seen'"));
    lab.ctl("run plans/stale.toml")
        .exits(2)
        .says("both gets and sends");
    assert_eq!(
        [pi1.lines("../plans/seen"), pi1.lines("pub/x")],
        [["new"], ["old"]]
    );
}

#[test]
fn a_role_without_the_grant_is_told_the_line_to_add() {
    let lab = Lab::with(Setup {
        roles: "[roles.older]\npublish = ['roost/cmd/+/+/{id}', 'roost/fleet/resolve/{id}']\nsubscribe = ['roost/reply/{id}/#', 'roost/control/heartbeat/+']",
        ..Default::default()
    });
    lab.login("pi1", "agent");
    let ana = lab.login("ana", "older");
    lab.write("data", "");
    for line in ["put pi1 data /x", "get pi1 /x got"] {
        lab.ctl_as(&ana, line)
            .exits(3)
            .says(r#"add "roost/fleet/files/{id}""#);
    }
    assert_eq!(lab.ctl("jobs --json").ok().stdout, "");
}
