//! Says which function, source line and loops an address of an ELF file belongs to.

pub mod debug_info;
pub mod names;
mod sections;
mod split_dwarf;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use addr2line::{Context, LookupContinuation, LookupResult};
use gimli::{AttributeValue, Dwarf, Reader as _, UnitOffset, UnitRef, constants};
use rustc_hash::{FxHashMap, FxHashSet};

use self::debug_info::{DebugInfo, DwarfReader};
use self::split_dwarf::{SplitUnits, first_unit};
use crate::callee::instructions;
use crate::computation::{Work, sampled_work, vectorizable_bits};
use crate::image::Image;
use crate::loops::{ControlFlow, MachineLoop};
use crate::objects::{Object, ObjectId};
use crate::source::SourceFrame;

const MAX_INLINED_FRAMES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressDescription {
    pub function_start: Option<u64>,
    /// The innermost inlined function first, the physical one last. Never empty.
    pub frames: Vec<SourceFrame>,
    /// For each frame, where its function is declared; 0 or missing if unknown.
    pub declared_lines: Vec<u32>,
    /// Innermost first.
    pub loops: Vec<SourceLoop>,
    /// What a thread that is sampled here has been doing.
    pub work: Option<Work>,
}

impl AddressDescription {
    fn unknown() -> Self {
        Self {
            frames: vec![SourceFrame::default()],
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLoop {
    pub start: u64,
    /// The function in whose source the loop stands, which may have been inlined.
    pub function: Option<String>,
    pub file: Option<String>,
    pub from_line: Option<u32>,
    pub to_line: Option<u32>,
    /// The size of its numbers, if it computes in scalars and need not.
    pub vectorizable_bits: Option<u32>,
}

/// Reads an object's symbols and DWARF when it is first asked about it.
#[derive(Default)]
pub struct Symbolizer {
    objects: FxHashMap<ObjectId, ObjectSymbolizer>,
    /// The objects whose DWARF has not been asked for yet.
    tables: FxHashMap<ObjectId, DebugInfo>,
}

pub struct ObjectSymbolizer {
    source: SourceMap,
    /// By the function's start.
    flows: FxHashMap<u64, Option<ControlFlow>>,
    /// By the loop's start.
    loops: FxHashMap<u64, SourceLoop>,
}

impl Symbolizer {
    /// Names a function from the symbol table alone, which takes next to no time or memory.
    pub fn name(&mut self, object: &Object, address: u64) -> AddressDescription {
        if object.is_another_build() {
            return AddressDescription::unknown();
        }
        let info = match self.objects.get(&object.id) {
            Some(known) => &known.source.info,
            None => self
                .tables
                .entry(object.id)
                .or_insert_with(|| DebugInfo::load(object)),
        };
        let function_start = info.function_at(address).map(|function| function.start);
        let symbol = function_start.and_then(|start| info.symbol_starting_at(start));
        AddressDescription {
            function_start,
            frames: vec![SourceFrame {
                function: symbol.map(names::display),
                ..SourceFrame::default()
            }],
            ..AddressDescription::default()
        }
    }

    pub fn describe(&mut self, object: &Object, address: u64) -> AddressDescription {
        if object.is_another_build() {
            return AddressDescription::unknown();
        }
        let symbolizer = self.objects.entry(object.id).or_insert_with(|| {
            let info = self.tables.remove(&object.id);
            let info = info.unwrap_or_else(|| DebugInfo::load(object));
            ObjectSymbolizer::new(SourceMap::new(object, info))
        });
        symbolizer.describe(Some(&object.image), address)
    }
}

impl ObjectSymbolizer {
    pub fn new(source: SourceMap) -> Self {
        Self {
            source,
            flows: FxHashMap::default(),
            loops: FxHashMap::default(),
        }
    }

    /// Without the object's machine code there are no loops.
    pub fn describe(&mut self, code: Option<&Image>, address: u64) -> AddressDescription {
        let source = &self.source;
        let function = source.info.function_at(address);
        let (mut loops, mut work) = (Vec::new(), None);
        if let Some((code, function)) = code.zip(function.clone()) {
            let flow = self.flows.entry(function.start);
            let flow = flow.or_insert_with(|| ControlFlow::of(code, function));
            let next = instructions(code, address).next();
            work = (flow.as_ref().zip(next))
                .map(|(flow, next)| sampled_work(&next, flow.instructions_before(code, address)));
            for found in flow.iter().flat_map(|it| it.loops_around(address)) {
                let named = self.loops.entry(found.start);
                loops.push(
                    named
                        .or_insert_with(|| source.name_loop(code, found))
                        .clone(),
                );
            }
        }
        AddressDescription {
            function_start: function.map(|function| function.start),
            frames: source.frames(address),
            declared_lines: source.declared_lines(address),
            loops,
            work,
        }
    }
}

/// What links one object's addresses to its source code.
pub struct SourceMap {
    pub info: DebugInfo,
    pub dwarf: Option<Arc<Dwarf<DwarfReader>>>,
    context: Option<Context<DwarfReader>>,
    split: Option<SplitUnits>,
}

/// A function, or one inlined copy of it, and the place in it that an address has reached.
pub struct FunctionScope<'a> {
    pub entry: Option<UnitOffset>,
    symbol: Option<DwarfReader>,
    file: Option<&'a str>,
    line: Option<u32>,
}

impl SourceMap {
    pub fn new(object: &Object, info: DebugInfo) -> Self {
        let dwarf = info.dwarf(object).map(Arc::new);
        let context = dwarf
            .clone()
            .and_then(|it| Context::from_arc_dwarf(it).ok());
        let split = (dwarf.clone()).map(|it| SplitUnits::new(object, it, info.split_files.clone()));
        Self {
            info,
            dwarf,
            context,
            split,
        }
    }

    /// Whether it has DWARF that cannot be read.
    pub fn is_damaged(&self) -> bool {
        (self.dwarf.as_ref()).is_some_and(|it| self.context.is_none() || first_unit(it).is_none())
    }

    /// Gives a look-up the split units that it asks for.
    fn complete<L: LookupContinuation<Buf = DwarfReader>>(
        &self,
        mut lookup: LookupResult<L>,
    ) -> L::Output {
        loop {
            lookup = match lookup {
                LookupResult::Output(found) => return found,
                LookupResult::Load { load, continuation } => {
                    continuation.resume(self.split.as_ref().and_then(|it| it.load(load.dwo_id)))
                }
            };
        }
    }

    fn unit_at(&self, address: u64) -> Option<UnitRef<'_, DwarfReader>> {
        self.complete(self.context.as_ref()?.find_dwarf_and_unit(address))
    }

    /// Whether the unit's line table marks where each copy of each statement starts, as GCC's does for
    /// optimised C and C++. In other units the `is_stmt` flag says little.
    pub fn marks_statements(&self, unit: UnitRef<DwarfReader>) -> bool {
        let producer = producer(unit).or_else(|| {
            let split = self.split.as_ref()?.load(unit.dwo_id?)?;
            producer(first_unit(&split)?.unit_ref(&split))
        });
        producer.is_some_and(|producer| {
            let level = producer.split(' ').rfind(|it| it.starts_with("-O"));
            producer.starts_with("GNU C") && level.is_some_and(|it| it != "-O0")
        })
    }

    /// The physical function first, then what was inlined into it.
    pub fn scopes(&self, address: u64) -> Vec<FunctionScope<'_>> {
        let Some(context) = &self.context else {
            return Vec::new();
        };
        let Ok(mut frames) = self.complete(context.find_frames(address)) else {
            // The line table may be whole where the functions are not.
            let location = context.find_location(address).ok().flatten();
            return Vec::from_iter(location.map(|it| FunctionScope {
                entry: None,
                symbol: None,
                file: it.file,
                line: it.line.filter(|&line| line > 0),
            }));
        };
        let mut scopes: Vec<_> = std::iter::from_fn(|| frames.next().ok()?)
            .take(MAX_INLINED_FRAMES)
            .map(|frame| FunctionScope {
                entry: frame.dw_die_offset,
                symbol: frame.function.map(|function| function.name),
                file: frame.location.as_ref().and_then(|it| it.file),
                line: frame
                    .location
                    .and_then(|it| it.line)
                    .filter(|&line| line > 0),
            })
            .collect();
        scopes.reverse();
        scopes
    }

    pub fn frames(&self, address: u64) -> Vec<SourceFrame> {
        let scopes = self.scopes(address);
        let mut frames: Vec<_> = (scopes.iter())
            .map(|scope| SourceFrame {
                function: (scope.symbol.as_ref())
                    .and_then(|symbol| Some(names::display(&symbol.to_string_lossy().ok()?))),
                file: scope.file.map(str::to_owned),
                line: scope.line,
            })
            .collect();
        if frames.is_empty() {
            frames.push(SourceFrame::default());
        }
        // DWARF gives a C++ function with internal linkage no qualified name; its symbol does.
        let function = self.info.function_at(address);
        if let Some(symbol) = function.and_then(|it| self.info.symbol_starting_at(it.start)) {
            frames[0].function = Some(names::display(symbol));
        }
        frames.reverse();
        frames
    }

    fn declared_lines(&self, address: u64) -> Vec<u32> {
        let line = |scope: &FunctionScope| {
            let unit = self.unit_at(address)?;
            let mut entry = unit.entry(scope.entry?).ok()?;
            // A copy refers to the function's definition, and that may refer to a prototype.
            for link in [
                constants::DW_AT_abstract_origin,
                constants::DW_AT_specification,
            ] {
                if let Some(AttributeValue::UnitRef(next)) = entry.attr_value(link)
                    && !entry.has_attr(constants::DW_AT_decl_line)
                {
                    entry = unit.entry(next).ok()?;
                }
            }
            entry
                .attr_value(constants::DW_AT_decl_line)?
                .udata_value()?
                .try_into()
                .ok()
        };
        self.scopes(address)
            .iter()
            .rev()
            .map(|scope| line(scope).unwrap_or(0))
            .collect()
    }

    /// A loop belongs to the innermost scope that holds all its deciding branches. It spans the
    /// lines of that scope from its test, or its first instruction, to the last one in its body.
    fn name_loop(&self, image: &Image, found: &MachineLoop) -> SourceLoop {
        let branches: Vec<_> = found.branches.iter().map(|&it| self.scopes(it)).collect();
        let first = &branches[0];
        let shared = |other: &Vec<FunctionScope>| {
            first
                .iter()
                .zip(other)
                .take_while(|(a, b)| a.entry == b.entry)
                .count()
        };
        let depth = branches
            .iter()
            .map(shared)
            .min()
            .unwrap_or(0)
            .saturating_sub(1);
        let line_at = |address| {
            let (owner, scopes) = (first.get(depth)?, self.scopes(address));
            let scope = scopes.get(depth)?;
            scope
                .line
                .filter(|_| scope.entry == owner.entry && scope.file == owner.file)
        };
        let opening = found.branches.iter().copied().chain([found.start]);
        let from_line = opening.filter_map(line_at).min();
        let body = found.body(image);
        // Optimisers move pieces of later statements into a loop, but not their starts.
        let statements = self.statement_lines(found);
        let lines = body
            .iter()
            .map(|it| it.ip())
            .filter_map(line_at)
            .filter(|line| statements.as_ref().is_none_or(|it| it.contains(line)));
        let owner = self
            .frames(found.branches[0])
            .into_iter()
            .rev()
            .nth(depth)
            .unwrap_or_default();
        SourceLoop {
            start: found.start,
            function: owner.function,
            file: owner.file,
            from_line,
            to_line: from_line.map(|first| lines.fold(first, u32::max)),
            vectorizable_bits: vectorizable_bits(&body),
        }
    }

    /// The lines of the statements that start in a loop, if the compiler marked them.
    fn statement_lines(&self, found: &MachineLoop) -> Option<FxHashSet<u32>> {
        let unit = self.unit_at(found.start)?;
        self.marks_statements(unit).then_some(())?;
        let skeleton = (unit.dwo_id).and_then(|id| self.split.as_ref()?.skeleton(id));
        let mut rows = skeleton.unwrap_or(unit).line_program.clone()?.rows();
        let mut lines = FxHashSet::default();
        while let Some((_, row)) = rows.next_row().ok()? {
            if row.is_stmt() && found.contains(row.address()) {
                lines.extend(row.line().and_then(|line| u32::try_from(line.get()).ok()));
            }
        }
        Some(lines)
    }
}

/// The compiler and its options.
fn producer(unit: UnitRef<DwarfReader>) -> Option<String> {
    let root = unit.entry(unit.header.root_offset()).ok()?;
    let producer = unit.attr_string(root.attr_value(constants::DW_AT_producer)?);
    Some(producer.ok()?.to_string().ok()?.into_owned())
}
