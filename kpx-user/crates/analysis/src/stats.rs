//! Sums, means and rankings of figures.

use std::collections::BTreeMap;

/// Values from `from` up to, but not including, `to`.
#[derive(Clone, serde::Serialize)]
pub struct Bucket<T> {
    pub from: T,
    pub to: T,
    pub count: u64,
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values
        .into_iter()
        .fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    if count > 0.0 { sum / count } else { 0.0 }
}

pub fn max(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}

/// Unlike `sum`, which makes -0 of nothing.
pub fn total(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, |sum, value| sum + value)
}

/// 0 if there is no whole.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// The sums by key, the largest first.
pub fn ranked<Key: Ord>(items: impl IntoIterator<Item = (Key, f64)>) -> Vec<(Key, f64)> {
    let mut sums = BTreeMap::<Key, f64>::new();
    for (key, value) in items {
        *sums.entry(key).or_default() += value;
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by(|a, b| b.1.total_cmp(&a.1));
    sums
}
