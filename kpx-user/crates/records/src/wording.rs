//! Numbers, names and places as the reports write them.

use crate::Absence;
use crate::absence::Reason;
use crate::site::{Neighbour, Relation, Site, address_name, split_address_name};

const LONGEST_NAME: usize = 48;
/// With an address, it still fits a table's column.
const LONGEST_OBJECT: usize = 26;
/// What may follow a C++ function's parameters.
const QUALIFIERS: [&str; 5] = ["", "const", "volatile", "&", "&&"];
const MOST_RANGES: usize = 6;

/// Three significant digits.
fn rounded(value: f64) -> String {
    let decimals = if value >= 99.95 {
        0
    } else if value >= 9.995 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}

pub fn seconds(time_s: f64) -> String {
    match time_s {
        ..=0.0 => "0 s".to_owned(),
        ..0.000_999_5 => format!("{} µs", rounded(time_s * 1e6)),
        ..0.999_5 => format!("{} ms", rounded(time_s * 1e3)),
        _ => format!("{} s", rounded(time_s)),
    }
}

pub fn percent(share: f64) -> String {
    let decimals = usize::from(share > 0.0 && share < 0.0995);
    format!("{:.decimals$}%", 100.0 * share.max(0.0))
}

pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy)
        .collect();
    groups.join(",")
}

pub fn bytes(amount: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match amount.checked_ilog(1024).unwrap_or(0) {
        0 => format!("{amount} B"),
        power => format!(
            "{} {}",
            rounded(amount as f64 / 1024f64.powi(power as i32)),
            units[power as usize]
        ),
    }
}

/// Text from outside, with nothing left in it that a terminal would act on.
pub fn plain(text: &str) -> String {
    let is_active = |letter: char| {
        letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|letter| {
            if is_active(letter) {
                letter.escape_default().to_string()
            } else {
                letter.to_string()
            }
        })
        .collect()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A long name of a file loses its end, where the versions and platforms are.
pub fn short_object(object: &str) -> String {
    if object.chars().count() <= LONGEST_OBJECT {
        return plain(object);
    }
    let stem = object.chars().take_while(|&it| it != '.');
    plain(&String::from_iter(stem.take(LONGEST_OBJECT - 1))) + "…"
}

/// A long path loses its start.
pub fn short_path(path: &str, most_letters: usize) -> String {
    let path = plain(path);
    let Some((cut, _)) = path.char_indices().rev().nth(most_letters) else {
        return path;
    };
    let rest = &path[cut..];
    format!("…{}", &rest[rest.find('/').unwrap_or(0)..])
}

/// A function's name without its parameters, short enough for a table.
pub fn brief(function: &str) -> String {
    if let Some((object, start)) = split_address_name(function) {
        return address_name(&short_object(object), start);
    }
    let mut name = function;
    if let Some(close) = function.rfind(')').filter(|&close| {
        function[close + 1..]
            .split(' ')
            .all(|it| QUALIFIERS.contains(&it))
    }) {
        let mut depth = 0;
        let open = function[..=close].rfind(|letter| {
            depth += i32::from(letter == ')') - i32::from(letter == '(');
            depth == 0
        });
        name = open
            .filter(|&open| open > 0 && !function[..open].ends_with(' '))
            .filter(|&open| !function[..open].ends_with("operator"))
            .map_or(function, |open| &function[..open]);
    }
    last_letters(name, LONGEST_NAME)
}

fn last_letters(name: &str, most: usize) -> String {
    let letters: Vec<char> = plain(name).chars().collect();
    match letters.len().checked_sub(most) {
        None | Some(0) => letters.into_iter().collect(),
        Some(excess) => std::iter::once('…')
            .chain(letters[excess + 1..].iter().copied())
            .collect(),
    }
}

/// A name with just its last scope, where there is little room.
pub fn innermost(name: &str) -> &str {
    let plain_part = name.split(['<', '(', '{']).next().unwrap_or_default();
    (plain_part.rmatch_indices("::").nth(1)).map_or(name, |(at, _)| &name[at + 2..])
}

pub fn place(file: Option<&str>, line: Option<u32>) -> String {
    let name = plain(
        file.and_then(|file| file.rsplit('/').next())
            .unwrap_or_default(),
    );
    match line {
        Some(line) if file.is_some() => format!("{name}:{line}"),
        _ => name,
    }
}

/// `under solve`, or `calls relax`.
pub fn neighbour(near: &Neighbour, most_letters: usize) -> String {
    let relation = match near.relation {
        Relation::Caller => "under",
        Relation::Callee => "calls",
    };
    let room = most_letters.saturating_sub(relation.len() + 1).max(1);
    let name = last_letters(&brief(innermost(&near.function)), room);
    format!("{relation} {name}")
}

/// `solve (solve.c:42)`, `solve (libm.so.6)` or, if it is stripped, `app+0x1a40 (under solve)`.
pub fn site(site: &Site) -> String {
    let function = site
        .function
        .as_deref()
        .map_or("unnamed code".into(), brief);
    let remark = match site.line {
        Some(_) => Some(place(site.file.as_deref(), site.line)),
        None if site.is_stripped() => site.near.as_ref().map(|it| neighbour(it, LONGEST_NAME)),
        None => site.offset.and(site.object.as_deref()).map(plain),
    };
    remark.map_or_else(|| function.clone(), |it| format!("{function} ({it})"))
}

/// The site of a call, if it was seen. That it makes this call goes without saying.
pub fn caller(call: &str, at: &Site) -> Option<String> {
    at.function.as_ref()?;
    Some(site(&Site {
        near: at.near.clone().filter(|it| it.function != call),
        ..at.clone()
    }))
}

/// `MPI_Barrier, called from main (main.c:10)`.
pub fn call_at(call: &str, at: &Site) -> String {
    let caller = caller(call, at).map(|it| format!(", called from {it}"));
    plain(call) + &caller.unwrap_or_default()
}

pub fn absence(absence: &Absence) -> String {
    match absence.reason() {
        Reason::Preempted if absence.is_sum => "waiting for a CPU, on and off".to_owned(),
        _ if absence.is_sum => "off the CPU, on and off".to_owned(),
        Reason::Preempted if absence.by.is_empty() => "waiting for a CPU".to_owned(),
        Reason::Preempted => format!("preempted by \"{}\"", plain(&absence.by)),
        Reason::Tracer => "preempted by kpx".to_owned(),
        Reason::Lock => "blocked on a lock".to_owned(),
        Reason::Io => "blocked on I/O".to_owned(),
        Reason::Sleep => "asleep".to_owned(),
    }
}

/// `rank 3`, or `ranks 0-7, 12`. The numbers are in order.
pub fn ranks_text(numbers: &[u32]) -> String {
    list_text("rank", numbers)
}

pub fn list_text(noun: &str, numbers: &[u32]) -> String {
    let runs: Vec<&[u32]> = numbers
        .chunk_by(|&a, &b| b.checked_sub(a).is_some_and(|step| step <= 1))
        .collect();
    let run_text = |run: &&[u32]| match run {
        [first, .., last] if first != last => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let shown: Vec<String> = runs.iter().take(MOST_RANGES).map(run_text).collect();
    let hidden: usize = runs.iter().skip(MOST_RANGES).map(|run| run.len()).sum();
    let rest = if hidden > 0 {
        format!(" and {hidden} more")
    } else {
        String::new()
    };
    format!(
        "{noun}{} {}{rest}",
        if numbers.len() == 1 { "" } else { "s" },
        shown.join(", ")
    )
}

pub fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters
        .next()
        .into_iter()
        .flat_map(char::to_uppercase)
        .chain(letters)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits_across_a_unit() {
        assert_eq!(
            [0.0, 2.5e-6, 0.000_999_9, 0.0123, 0.999_9, 61.0].map(seconds),
            ["0 s", "2.50 µs", "1.00 ms", "12.3 ms", "1.00 s", "61.0 s"]
        );
        assert_eq!([0, 999, 1_234_567].map(count), ["0", "999", "1,234,567"]);
        assert_eq!(
            [0, 1023, 102_400, u64::MAX].map(bytes),
            ["0 B", "1023 B", "100 KiB", "16.0 EiB"]
        );
    }

    #[test]
    fn escape_sequences_become_text() {
        assert_eq!(plain("a\u{1b}[2J\n\u{9b}é"), "a\\u{1b}[2J\\n\\u{9b}é");
    }

    #[test]
    fn parameters_are_dropped_and_scopes_kept() {
        assert_eq!(
            brief("ns::Pair::compute(int, void (*)(int)) const"),
            "ns::Pair::compute"
        );
        assert_eq!(
            brief("(anonymous namespace)::solve"),
            "(anonymous namespace)::solve"
        );
        for whole in [
            "Body::operator()",
            "sweep<(Axis)1>",
            "run<main::{lambda(int)#2}>",
        ] {
            assert_eq!(brief(whole), whole);
        }
        assert_eq!(brief("MPI (unnamed call)"), "MPI (unnamed call)");
        assert_eq!(
            brief("_umath.cpython-311-x86_64-linux-gnu.so+0x15bfa0"),
            "_umath…+0x15bfa0"
        );
    }

    #[test]
    fn thousands_of_ranks_fit_a_line() {
        assert_eq!(ranks_text(&[3]), "rank 3");
        assert_eq!(ranks_text(&[0, 1, 2, 5]), "ranks 0-2, 5");
        assert_eq!(
            ranks_text(&(0..2000).step_by(2).collect::<Vec<_>>()),
            "ranks 0, 2, 4, 6, 8, 10 and 994 more"
        );
    }
}
