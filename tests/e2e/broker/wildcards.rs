//! A filter that reaches into what a grant leaves out.

use roost_acl::{Operation, Rules};
use roost_proto::filter;
use roost_rig::Signal;

use super::*;

#[test]
fn a_leading_wildcard_is_granted_and_told_what_it_will_not_get() {
    let (lab, lamp) = house();
    let ha = lab.login("ha", "homeassistant");
    lab.login("pi1", "agent");
    let mut entity = Mqtt::connect(&ha);
    let filters = ["+/+/BTtoMQTT/A4", "#"].map(|filter| Filter::new(filter, QoS::AtLeastOnce));
    let ack = entity.subscribe_with(filters.into(), None);
    assert_eq!(
        ack.return_codes,
        [SubscribeReasonCode::Success(QoS::AtLeastOnce); 2]
    );
    let reason = ack.properties.unwrap().reason_string.unwrap();
    assert!(
        reason.contains("what lies in roost/# is withheld"),
        "{reason}"
    );
    lab.ctl("acl explain lamp subscribe #")
        .ok()
        .says("allowed")
        .says("roost/# is withheld");
    lab.ctl("acl explain lamp subscribe roost/#").exits(3);

    lab.ctl("send pi1 ping --detach").ok();
    let mut gateway = Mqtt::connect(&lamp);
    gateway.put_all([message("home/omg/BTtoMQTT/A4", "21"), message(END, "")]);
    let mut topics: Vec<_> = entity
        .until_end()
        .iter()
        .map(|it| text(&it.topic))
        .collect();
    // Its role has other grants for these.
    topics.retain(|topic| !topic.starts_with("roost/status/") && !topic.contains("/device/roost/"));
    assert_eq!(topics, ["home/omg/BTtoMQTT/A4"]);
}

const WORDS: [&str; 2] = ["a", "b"];
const WRITER: &str = "[roles.writer]\npublish = ['t/#', 'house/end']\nretain = ['t/#']\n";

fn random_filter(rng: &mut fastrand::Rng) -> String {
    let mut levels = vec!["t"];
    levels.extend((0..rng.usize(0..3)).map(|_| ["a", "b", "+"][rng.usize(..3)]));
    levels.extend(rng.bool().then_some("#"));
    levels.join("/")
}

fn random_role(name: &str, rng: &mut fastrand::Rng) -> String {
    let [first, second, other] = [(); 3]
        .map(|()| random_filter(rng) + "/a")
        .map(|it| it.replace("/#/a", "/a/#"));
    format!(
        "[roles.{name}]\nsubscribe = [{{ topic = 't/#', except = ['{first}', '{second}'] }}, '{other}', '{END}']
         persistent = true\nwhen_full = 'drop-oldest'\n"
    )
}

#[test]
fn by_every_way_a_client_gets_just_what_its_filter_matches_and_its_role_may_read() {
    let mut rng = fastrand::Rng::with_seed(15);
    let roles: String = (0..12)
        .map(|n| random_role(&format!("r{n}"), &mut rng))
        .collect();
    let roles = format!(
        "{WRITER}{roles}[roles.all]\nsubscribe = ['t/#', '{END}']\npersistent = true\nwhen_full = 'drop-oldest'"
    );
    let rules: Rules = roles.parse().unwrap();
    let mut lab = Lab::with(Setup {
        roles: &roles,
        config: "",
    });
    let writer = lab.login("writer", "writer");
    let mut topics = vec!["t".to_owned()];
    for parent in 0..7 {
        topics.extend(WORDS.map(|word| format!("{}/{word}", topics[parent])));
    }
    topics.sort();
    let mut withheld = 0;
    for n in 0..12 {
        let name = format!("r{n}");
        let role = rules.role(&name).unwrap();
        let is_granted = |filter: &String| {
            filter.ends_with('#')
                && role
                    .grant_for(Operation::Subscribe, &name, filter)
                    .is_some()
        };
        let filter = std::iter::repeat_with(|| random_filter(&mut rng))
            .find(is_granted)
            .unwrap();
        let mut expected = topics.clone();
        expected.retain(|topic| filter::covers(&filter, topic));
        withheld += expected
            .extract_if(.., |topic| !role.allows(Operation::Subscribe, &name, topic))
            .count();
        let expect = |way: &str, client: &mut Mqtt| {
            assert_eq!(rest(client, &writer), expected, "{way}: {filter} {role:?}")
        };
        let publish_all =
            || Mqtt::connect(&writer).put_all(topics.iter().map(|topic| retained(topic, topic)));
        let reader = |login: &Profile, connect, filter: &str| {
            let mut client = Mqtt::connect_with(login, connect);
            client.subscribe(END);
            let new_only = Filter {
                retain_forward_rule: RetainForwardRule::Never,
                ..Filter::new(filter, QoS::AtLeastOnce)
            };
            client.subscribe_with(vec![new_only], None);
            client
        };

        let login = lab.login(&name, &name);
        let demoted = lab.login(&format!("was-all{n}"), "all");
        reader(&login, resume("queued"), &filter).leave();
        reader(&demoted, resume("queued"), &filter).leave();
        // The stored subscription must be screened after a start too.
        lab.restart_broker(Signal::KILL);
        let mut live = reader(&login, hello("live"), &filter);
        let mut shared = reader(&login, hello("shared"), &format!("$share/g/{filter}"));
        publish_all();
        lab.ctl(&format!("user role was-all{n} {name}")).ok();
        expect("live", &mut live);
        expect("shared", &mut shared);
        expect("queued", &mut Mqtt::connect_with(&login, resume("queued")));
        expect(
            "queued under another role",
            &mut Mqtt::connect_with(&demoted, resume("queued")),
        );

        let mut late = subscriber(&login, END);
        late.subscribe(&filter);
        expect("retained", &mut late);
        for topic in &topics {
            let (mut dying, _) = Mqtt::try_connect(&writer, hello("dying"), will(topic, 0));
            // DISCONNECT with Will Message.
            dying.send_bytes(&[0xe0, 1, 4]);
            dying.closed();
        }
        expect("as a will", &mut late);
    }
    assert!(withheld > 10, "only {withheld} topics were withheld");
}

#[test]
fn a_shared_subscription_passes_over_a_member_that_may_not_read_the_message() {
    let (lab, lamp) = house();
    let pi1 = lab.login("pi1", "agent");
    let mut device = subscriber(&lamp, "$share/g/+/control/#");
    let mut observer = subscriber(&lab.login("eye", "observer"), "$share/g/+/control/#");
    Mqtt::connect(&pi1).put_all((0..4).map(|_| message("roost/control/heartbeat/pi1", "beat")));
    let beats = std::iter::repeat_with(|| observer.take()).filter(|it| it.payload == "beat");
    assert_eq!(beats.take(4).count(), 4);
    device.ping();
}
