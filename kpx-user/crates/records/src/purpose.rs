//! What a library is doing for the program, by the names of its functions.

use crate::library::Library;
use crate::site::Site;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// Turning numbers and words into text.
    Formatting,
    /// Buffering or packing data on its way to a file.
    Writing,
    /// Opening, closing and asking about files.
    Opening,
    Allocating,
}

/// A name matches if it has one of these in it, or is one of those without its leading underscores.
#[rustfmt::skip]
const NAMES: [(Purpose, &[&str], &[&str]); 4] = [
    (Purpose::Formatting, &[
        "printf", "ostream", "std::num_put", "std::to_chars", "core::fmt::", "_gfortran_st_write",
        "_write_real", "for_write_", "_FortranAioOutput",
    ], &["savetxt", "strfromd", "gcvt", "_iterencode_list", "iterencode"]),
    (Purpose::Writing, &[
        "fwrite", "fputs", "fputc", "fflush", "filebuf", "_IO_file_xsputn", "H5Dwrite", "nc_put_",
    ], &["write", "libc_write", "GI___libc_write", "pwrite", "pwrite64", "writev", "puts", "putc", "fsync", "fdatasync"]),
    (Purpose::Opening, &["fopen", "fclose", "opendir", "readdir"], &[
        "open", "open64", "openat", "libc_open64", "close", "stat", "fstat", "fstatat", "fstatat64", "access",
    ]),
    (Purpose::Allocating, &["operator new", "operator delete", "malloc", "calloc", "realloc", "memalign"], &[
        "free", "cfree", "libc_free", "GI___libc_free", "int_free", "aligned_alloc", "tc_free", "mi_free",
    ]),
];

fn of_site(site: &Site) -> Option<Purpose> {
    let name = site.function.as_deref().filter(|_| site.is_named())?;
    // Each item of a Fortran statement is a call.
    if name.starts_with("_gfortran_transfer") && name.ends_with("_write") {
        return Some(Purpose::Formatting);
    }
    let is_it = |(_, parts, wholes): &&(Purpose, &[&str], &[&str])| {
        parts.iter().any(|it| name.contains(it))
            || wholes
                .iter()
                .any(|it| it.trim_start_matches('_') == name.trim_start_matches('_'))
    };
    NAMES.iter().find(is_it).map(|it| it.0)
}

/// `below` are the libraries' frames beneath the program's own, the innermost first. What the program asked
/// for counts, and not what that needs in turn.
pub fn purpose(below: &[Site]) -> Option<Purpose> {
    let libraries = below
        .iter()
        .rev()
        .filter(|it| it.library() != Some(Library::OpenMp));
    libraries.filter_map(of_site).next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outermost_call_tells_the_purpose() {
        let of = |names: &[&str]| {
            let site = |name: &&str| Site {
                function: Some((*name).to_owned()),
                ..Site::default()
            };
            purpose(&Vec::from_iter(names.iter().map(site)))
        };
        assert_eq!(of(&["malloc", "__sprintf_chk"]), Some(Purpose::Formatting));
        assert_eq!(of(&["write", "_IO_fwrite"]), Some(Purpose::Writing));
        assert_eq!(
            of(&["libc.so.6+0x96a", "__libc_free", "std::vector::~vector"]),
            Some(Purpose::Allocating)
        );
        assert_eq!(of(&["memcpy", "pthread_rwlock_unlock"]), None);
    }
}
