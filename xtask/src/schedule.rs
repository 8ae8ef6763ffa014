//! Reads which end-to-end tests may share the machine, and with what.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

pub const FILE: &str = "tests/schedule.txt";

/// What may run beside a test. The file gives the terms of each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Company {
    Nothing,
    Builds,
    Parallel,
    Quick,
    /// Nothing either, and it runs only if asked for.
    Long,
}

pub fn assign<'a>(
    tests: impl IntoIterator<Item = &'a str>,
    schedule: &str,
) -> Result<BTreeMap<&'a str, Company>> {
    let mut tests = BTreeMap::from_iter(tests.into_iter().map(|name| (name, Company::Nothing)));
    let mut section = Company::Nothing;
    for line in schedule
        .lines()
        .filter(|it| !it.is_empty() && !it.starts_with('#'))
    {
        match line {
            "[beside builds]" => section = Company::Builds,
            "[parallel]" => section = Company::Parallel,
            "[quick]" => section = Company::Quick,
            "[long]" => section = Company::Long,
            _ => {
                let is_meant =
                    |name: &str| name == line || line.ends_with("::") && name.starts_with(line);
                let mut meant = tests
                    .iter_mut()
                    .filter(|(name, _)| is_meant(name))
                    .peekable();
                ensure!(
                    meant.peek().is_some(),
                    "{FILE} lists {line}, which is no test"
                );
                meant.for_each(|(_, company)| *company = section);
            }
        }
    }
    Ok(tests)
}

#[cfg(test)]
mod tests {
    use super::Company::{Builds, Nothing, Quick};
    use super::*;

    #[test]
    fn a_test_runs_alone_unless_it_or_its_module_is_listed() {
        let names = ["a::one", "a::one_more", "ab::two", "b::two"];
        let tests = assign(names, "# Why.\n[beside builds]\na::one\n\n[quick]\nb::\n").unwrap();
        assert_eq!(
            Vec::from_iter(tests.into_values()),
            [Builds, Nothing, Nothing, Quick]
        );
        assert!(assign(names, "[quick]\na::on").is_err());
    }
}
