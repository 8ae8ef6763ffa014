//! Outputs: `FILE_NAME`, before the first event that has a file's key.

use aya_ebpf::btf_maps::Array;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::btf_map;
use kpx_common::events::kind;
use kpx_common::files::{FileName, GIVEN_BYTES, NAME_SLOTS, PART_BYTES, PARTS_BYTES};

use super::maps::setting;
use super::memory::{MIXER, kernel, opaque, reread, user_word};
use super::output::{Wake, header, send_in_place};
use super::task::Ids;

/// Folders and mounts between a file and the root.
const MOST_STEPS: u32 = 24;
const EACH_BYTE: u64 = u64::MAX / 0xff;

/// The keys whose names the tracer has.
#[btf_map]
static NAMED: Array<u64, { NAME_SLOTS as usize }> = Array::new();

/// `start` is a kernel's `path`, and `given` the program's string that goes on from there, or 0.
/// Its name is not mangled, so that the verifier goes through it only once.
#[cfg_attr(not(feature = "basic"), unsafe(no_mangle))]
#[inline(never)]
pub extern "C" fn key_of_path(start: u64, given: u64, pid: u32, tid: u32, time_ns: u64) -> u64 {
    // The hash of its name changes when a file is renamed, or its entry is reused.
    let entry: u64 = kernel(start, setting!(kernel.paths.path_entry));
    let own = entry.wrapping_mul(MIXER) ^ kernel::<u64>(entry, setting!(kernel.paths.entry_hash));
    let spelled = if given == 0 { 0 } else { hash_of_string(given) };
    let mixed = (own ^ opaque(spelled) ^ u64::from(pid)).wrapping_mul(MIXER);
    let key = mixed.rotate_left(32) | 1 << 63;
    if let Some(slot) = NAMED.get_ptr_mut((key % NAME_SLOTS) as u32) {
        // SAFETY: the value lives as long as the map. A race can only send a name twice.
        let slot = unsafe { &mut *slot };
        if *slot != key {
            send_in_place(pid, 0, Wake::IfFilling, |name: &mut FileName, _| {
                name.header = header(kind::FILE_NAME, Ids { pid, tid }, 0, time_ns);
                (name.file, *slot) = (key, key);
                fill_name(name, start, given);
                true
            });
        }
    }
    key
}

/// Reads aligned words, as those never cross into a page that is not there.
#[inline(never)]
fn hash_of_string(address: u64) -> u64 {
    let (mut hash, mut before) = (0_u64, (1 << (8 * (address % 8))) - 1);
    for place in 0..GIVEN_BYTES as u64 / 8 {
        let word = user_word((address & !7) + 8 * place) | core::mem::take(&mut before);
        let zeroes = word.wrapping_sub(EACH_BYTE) & !word & EACH_BYTE << 7;
        hash = (hash ^ word & (zeroes ^ zeroes.wrapping_sub(1)))
            .wrapping_mul(MIXER)
            .rotate_left(29);
        if zeroes != 0 {
            break;
        }
    }
    opaque(hash)
}

#[inline(never)]
fn fill_name(name: &mut FileName, start: u64, given: u64) {
    (name.given[0], name.header.subject, name.header.detail) = (0, 0, 0);
    if given != 0 {
        // SAFETY: the helper checks the address, and writes no more than the array has.
        unsafe {
            generated::bpf_probe_read_user_str(
                name.given.as_mut_ptr().cast(),
                GIVEN_BYTES as u32,
                given as _,
            )
        };
    }
    let inner = u64::from(setting!(kernel.paths.mount_inner));
    let mut mount = kernel::<u64>(start, setting!(kernel.paths.path_mount)).wrapping_sub(inner);
    let mut entry: u64 = kernel(start, setting!(kernel.paths.path_entry));
    for _ in 0..MOST_STEPS {
        if entry == kernel::<u64>(mount, setting!(kernel.paths.mount_root)) {
            entry = kernel(mount, setting!(kernel.paths.mount_point));
            let below = kernel(mount, setting!(kernel.paths.mount_parent));
            if core::mem::replace(&mut mount, below) == below {
                name.header.subject = 1;
                break;
            }
            continue;
        }
        let used = opaque(reread(&name.header.detail).into());
        if used > PARTS_BYTES as u64 {
            break;
        }
        let text: u64 = kernel(entry, setting!(kernel.paths.entry_name));
        let target = name
            .parts
            .as_mut_ptr()
            .cast::<u8>()
            .wrapping_add(used as usize);
        // SAFETY: the helper checks the address, and the array has room for one more part.
        let length = unsafe {
            generated::bpf_probe_read_kernel_str(target.cast(), PART_BYTES as u32, text as _)
        };
        name.header.detail += length as u32 % (2 * PART_BYTES as u32);
        let parent = kernel(entry, setting!(kernel.paths.entry_parent));
        // A file in memory is its own parent.
        if core::mem::replace(&mut entry, parent) == parent {
            name.header.subject = 1;
            break;
        }
    }
}
