//! The ELF files that the job's processes run. Each is opened once, and stays open while it is used.
//!
//! They are examined with `stat`. Rust's `metadata` also asks for the time of birth, which is a
//! request that some FUSE servers, as of containers' images, never answer.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::{FileStat, Mode, fstat, stat};
use nix::sys::statfs::{FUSE_SUPER_MAGIC, NFS_SUPER_MAGIC, fstatfs};
use nix::sys::statvfs::FsFlags;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::image::Image;
use crate::process::or_as_user_of;

pub(crate) const DEBUG_FOLDER: &str = "/usr/lib/debug";

/// Numbers the objects of one tracer, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectId(pub u32);

pub struct Object {
    pub id: ObjectId,
    /// As the first process that mapped it names it. It may lead elsewhere, or nowhere, by now.
    pub path: String,
    /// `None` for the vDSO.
    pub file: Option<File>,
    pub image: Image,
    /// That process's root directory.
    root: Option<Arc<OwnedFd>>,
    /// What the file was when it was opened. The image shows what it is now.
    opened: Option<FileVersion>,
    opened_build_id: Option<Box<[u8]>>,
    /// NFS and FUSE only hide a removed file while it is open, and then its folder cannot be removed.
    pub hinders_removal: bool,
}

impl Object {
    pub fn in_memory(id: ObjectId, name: &str, bytes: Vec<u8>) -> Option<Self> {
        Some(Self {
            id,
            path: name.to_owned(),
            image: Image::from_bytes(bytes).ok()?,
            file: None,
            root: None,
            opened: None,
            opened_build_id: None,
            hinders_removal: false,
        })
    }

    pub fn file_id(&self) -> Option<FileId> {
        Some(self.opened?.file)
    }

    /// Whether it is the file for which `/proc/PID/maps` shows these, and still as it was.
    pub(crate) fn is_named(&self, path: &str, inode: u64) -> bool {
        self.path == path && self.file_id().map_or(0, |it| it.1) == inode && !self.is_overwritten()
    }

    /// Whether the file has been written to since it was opened, so that no offset in it holds.
    pub fn is_overwritten(&self) -> bool {
        let (Some(file), Some(opened)) = (&self.file, self.opened) else {
            return false;
        };
        let differs = |now: FileVersion| (now.size, now.modified) != (opened.size, opened.modified);
        // FUSE may tell root nothing of a file.
        fstat(file).is_ok_and(|it| differs(FileVersion::of(&it)))
            || self.image.build_id() != self.opened_build_id.as_deref()
    }

    /// Whether it was overwritten, and not with a copy of the same build.
    pub(crate) fn is_another_build(&self) -> bool {
        match self.opened_build_id.as_deref() {
            Some(opened) => self.image.build_id() != Some(opened),
            None => self.is_overwritten(),
        }
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or(&self.path)
    }

    /// Whether it is the C library, the loader or the vDSO, which work for whoever calls them.
    pub fn is_system(&self) -> bool {
        let prefixes = ["libc.", "libc-", "libpthread", "ld-", "[vdso]"];
        prefixes.iter().any(|it| self.name().starts_with(it))
    }

    pub(crate) fn named_files(&self) -> NamedFiles {
        NamedFiles {
            root: self.root.clone(),
            owner: self.file.as_ref().and_then(owner_of),
        }
    }
}

/// Opens the files that an object names. It chose their paths, so it gets only what its owner owns,
/// and the system's debug files.
pub(crate) struct NamedFiles {
    root: Option<Arc<OwnedFd>>,
    owner: Option<u32>,
}

pub(crate) fn owner_of(file: &File) -> Option<u32> {
    Some(fstat(file).ok()?.st_uid)
}

impl NamedFiles {
    /// The regular files at `path`: as the object's process sees it, and as the tracer does.
    pub(crate) fn at(&self, path: &str) -> impl Iterator<Item = File> + use<> {
        let owner = self.owner;
        let is_systems = Path::new(path).starts_with(DEBUG_FOLDER) && !path.contains("/../");
        let theirs = (self.root.as_ref()).and_then(|root| locate_in(root, path));
        [theirs, locate(path)]
            .into_iter()
            .flatten()
            .filter(move |located| is_systems || owner_of(located) == owner)
            .filter_map(|located| open_regular(&located).ok())
    }
}

/// Opening a device or a FIFO can block or have effects, so a path is first only located.
const LOCATE_ONLY: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

pub(crate) fn locate(path: impl AsRef<Path>) -> Option<File> {
    let located = open(path.as_ref(), LOCATE_ONLY, Mode::empty());
    located.ok().map(File::from)
}

/// No link leads out of `root`.
pub(crate) fn locate_in(root: impl AsFd, path: &str) -> Option<File> {
    let how = OpenHow::new()
        .flags(LOCATE_ONLY)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT);
    openat2(root, path, how).ok().map(File::from)
}

/// Without a capability, a mapping's link tells its file's name but does not lead there. A file that has been
/// replaced has " (deleted)" after that, so no other is taken for it.
fn locate_by_name(pid: i32, path: &str) -> Option<File> {
    let executable = format!("/proc/{pid}/exe");
    match std::fs::read_link(&executable).is_ok_and(|it| it == Path::new(path)) {
        true => locate(executable),
        false => locate(format!("/proc/{pid}/root{path}")),
    }
}

/// The regular file at a path that the user chose.
pub(crate) fn open_path(path: &Path) -> Option<File> {
    open_regular(&locate(path)?).ok()
}

pub(crate) fn open_regular(located: &File) -> io::Result<File> {
    match fstat(located)?.st_mode & libc::S_IFMT == libc::S_IFREG {
        true => File::open(format!("/proc/self/fd/{}", located.as_raw_fd())),
        false => Err(io::ErrorKind::InvalidInput.into()),
    }
}

/// Device and inode, which is how the kernel knows a probed file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(u64, u64);

impl FileId {
    fn of(status: &FileStat) -> Self {
        Self(status.st_dev, status.st_ino)
    }
}

/// `cp` over a file keeps its inode, and `cp -p` may keep all but its change time.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FileVersion {
    file: FileId,
    size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl FileVersion {
    fn of(status: &FileStat) -> Self {
        Self {
            file: FileId::of(status),
            size: status.st_size as u64,
            modified: (status.st_mtime, status.st_mtime_nsec),
            changed: (status.st_ctime, status.st_ctime_nsec),
        }
    }
}

/// The latest version of a file. It keeps its number when its object is dropped and opened again.
struct CachedFile {
    id: ObjectId,
    version: FileVersion,
    object: Weak<Object>,
    mappings: MapFileLinks,
}

impl CachedFile {
    /// A `chmod`, `mv` or `rm` sets the change time too. A process that has run the file all along
    /// tells those from a copy that hid its traces.
    fn is_still(&self, now: FileVersion) -> bool {
        self.version == now
            || self.object.upgrade().is_some_and(|it| !it.is_overwritten())
                && self
                    .mappings
                    .links
                    .iter()
                    .any(|link| leads_to(link, now.file))
    }
}

/// The links in `/proc/PID/map_files` through which a file was seen.
#[derive(Default)]
struct MapFileLinks {
    links: FxHashSet<String>,
    /// How many there may be before those of ended processes are dropped.
    room: usize,
}

impl MapFileLinks {
    fn add(&mut self, link: String, file: FileId) {
        const LEAST_ROOM: usize = 256;
        if self.links.len() >= self.room.max(LEAST_ROOM) {
            self.links.retain(|link| leads_to(link, file));
            self.room = 2 * self.links.len();
        }
        self.links.insert(link);
    }
}

fn leads_to(link: &str, file: FileId) -> bool {
    stat(link).is_ok_and(|it| FileId::of(&it) == file)
}

/// It holds no file open itself: an object goes with the last address space that has it.
#[derive(Default)]
pub struct ObjectRegistry {
    files: FxHashMap<FileId, CachedFile>,
    vdsos: Vec<Arc<Object>>,
    roots: FxHashMap<FileId, Weak<OwnedFd>>,
    last_id: u32,
    /// The files that could not be read, by path. Whoever tells the user takes them out.
    pub unreadable: BTreeMap<String, io::Error>,
}

impl ObjectRegistry {
    /// The ELF file behind the mapping with just this range, whose path the caller may know.
    pub(crate) fn mapped(
        &mut self,
        pid: i32,
        range: &Range<u64>,
        path: Option<&str>,
    ) -> Option<Arc<Object>> {
        let link = format!("/proc/{pid}/map_files/{:x}-{:x}", range.start, range.end);
        let read_path = || {
            Some(
                std::fs::read_link(&link)
                    .ok()?
                    .to_string_lossy()
                    .into_owned(),
            )
        };
        let path = || path.map(str::to_owned).or_else(read_path);
        let located = locate(&link).or_else(|| locate_by_name(pid, &read_path()?))?;
        let object = self.open(&located, path, pid)?;
        let file = object.file_id()?;
        self.files.get_mut(&file)?.mappings.add(link, file);
        Some(object)
    }

    /// The ELF file that the tracer itself sees at a path.
    pub fn at_path(&mut self, path: &str) -> Option<Arc<Object>> {
        let name = || Some(path.to_owned());
        self.open(&locate(path)?, name, std::process::id() as i32)
    }

    /// An object that has been dropped, if its path still leads to it. No other file is opened.
    pub fn reopen(&mut self, id: ObjectId, path: &str) -> Option<Arc<Object>> {
        let located = locate(path)?;
        let version = FileVersion::of(&fstat(&located).ok()?);
        (self.files.get(&version.file)).filter(|it| it.id == id && it.version == version)?;
        let name = || Some(path.to_owned());
        self.open(&located, name, std::process::id() as i32)
    }

    fn open(
        &mut self,
        located: &File,
        path: impl Fn() -> Option<String>,
        pid: i32,
    ) -> Option<Arc<Object>> {
        let mut give_up = |error: io::Error| {
            let is_worth_telling = error.kind() != io::ErrorKind::InvalidInput;
            (self.unreadable).extend(path().filter(|_| is_worth_telling).zip(Some(error)));
        };
        let status = or_as_user_of(pid, || Ok(fstat(located)?));
        let version = FileVersion::of(&status.map_err(&mut give_up).ok()?);
        let mut known_id = None;
        if let Some(cached) = (self.files.get_mut(&version.file)).filter(|it| it.is_still(version))
        {
            cached.version = version;
            if let Some(object) = cached.object.upgrade() {
                return Some(object);
            }
            known_id = Some(cached.id);
        }
        let opened = or_as_user_of(pid, || {
            let file = open_regular(located)?;
            Ok((Image::open(&file), file))
        });
        // A FUSE file system of another user namespace opens its files, and then refuses root's reads.
        let readable = opened.and_then(|(image, file)| {
            file.read_at(&mut [0], version.size / 2)?;
            Ok((image, file))
        });
        let (image, file) = readable.map_err(give_up).ok()?;
        let (image, path) = (image.ok()?, path()?);
        let object = Arc::new(Object {
            id: known_id.unwrap_or_else(|| self.new_id()),
            path: path.strip_suffix(" (deleted)").unwrap_or(&path).to_owned(),
            hinders_removal: fstatfs(&file).is_ok_and(|it| {
                [NFS_SUPER_MAGIC, FUSE_SUPER_MAGIC].contains(&it.filesystem_type())
                    && !it.flags().contains(FsFlags::ST_RDONLY)
            }),
            file: Some(file),
            root: self.root(pid),
            opened: Some(version),
            opened_build_id: image.build_id().map(Box::from),
            image,
        });
        let cached = CachedFile {
            id: object.id,
            version,
            object: Arc::downgrade(&object),
            mappings: MapFileLinks::default(),
        };
        self.files.insert(version.file, cached);
        Some(object)
    }

    pub(crate) fn vdso(&mut self, bytes: Vec<u8>) -> Option<Arc<Object>> {
        if let Some(known) = self.vdsos.iter().find(|vdso| vdso.image.data() == bytes) {
            return Some(known.clone());
        }
        let mut object = Object::in_memory(ObjectId(0), "[vdso]", bytes)?;
        object.id = self.new_id();
        self.vdsos.push(Arc::new(object));
        self.vdsos.last().cloned()
    }

    pub(crate) fn executable(&self, pid: i32) -> Option<ObjectId> {
        let status = or_as_user_of(pid, || Ok(stat(&*format!("/proc/{pid}/exe"))?)).ok()?;
        Some(self.files.get(&FileId::of(&status))?.id)
    }

    fn root(&mut self, pid: i32) -> Option<Arc<OwnedFd>> {
        let root = locate(format!("/proc/{pid}/root"))?;
        let known = self
            .roots
            .entry(FileId::of(&or_as_user_of(pid, || Ok(fstat(&root)?)).ok()?))
            .or_default();
        let root = known.upgrade().unwrap_or_else(|| Arc::new(root.into()));
        *known = Arc::downgrade(&root);
        Some(root)
    }

    fn new_id(&mut self) -> ObjectId {
        self.last_id += 1;
        ObjectId(self.last_id)
    }
}
