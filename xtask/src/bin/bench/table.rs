//! Prints figures as the rows of a Markdown table, each as soon as it is known.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

static WHOLE: AtomicBool = AtomicBool::new(true);

thread_local! {
    static COLLECTED: RefCell<Option<Vec<Measurement>>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    Microseconds,
    Nanoseconds,
    Ratio,
    Percent,
    /// A difference of two shares.
    Points,
    Count,
    Bytes,
    Mebibytes,
}

impl Unit {
    /// Takes seconds, bytes and fractions.
    fn show(self, value: f64) -> String {
        match self {
            _ if value.is_infinite() => "never".into(),
            Self::Seconds => format!("{value:.2} s"),
            Self::Microseconds => format!("{:.2} µs", value * 1e6),
            Self::Nanoseconds if value.abs() < 20e-9 => format!("{:.1} ns", value * 1e9),
            Self::Nanoseconds => format!("{:.0} ns", value * 1e9),
            Self::Ratio => format!("{value:.2}×"),
            Self::Percent => format!("{:.2}%", value * 100.0),
            Self::Points => format!("{:.2} points", value * 100.0),
            Self::Count => format!("{value:.0}"),
            Self::Bytes => format!("{value:.1} B"),
            Self::Mebibytes => format!("{:.1} MiB", value / MIB),
        }
    }
}

pub const MIB: f64 = 1024.0 * 1024.0;

#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtMost(f64),
    AtLeast(f64),
    /// So near to zero.
    Within(f64),
    Finite,
}

impl Target {
    fn admits(self, value: f64) -> bool {
        match self {
            Self::None => true,
            Self::AtMost(limit) => value <= limit,
            Self::AtLeast(limit) => value >= limit,
            Self::Within(limit) => value.abs() <= limit,
            Self::Finite => value.is_finite(),
        }
    }

    pub fn show(self, unit: Unit) -> String {
        match self {
            Self::None => String::new(),
            Self::AtMost(limit) => format!("≤ {}", unit.show(limit)),
            Self::AtLeast(limit) => format!("≥ {}", unit.show(limit)),
            Self::Within(limit) => format!("± {}", unit.show(limit)),
            Self::Finite => "at some time".into(),
        }
    }

    /// The median decides. Where the values disagree, the verdict says how many are on its side.
    pub fn verdict(self, values: &[f64]) -> String {
        if matches!(self, Self::None) {
            return String::new();
        }
        let met = self.admits(median(values));
        let word = if met { "met" } else { "**missed**" };
        let agreeing = values.iter().filter(|&&value| self.admits(value) == met);
        match agreeing.count() {
            all if all == values.len() => word.into(),
            some => format!("{word} in {some} of {}", values.len()),
        }
    }
}

/// A figure's values, and what they should be.
pub struct Measurement {
    pub label: String,
    pub unit: Unit,
    pub values: Vec<f64>,
    pub target: Target,
}

pub fn start() {
    println!("| Figure | Median | Range (n) | Target | Result |");
    println!("| --- | ---: | --- | --- | --- |");
}

pub fn row(label: &str, unit: Unit, values: &[f64], target: Target) {
    let figures = median_and_range(unit, values);
    COLLECTED.with_borrow_mut(|collected| match collected {
        Some(measurements) => measurements.push(Measurement {
            label: label.to_owned(),
            unit,
            values: values.to_vec(),
            target,
        }),
        None => println!(
            "| {label} | {figures} | {} | {} |",
            target.show(unit),
            target.verdict(values)
        ),
    });
}

/// Two cells of a row.
pub fn median_and_range(unit: Unit, values: &[f64]) -> String {
    let range = match sorted(values)[..] {
        [least, .., most] => format!(
            "{} to {} ({})",
            unit.show(least),
            unit.show(most),
            values.len()
        ),
        _ => "(1)".into(),
    };
    format!("{} | {range}", unit.show(median(values)))
}

/// Gives a benchmark's rows instead of printing them.
pub fn collect(benchmark: impl FnOnce()) -> Vec<Measurement> {
    COLLECTED.set(Some(Vec::new()));
    benchmark();
    COLLECTED.take().unwrap_or_default()
}

/// Whether two binaries are being compared, for which other tools' figures would only take time.
pub fn is_collecting() -> bool {
    COLLECTED.with_borrow(Option::is_some)
}

/// Turns a panic into a row, so that the figures after it are still measured.
pub fn attempt(label: &str, measure: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(measure)).is_err() {
        WHOLE.store(false, Ordering::Relaxed);
        println!("| {label} | | | | **could not be measured** |");
    }
}

pub fn is_whole() -> bool {
    WHOLE.load(Ordering::Relaxed)
}

pub fn median(values: &[f64]) -> f64 {
    let values = sorted(values);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

fn sorted(values: &[f64]) -> Vec<f64> {
    assert!(!values.is_empty(), "nothing was measured");
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_number_lies_between_the_middle_two() {
        assert_eq!(median(&[9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median(&[9.0, 1.0, 2.0, 4.0]), 3.0);
    }

    #[test]
    fn a_verdict_shows_when_the_values_disagree() {
        assert_eq!(Target::AtMost(2.0).verdict(&[1.0, 2.0]), "met");
        assert_eq!(
            Target::AtMost(2.0).verdict(&[1.0, 1.5, 7.0]),
            "met in 2 of 3"
        );
        assert_eq!(
            Target::Within(1.0).verdict(&[-3.0, -2.0, 0.0]),
            "**missed** in 2 of 3"
        );
        assert_eq!(Target::Finite.verdict(&[f64::INFINITY]), "**missed**");
    }
}
