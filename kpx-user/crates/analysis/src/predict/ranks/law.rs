//! Fits how one part of a run's time goes with the number of ranks.
//!
//! Three or four points fit many laws. So every law of a small family is tried, each counts by how well it fits and
//! how usual it is, and their answers' median and spread are the prediction and its interval.

use crate::stats::total;

/// What a part of the time is spent on.
#[derive(Clone, Copy)]
pub enum Nature {
    Work,
    Waiting,
    Network,
}

/// A shape, its name, and how usual it is for each nature.
type Shape = (fn(f64) -> f64, &'static str, [f64; 3]);

const SHAPES: [Shape; 13] = [
    (|n| 1.0 / n, "1/n", [12.0, 6.0, 1.0]),
    (|_| 1.0, "constant", [4.0, 1.0, 3.0]),
    (|n| n.powf(-2.0 / 3.0), "n^-2/3", [1.5, 2.0, 1.0]),
    (|n| n.powf(-0.5), "n^-1/2", [1.0, 2.0, 1.0]),
    (|n| n.powf(-1.0 / 3.0), "n^-1/3", [0.5, 1.0, 1.0]),
    (|n| (n - 1.0) / (n * n), "(n-1)/n²", [0.02, 2.0, 1.0]),
    (|n| 1.0 / (n * n), "1/n²", [0.3, 0.05, 0.3]),
    (|n| 1.0 - 1.0 / n, "1-1/n", [0.2, 4.0, 2.0]),
    (f64::log2, "log n", [0.2, 0.3, 4.0]),
    (f64::sqrt, "√n", [0.1, 0.05, 0.5]),
    (|n| n - 1.0, "n-1", [0.2, 0.2, 2.0]),
    (|n| n, "n", [0.3, 0.1, 1.0]),
    (|n| n * n, "n²", [0.03, 0.01, 0.05]),
];
/// The first so many also come with a second term, which makes a law this much less usual.
const LEADING_SHAPES: usize = 2;
const SECOND_TERM: f64 = 0.02;
/// The interval leaves out this much of the laws' weight on either side.
const TAIL: f64 = 0.08;

#[derive(Clone, Copy)]
pub struct Point {
    pub ranks: f64,
    pub time_s: f64,
    /// A standard deviation, above 0.
    pub error_s: f64,
}

struct Law {
    /// Shapes, by their places, and their factors.
    terms: Vec<(usize, f64)>,
    misfit: f64,
    weight: f64,
}

pub struct Laws(Vec<Law>);

impl Law {
    /// By least squares. `None` if a term would be below 0.
    fn fit(shapes: &[usize], points: &[Point], nature: Nature) -> Option<Self> {
        let column = |shape: usize| {
            Vec::from_iter(
                points
                    .iter()
                    .map(|it| SHAPES[shape].0(it.ranks) / it.error_s),
            )
        };
        let dot = |a: &[f64], b: &[f64]| total(a.iter().zip(b).map(|(a, b)| a * b));
        let (times, first) = (
            Vec::from_iter(points.iter().map(|it| it.time_s / it.error_s)),
            column(shapes[0]),
        );
        let factors = match shapes.get(1).copied().map(column) {
            None => vec![dot(&first, &times) / dot(&first, &first)],
            Some(second) => {
                let [aa, ab, bb] = [
                    dot(&first, &first),
                    dot(&first, &second),
                    dot(&second, &second),
                ];
                let (at, bt) = (dot(&first, &times), dot(&second, &times));
                [at * bb - bt * ab, bt * aa - at * ab]
                    .map(|it| it / (aa * bb - ab * ab))
                    .into()
            }
        };
        factors
            .iter()
            .all(|it| (0.0..f64::MAX).contains(it))
            .then_some(())?;
        let mut law = Self {
            terms: shapes.iter().copied().zip(factors).collect(),
            misfit: 0.0,
            weight: shapes
                .iter()
                .map(|&it| SHAPES[it].2[nature as usize])
                .product::<f64>()
                * SECOND_TERM.powi(shapes.len() as i32 - 1),
        };
        law.misfit = total(
            points
                .iter()
                .map(|it| ((law.at(it.ranks) - it.time_s) / it.error_s).powi(2)),
        );
        Some(law)
    }

    fn at(&self, ranks: f64) -> f64 {
        total(
            self.terms
                .iter()
                .map(|&(shape, factor)| factor * SHAPES[shape].0(ranks)),
        )
    }
}

impl Laws {
    pub fn fit(points: &[Point], nature: Nature) -> Self {
        let singles = (0..SHAPES.len()).map(|it| vec![it]);
        let pairs = (0..LEADING_SHAPES)
            .flat_map(|first| (first + 1..SHAPES.len()).map(move |second| vec![first, second]));
        let mut laws = Vec::from_iter(
            singles
                .chain(pairs)
                .filter_map(|it| Law::fit(&it, points, nature)),
        );
        let least = laws
            .iter()
            .map(|it| it.misfit)
            .fold(f64::INFINITY, f64::min);
        // If none fits, the points are noisier than they were taken to be.
        let noise = (least / (points.len() as f64 - 1.0)).max(1.0);
        laws.iter_mut()
            .for_each(|it| it.weight *= ((least - it.misfit) / noise / 2.0).exp());
        Self(laws)
    }

    /// The low end, the median and the high end.
    pub fn at(&self, ranks: f64) -> [f64; 3] {
        let mut answers = Vec::from_iter(self.0.iter().map(|it| (it.at(ranks), it.weight)));
        answers.sort_by(|a, b| a.0.total_cmp(&b.0));
        let whole = total(answers.iter().map(|it| it.1));
        [TAIL, 0.5, 1.0 - TAIL].map(|share| {
            let mut left = share * whole;
            let has_reached = |it: &&(f64, f64)| {
                left -= it.1;
                left <= 0.0
            };
            answers.iter().find(has_reached).map_or(0.0, |it| it.0)
        })
    }

    /// The name of the likeliest.
    pub fn likeliest(&self) -> String {
        let law = self.0.iter().max_by(|a, b| a.weight.total_cmp(&b.weight));
        Vec::from_iter(law.iter().flat_map(|it| &it.terms).map(|it| SHAPES[it.0].1)).join(" + ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(law: fn(f64) -> f64) -> Laws {
        let point = |(ranks, noise): (f64, f64)| Point {
            ranks,
            time_s: law(ranks) * noise,
            error_s: 0.04 * law(ranks),
        };
        Laws::fit(
            &[(2.0, 1.02), (4.0, 0.98), (8.0, 1.01)].map(point),
            Nature::Network,
        )
    }

    #[test]
    fn planted_laws_come_back_through_noise() {
        type Planted = (fn(f64) -> f64, &'static str);
        let laws: [Planted; 5] = [
            (|n| 8.0 / n, "1/n"),
            (|_| 3.0, "constant"),
            (|n| 0.1 * n.log2(), "log n"),
            (|n| 0.1 * (n - 1.0), "n-1"),
            (|n| 2.0 - 2.0 / n, "1-1/n"),
        ];
        for (law, name) in laws {
            let ([low, median, high], truth) = (fitted(law).at(64.0), law(64.0));
            assert_eq!(fitted(law).likeliest(), name);
            assert!(
                (median / truth - 1.0).abs() < 0.03 && low <= median && median <= high,
                "{name}"
            );
        }
    }

    #[test]
    fn laws_that_fit_alike_part_with_the_distance() {
        let laws = fitted(|n| 8.0 / n + 1.0);
        let [near, far] = [16.0, 256.0]
            .map(|it| laws.at(it))
            .map(|[low, _, high]| high / low);
        assert!(far > 2.0 * near, "{near} and {far}");
        assert!(
            (laws.at(16.0)[1] / 1.5 - 1.0).abs() < 0.15,
            "{:?}",
            laws.at(16.0)
        );
    }
}
