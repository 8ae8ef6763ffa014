//! pool contend|idle: Rust threads that fight for a mutex, or that queue on one with nothing to do.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

static LEDGER: Mutex<u64> = Mutex::new(0);

#[inline(always)]
fn work(milliseconds: u64) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(milliseconds) {}
}

/// Returns the time that it waited.
#[inline(never)]
fn post_entry() -> Duration {
    let start = Instant::now();
    let mut ledger = LEDGER.lock().unwrap();
    let waited = start.elapsed();
    work(20);
    *ledger += 1;
    waited
}

fn contend() {
    let post = || (0..30).map(|_| (post_entry(), work(2)).0).sum::<Duration>();
    let other = thread::spawn(post);
    let waited = post() + other.join().unwrap();
    std::fs::write("notes.0", format!("waited_s {}\n", waited.as_secs_f64())).unwrap();
}

fn idle() {
    let (jobs, queue) = mpsc::channel::<()>();
    let queue = Arc::new(Mutex::new(queue));
    let serve = |_| {
        let queue = queue.clone();
        thread::spawn(move || while queue.lock().unwrap().recv().is_ok() {})
    };
    let pool: Vec<_> = (0..4).map(serve).collect();
    for _ in 0..10 {
        work(100);
        jobs.send(()).unwrap();
    }
    drop(jobs);
    pool.into_iter().for_each(|it| it.join().unwrap());
}

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("contend") => contend(),
        _ => idle(),
    }
}
