//! Serves the running jobs' figures to Prometheus. They are gathered anew for each request, so a job's series end with it.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use kpx_analysis::report::Times;
use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, IntCounter, Opts, Registry, TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::protocol::Status;

/// Any user of the host can connect, and must not be able to use up the service's descriptors.
const MOST_CONNECTIONS: usize = 64;
const LONGEST_CONNECTION: Duration = Duration::from_secs(10);
const LABELS: [&str; 3] = ["job_id", "user", "program"];

pub(super) struct JobMetrics {
    pub id: String,
    pub user: String,
    pub status: Status,
}

#[derive(Default)]
pub struct Metrics {
    pub(super) jobs: Vec<JobMetrics>,
    pub(super) short_jobs: u64,
}

/// Its name and help, and its value for a job.
type JobGauge = (&'static str, &'static str, fn(&Status) -> Option<f64>);

const GAUGES: [JobGauge; 5] = [
    (
        "kpx_job_efficiency_ratio",
        "The share of its working threads' time on this host that went into the program's own work, from samples.",
        efficiency,
    ),
    (
        "kpx_job_stuck",
        "1 if the job has stopped making progress.",
        |it| Some(it.is_stuck.into()),
    ),
    (
        "kpx_job_waiting_ranks",
        "Its ranks on this host, if all have been blocked for three times --stuck-after.",
        |it| Some(it.waiting_ranks as f64),
    ),
    ("kpx_job_ranks", "Its MPI ranks on all hosts.", |it| {
        it.world_ranks.map(f64::from)
    }),
    (
        "kpx_job_recorded",
        "0 if its recording cannot be written.",
        |it| Some(it.is_recorded.into()),
    ),
];

fn efficiency(status: &Status) -> Option<f64> {
    let parts = || Times::PARTS.iter().map(|it| it.key).zip(status.times_s);
    let all_s: f64 = parts().filter(|it| it.0 != "tracing").map(|it| it.1).sum();
    parts()
        .find(|it| it.0 == "compute" && all_s > 0.0)
        .map(|it| it.1 / all_s)
}

impl Metrics {
    fn text(&self) -> prometheus::Result<String> {
        let registry = Registry::new();
        let register = |metric: Box<dyn Collector>| registry.register(metric);
        let jobs = self
            .jobs
            .iter()
            .map(|it| ([&*it.id, &it.user, &it.status.program], &it.status));
        for (name, help, value) in GAUGES {
            let gauge = GaugeVec::new(Opts::new(name, help), &LABELS)?;
            for (labels, status) in jobs.clone() {
                value(status)
                    .into_iter()
                    .for_each(|it| gauge.with_label_values(&labels).set(it));
            }
            register(Box::new(gauge))?;
        }
        let help = "Its working threads' time on this host, by what they did, from samples.";
        let times = CounterVec::new(
            Opts::new("kpx_job_time_seconds_total", help),
            &[&LABELS[..], &["part"]].concat(),
        )?;
        for (labels, status) in jobs {
            for (part, time_s) in Times::PARTS.iter().zip(status.times_s) {
                times
                    .with_label_values(&[&labels[..], &[part.key]].concat())
                    .inc_by(time_s.max(0.0));
            }
        }
        register(Box::new(times))?;
        let short = IntCounter::new(
            "kpx_short_jobs_total",
            "The jobs that ended before their budget could pay for a recording.",
        )?;
        short.inc_by(self.short_jobs);
        register(Box::new(short))?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

fn respond(path: &str, metrics: &Mutex<Metrics>) -> Response<String> {
    let text = (path == "/metrics").then(|| {
        metrics
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .text()
    });
    let (status, body) = match text {
        Some(Ok(text)) => (StatusCode::OK, text),
        Some(Err(error)) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        None => (StatusCode::NOT_FOUND, "kpx serves /metrics\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(TEXT_FORMAT));
    response
}

pub async fn serve(listener: TcpListener, metrics: Arc<Mutex<Metrics>>) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(LONGEST_CONNECTION).await;
            continue;
        };
        let metrics = metrics.clone();
        let answer = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(request.uri().path(), &metrics)))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), answer);
        tokio::spawn(async move {
            tokio::time::timeout(LONGEST_CONNECTION, connection)
                .await
                .ok();
            drop(place);
        });
    }
}
