use kpx_records::{Frame, Location, Object, Source, SourceLine};

use super::*;

mod call_tree;

const OBJECTS: [&str; 5] = ["app", "libc", "libgomp", "libblas", "libpython3"];

/// Builds a catalog from stacks such as `main:9 solve:4*+step:2 libc:sin MPI_Send`, outermost
/// first. `+` joins a function to one inlined into it, and `*` puts a loop around its line.
/// A function is declared on the line that the length of its name gives. `?7` is a function
/// without a symbol, and a stack that starts with `...` is cut short.
struct Sketch {
    catalog: Catalog,
    locations: FxHashMap<String, u32>,
    starts: FxHashMap<String, u64>,
    frames: u32,
}

impl Sketch {
    fn new() -> Self {
        let mut catalog = Catalog::default();
        catalog.call_names = vec!["MPI_Send".to_owned()];
        for (id, name) in (1..).zip(OBJECTS) {
            catalog.add_object(Object {
                id,
                path: format!("/lib/{name}.so"),
                ..Object::default()
            });
        }
        Self {
            catalog,
            locations: FxHashMap::default(),
            starts: FxHashMap::default(),
            frames: 0,
        }
    }

    fn location(&mut self, text: &str) -> u32 {
        let next = self.locations.len() as u32 + 1;
        let id = *self.locations.entry(text.to_owned()).or_insert(next);
        let mut source = Source {
            location: id,
            ..Source::default()
        };
        let in_library = (1..)
            .zip(OBJECTS)
            .find_map(|(object, name)| Some((object, text.strip_prefix(name)?.strip_prefix(':')?)));
        let (object, text) = in_library.unwrap_or((1, text));
        for part in text.rsplit('+') {
            let (name, line) = part
                .trim_end_matches('*')
                .split_once(':')
                .unwrap_or((part, ""));
            let (function, line) = (Some(name.replace('?', "app+0x")), line.parse().ok());
            let file = line.map(|_| "app.c".to_owned());
            source.function_start = Some(*self.starts.entry(name.to_owned()).or_insert(id.into()));
            source
                .loops
                .extend(part.ends_with('*').then(|| kpx_records::Loop {
                    vectorizable_bits: 0,
                    start: id.into(),
                    function: function.clone(),
                    file: file.clone(),
                    from_line: line,
                    to_line: line,
                }));
            source.declared_lines.push(name.len() as u32);
            source.lines.push(SourceLine {
                function,
                file,
                line,
            });
        }
        self.catalog.add_location(Location {
            id,
            object,
            address: id.into(),
            function_start: None,
        });
        self.catalog.add_source(source);
        id
    }

    fn rank(&mut self, rank: u32, stacks: &[(&str, f64)]) -> RankSamples {
        let mut seconds_by_frame = FxHashMap::default();
        for &(stack, seconds) in stacks {
            let whole = stack.trim_start_matches("... ");
            let leaf = whole.split(' ').fold(0, |caller, text| {
                let (location, call) = if text == "MPI_Send" {
                    (0, 1)
                } else {
                    (self.location(text), 0)
                };
                self.frames += 1;
                self.catalog.add_frame(Frame {
                    id: self.frames,
                    caller,
                    location,
                    call,
                    cut_short: caller == 0 && whole != stack,
                    openmp: 0,
                });
                self.frames
            });
            seconds_by_frame.insert(leaf, seconds);
        }
        RankSamples {
            rank,
            seconds_by_frame,
        }
    }

    fn counted(&mut self, place: &str, line: Option<u32>, count: u64) -> CounterTotal {
        let counter = Counter {
            function: place.split(':').next().unwrap().to_owned(),
            file: line.map(|_| "app.c".to_owned()),
            line,
            location: self.location(place),
            ..Counter::default()
        };
        CounterTotal {
            counter,
            count,
            exact: true,
        }
    }
}

#[test]
fn splits_self_from_total_through_inlining_recursion_and_mpi() {
    let mut sketch = Sketch::new();
    let ranks = [
        sketch.rank(
            0,
            &[
                ("main:9 solve:5 solve:4*+step:2*", 4.0),
                ("main:9 solve:6 MPI_Send", 2.0),
            ],
        ),
        sketch.rank(
            7,
            &[("main:9 solve:4*+step:2*", 8.0), ("main:9 solve:4*", 1.0)],
        ),
    ];
    let Profile {
        functions,
        loops,
        lines,
        ..
    } = profile(&sketch.catalog, &ranks, &[]);
    let named: Vec<_> = (functions.iter())
        .map(|it| (it.name.as_str(), it.time.self_s, it.time.total_s))
        .collect();
    assert_eq!(
        named,
        [
            ("step", 12.0, 12.0),
            ("MPI_Send", 2.0, 2.0),
            ("solve", 1.0, 15.0),
            ("main", 0.0, 15.0)
        ]
    );
    assert_eq!([functions[0].line, functions[2].line], [Some(4), Some(5)]);
    let spread = |min_s, mean_s, max_s, max_rank| Spread {
        min_s,
        mean_s,
        max_s,
        max_rank,
    };
    assert_eq!(functions[0].time.spread, spread(4.0, 6.0, 8.0, Some(7)));
    assert_eq!(functions[1].time.spread, spread(0.0, 1.0, 2.0, Some(0)));
    assert_eq!(functions[3].time.spread, spread(0.0, 0.0, 0.0, None));

    let loops: Vec<_> = (loops.iter())
        .map(|it| (it.from_line, it.time.self_s, it.time.total_s))
        .collect();
    assert_eq!(loops, [(Some(2), 12.0, 12.0), (Some(4), 1.0, 13.0)]);
    let lines: Vec<_> = lines.iter().map(|it| (it.line, it.time.total_s)).collect();
    assert_eq!(lines, [(2, 12.0), (4, 13.0), (9, 15.0), (5, 4.0), (6, 2.0)]);
}

#[test]
fn a_librarys_time_is_also_its_callers_own() {
    let mut sketch = Sketch::new();
    let stacks = [
        ("main:9 dump:4* libc:snprintf libc:__mpn_mul", 6.0),
        ("main:9 dump:5+_IO_putc:70", 1.0),
        ("main:9 dump:6 libc:qsort compare:2", 2.0),
        ("libc:start_thread libc:read", 0.5),
    ];
    let ranks = [sketch.rank(0, &stacks)];
    let found = profile(&sketch.catalog, &ranks, &[]);
    let functions = found.functions.iter().filter(|it| it.time.own_s > 0.0);
    let functions = functions.map(|it| (it.name.as_str(), it.time.self_s, it.time.own_s));
    assert_eq!(
        Vec::from_iter(functions),
        [
            ("compare", 2.0, 2.0),
            ("read", 0.5, 0.5),
            ("dump", 0.0, 7.0)
        ]
    );
    let own_s = |line| {
        found
            .lines
            .iter()
            .find(|it| it.line == line)
            .unwrap()
            .time
            .own_s
    };
    assert_eq!([4, 5, 70, 6].map(own_s), [6.0, 1.0, 0.0, 0.0]);
    assert_eq!(found.loops[0].time.own_s, 6.0);
}

#[test]
fn counts_get_a_time_a_call_only_when_exact_and_sampled() {
    let mut sketch = Sketch::new();
    let ranks = [sketch.rank(
        0,
        &[
            ("main:9 solve:4", 6.0),
            ("main:8+step:2", 1.0),
            ("main:7 shed:20", 1.0),
        ],
    )];
    let counted = [
        sketch.counted("solve:3", None, 20),
        sketch.counted("solve:3", None, 40),
        sketch.counted("solve:4", Some(4), 12),
        sketch.counted("step:1", None, 5),
        CounterTotal {
            exact: false,
            ..sketch.counted("shed:19", None, 4)
        },
        sketch.counted("rare:30", None, 1),
    ];
    let Profile {
        functions, counts, ..
    } = profile(&sketch.catalog, &ranks, &counted);
    let counts: Vec<_> = (counts.iter())
        .map(|it| (it.function.as_str(), it.count, it.exact, it.time_per_call_s))
        .collect();
    let expected = [
        ("solve", 60, true, Some(0.1)),
        ("solve", 12, true, Some(0.5)),
        ("step", 5, false, None),
        ("shed", 4, false, None),
        ("rare", 1, true, None),
    ];
    assert_eq!(counts, expected);
    let calls = |name| functions.iter().find(|it| it.name == name).unwrap().calls;
    assert_eq!(
        ["solve", "rare", "main"].map(calls),
        [Some(60), Some(1), None]
    );
}

#[test]
fn a_damaged_recording_gives_what_is_left() {
    let mut catalog = Sketch::new().catalog;
    catalog.add_location(Location {
        id: 1,
        object: 1,
        address: 0x40,
        function_start: None,
    });
    for (id, caller, location) in [(1, 0, 1), (2, 1, 99), (1, 2, 1), (3, 3, 1)] {
        catalog.add_frame(Frame {
            id,
            caller,
            location,
            ..Frame::default()
        });
    }
    let seconds_by_frame = (1..=4).map(|leaf| (leaf, 1.0)).collect();
    let functions = profile(
        &catalog,
        &[RankSamples {
            rank: 0,
            seconds_by_frame,
        }],
        &[],
    )
    .functions;
    let [Function { name, time, .. }] = functions.as_slice() else {
        panic!("{functions:?}");
    };
    assert_eq!(
        (name.as_str(), time.self_s, time.total_s),
        ("app.so+0x40", 1.0, 2.0)
    );
}

fn blamed(slow: &[(&str, f64)], other: &[(&str, f64)]) -> Option<String> {
    let mut sketch = Sketch::new();
    let (slow, other) = (sketch.rank(0, slow), sketch.rank(1, other));
    let ExtraTime {
        site,
        slow_s,
        others_s,
    } = extra_time(&sketch.catalog, &[&slow], &[&other])?;
    Some(format!(
        "{}:{} {slow_s} {others_s}",
        site.function?, site.line?
    ))
}

#[test]
fn extra_time_is_at_the_line_with_the_largest_excess_outside_mpi() {
    let slow = [
        ("main:9 solve:3", 5.0),
        ("main:9 solve:4 libc:sin", 3.0),
        ("main:8 MPI_Send", 9.0),
    ];
    let other = [("main:9 solve:3", 5.0), ("main:9 solve:4 libc:sin", 1.0)];
    assert_eq!(blamed(&slow, &other).unwrap(), "solve:4 8 6");
}

#[test]
fn a_spin_on_the_clock_belongs_to_its_loop() {
    let stack = "main:9* solve:4* now:1 libc:clock_gettime";
    assert_eq!(
        blamed(&[(stack, 2.0)], &[(stack, 1.0)]).unwrap(),
        "solve:4 2 1"
    );
}

#[test]
fn a_shared_helper_yields_to_the_caller_that_only_slow_ranks_use() {
    let shared = ("main:8 assemble:3 spin:1", 2.0);
    let slow = [shared, ("main:9 adapt:7 refine:5 spin:1", 1.0)];
    assert_eq!(blamed(&slow, &[shared]).unwrap(), "refine:5 1 0");
}

#[test]
fn a_difference_within_the_noise_blames_nothing() {
    assert_eq!(blamed(&[("main:9", 0.05)], &[("main:9", 0.02)]), None);
}
