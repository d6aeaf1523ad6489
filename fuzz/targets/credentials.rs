//! Join tokens and broker URLs. What parses must read the same when it is written again.
#![no_main]

use roost_client::Profile;
use roost_proto::{Encoding, Token};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let text = String::from_utf8_lossy(input);
    // No mutation gets past a token's checksum, so the input also stands for what is behind it.
    let inside = Encoding::Cbor
        .decode(input)
        .map(|(addresses, pin, login, secret, owner)| Token {
            owner,
            addresses,
            pin,
            login,
            secret,
        });
    for token in text.parse::<Token>().into_iter().chain(inside) {
        _ = Profile::of_token(&token);
        assert_eq!(token.encode().parse(), Ok(token));
    }
    if let Ok(profile) = text.parse::<Profile>() {
        assert_eq!(profile.url().parse::<Profile>().unwrap(), profile);
    }
});
