//! The functions of OTF2 3 that the export calls, found at run time.

use std::ffi::{CStr, c_char, c_int, c_void};

use anyhow::{Context, Result, bail, ensure};

/// Upstream's name and Debian's, with and without the development package.
const NAMES: [&str; 3] = ["libotf2.so", "libotf2.so.10", "libopen-trace-format2.so.10"];
const INSTALL: &str = "install it (on Debian: libotf2-trace-dev)";
const FLUSH: u8 = 1;

/// An archive, or one of its writers.
pub type Handle = *mut c_void;
pub type Status = c_int;

#[repr(C)]
pub struct FlushCallbacks {
    before: extern "C" fn(Handle, u8, u64, Handle, bool) -> u8,
    /// Without one, flushes leave no events in the trace.
    after: Option<extern "C" fn()>,
}

extern "C" fn always_flush(_: Handle, _: u8, _: u64, _: Handle, _: bool) -> u8 {
    FLUSH
}

pub static ALWAYS_FLUSH: FlushCallbacks = FlushCallbacks {
    before: always_flush,
    after: None,
};

macro_rules! functions {
    ($($field:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Otf2Library {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
            _loaded: libloading::Library,
        }

        impl Otf2Library {
            fn bind(loaded: libloading::Library) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: each type is the one in OTF2 3's headers, and `_loaded` keeps the code mapped.
                    $($field: *unsafe { loaded.get(concat!("OTF2_", $symbol)) }?,)*
                    _loaded: loaded,
                })
            }
        }
    };
}

functions! {
    describe = "Error_GetDescription" (Status) -> *const c_char;
    open = "Archive_Open" (*const c_char, *const c_char, u8, u64, u64, u8, u8) -> Handle;
    close = "Archive_Close" (Handle) -> Status;
    set_flush = "Archive_SetFlushCallbacks" (Handle, *const FlushCallbacks, Handle) -> Status;
    set_serial = "Archive_SetSerialCollectiveCallbacks" (Handle) -> Status;
    set_creator = "Archive_SetCreator" (Handle, *const c_char) -> Status;
    open_events = "Archive_OpenEvtFiles" (Handle) -> Status;
    close_events = "Archive_CloseEvtFiles" (Handle) -> Status;
    event_writer = "Archive_GetEvtWriter" (Handle, u64) -> Handle;
    close_event_writer = "Archive_CloseEvtWriter" (Handle, Handle) -> Status;
    open_locals = "Archive_OpenDefFiles" (Handle) -> Status;
    close_locals = "Archive_CloseDefFiles" (Handle) -> Status;
    local_writer = "Archive_GetDefWriter" (Handle, u64) -> Handle;
    close_local_writer = "Archive_CloseDefWriter" (Handle, Handle) -> Status;
    global_writer = "Archive_GetGlobalDefWriter" (Handle) -> Handle;
    enter = "EvtWriter_Enter" (Handle, Handle, u64, u32) -> Status;
    leave = "EvtWriter_Leave" (Handle, Handle, u64, u32) -> Status;
    send = "EvtWriter_MpiSend" (Handle, Handle, u64, u32, u32, u32, u64) -> Status;
    receive = "EvtWriter_MpiRecv" (Handle, Handle, u64, u32, u32, u32, u64) -> Status;
    start_send = "EvtWriter_MpiIsend" (Handle, Handle, u64, u32, u32, u32, u64, u64) -> Status;
    end_send = "EvtWriter_MpiIsendComplete" (Handle, Handle, u64, u64) -> Status;
    start_receive = "EvtWriter_MpiIrecvRequest" (Handle, Handle, u64, u64) -> Status;
    end_receive = "EvtWriter_MpiIrecv" (Handle, Handle, u64, u32, u32, u32, u64, u64) -> Status;
    begin_collective = "EvtWriter_MpiCollectiveBegin" (Handle, Handle, u64) -> Status;
    end_collective = "EvtWriter_MpiCollectiveEnd" (Handle, Handle, u64, u8, u32, u32, u64, u64) -> Status;
    start_collective = "EvtWriter_NonBlockingCollectiveRequest" (Handle, Handle, u64, u64) -> Status;
    complete_collective = "EvtWriter_NonBlockingCollectiveComplete" (Handle, Handle, u64, u8, u32, u32, u64, u64, u64) -> Status;
    begin_on_window = "EvtWriter_RmaCollectiveBegin" (Handle, Handle, u64) -> Status;
    end_on_window = "EvtWriter_RmaCollectiveEnd" (Handle, Handle, u64, u8, u32, u32, u32, u64, u64) -> Status;
    group_sync = "EvtWriter_RmaGroupSync" (Handle, Handle, u64, u32, u32, u32) -> Status;
    lock = "EvtWriter_RmaRequestLock" (Handle, Handle, u64, u32, u32, u64, u8) -> Status;
    unlock = "EvtWriter_RmaReleaseLock" (Handle, Handle, u64, u32, u32, u64) -> Status;
    put = "EvtWriter_RmaPut" (Handle, Handle, u64, u32, u32, u64, u64) -> Status;
    get = "EvtWriter_RmaGet" (Handle, Handle, u64, u32, u32, u64, u64) -> Status;
    atomic = "EvtWriter_RmaAtomic" (Handle, Handle, u64, u32, u32, u8, u64, u64, u64) -> Status;
    complete_access = "EvtWriter_RmaOpCompleteBlocking" (Handle, Handle, u64, u32, u64) -> Status;
    window = "GlobalDefWriter_WriteRmaWin" (Handle, u32, u32, u32, u32) -> Status;
    clock = "GlobalDefWriter_WriteClockProperties" (Handle, u64, u64, u64, u64) -> Status;
    string = "GlobalDefWriter_WriteString" (Handle, u32, *const c_char) -> Status;
    region = "GlobalDefWriter_WriteRegion" (Handle, u32, u32, u32, u32, u8, u8, u32, u32, u32, u32) -> Status;
    node = "GlobalDefWriter_WriteSystemTreeNode" (Handle, u32, u32, u32, u32) -> Status;
    process = "GlobalDefWriter_WriteLocationGroup" (Handle, u32, u32, u8, u32, u32) -> Status;
    location = "GlobalDefWriter_WriteLocation" (Handle, u64, u32, u8, u64, u32) -> Status;
    group = "GlobalDefWriter_WriteGroup" (Handle, u32, u32, u8, u8, u32, u32, *const u64) -> Status;
    communicator = "GlobalDefWriter_WriteComm" (Handle, u32, u32, u32, u32, u32) -> Status;
    _new_in_version_3 = "GlobalDefWriter_WriteInterComm" () -> Status;
}

impl Otf2Library {
    pub fn load() -> Result<Self> {
        ensure!(
            !cfg!(target_feature = "crt-static"),
            "a static kpx-trace cannot load the OTF2 library; {INSTALL}, and export with the kpx-trace of the .deb or of `cargo install`"
        );
        // SAFETY: the library has no initialisers that need anything of us.
        let open = |name| unsafe { libloading::Library::new(name) }.ok();
        let loaded = (NAMES.into_iter().find_map(open)).with_context(|| {
            format!("cannot load the OTF2 library; {INSTALL}, or put its folder in LD_LIBRARY_PATH")
        })?;
        Self::bind(loaded).with_context(|| format!("this needs OTF2 3 or later; {INSTALL}"))
    }

    pub fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a constant string for any code.
        let description = unsafe { CStr::from_ptr((self.describe)(status)) };
        bail!("OTF2: {}", description.to_string_lossy())
    }
}
