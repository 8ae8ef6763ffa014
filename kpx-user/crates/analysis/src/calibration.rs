//! Fits a platform to the benchmark's readings, so that `predict`'s model gives them back.

use serde::Serialize;

use crate::platform::quantity::{Share, Size};
use crate::platform::readings::{LinkReadings, Readings, Trial};
use crate::platform::{Link, MessageCost, Platform, RankCount, Rendezvous};

/// A size is left out of the file if its neighbours give its costs to within this share.
const TOLERANCE: f64 = 0.04;
/// Programs find their caches colder than the benchmark does, however well it repeats.
const LEAST_UNCERTAINTY: f64 = 0.1;
/// An exchange that leaves more time than so many receives take is held up by the link.
const MOST_RECEIVES: f64 = 2.5;
const LARGEST_BURST: f64 = 524_288.0;

/// What `calibrate` prints.
#[derive(Serialize)]
pub struct PlatformSummary {
    pub name: String,
    pub ranks_per_host: u32,
    pub within_host: Option<LinkSummary>,
    pub between_hosts: Option<LinkSummary>,
}

#[derive(Serialize)]
pub struct LinkSummary {
    pub latency_s: f64,
    pub bandwidth: f64,
    pub eager_limit: f64,
    pub uncertainty: f64,
}

impl PlatformSummary {
    pub fn of(platform: &Platform) -> Self {
        let summary = |link: &Link| LinkSummary {
            latency_s: link.latency.0,
            bandwidth: link.bandwidth.0,
            eager_limit: link.eager_limit.0,
            uncertainty: link.uncertainty.0,
        };
        Self {
            name: platform.name.clone(),
            ranks_per_host: platform.ranks_per_host.0,
            within_host: platform.within_host.as_ref().map(summary),
            between_hosts: platform.between_hosts.as_ref().map(summary),
        }
    }
}

pub fn fit(name: String, readings: Readings) -> Platform {
    Platform {
        name,
        ranks_per_host: RankCount(readings.ranks_per_host.max(1)),
        within_host: readings.within_host.as_ref().and_then(fit_link),
        between_hosts: readings.between_hosts.as_ref().and_then(fit_link),
        processor: readings.processor,
        ..Platform::default()
    }
}

fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    Some(
        values
            .get(values.len() / 2)?
            .midpoint(values[(values.len() - 1) / 2]),
    )
}

/// One size's medians, without the handshake.
struct SizeMedians {
    size: f64,
    one_way_s: f64,
    send_s: f64,
    receive_s: f64,
    exchange_s: f64,
}

impl SizeMedians {
    fn is_link_bound(&self) -> bool {
        self.exchange_s - self.send_s > MOST_RECEIVES * self.receive_s
    }
}

fn points(readings: &LinkReadings, latency_s: f64) -> Option<Vec<SizeMedians>> {
    let of = |trials: &[Trial], part: fn(&Trial) -> f64| median(trials.iter().map(part));
    let empty = readings.sizes.get(&0)?;
    let mut points = Vec::new();
    for (&size, trials) in &readings.sizes {
        let is_eager = size <= readings.eager_limit;
        let handshake_s = if is_eager { 0.0 } else { 2.0 * latency_s };
        let longer_s = of(trials, |it| it.answered_s)? - of(empty, |it| it.answered_s)?;
        let pushes = is_eager || readings.rendezvous == Rendezvous::Push;
        points.push(SizeMedians {
            size: size as f64,
            one_way_s: latency_s + longer_s - handshake_s,
            send_s: match pushes {
                true => of(trials, |it| it.send_s)? - handshake_s,
                false => of(empty, |it| it.send_s)?,
            },
            receive_s: of(trials, |it| it.receive_s)?,
            exchange_s: of(trials, |it| it.exchange_s)? - handshake_s,
        });
    }
    // A receive of more than the buffers hold has waited for the link after all.
    let mut least_byte_s = f64::INFINITY;
    for point in points.iter_mut().filter(|it| it.size > 0.0) {
        least_byte_s = least_byte_s.min(point.receive_s / point.size);
        if point.size > readings.eager_limit as f64 {
            point.receive_s = point.receive_s.min(2.0 * least_byte_s * point.size);
        }
    }
    Some(points)
}

fn fit_link(readings: &LinkReadings) -> Option<Link> {
    let latency_s = median(readings.latencies_s.iter().copied())?;
    let points = points(readings, latency_s)?;
    let streams = (readings.streams_s.values()).filter_map(|it| median(it.iter().copied()));
    let byte_s = streams.reduce(f64::min).filter(|&it| it > 0.0)?;
    let largest = || points.iter().rev().take(3);
    let ahead = |point: &SizeMedians, time_s: f64| point.size - (time_s - latency_s) / byte_s;
    let is_shaped = largest().filter(|it| it.is_link_bound()).count() >= 2;
    // A shaped link passes the same amount for free at any size, which the CPU's work on larger messages hides.
    let moderate = points
        .iter()
        .filter(|it| is_shaped && it.size <= LARGEST_BURST);
    let mut bursts = Vec::from_iter(moderate.map(|it| ahead(it, it.one_way_s)));
    bursts.sort_by(|a, b| b.total_cmp(a));
    let burst = median(bursts.into_iter().take(3)).unwrap_or(0.0).max(0.0);
    let byte_s = match is_shaped {
        true => byte_s,
        false => (points
            .iter()
            .filter(|it| it.size > readings.eager_limit as f64))
        .map(|it| (it.one_way_s - latency_s) / it.size)
        .filter(|&it| it > 0.0)
        .fold(byte_s, f64::min),
    };
    let losses = largest().filter(|_| is_shaped);
    let loss = median(losses.map(|it| (it.exchange_s - it.one_way_s) / (it.size * byte_s)));
    let buffer = largest().map(|it| (it.one_way_s - it.send_s) / byte_s);
    let cost = |point: &SizeMedians| {
        let receive_s = match point.is_link_bound() {
            true => point.receive_s,
            false => point.exchange_s - point.send_s,
        };
        let delay_s = point.one_way_s - latency_s - (point.size - burst).max(0.0) * byte_s;
        MessageCost::with_times(point.size, [point.send_s, receive_s, delay_s])
    };
    let mut link = Link {
        burst: Size(burst.round()),
        buffer: (readings.rendezvous == Rendezvous::Push)
            .then(|| Size((buffer.fold(0.0, f64::max) / 1024.0).ceil() * 1024.0)),
        duplex_loss: Share(loss.unwrap_or(0.0).clamp(0.0, 1.0)),
        eager_limit: Size(readings.eager_limit as f64),
        rendezvous: readings.rendezvous,
        uncertainty: Share(spread(readings)?.clamp(LEAST_UNCERTAINTY, 1.0)),
        costs: points.iter().map(cost).collect(),
        ..Link::plain(latency_s, 1.0 / byte_s)
    };
    link.set_latency(latency_s);
    prune(&mut link);
    Some(link)
}

/// Half the range of the passes, for the typical size.
fn spread(readings: &LinkReadings) -> Option<f64> {
    median(readings.sizes.values().filter_map(|trials| {
        let times = || trials.iter().map(|it| it.answered_s);
        let range_s = times().reduce(f64::max)? - times().reduce(f64::min)?;
        Some(range_s / 2.0 / median(times()).filter(|&it| it > 0.0)?)
    }))
}

/// Makes each straight piece as long as the sizes in it allow.
fn prune(link: &mut Link) {
    let costs = std::mem::take(&mut link.costs);
    let is_straight = |from: usize, to: usize| {
        costs[from + 1..to].iter().all(|cost| {
            let drawn = costs[from].towards(&costs[to], cost.size.0).times();
            let whole_s = link.latency.0 + cost.size.0 / link.bandwidth.0 + cost.delay.0;
            (drawn.iter().zip(cost.times())).all(|(a, b)| (a - b).abs() <= TOLERANCE * whole_s)
        })
    };
    let mut kept = vec![0];
    for index in 1..costs.len() {
        if index + 1 == costs.len() || !is_straight(kept[kept.len() - 1], index + 1) {
            kept.push(index);
        }
    }
    link.costs = kept.into_iter().map(|index| costs[index]).collect();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_of_a_planted_shaped_link_come_back() {
        let (latency_s, byte_s, burst, cpu_s) = (10e-6, 40e-9, 30_000.0, 4e-6);
        let trial = |size: u64| {
            let handshake_s = if size > 4096 { 2.0 * latency_s } else { 0.0 };
            let one_way_s = handshake_s + latency_s + (size as f64 - burst).max(0.0) * byte_s;
            let trial = Trial {
                answered_s: one_way_s + latency_s,
                send_s: handshake_s + cpu_s,
                receive_s: cpu_s,
                exchange_s: one_way_s + 0.03 * size as f64 * byte_s,
            };
            (size, vec![trial])
        };
        let link = fit_link(&LinkReadings {
            eager_limit: 4096,
            rendezvous: Rendezvous::Push,
            latencies_s: vec![latency_s, latency_s, 1.0],
            streams_s: [(1 << 15, vec![byte_s])].into(),
            sizes: [0, 64, 1024, 4096, 1 << 16, 1 << 17, 1 << 18]
                .map(trial)
                .into(),
        })
        .unwrap();
        assert_eq!((link.latency.0, link.burst.0), (latency_s, burst));
        assert!((link.bandwidth.0 - 25e6).abs() < 1.0, "{link:?}");
        assert!((link.duplex_loss.0 - 0.03).abs() < 1e-9, "{link:?}");
        let large = link.cost(200_000.0);
        assert!(
            (large.send.0 - cpu_s).abs() + large.delay.0 < 1e-9,
            "{link:?}"
        );
        assert!(link.costs.len() < 7, "{link:?}");
    }
}
