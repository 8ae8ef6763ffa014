//! Reads of kernel and user memory that fail instead of faulting.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::{bpf_probe_read_user, generated};
use bytemuck::Pod;

/// The smallest page size.
pub const PAGE_BYTES: u64 = 4096;
/// Multiplying by this spreads an address over the high bits.
pub const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

/// The field at `offset` of a kernel structure; zero if it cannot be read.
#[inline(always)]
pub fn kernel<T: Pod>(base: u64, offset: u32) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    let address = base.wrapping_add(offset.into());
    // SAFETY: the helper checks the address, and fills the value with zeroes if that is bad. Any bytes make a `Pod`.
    // A test of its result would give the verifier twice the paths to follow.
    unsafe {
        generated::bpf_probe_read_kernel(
            value.as_mut_ptr().cast(),
            size_of::<T>() as u32,
            address as _,
        );
        value.assume_init()
    }
}

/// Likewise.
#[inline(always)]
pub fn user_word(address: u64) -> u64 {
    let mut value = MaybeUninit::<u64>::uninit();
    // SAFETY: as above.
    unsafe {
        generated::bpf_probe_read_user(value.as_mut_ptr().cast(), 8, address as _);
        value.assume_init()
    }
}

#[inline(always)]
pub fn user<T: Pod>(address: u64) -> Option<T> {
    // SAFETY: the helper checks the address, and any bytes make a `Pod`.
    unsafe { bpf_probe_read_user(address as *const T) }.ok()
}

/// A value of 4 or 8 bytes. Reading 8 regardless could run off the end of a mapping.
#[inline(always)]
pub fn user_sized(address: u64, bytes: u64) -> Option<u64> {
    if bytes == 8 {
        user(address)
    } else {
        user::<u32>(address).map(u64::from)
    }
}

/// Fills `target`, with zeroes on failure.
#[inline(always)]
pub fn copy_user(target: &mut [u8], address: u64) -> bool {
    let (pointer, length) = (target.as_mut_ptr().cast(), target.len() as u32);
    // SAFETY: the helper writes the slice's bytes and no more, and checks the address.
    unsafe { generated::bpf_probe_read_user(pointer, length, address as *const _) == 0 }
}

/// Hides what the compiler knows of a value, so that it keeps a bounds check on the very register
/// that the verifier follows.
#[inline(always)]
pub fn opaque(value: u64) -> u64 {
    // SAFETY: reads a live local.
    unsafe { (&raw const value).read_volatile() }
}

/// Reads a map's field anew. The verifier knows nothing of the result, so the paths that stored
/// different values there need not each be followed further.
#[inline(always)]
pub fn reread<T: Copy>(field: &T) -> T {
    // SAFETY: reads through a reference.
    unsafe { core::ptr::from_ref(field).read_volatile() }
}
