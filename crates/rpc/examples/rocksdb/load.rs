//! An open-loop load generator. Requests are due at the times of a Poisson process whatever the
//! server does, and latency counts from when one was due, so a stall cannot hide the calls that it delays.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cordage_rpc::{Client, Error, Request};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::service::{GET, GET_TIME, KEYS, SCAN, SCAN_TIME, value_of};

/// How many calls keep a server busy, when the peak rate is sought.
const SATURATING: usize = 32;

#[derive(clap::Args)]
// Its default id is that of the subcommand.
#[group(id = "traffic")]
pub struct Load {
    /// The offered load, where 1 keeps one core busy. Without it, the peak rate is measured
    #[arg(long)]
    load: Option<f64>,
    /// The part of the requests that are range scans
    #[arg(long, default_value_t = 0.005)]
    scans: f64,
    /// How long to send for. The first tenth is not counted
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = cordage_units::duration)]
    time: Duration,
    /// What the arrivals and keys are drawn from
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl Load {
    /// Sends the load, checks every value, and returns the figures. `between` is called in each turn.
    pub fn run(
        &self,
        client: &mut Client,
        mut between: impl FnMut() -> Result<()>,
    ) -> Result<Value> {
        ensure!((0.0..=1.0).contains(&self.scans), "--scans must be from 0 to 1");
        ensure!(!self.time.is_zero(), "--time must be more than zero");
        let sound = |load| (0.001..=1000.0).contains(&load);
        ensure!(self.load.is_none_or(sound), "--load must be from 0.001 to 1000");
        let service = GET_TIME.mul_f64(1.0 - self.scans) + SCAN_TIME.mul_f64(self.scans);
        let mut random = SmallRng::seed_from_u64(self.seed);
        let (start, length) = (Instant::now(), self.time);
        let (warm, end, mut due) = (start + length / 10, start + length, start);
        let (mut calls, mut latencies) = (HashMap::new(), [Vec::new(), Vec::new()]);
        let (mut completed, mut errors) = (0u64, 0u64);
        while due < end || !calls.is_empty() {
            between()?;
            let now = Instant::now();
            if self.load.is_none() {
                due = now;
            }
            if due <= now && due < end && (self.load.is_some() || calls.len() < SATURATING) {
                let (key, scan) = (random.random_range(0..KEYS), random.random_bool(self.scans));
                let (method, time) = if scan { (SCAN, SCAN_TIME) } else { (GET, GET_TIME) };
                let request = Request::new(method, key.to_be_bytes()).objective(20 * time);
                match client.send(request) {
                    Ok(id) => _ = calls.insert(id, (due, method, key)),
                    Err(Error::WindowFull) => errors += 1,
                    Err(error) => return Err(error.into()),
                }
                if let Some(load) = self.load {
                    due += service.mul_f64(-(1.0 - random.random::<f64>()).ln() / load);
                }
            }
            let Some((id, reply)) = client.poll() else { continue };
            let (sent, method, key) = calls.remove(&id).expect("each call ends once");
            let now = Instant::now();
            match reply {
                Ok(value) => {
                    ensure!(
                        method == SCAN || value == value_of(key),
                        "key {key} has a wrong value"
                    );
                    completed += u64::from((warm..end).contains(&now));
                    latencies[method as usize].extend((sent >= warm).then(|| now - sent));
                }
                Err(_) => errors += 1,
            }
        }
        let [gets, scans] = latencies.map(|mut times| {
            times.sort_unstable();
            let at = |part: f64| times.get((times.len() as f64 * part) as usize);
            let micros = |part| at(part).map(|time| time.as_secs_f64() * 1e6);
            json!({ "count": times.len(), "p50_us": micros(0.5), "p90_us": micros(0.9), "p99_us": micros(0.99) })
        });
        let rate = completed as f64 / (end - warm).as_secs_f64();
        Ok(json!({ "rate": rate, "errors": errors, "get": gets, "scan": scans }))
    }
}
