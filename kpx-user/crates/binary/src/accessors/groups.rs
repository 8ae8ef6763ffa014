//! Asks a running rank's MPI library who is in a communicator, a window, a file or a group.

use kpx_common::capture::MAX_NEIGHBOURS;
use kpx_common::handles::Shape;

use super::call::{LibraryInterpreter, ReturnState};
use super::queries::{RunningLibrary, natural};
use super::value::Value;

/// The functions that give a communicator's own group and its remote one, and that translate ranks.
type GroupFunctions = [&'static str; 3];

const ON_HANDLES: GroupFunctions = [
    "PMPI_Comm_group",
    "PMPI_Comm_remote_group",
    "PMPI_Group_translate_ranks",
];
/// What those call in MPICH and Open MPI. A static link may have left only these.
const ON_OBJECTS: [GroupFunctions; 2] = [
    [
        "MPIR_Comm_group_impl",
        "MPIR_Comm_remote_group_impl",
        "MPIR_Group_translate_ranks_impl",
    ],
    ["ompi_comm_group", "", "ompi_group_translate_ranks"],
];

/// One side of a communicator, of which only an intercommunicator has a remote one; or what has one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    Local,
    Remote,
    Window,
    File,
}

impl Group {
    fn function(self, [own, remote, _]: GroupFunctions) -> &'static str {
        match self {
            Self::Local => own,
            Self::Remote => remote,
            Self::Window => "PMPI_Win_get_group",
            Self::File => "PMPI_File_get_group",
        }
    }
}

impl RunningLibrary<'_> {
    /// The ranks in `world` of the `size` members of the intracommunicator `comm`.
    pub fn members(&self, handles: [u64; 2], size: u32) -> Option<Vec<u32>> {
        const MOST_MEMBERS: u32 = 1 << 16;
        let ranks = (size <= MOST_MEMBERS).then(|| Vec::from_iter(0..size))?;
        self.world_ranks(handles, Group::Local, &ranks)
    }

    /// For a handle and the world: the world ranks of some `ranks` of one of its groups. `None` if any has none.
    pub fn world_ranks(&self, handles: [u64; 2], side: Group, ranks: &[u32]) -> Option<Vec<u32>> {
        self.interpret(|library| {
            let by = |functions: GroupFunctions, [own, world]: [u64; 2]| {
                let (returned, group) = group_of(library, None, own, side.function(functions))?;
                let (returned, everyone) = group_of(library, Some(returned), world, functions[0])?;
                translate(library, returned, functions[2], [group, everyone], ranks)
            };
            by(ON_HANDLES, handles).or_else(|| {
                matches!(side, Group::Local | Group::Remote).then_some(())?;
                let [comm, world] = handles.map(|it| self.layout.communicator(it, &self.read));
                let objects = [comm?, world?];
                ON_OBJECTS.into_iter().find_map(|it| by(it, objects))
            })
        })
    }

    /// Of a window or a file.
    pub fn group_shape(&self, handle: u64, side: Group) -> Option<Shape> {
        self.interpret(|library| {
            let number = |function| {
                let (returned, group) = group_of(library, None, handle, side.function(ON_HANDLES))?;
                let arguments = [group, ReturnState::output(1)];
                library.call_after(Some(returned), function, &arguments, |it| {
                    it.numbers(1, 1)?.pop()
                })
            };
            let (rank, size) = (number("PMPI_Group_rank")?, number("PMPI_Group_size")?);
            (0..size).contains(&rank).then_some(Shape {
                rank,
                size,
                remote_size: 0,
            })
        })
    }

    /// The ranks that a group's members have in a window.
    pub fn ranks_in_window(&self, group: u64, window: u64) -> Option<Vec<u32>> {
        self.interpret(|library| {
            let size = library.call("PMPI_Group_size", &[Value::Known(group)], |[it]| {
                natural(&it)
            })?;
            let ranks = (size as usize <= MAX_NEIGHBOURS).then(|| Vec::from_iter(0..size))?;
            let (returned, whole) =
                group_of(library, None, window, Group::Window.function(ON_HANDLES))?;
            translate(
                library,
                returned,
                ON_HANDLES[2],
                [Value::Known(group), whole],
                &ranks,
            )
        })
    }
}

fn group_of(
    library: &LibraryInterpreter,
    earlier: Option<ReturnState>,
    handle: u64,
    function: &str,
) -> Option<(ReturnState, Value)> {
    let output = ReturnState::output(0);
    let arguments = [Value::Known(handle), output.clone()];
    let returned = library.call_after(earlier, function, &arguments, Some)?;
    let group = [8, 4]
        .into_iter()
        .find_map(|bytes| returned.read(output.clone(), bytes).known())?;
    Some((returned, Value::Known(group)))
}

fn translate(
    library: &LibraryInterpreter,
    mut earlier: ReturnState,
    function: &str,
    [from, to]: [Value; 2],
    ranks: &[u32],
) -> Option<Vec<u32>> {
    let size = u32::try_from(ranks.len()).ok()?;
    for (index, &rank) in (0..).zip(ranks) {
        earlier.write(
            &ReturnState::element(1, index),
            4,
            Value::Known(rank.into()),
        );
    }
    let arguments = [
        from,
        Value::Known(size.into()),
        ReturnState::output(1),
        to,
        ReturnState::output(2),
    ];
    library.call_after(Some(earlier), function, &arguments, |returned| {
        returned
            .numbers(2, size)?
            .into_iter()
            .map(|it| it.try_into().ok())
            .collect()
    })
}
