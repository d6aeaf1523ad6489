//! `ctl run`.

use roost_rig::Signal;

use super::*;

/// A step that leaves the effect `n`, and `un<n>` if it is undone.
fn step(target: &str, action: &str, n: &str) -> String {
    format!(
        "[[steps]]\ntarget = '{target}'\naction = '{action}'\nargs.n = '{n}'\nundo = {{ action = 'note', args.n = 'un{n}' }}\n"
    )
}

const RUN: &str = "run plan.toml --id r";

#[test]
fn a_plan_killed_at_each_step_and_undo_resumes_and_repeats_nothing() {
    let lab = Lab::start();
    let boxes = ["a", "b"].map(|name| box_with(&lab, name, ""));
    let held = ["1", "2", "3"].map(|n| step("a,b", "hold", n).replace("'note'", "'hold'"));
    lab.write("plan.toml", held.concat() + &step("a", "note", "4"));
    lab.write("a/broken-4", "");
    let order = ["1", "2", "3", "un3", "un2", "un1"];
    for (index, n) in order.iter().enumerate() {
        let mut run = lab.spawn_ctl(RUN);
        boxes
            .iter()
            .for_each(|agent| wait_for_effects(agent, &order[..=index].join(" ")));
        match index % 2 {
            0 => _ = run.end(Signal::KILL),
            _ => {
                _ = run
                    .end(Signal::INT)
                    .exits(4)
                    .says("`ctl run plan.toml --id r` resumes it")
            }
        }
        boxes.iter().for_each(|agent| release(agent, n));
    }
    (0..2).for_each(|_| {
        _ = lab
            .ctl(RUN)
            .exits(1)
            .says("all that had succeeded is undone")
    });
    assert_eq!(
        boxes.each_ref().map(effects),
        [order.join(" "), order.join(" ")]
    );
}

#[test]
fn a_failing_batch_stops_the_step_and_undoes_it_only_where_it_succeeded() {
    let lab = Lab::start();
    let boxes = ["a", "b", "c"].map(|name| box_with(&lab, name, ""));
    lab.write(
        "plan.toml",
        step("*", "note", "1") + &step("*", "note", "2") + "batch = 1\n" + &step("*", "note", "3"),
    );
    lab.write("b/broken-2", "");
    lab.ctl(RUN).exits(1);
    assert_eq!(
        boxes.each_ref().map(effects),
        ["1 2 un2 un1", "1 un1", "1 un1"]
    );
}

#[test]
fn undoing_stops_at_a_step_without_an_undo_and_at_an_undo_that_fails() {
    let lab = Lab::start();
    let a = box_with(&lab, "a", "");
    let plan = |middle: &str| {
        [
            &step("a", "note", "1"),
            middle,
            &step("a", "note", "3"),
            &step("a", "note", "4"),
        ]
        .concat()
    };
    lab.write("a/broken-4", "");
    lab.write(
        "plan.toml",
        plan("[[steps]]\ntarget = 'a'\naction = 'note'\nargs.n = 2\n"),
    );
    lab.ctl("run plan.toml").exits(1).says("step 2 has no undo");
    lab.write("a/broken-un2", "");
    lab.write("plan.toml", plan(&step("a", "note", "2")));
    lab.ctl("run plan.toml")
        .exits(1)
        .says("the undo of step 2 has failed");
    assert_eq!(effects(&a), "1 2 3 un3 1 2 3 un3");
}

#[test]
fn a_run_pauses_for_a_box_that_is_away_and_resumes_only_unchanged() {
    let mut lab = Lab::start();
    let [a, mut b] = ["a", "b"].map(|name| box_with(&lab, name, ""));
    lab.ctl("tag add a,b web").ok();
    let plan = step("@web", "note", "1") + &step("a", "note", "2");
    lab.write("plan.toml", &plan);
    take_away(&lab, &mut b);
    lab.ctl(RUN).exits(4).says("the run is paused");
    lab.restart_broker(Signal::KILL);
    lab.write("plan.toml", plan.replace("'2'", "'9'"));
    lab.ctl(RUN).exits(3).says("began with another plan");
    lab.write(
        "plan.toml",
        format!("\u{feff}{}", plan.replace('\n', " \r\n").trim_end()),
    );
    lab.ctl("tag remove b web").ok();
    lab.ctl(RUN).exits(3).says("other boxes behind its targets");
    lab.ctl("tag add b web").ok();
    b.start();
    lab.ctl(&format!("{RUN} --wait 60s")).ok();
    assert_eq!([effects(&a), effects(&b)], ["1 2", "1"]);
}

#[test]
fn a_step_that_was_cancelled_while_the_run_was_paused_fails_it() {
    let lab = Lab::start();
    let [a, mut b] = ["a", "b"].map(|name| box_with(&lab, name, ""));
    lab.write("plan.toml", step("a,b", "note", "1"));
    take_away(&lab, &mut b);
    lab.ctl(RUN).exits(4);
    lab.ctl("cancel r.1").ok();
    b.start();
    lab.ctl(RUN).exits(1);
    lab.ctl("send b note n=last").ok();
    assert_eq!([effects(&a), effects(&b)], ["1 un1", "last"]);
}

#[test]
fn an_interrupted_step_waits_for_a_persons_verdict() {
    for (verdict, exit, expected) in [
        ("done", 0, "1 2 3"),
        ("retry", 0, "1 2 2 3"),
        ("failed", 1, "1 2 un1"),
    ] {
        let lab = Lab::start();
        let mut a = box_with(&lab, "a", "");
        lab.write(
            "plan.toml",
            step("a", "note", "1") + &step("a", "hold", "2") + &step("a", "note", "3"),
        );
        let mut run = lab.spawn_ctl(&format!("{RUN} --wait 60s"));
        wait_for_effects(&a, "1 2");
        a.kill_with_runners();
        a.start();
        run.wait().exits(5).says("--interrupted done|failed|retry");
        release(&a, "2");
        lab.ctl(RUN).exits(5);
        assert_eq!(effects(&a), "1 2");
        (0..2).for_each(|_| {
            _ = lab
                .ctl(&format!("{RUN} --interrupted {verdict}"))
                .exits(exit)
        });
        assert_eq!(effects(&a), expected);
    }
}

#[test]
fn a_plan_with_a_flaw_anywhere_sends_nothing() {
    let lab = Lab::start();
    let _a = box_with(&lab, "a", "");
    for (last, exit, why) in [
        (
            step("a", "noet", "2"),
            3,
            "step 2, on a: this box has no action `noet`",
        ),
        (
            step("a", "hold", "2").replace("'un2'", "'-x'"),
            3,
            "the undo of step 2",
        ),
        (step("@web", "note", "2"), 3, "no agent has the tag `web`"),
        (step("a", "note", "2") + "bacth = 1", 2, "`bacth`"),
        (step("a", "note", "2") + "ttl = '31d'", 2, "in step 2"),
    ] {
        lab.write("plan.toml", step("a", "note", "1") + &last);
        lab.ctl(RUN).exits(exit).says(why);
    }
    ["proxy", "web1"]
        .iter()
        .for_each(|name| _ = lab.login(name, "agent"));
    lab.ctl("tag add web1 web").ok();
    lab.write("plan.toml", include_str!("../../../examples/plan.toml"));
    lab.ctl("run plan.toml --dry-run")
        .ok()
        .says("2. deploy version=1.4 on web1; undo: deploy version=1.3");
    assert_eq!(lab.ctl("--json jobs").ok().stdout, "");
}

#[test]
fn jobs_shows_a_runs_steps_together() {
    let lab = Lab::start();
    let a = box_with(&lab, "a", "");
    lab.write(
        "plan.toml",
        step("a", "hold", "1") + &step("a", "note", "2"),
    );
    let mut run = lab.spawn_ctl(RUN);
    wait_for_effects(&a, "1");
    lab.ctl("send a ping --id between").ok();
    release(&a, "1");
    run.wait().ok();
    let table = lab.ctl("jobs").ok().stdout;
    assert_eq!(
        table
            .lines()
            .map(|row| row.split(' ').next().unwrap())
            .collect::<Vec<_>>(),
        ["ID", "r.2", "r.1", "between"]
    );
    assert_eq!(
        column(&lab.ctl("--json jobs --run r").json(), "id"),
        "r.2 r.1"
    );
}

#[test]
fn undoing_goes_on_past_a_step_that_needs_no_undo() {
    let lab = Lab::start();
    let a = box_with(&lab, "a", "");
    let check = "[[steps]]\ntarget = 'a'\naction = 'note'\nargs.n = '2'\nno_undo = true\n";
    lab.write(
        "plan.toml",
        step("a", "note", "1") + check + &step("a", "note", "3"),
    );
    lab.write("a/broken-3", "");
    lab.ctl("run plan.toml --dry-run")
        .ok()
        .says("it needs no undo");
    lab.ctl(RUN).exits(1).says("is undone, or needs no undo");
    assert_eq!(effects(&a), "1 2 un1");
    lab.write("plan.toml", step("a", "note", "1") + "no_undo = true");
    lab.ctl(RUN).exits(2).says("both `undo` and `no_undo`");
}
