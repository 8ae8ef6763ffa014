//! The figures of a prediction, none of which is a measurement.

use super::{ESTIMATED, Figure, Unit};
use crate::predict::Forecast;
use crate::predict::curves::{AtBandwidth, AtLatency, Tolerance};
use crate::predict::ranks::{AtRanks, Part};

pub struct ForecastFigures {
    pub predicted: Figure,
    pub low: Figure,
    pub high: Figure,
    pub iteration: Figure,
    pub cost: Figure,
    /// Compute, off the CPU, waiting, latency and bandwidth.
    pub parts: [Figure; 5],
}

impl ForecastFigures {
    pub fn of(forecast: &Forecast) -> Self {
        let it = forecast.time_s;
        let parts = [it.compute, it.other, it.waiting, it.latency, it.bandwidth];
        Self {
            predicted: ESTIMATED.seconds(forecast.predicted_s),
            low: ESTIMATED.seconds(forecast.low_s),
            high: ESTIMATED.seconds(forecast.high_s),
            iteration: ESTIMATED.seconds(forecast.time_per_iteration_s),
            cost: ESTIMATED.figure(Unit::Money, forecast.cost),
            parts: parts.map(|it| ESTIMATED.seconds(it)),
        }
    }
}

pub fn time_at_latency(point: &AtLatency) -> Figure {
    ESTIMATED.seconds(point.predicted_s)
}

pub fn time_at_bandwidth(point: &AtBandwidth) -> Figure {
    ESTIMATED.seconds(point.predicted_s)
}

/// `None` if any latency is tolerated.
pub fn tolerated_latency(tolerance: &Tolerance) -> Option<Figure> {
    tolerance.latency_s.map(|it| ESTIMATED.seconds(it))
}

pub struct CountFigures {
    /// The prediction, and its interval.
    pub times: [Figure; 3],
    pub efficiency: Figure,
    pub core_time: Figure,
    pub cost: Figure,
}

impl CountFigures {
    pub fn of(it: &AtRanks) -> Self {
        Self {
            times: [it.predicted_s, it.low_s, it.high_s].map(|it| ESTIMATED.seconds(it)),
            efficiency: ESTIMATED.share(it.efficiency),
            core_time: ESTIMATED.seconds(3600.0 * it.core_hours),
            cost: ESTIMATED.figure(Unit::Money, it.cost),
        }
    }
}

pub fn part_time(part: &Part) -> Figure {
    ESTIMATED.seconds(part.time_s)
}
