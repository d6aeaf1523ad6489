//! Errands with their warrants, keys, live messages and pushed configs. What parses must read the same when it is written again.
#![no_main]

use roost_agent::Config;
use roost_proto::{
    Args, Content, Encoding, Name,
    errand::{self, Errand},
    live,
    owner::{OwnerKey, SigningKey, Warrant},
    verbs::Files,
};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let text = String::from_utf8_lossy(input);
    if let Ok(content) = text.parse::<Content>() {
        assert_eq!(content.to_string(), text);
    }
    if let Ok(warrant) = text.parse::<Warrant>() {
        assert_eq!(warrant.to_string().parse(), Ok(warrant));
    }
    _ = text.parse::<OwnerKey>();
    _ = text.parse::<SigningKey>();
    _ = Config::check_pushed(&text);
    _ = Encoding::Cbor.decode::<live::Ask>(input);
    _ = Encoding::Cbor.decode::<live::Answer>(input);
    _ = Encoding::Json.decode::<Files>(input);
    let Ok(args) = Encoding::Json.decode::<Args>(input) else {
        return;
    };
    let key: OwnerKey = "owner1_11qYAYKxCrfVS_7TyWQHOg7hcvPapiMlrwIaaPcHURo"
        .parse()
        .unwrap();
    for action in [
        errand::PUT,
        errand::GET,
        errand::PUSH_CONFIG,
        errand::SHOW_CONFIG,
        errand::UPGRADE,
    ] {
        let action = Name::known(action);
        if let Some(Ok(errand)) = Errand::of(&action, &args) {
            assert!(!key.has_signed(&errand));
            assert_eq!(Errand::of(&action, &errand.args()), Some(Ok(errand)));
        }
    }
});
