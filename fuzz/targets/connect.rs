//! What a stranger can send before login, in reads of the size that the first byte gives.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((size, stream)) = input.split_first() else {
        return;
    };
    roost_fuzz::with_broker(|broker| {
        stream
            .chunks(usize::from(*size) + 1)
            .for_each(|read| broker.feed(0, read));
    });
});
