//! Host lists and host files, as people write them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;
use rustc_hash::FxHashSet;

const MOST_HOSTS: usize = 10_000;
const LONGEST_ITEM: usize = 16 << 10;
const MOST_FILE_BYTES: u64 = 16 << 20;

/// Takes `n[01-03],login`, or the path of a file with a host or such a list a line.
pub fn named(argument: &str) -> Result<Vec<String>> {
    let is_path = argument.starts_with(['/', '.']) || Path::new(argument).is_file();
    let hosts = if is_path {
        in_file(Path::new(argument))?
    } else {
        expand([argument])?
    };
    ensure!(
        !hosts.is_empty(),
        "{argument} names no host; give a list such as n[01-04]"
    );
    Ok(hosts)
}

fn in_file(path: &Path) -> Result<Vec<String>> {
    let unreadable = || {
        format!(
            "cannot read the host file {}; give a list of hosts, or a file in UTF-8",
            path.display()
        )
    };
    let mut text = String::new();
    let file = std::fs::File::open(path).with_context(unreadable)?;
    std::io::Read::read_to_string(&mut std::io::Read::take(file, MOST_FILE_BYTES), &mut text)
        .with_context(unreadable)?;
    ensure!(
        (text.len() as u64) < MOST_FILE_BYTES && !text.contains('\0'),
        unreadable()
    );
    expand(lists_in(&text))
}

/// Open MPI follows a host with `slots=4`, and MPICH with `:4`.
fn lists_in(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
    let words = lines.flat_map(|line| {
        line.split('#')
            .next()
            .unwrap_or_default()
            .split_whitespace()
    });
    words
        .filter(|word| !word.contains('='))
        .map(|word| match word.split_once(':') {
            Some((host, slots)) if slots.parse::<u32>().is_ok() => host,
            _ => word,
        })
}

/// Keeps the order, and each host once.
pub fn expand<'a>(lists: impl IntoIterator<Item = &'a str>) -> Result<Vec<String>> {
    let item = Regex::new(r"(?:\[[^\]]*\]|[^,])+")?;
    let (mut seen, mut hosts) = (FxHashSet::default(), Vec::new());
    let too_many = || format!("that is more than {MOST_HOSTS} hosts; name fewer");
    for item in lists.into_iter().flat_map(|list| item.find_iter(list)) {
        let item = item.as_str().trim();
        ensure!(size_of_ranges(item) <= MOST_HOSTS, too_many());
        let names = expand_item(item)
            .with_context(|| format!("cannot expand {item}; write ranges like n[01-04,07]"))?;
        hosts.extend(
            names
                .into_iter()
                .filter(|it| !it.is_empty() && seen.insert(it.clone())),
        );
        ensure!(hosts.len() <= MOST_HOSTS, too_many());
    }
    Ok(hosts)
}

/// The parser gets the brackets alone, since it allows fewer letters than ssh does.
fn expand_item(item: &str) -> Option<Vec<String>> {
    let Some((before, rest)) = item.split_once('[') else {
        return Some(vec![item.to_owned()]);
    };
    let (ranges, after) = rest
        .split_once(']')
        .filter(|_| item.len() <= LONGEST_ITEM)?;
    let (numbers, endings) = (
        hostlist_parser::parse(&format!("n[{ranges}]")).ok()?,
        expand_item(after)?,
    );
    let names = numbers.iter().flat_map(|number| {
        endings
            .iter()
            .map(move |it| format!("{before}{}{it}", &number[1..]))
    });
    Some(names.collect())
}

fn size_of_ranges(item: &str) -> usize {
    let size = |range: &str| {
        let bound = |text: &str| {
            text.trim()
                .parse::<usize>()
                .unwrap_or(if text.len() > 18 { usize::MAX } else { 0 })
        };
        let (from, to) = range.split_once('-').unwrap_or((range, range));
        bound(from).abs_diff(bound(to)).saturating_add(1)
    };
    let brackets = item
        .split('[')
        .skip(1)
        .filter_map(|rest| rest.split(']').next());
    brackets
        .map(|it| it.split(',').map(size).fold(0, usize::saturating_add))
        .fold(1, usize::saturating_mul)
}

/// A host's name with nothing in it that a file system or a shell would act on.
pub fn file_stem(host: &str) -> String {
    let encode = |(place, byte): (usize, u8)| {
        let is_plain = byte.is_ascii_alphanumeric() || place > 0 && b".-_@".contains(&byte);
        if is_plain {
            char::from(byte).to_string()
        } else {
            format!("%{byte:02X}")
        }
    };
    host.bytes().enumerate().map(encode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_file_may_be_as_people_keep_it() {
        let text = "\u{feff}# rack 1\r\nn[01-03] slots=4 max_slots=8\r\n\r\n  n02\nlogin:2 # front\nme@n[9-10],fe80::1\n";
        let hosts = ["n01", "n02", "n03", "login", "me@n9", "me@n10", "fe80::1"];
        assert_eq!(expand(lists_in(text)).unwrap(), hosts);
    }

    #[test]
    fn odd_names_stay_as_they_are() {
        assert_eq!(
            expand(["a'b c, -x,$(d),n[1,3]"]).unwrap(),
            ["a'b c", "-x", "$(d)", "n1", "n3"]
        );
        assert_eq!(file_stem("../a b"), "%2E.%2Fa%20b");
    }

    #[test]
    fn bad_and_huge_ranges_are_refused() {
        for list in [
            "n[1-",
            "n[a-b]",
            "n[1-99999999999999999999999]",
            "n[1-999]x[1-999]",
        ] {
            assert!(expand([list]).is_err(), "{list}");
        }
    }
}
