//! Whose code a site is: the program's own, or that of a library that works for its caller.

use std::sync::LazyLock;

use crate::site::Site;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// The C library, the loader, an allocator, or a compiled language's runtime and headers.
    Language,
    Python,
    Maths,
    /// Reads and writes a file format.
    Files,
    /// With its transports.
    Mpi,
    OpenMp,
}

/// A name matches if no letter follows it, or if it ends in `*`.
#[rustfmt::skip]
const OBJECTS: [(Library, &[&str]); 6] = [
    (Library::Language, &[
        "[vdso]", "ld-linux", "ld-musl", "ld-2", "ld.so", "ld64", "libc.", "libc-2", "libdl",
        "libpthread", "librt", "libnss", "libnuma", "libatomic", "libgcc", "libunwind",
        "libjemalloc", "libtcmalloc", "libmimalloc", "libtbbmalloc",
        "libstdc++", "libc++*", "libstd-*",
        "libgfortran", "libquadmath", "libifcore*", "libifport", "libintlc", "libirc", "libflang*",
        "libFortranRuntime", "libnvf", "libnvc",
    ]),
    (Library::Python, &[
        "python", "libpython", "platform-python", "libffi", "_cffi_backend", "_ctypes", "_json",
        "_multiprocessing", "_pickle", "_queue", "_random", "_socket", "_struct", "array.cpython",
        "math.cpython", "select.cpython", "MPI.cpython",
    ]),
    (Library::Maths, &[
        "libm.", "libm-2", "libmvec", "libimf", "libsvml", "libamdlibm", "libalm", "libsleef*",
        "libblas", "libcblas", "libopenblas*", "libscipy_openblas", "libflexiblas", "libblis",
        "libatlas", "libsatlas", "libtatlas", "liblapack*", "libflame", "libscalapack", "libelpa",
        "libarpack", "libmkl", "libarmpl", "libnvpl", "libsci_*", "libessl*", "libxsmm*",
        "libfftw", "libgsl*",
        "_multiarray_umath", "_umath_linalg", "_pocketfft", "pypocketfft", "_fblas", "_flapack",
        "_sparsetools", "libtorch*", "libc10*",
    ]),
    (Library::Files, &[
        "libhdf5*", "libnetcdf*", "libpnetcdf", "libadios*", "libcgns", "libsilo*", "libcfitsio",
    ]),
    (Library::Mpi, &[
        "libmpi*", "libopen_mpi", "libopen-pal", "libopen-rte", "mca_*", "libmca_*", "libpmi", "libpmix",
        "libevent", "libhwloc", "libucs", "libucp", "libuct", "libucm", "libfabric", "libpsm",
        "libibverbs",
    ]),
    (Library::OpenMp, &["libgomp", "libomp", "libiomp", "libnvomp"]),
];

/// For templates, and libraries that are linked statically. A name matches whole, or up to its `*`.
#[rustfmt::skip]
const FUNCTIONS: [(Library, &[&str]); 4] = [
    (Library::Language, &[
        "std::*", "__gnu_cxx::*", "__gthread*", "__cxa_*", "_Unwind_*", "operator new*",
        "operator delete*", "core::*", "alloc::*", "__rust_*", "_gfortran*", "_intel_fast_*",
        "__intel_*", "_start", "__libc_*", "__GI_*", "_IO_*", "_dl_*", "__mem*", "__str*",
        "__printf*", "__vfprintf*", "__mpn_*", "malloc", "calloc", "realloc", "free", "_int_malloc",
        "_int_free",
    ]),
    (Library::Maths, &[
        "__ieee754_*", "__svml_*", "__libm_*", "mkl_*", "fftw_*", "fftwf_*", "cblas_*", "LAPACKE_*",
        "bli_*", "sgemm_*", "dgemm_*", "cgemm_*", "zgemm_*",
    ]),
    (Library::Files, &[
        "H5A*", "H5C*", "H5D*", "H5F*", "H5G*", "H5O*", "H5VL*", "nc_put_*", "nc_get_*", "NC_*", "NC4_*",
        "ncmpi_*",
    ]),
    (Library::OpenMp, &["GOMP_*", "gomp_*", "__kmp*"]),
];

const HEADERS: [&str; 6] = [
    "/usr/include/",
    "/include/c++/",
    "/lib/gcc/",
    "/lib/clang/",
    "/rustc/",
    "/rust/deps/",
];

/// Python's packages that work for their caller. Any other may be the program itself.
const PACKAGES: [(Library, &[&str]); 3] = [
    (Library::Maths, &["numpy", "scipy", "torch", "pandas"]),
    (Library::Files, &["h5py", "netCDF4", "tables"]),
    (Library::Python, &["mpi4py"]),
];

fn of_script(file: &str) -> Option<Library> {
    if let Some((_, rest)) = file.rsplit_once("-packages/") {
        return find(&PACKAGES, rest, |_, rest| rest.starts_with('/'));
    }
    let is_standard = ["/lib/python3.", "/lib64/python3.", "<frozen "]
        .iter()
        .any(|it| file.contains(it));
    (is_standard || file.starts_with("<__array_function__")).then_some(Library::Python)
}

/// It stands for the script, where its functions could not be read.
static INTERPRETER: LazyLock<Site> = LazyLock::new(|| Site {
    function: Some("Python interpreter".to_owned()),
    ..Site::default()
});

/// `may_follow` judges the rest of a name whose pattern has no `*`.
fn find(
    table: &[(Library, &[&str])],
    name: &str,
    may_follow: fn(&str, &str) -> bool,
) -> Option<Library> {
    let matches = |pattern: &&str| match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => (name.strip_prefix(pattern)).is_some_and(|rest| may_follow(pattern, rest)),
    };
    let found = table.iter().find(|it| it.1.iter().any(matches));
    found.map(|it| it.0)
}

impl Site {
    /// `None` for the program's own code.
    pub fn library(&self) -> Option<Library> {
        if self.is_python() {
            return of_script(self.file.as_deref()?);
        }
        let by_object = |name| {
            find(&OBJECTS, name, |pattern, rest| {
                pattern.ends_with('.') || !rest.starts_with(char::is_alphabetic)
            })
        };
        let by_function = || {
            let name = self.function.as_deref()?.trim_start_matches('<');
            find(&FUNCTIONS, name, |_, rest| rest.is_empty())
        };
        let by_header = || {
            let file = self.file.as_deref()?;
            (HEADERS.iter().any(|it| file.contains(it))).then_some(Library::Language)
        };
        (self.object.as_deref().and_then(by_object))
            .or_else(by_function)
            .or_else(by_header)
    }

    /// Whether its time belongs to the function that called it. So does that of unknown code.
    pub fn is_system(&self) -> bool {
        self.function.is_none() || self.library().is_some()
    }

    /// Whether it is in a part of MPI or OpenMP.
    pub fn is_runtime(&self) -> bool {
        matches!(self.library(), Some(Library::Mpi | Library::OpenMp))
    }

    /// Whether its function has a symbol, and not just an address.
    pub fn is_named(&self) -> bool {
        (self.function.as_ref()).is_some_and(|it| !it.contains("+0x"))
    }
}

/// What tells the most about frames without code of the program's own, given innermost first:
/// where they enter the maths library that is at work, or else the Python interpreter.
pub fn stand_in<'a>(sites: impl IntoIterator<Item = &'a Site>) -> Option<&'a Site> {
    let mut entry: Option<&Site> = None;
    for site in sites {
        match site.library() {
            Some(Library::Python) => return entry.or(Some(&INTERPRETER)),
            // NumPy's wrappers have no names, but the routines that they call do.
            Some(Library::Maths) if site.is_named() || !entry.is_some_and(Site::is_named) => {
                entry = Some(site);
            }
            _ => {}
        }
    }
    entry
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site(function: &str, object: &str) -> Site {
        Site {
            function: Some(function.to_owned()),
            object: Some(object.to_owned()),
            ..Site::default()
        }
    }

    #[test]
    fn a_library_goes_by_its_file_its_functions_or_its_headers() {
        use Library::{Language, Maths, Mpi, OpenMp, Python};
        for (function, object, library) in [
            ("f", "libc.so.6", Some(Language)),
            ("f", "ld-linux-x86-64.so.2", Some(Language)),
            ("f", "libtcmalloc_minimal.so.4", Some(Language)),
            ("f", "python3.11", Some(Python)),
            ("f", "libopenblasp-r0.3.21.so", Some(Maths)),
            ("f", "libfftw3f_omp.so.3", Some(Maths)),
            ("f", "libmkl_avx512.so.2", Some(Maths)),
            ("f", "libmpich.so.12", Some(Mpi)),
            ("f", "libiomp5.so", Some(OpenMp)),
            ("<alloc::vec::Vec<T>>::push", "app", Some(Language)),
            ("dgemm_kernel", "app", Some(Maths)),
            ("free_energy", "app", None),
            ("f", "libblast.so", None),
            ("f", "libmeep.so.30", None),
            ("f", "ld-solver", None),
            ("f", "_gpaw.cpython-311-x86_64-linux-gnu.so", None),
        ] {
            let found = site(function, object).library();
            assert_eq!(found, library, "{function} in {object}");
        }
        let inlined = Site {
            file: Some("/usr/include/x86_64-linux-gnu/bits/stdio2.h".to_owned()),
            ..site("snprintf", "app")
        };
        assert!(inlined.is_system());
    }

    #[test]
    fn without_own_code_a_maths_routine_or_the_interpreter_stands_in() {
        let name = |sites: &[Site]| stand_in(sites)?.function.clone();
        let stack = [
            site("memset", "libc.so.6"),
            site("dgemm_kernel", "libopenblas.so.0"),
            site("cblas_dgemm", "libblas.so.3"),
            site("_multiarray_umath.so+0x40", "_multiarray_umath.so"),
            site("_PyEval_EvalFrameDefault", "python3.11"),
        ];
        assert_eq!(name(&stack).unwrap(), "cblas_dgemm");
        let interpreting = [stack[0].clone(), stack[4].clone()];
        assert_eq!(name(&interpreting).unwrap(), "Python interpreter");
        assert_eq!(name(&stack[..1]), None);
    }
}
