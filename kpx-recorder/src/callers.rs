//! Finds the program's own line behind a call that a binding or a PMPI tool has made.

use core::cell::Cell;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, LittleEndian, Register, RegisterRule,
    UnwindContext, UnwindContextStorage, UnwindSection, UnwindTableRow, X86_64,
};
use kpx_common::recorder::{IN_SCRIPT, Settings, Site};

use crate::objects::{self, Object};
use crate::rows::hash;
use crate::stubs::Frame;

const KNOWN_RULES: usize = 1024;
const DEEPEST_BINDING: usize = 32;

/// How to get from a return address to the frame above, by the unwind tables.
#[derive(Clone, Copy)]
struct Rule {
    address: u64,
    /// The frame ends so far above the stack pointer, or the frame pointer; 0 if that is not known.
    frame_bytes: i32,
    is_from_frame_pointer: bool,
    /// From that end; 0 if the function leaves it alone.
    saved_frame_pointer: i32,
}

pub struct Callers {
    /// `PyGILState_GetThisThreadState`, which needs no lock.
    python_thread: Cell<Option<extern "C" fn() -> u64>>,
    rules: [Cell<Rule>; KNOWN_RULES],
}

/// # Safety
/// The word has to be mapped.
unsafe fn word(address: u64) -> u64 {
    // SAFETY: the caller says so.
    unsafe { (address as *const u64).read_unaligned() }
}

impl Callers {
    pub fn follow(&self, settings: &Settings) {
        if settings.python.is_present() && self.python_thread.get().is_none() {
            let address = objects::find_map(|it| it.function(b"PyGILState_GetThisThreadState"));
            // SAFETY: that is the function's signature, in every version.
            self.python_thread.set(
                address
                    .map(|it| unsafe { core::mem::transmute::<u64, extern "C" fn() -> u64>(it) }),
            );
        }
    }

    #[inline(never)]
    pub fn site(&self, frame: &Frame, settings: &Settings) -> Site {
        let is_binding = |address| settings.bindings.iter().any(|it| it.contains(address));
        let mut address = frame.return_address();
        if is_binding(address)
            && let Some(site) = self.in_script(settings)
        {
            return site;
        }
        let (mut stack_pointer, mut frame_pointer) = (frame.return_slot() + 8, frame.frame_pointer);
        for _ in 0..DEEPEST_BINDING {
            let Some(rule) = is_binding(address)
                .then(|| self.rule(address))
                .filter(|it| it.frame_bytes != 0)
            else {
                break;
            };
            let base = if rule.is_from_frame_pointer {
                frame_pointer
            } else {
                stack_pointer
            };
            stack_pointer = base.wrapping_add_signed(rule.frame_bytes.into());
            // SAFETY: the words lie in a live frame, by the tables that exceptions go by too.
            unsafe {
                address = word(stack_pointer - 8);
                if rule.saved_frame_pointer != 0 {
                    frame_pointer =
                        word(stack_pointer.wrapping_add_signed(rule.saved_frame_pointer.into()));
                }
            }
        }
        [address, 0]
    }

    fn in_script(&self, settings: &Settings) -> Option<Site> {
        let thread = self
            .python_thread
            .get()
            .filter(|_| settings.python.is_present())?();
        // SAFETY: these are the thread's own state and innermost frame, which stay while it is in this call.
        let position = settings
            .python
            .position_in(thread, &|address| Some(unsafe { word(address) }))?;
        (position.code != 0).then_some([position.code | IN_SCRIPT, position.instruction])
    }

    #[inline(always)]
    fn rule(&self, address: u64) -> Rule {
        let known = &self.rules[hash(address) % KNOWN_RULES];
        if known.get().address != address {
            let none = Rule {
                address,
                frame_bytes: 0,
                is_from_frame_pointer: false,
                saved_frame_pointer: 0,
            };
            let object = objects::find_map(|it| it.extent().contains(&address).then_some(*it));
            known.set(
                object
                    .and_then(|it| read_rule(&it, address))
                    .unwrap_or(none),
            );
        }
        known.get()
    }
}

struct OnStack;

impl UnwindContextStorage<usize> for OnStack {
    type Rules = [(Register, RegisterRule<usize>); 8];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

#[cold]
fn read_rule(object: &Object, address: u64) -> Option<Rule> {
    let index_address = object.unwind_index()?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index_address);
    let index = EhFrameHdr::new(object.bytes_at(index_address)?, LittleEndian)
        .parse(&bases, 8)
        .ok()?;
    let tables_address = index.eh_frame_ptr().direct().ok()?;
    let (tables, bases) = (
        EhFrame::new(object.bytes_at(tables_address)?, LittleEndian),
        bases.set_eh_frame(tables_address),
    );
    let mut context = UnwindContext::<usize, OnStack>::new_in();
    let row = (index.table()?)
        .unwind_info_for_address(
            &tables,
            &bases,
            &mut context,
            address - 1,
            EhFrame::cie_from_offset,
        )
        .ok()?;
    let CfaRule::RegisterAndOffset {
        register: register @ (X86_64::RSP | X86_64::RBP),
        offset,
    } = *row.cfa()
    else {
        return None;
    };
    let saved_frame_pointer = match row.register(X86_64::RBP) {
        Some(RegisterRule::Offset(offset)) => offset as i32,
        None | Some(RegisterRule::SameValue) => 0,
        Some(_) => return None,
    };
    (row.register(X86_64::RA) == Some(RegisterRule::Offset(-8))).then_some(Rule {
        address,
        frame_bytes: offset as i32,
        is_from_frame_pointer: register == X86_64::RBP,
        saved_frame_pointer,
    })
}
