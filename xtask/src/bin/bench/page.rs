//! The HTML report of a large run.

use std::time::Instant;

use kpx_tests::{Json, Stage, browse, kpx_trace};

use crate::generated;
use crate::table::{Target, Unit, row};

pub fn large(rounds: usize) {
    let stage = Stage::default();
    let recordings = Vec::from_iter((0..8).map(|host| stage.path(&format!("n{host:02}.kpx"))));
    let page = stage.path("page.html");
    generated::write(&recordings, 1000, 10_000_000);
    let (mut making, mut opening) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        let (start, mut command) = (Instant::now(), kpx_trace());
        command.args(["report", "--force", "--format", "html", "-o"]);
        stage.run(command.arg(&page).args(&recordings)).success();
        making.push(start.elapsed().as_secs_f64());
        opening.push(browse("drawn", &page)["seconds"].number());
    }
    let bytes = page.metadata().expect("measure the page").len() as f64;
    row("Size", Unit::Mebibytes, &[bytes], Target::AtMost(15e6));
    row("Making it", Unit::Seconds, &making, Target::AtMost(15.0));
    let label = "Opening it, until the timeline is drawn";
    row(label, Unit::Seconds, &opening, Target::AtMost(3.0));
}
