use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use kpx_common::handles::{Field, Layout, Shape};

use super::*;
use crate::image::Image;

/// Compares what is derived with what the library itself tells a running rank.
fn check_live(
    mut compiler: Command,
    launcher: impl Fn() -> Command,
    handles: HandleRepresentation,
) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("objects.c"), include_str!("objects.c")).unwrap();
    assert!(
        compiler
            .arg("objects.c")
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    for threaded in ["0", "1"] {
        let mut job = launcher()
            .args(["-n", "3", "./a.out", threaded])
            .current_dir(&folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(job.stdout.take().unwrap())
            .lines()
            .map(Result::unwrap);
        let lines: Vec<_> = output.take_while(|line| line != "ready").collect();
        check_objects(&lines, handles);
        assert!(job.wait().unwrap().success());
    }
}

fn check_objects(lines: &[String], handles: HandleRepresentation) {
    let process: Vec<_> = lines[0].splitn(3, ' ').collect();
    let memory = File::open(format!("/proc/{}/mem", process[0])).unwrap();
    let bias = process[1].parse().unwrap();
    let image = Image::open(&File::open(process[2]).unwrap()).unwrap();
    let read = |address| {
        let mut word = [0; 8];
        memory.read_exact_at(&mut word, address).ok()?;
        Some(u64::from_le_bytes(word))
    };
    let layout = layout(&image, handles).rebased(bias);
    let library = RunningLibrary {
        parts: vec![(&image, bias)],
        layout: &layout,
        read: &read,
    };
    assert!(lines.last().unwrap().starts_with("flat"));
    let (mut world, mut window) = (0, 0);
    for line in &lines[1..] {
        let (kind, numbers) = line.split_once(' ').unwrap();
        let numbers: Vec<i64> = numbers
            .split(' ')
            .map(|number| number.parse().unwrap())
            .collect();
        let handle = numbers[0].cast_unsigned();
        let [a, b, c] = [1, 2, 3].map(|index| numbers[index] as i32);
        match kind {
            "world" => {
                world = handle;
                assert_eq!(library.allows_threads(), Some(a == 1));
            }
            "members" => {
                let expected: Vec<_> = [a, b, c].into_iter().flat_map(u32::try_from).collect();
                let found = library.members([handle, world], expected.len() as u32);
                assert_eq!(found, Some(expected), "{line}");
            }
            "file" | "window" => {
                window = handle;
                let side = if kind == "file" {
                    Group::File
                } else {
                    Group::Window
                };
                let shape = library
                    .group_shape(handle, side)
                    .map(|it| [it.rank, it.size]);
                assert_eq!(shape, Some([1, 3]), "{line}");
                let found = library.world_ranks([handle, world], side, &[0, 1, 2]);
                assert_eq!(
                    found,
                    Some([a, b, c].map(i32::cast_unsigned).into()),
                    "{line}"
                );
            }
            "group" => assert_eq!(
                library.ranks_in_window(handle, window),
                Some([a, b].map(i32::cast_unsigned).into())
            ),
            "neighbours" => {
                let found = library
                    .neighbours(handle)
                    .and_then(|it| library.neighbour_ranks(handle, it));
                assert_eq!(
                    found.map(|[from, to]| [from[0], to[0], to[1]]),
                    Some([a, b, c]),
                    "{line}"
                );
            }
            "datatype" => assert_eq!(
                layout.datatype_size(handle, &read),
                Some(a as u64),
                "{line}"
            ),
            "communicator" => assert_eq!(
                layout.shape(handle, &read),
                Shape {
                    rank: a,
                    size: b,
                    remote_size: c
                },
                "{line}"
            ),
            _ => {
                let expected = Neighbours {
                    sources: a as u32,
                    destinations: b as u32,
                    missing: c as u64,
                };
                assert_eq!(
                    library.neighbours(handle),
                    (kind == "topology").then_some(expected),
                    "{line}"
                );
            }
        }
    }
}

#[test]
fn reads_the_objects_of_a_running_open_mpi_rank() {
    let launcher = || {
        let mut launcher = Command::new("mpirun.openmpi");
        launcher.args(["--allow-run-as-root", "--oversubscribe"]);
        launcher
    };
    check_live(
        Command::new("mpicc.openmpi"),
        launcher,
        HandleRepresentation::Pointers,
    );
}

#[test]
fn reads_the_objects_of_a_running_mpich_rank() {
    check_live(
        Command::new("mpicc.mpich"),
        || Command::new("mpirun.mpich"),
        HandleRepresentation::Integers,
    );
}

#[test]
fn offsets_come_from_the_path_that_succeeds() {
    let image = Image::assemble(
        "function PMPI_Comm_size; test rdi, rdi; jne 1f
            mov eax, [rdi+4]; mov [rsi], eax; mov eax, 5; ret
            1: push rbx; mov rbx, rsi; mov rdi, [rdi+0x30]; call size@PLT
            mov [rbx], eax; xor eax, eax; pop rbx; ret; end PMPI_Comm_size
        function size; mov eax, [rdi+0x14]; ret; end size",
    );
    assert_eq!(
        layout(&image, HandleRepresentation::Pointers).size,
        Field {
            pointer: 0x30,
            offset: 0x14,
            bytes: 4
        }
    );
}

#[test]
fn an_accessor_that_is_not_understood_leaves_its_field_unknown() {
    for body in [
        "1: jmp 1b",
        "1: je 1b; jmp 1b",
        "1: call 1b",
        "mov eax, [rdi+8]; inc eax",
        "mov eax, [rdi+8]; bswap eax",
        "call elsewhere@PLT",
        "ud2",
    ] {
        let image = Image::assemble(&format!(
            "function PMPI_Comm_rank; {body}; mov [rsi], eax; xor eax, eax; ret; end PMPI_Comm_rank"
        ));
        assert_eq!(
            layout(&image, HandleRepresentation::Pointers),
            Layout {
                handle_bytes: 8,
                ..Layout::default()
            },
            "{body}"
        );
    }
}
