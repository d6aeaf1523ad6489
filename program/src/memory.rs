//! Giving freed memory back to the system.

use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(2);

/// glibc keeps what is freed below anything that is still in use, so after a burst it has to be asked. It never returns.
pub async fn keep_giving_back() {
    loop {
        tokio::time::sleep(INTERVAL).await;
        trim();
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(
    unsafe_code,
    reason = "declaring a function of the C library, which has no safe wrapper"
)]
fn trim() {
    // SAFETY: this is its signature in malloc.h. It takes no pointer, and any thread may call it at any time.
    unsafe extern "C" {
        safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
    }
    malloc_trim(0);
}

/// Other allocators do it by themselves.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn trim() {}
