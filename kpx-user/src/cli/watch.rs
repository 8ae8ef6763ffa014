//! `kpx-trace watch`: the service that records every job of this host.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kpx_capture::collect::sampler::check_budget;
use kpx_capture::collect::session::{self, Signals};
use nix::unistd::Uid;
use regex_lite::Regex;
use tokio::net::TcpListener;

use super::say;
use super::values::{parse_budget, parse_duration};
use crate::watch::pruning::{self, Limits};
use crate::watch::service::Service;
use crate::watch::{folder, metrics};

#[derive(clap::Args)]
pub struct Options {
    /// Record each job into a folder of its own in here
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// Serve Prometheus metrics here; a port alone means loopback
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Beside Slurm's jobs, watch the programs whose names match this
    #[arg(long, value_name = "REGEX", value_parser = |text: &str| Regex::new(text))]
    name: Option<Regex>,
    /// The most that watching may slow each job
    #[arg(long, value_name = "PERCENT", default_value = "0.2%", value_parser = parse_budget)]
    budget: f64,
    /// Report a deadlock that has lasted this long; a stall without a proven cycle takes longer
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    stuck_after: Duration,
    /// Remove the jobs that ended longer ago than this
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = parse_duration)]
    max_age: Duration,
    /// Remove the oldest jobs while all take more than this
    #[arg(long, value_name = "SIZE", default_value = "10GiB", value_parser = |text: &str| parse_size::parse_size(text))]
    max_size: u64,
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let port = text.strip_prefix(':').unwrap_or(text).parse::<u16>().ok();
    (port.map(|it| (Ipv4Addr::LOCALHOST, it).into()))
        .or_else(|| text.to_socket_addrs().ok()?.next())
        .ok_or_else(|| {
            "give a port such as 9779, or an address with one, such as 0.0.0.0:9779".to_owned()
        })
}

pub fn run(options: Options) -> Result<ExitCode> {
    ensure!(
        Uid::effective().is_root(),
        "watching every user's jobs needs root; run it with sudo"
    );
    check_budget(options.budget)?;
    session::allow_many_files()?;
    let service = Service::new(options.name, options.budget, options.stuck_after)?;
    session::runtime()?.block_on(async {
        let (mut signals, mut serving) = (Signals::catch()?, String::new());
        if let Some(address) = options.listen {
            let listener = TcpListener::bind(address).await;
            let listener = listener
                .with_context(|| format!("cannot listen on {address}; give --listen another"))?;
            serving = format!("; metrics at http://{}/metrics", listener.local_addr()?);
            tokio::spawn(metrics::serve(listener, service.metrics.clone()));
        }
        folder::enter_root(&options.dir)?;
        let limits = Limits {
            age: options.max_age,
            bytes: options.max_size,
        };
        std::thread::Builder::new().spawn(move || pruning::run(limits))?;
        say(&format!(
            "Watching this host's jobs; recording to {}{serving}",
            options.dir.display()
        ));
        service.run(&mut signals).await.map(|()| ExitCode::SUCCESS)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_alone_is_on_loopback() {
        for (text, address) in [
            ("9779", "127.0.0.1:9779"),
            (" :9779", "127.0.0.1:9779"),
            ("0.0.0.0:1", "0.0.0.0:1"),
            ("[::1]:2", "[::1]:2"),
        ] {
            assert_eq!(parse_address(text).unwrap().to_string(), address);
        }
        assert!(parse_address("65536").is_err() && parse_address("127.0.0.1").is_err());
    }
}
