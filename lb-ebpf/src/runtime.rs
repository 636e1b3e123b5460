//! What every object for the kernel must contain.

#![cfg(target_arch = "bpf")]
#![expect(unsafe_code, reason = "the loader finds the licence by its section")]

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses an endless loop, so a program that can panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
