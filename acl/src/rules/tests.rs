use roost_proto::filter;

use super::*;

fn error_of(text: &str) -> String {
    text.parse::<Rules>().unwrap_err().0
}

#[test]
fn a_typo_names_its_line_its_key_and_the_keys_that_exist() {
    let error = error_of("[roles.a]\n\npublsh = []");
    assert!(
        error.contains("line 3") && error.contains("`publsh`") && error.contains("`when_refused`"),
        "{error}"
    );
    let error = error_of("[roles.a]\npublish = [{ topic = '#', exept = [] }]");
    assert!(
        error.contains("`exept`") && error.contains("`except`"),
        "{error}"
    );
}

#[test]
fn a_grant_that_would_not_mean_what_it_seems_to_is_refused() {
    for grant in [
        "a/#/b",
        "a+",
        "",
        "dev-{id}/#",
        "{name}/#",
        "a/b ",
        "$share/g/a",
    ] {
        assert!(
            error_of(&format!("[roles.a]\npublish = [{grant:?}]")).contains("not a topic filter"),
            "{grant}"
        );
    }
    assert!(error_of("[roles.a]\n[roles.A]").contains("twice"));
    assert!(error_of("").contains("missing field `roles`"));
}

#[test]
fn of_the_shipped_roles_only_agent_takes_commands_and_only_agent_and_fleet_refuse_when_full() {
    let rules = Rules::shipped();
    let having = |wanted: fn(&Role) -> bool| {
        rules
            .roles()
            .filter(|role| wanted(role))
            .map(|role| &*role.name)
            .collect::<Vec<_>>()
    };
    assert_eq!(having(Role::takes_commands), ["agent"]);
    assert_eq!(
        having(|role| role.when_full == WhenFull::Refuse),
        ["agent", "fleet"]
    );
}

pub(crate) fn random_filter(rng: &mut fastrand::Rng, words: &[&str]) -> String {
    let mut levels: Vec<&str> = (0..rng.usize(0..4))
        .map(|_| words[rng.usize(..words.len())])
        .collect();
    if levels.concat().is_empty() || rng.bool() {
        levels.push("#");
    }
    levels.join("/")
}

pub(crate) fn random_rules(rng: &mut fastrand::Rng, words: &[&str]) -> Rules {
    let lenient = rng.bool();
    let mut grant = || {
        let except: Vec<_> = (0..rng.usize(0..3))
            .map(|_| random_filter(rng, words))
            .collect();
        format!(
            "{{ topic = {:?}, except = {except:?} }}",
            random_filter(rng, words)
        )
    };
    format!(
        "[roles.r]\nlenient = {lenient}\npublish = [{}]\nsubscribe = [{}, {}]",
        grant(),
        grant(),
        grant()
    )
    .parse()
    .unwrap()
}

/// Every topic of up to four levels over a few words.
pub(crate) fn all_topics(words: &[&str]) -> Vec<String> {
    let mut topics: Vec<String> = words.iter().map(|&word| word.into()).collect();
    let mut start = 0;
    for _ in 0..3 {
        let deeper: Vec<_> = topics[start..]
            .iter()
            .flat_map(|topic| words.iter().map(move |word| format!("{topic}/{word}")))
            .collect();
        start = topics.len();
        topics.extend(deeper);
    }
    topics.retain(|topic| !topic.is_empty());
    topics
}

/// Matching as section 4.7 of the specification words it, with none of the code under test.
fn model_matches(filter: &str, topic: &str) -> bool {
    fn rest(filter: &[&str], topic: &[&str]) -> bool {
        match (filter, topic) {
            (["#"], _) | ([], []) => true,
            ([f, filter @ ..], [t, topic @ ..]) => (*f == "+" || f == t) && rest(filter, topic),
            _ => false,
        }
    }
    let hidden = topic.starts_with('$') && filter.starts_with(['+', '#']);
    !hidden
        && rest(
            &filter.split('/').collect::<Vec<_>>(),
            &topic.split('/').collect::<Vec<_>>(),
        )
}

#[test]
fn a_subscription_that_is_not_screened_matches_no_topic_outside_the_grants() {
    let mut rng = fastrand::Rng::with_seed(1);
    let me = Name::known("me");
    let topics = all_topics(&["a", "me", "$s", ""]);
    let mut granted = 0;
    for _ in 0..150 {
        let rules = random_rules(&mut rng, &["a", "{id}", "+", "+", "$s", ""]);
        let role = rules.role("r").unwrap();
        let in_model = |topic: &str| {
            let hit =
                |pattern: &crate::pattern::Pattern| model_matches(&pattern.filter("me"), topic);
            role.subscribe
                .iter()
                .any(|grant| hit(&grant.topic) && !grant.except.iter().any(hit))
        };
        for topic in &topics {
            assert_eq!(
                role.allows(Operation::Subscribe, &me, topic),
                in_model(topic),
                "{topic} {}",
                rules.text()
            );
        }
        for filter in (0..20).map(|_| random_filter(&mut rng, &["a", "me", "+", "$s", ""])) {
            let access = role.access_to(&me, &filter);
            assert_eq!(
                role.withholding(&me, &filter).is_some(),
                access == Access::Partial
            );
            if access == Access::Refused {
                let is_inside = role
                    .subscribe
                    .iter()
                    .all(|grant| grant.topic.covers(&me, &filter));
                let would_get = topics
                    .iter()
                    .any(|topic| model_matches(&filter, topic) && in_model(topic));
                assert!(
                    !(would_get && (role.lenient || is_inside)),
                    "{filter} {}",
                    rules.text()
                );
            }
            if access == Access::Whole {
                granted += 1;
                for topic in &topics {
                    assert_eq!(
                        filter::covers(&filter, topic),
                        model_matches(&filter, topic)
                    );
                    assert!(
                        !model_matches(&filter, topic) || in_model(topic),
                        "{filter} {topic} {}",
                        rules.text()
                    );
                }
            }
        }
    }
    assert!(granted > 300, "only {granted} subscriptions were granted");
}

#[test]
fn the_intersection_of_two_filters_matches_what_both_do() {
    let mut rng = fastrand::Rng::with_seed(15);
    let topics = all_topics(&["a", "b", "$s"]);
    for _ in 0..500 {
        let [one, other] = [(); 2].map(|()| random_filter(&mut rng, &["a", "b", "+", "+", "$s"]));
        let common = filter::intersection(&one, &other);
        for topic in &topics {
            assert_eq!(
                common
                    .as_ref()
                    .is_some_and(|common| model_matches(common, topic)),
                model_matches(&one, topic) && model_matches(&other, topic),
                "{one} {other} {topic}"
            );
        }
    }
}

#[test]
fn no_name_or_client_id_widens_the_grant_that_it_fills() {
    let rules: Rules = "[roles.r]\npublish = ['{id}/x', '{client}/y']"
        .parse()
        .unwrap();
    let may = |name: &str, topic: &str| {
        let role = rules.role("r").unwrap().for_client(name);
        role.allows(Operation::Publish, name, topic)
    };
    assert!(may("ana@home", "ana@home/x") && may("ana@home", "ana@home/y"));
    for name in ["+", "#", "a/b", "$SYS", "ana"] {
        for topic in ["a/x", "a/y", "a/b/x", "a/b/y", "$SYS/x", "$SYS/y"] {
            assert!(!may(name, topic), "{name} {topic}");
        }
    }
    assert!(
        error_of("[roles.r]\npublish = [{ topic = '#', except = ['{client}'] }]")
            .contains("chooses its own id")
    );
}
