//! The receiver of an OFDM uplink, laid out like LTE's at 10 MHz: a frame of 14 symbols arrives on two
//! antennas every millisecond, and must be decoded before the next.
//!
//!     cargo run --release -p cordage-tasks --example ofdm -- [FRAMES [TRACE.json [GRAPH.dot]]]
//!
//! Each frame is a system: an FFT for each symbol, a channel estimate from each slot's pilot, and then
//! equalisation and 16-QAM demodulation for each data symbol. The radio channel is simulated.

use std::error::Error;
use std::fs::File;
use std::io::BufWriter;
use std::time::{Duration, Instant};

use cordage_tasks::{Policy, Runtime, System};
use microfft::Complex32 as Complex;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const FRAME: Duration = Duration::from_millis(1);
const POINTS: usize = 1024;
const PREFIX: usize = 72;
const CARRIERS: usize = 600;
const ANTENNAS: usize = 2;
/// A slot has seven symbols, and the middle one is the pilot.
const SLOT: usize = 7;
const PILOT: usize = 3;
const SLOTS: usize = 2;
const DATA_SYMBOLS: usize = SLOTS * (SLOT - 1);
/// Frames that may be in the receiver at once.
const IN_FLIGHT: usize = 4;
const ZERO: Complex = Complex::new(0.0, 0.0);

type Samples = [[Complex; PREFIX + POINTS]; ANTENNAS];
type Spectrum = [[Complex; CARRIERS]; ANTENNAS];
/// Four bits on each carrier.
type Bits = [u8; CARRIERS];

/// What a frame needs between its stages.
#[derive(Clone)]
struct Workspace {
    spectra: Vec<Spectrum>,
    channels: Vec<Spectrum>,
    points: Vec<[Complex; CARRIERS]>,
}

/// The carriers lie on both sides of zero, which is left empty.
fn bin(carrier: usize) -> usize {
    (carrier + POINTS - CARRIERS / 2 + usize::from(carrier >= CARRIERS / 2)) % POINTS
}

/// A chirp, so that the pilot has the same power on every carrier.
fn pilot(carrier: usize) -> Complex {
    static PILOTS: std::sync::LazyLock<[Complex; CARRIERS]> = std::sync::LazyLock::new(|| {
        std::array::from_fn(|at| {
            Complex::cis(std::f32::consts::PI * (at * at % 1202) as f32 / 601.0)
        })
    });
    PILOTS[carrier]
}

/// The amplitudes of two bits, in Gray's code.
const LEVELS: [f32; 4] = [1.0, 3.0, -1.0, -3.0];

fn transform(samples: &Samples, spectrum: &mut Spectrum) {
    for (samples, spectrum) in samples.iter().zip(spectrum) {
        let mut bins: [Complex; POINTS] = std::array::from_fn(|at| samples[PREFIX + at]);
        let bins = microfft::complex::cfft_1024(&mut bins);
        *spectrum = std::array::from_fn(|carrier| bins[bin(carrier)]);
    }
}

fn estimate(heard: &Spectrum, channel: &mut Spectrum) {
    *channel = heard.map(|heard| std::array::from_fn(|at| heard[at] * pilot(at).conj()));
}

/// Combines the antennas in proportion to what each hears.
fn equalise(heard: &Spectrum, channel: &Spectrum, points: &mut [Complex; CARRIERS]) {
    for (at, point) in points.iter_mut().enumerate() {
        let sum: Complex = (0..ANTENNAS).map(|a| heard[a][at] * channel[a][at].conj()).sum();
        *point = sum / channel.iter().map(|gains| gains[at].norm_sqr()).sum::<f32>();
    }
}

fn demodulate(points: &[Complex; CARRIERS], bits: &mut Bits) {
    let two_bits = |level: f32| u8::from(level < 0.0) << 1 | u8::from(level.abs() > 2.0);
    *bits = points.map(|point| two_bits(point.re) << 2 | two_bits(point.im));
}

fn receive<'s>(
    system: &mut System<'s, '_>,
    samples: &'s [Samples],
    Workspace { spectra, channels, points }: &'s mut Workspace,
    bits: &'s mut [Bits],
) -> cordage_tasks::Result<()> {
    let mut outputs = points.chunks_mut(1).zip(bits.chunks_mut(1));
    let slots = samples.chunks(SLOT).zip(spectra.chunks_mut(SLOT)).zip(channels.chunks_mut(1));
    for ((samples, spectra), channel) in slots {
        let mut spectra = spectra.chunks_mut(1);
        let spectra: [_; SLOT] = std::array::from_fn(|_| system.buffer(spectra.next().unwrap()));
        for (symbol, (samples, spectrum)) in samples.iter().zip(spectra).enumerate() {
            let fft =
                system.task(spectrum.write(), |spectrum| transform(samples, &mut spectrum[0]));
            // Everything else in the slot waits for the pilot.
            fft.name("fft").priority((symbol == PILOT).into()).push()?;
        }
        let channel = system.buffer(channel);
        let buffers = (spectra[PILOT].read(), channel.write());
        let task = system.task(buffers, |(heard, channel)| estimate(&heard[0], &mut channel[0]));
        task.name("estimate").priority(1).push()?;

        let data = (0..SLOT).filter(|symbol| *symbol != PILOT);
        for (symbol, (points, bits)) in data.zip(&mut outputs) {
            let (points, bits) = (system.buffer(points), system.buffer(bits));
            let buffers = (spectra[symbol].read(), channel.read(), points.write());
            let task = system.task(buffers, |(heard, channel, points)| {
                equalise(&heard[0], &channel[0], &mut points[0]);
            });
            task.name("equalise").push()?;
            let buffers = (points.read(), bits.write());
            let task = system.task(buffers, |(points, bits)| demodulate(&points[0], &mut bits[0]));
            task.name("demodulate").push()?;
        }
    }
    Ok(())
}

/// What the antennas hear of a frame: a direct path, two weaker echoes within the prefix, and noise.
fn transmit(bits: &[Bits], random: &mut SmallRng) -> Vec<Samples> {
    let paths: [_; ANTENNAS] = std::array::from_fn(|_| {
        [(0, 1.0), (5, 0.4), (30, 0.2)].map(|(delay, gain)| {
            (delay, Complex::from_polar(gain, random.random_range(0.0..std::f32::consts::TAU)))
        })
    });
    let (mut data, mut sent) = (bits.iter(), Vec::<Complex>::new());
    for symbol in 0..SLOTS * SLOT {
        let (bits, mut bins) =
            ((symbol % SLOT != PILOT).then(|| data.next().unwrap()), [ZERO; POINTS]);
        for at in 0..CARRIERS {
            let level = |bits: u8| LEVELS[usize::from(bits & 3)];
            bins[bin(at)] =
                bits.map_or(pilot(at), |it| Complex::new(level(it[at] >> 2), level(it[at])));
        }
        let wave = microfft::inverse::ifft_1024(&mut bins);
        sent.extend(wave[POINTS - PREFIX..].iter().chain(&*wave));
    }
    let mut hear = |antenna: usize, time: usize| {
        let echo = |(delay, gain): (usize, Complex)| Some(gain * sent[time.checked_sub(delay)?]);
        let noise = Complex::new(random.random_range(-1.0..1.0), random.random_range(-1.0..1.0));
        paths[antenna].into_iter().filter_map(echo).sum::<Complex>() + noise * 0.0008
    };
    let symbol = |symbol| {
        std::array::from_fn(|a| std::array::from_fn(|at| hear(a, symbol * (PREFIX + POINTS) + at)))
    };
    (0..SLOTS * SLOT).map(symbol).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let frames: usize = arguments.first().map_or(Ok(1000), |frames| frames.parse())?;
    let mut random = SmallRng::seed_from_u64(1);
    let sent: Vec<Bits> = (0..frames * DATA_SYMBOLS)
        .map(|_| std::array::from_fn(|_| random.random_range(0..16)))
        .collect();
    let heard: Vec<_> = sent.chunks(DATA_SYMBOLS).map(|bits| transmit(bits, &mut random)).collect();

    let workspace = Workspace {
        spectra: vec![[[ZERO; CARRIERS]; ANTENNAS]; SLOTS * SLOT],
        channels: vec![[[ZERO; CARRIERS]; ANTENNAS]; SLOTS],
        points: vec![[ZERO; CARRIERS]; DATA_SYMBOLS],
    };
    let (mut workspaces, mut decoded) =
        (vec![workspace; IN_FLIGHT], vec![[0; CARRIERS]; sent.len()]);
    let recorded = if arguments.len() > 1 { 10_000 } else { 0 };
    let runtime = Runtime::builder().policy(Policy::EarliestDeadline).record(recorded).build()?;
    let mut arrival = Instant::now();
    runtime.run(|system| {
        let workspaces: Vec<_> = workspaces.chunks_mut(1).map(|it| system.buffer(it)).collect();
        let frames = heard.iter().zip(decoded.chunks_mut(DATA_SYMBOLS));
        for ((samples, bits), workspace) in frames.zip(workspaces.iter().cycle()) {
            std::thread::sleep(arrival.saturating_duration_since(Instant::now()));
            arrival += FRAME;
            let buffers = (workspace.write(), system.buffer(bits).write());
            let frame = system.system(buffers, |system, (workspace, bits)| {
                receive(system, samples, &mut workspace[0], bits)
            });
            frame.name("frame").deadline(arrival).push()?;
        }
        Ok(())
    })?;

    let pairs = sent.as_flattened().iter().zip(decoded.as_flattened());
    let wrong: u32 = pairs.map(|(sent, decoded)| (sent ^ decoded).count_ones()).sum();
    let statistics = runtime.statistics();
    println!("{frames} frames, {} bits, {wrong} wrong", sent.len() * CARRIERS * 4);
    println!("{} tasks, {} past their deadline", statistics.succeeded, statistics.missed_deadlines);
    let (recording, create) =
        (runtime.take_recording(), |path| File::create(path).map(BufWriter::new));
    arguments.get(1).map(|path| recording.write_trace(create(path)?)).transpose()?;
    arguments.get(2).map(|path| recording.write_dot(create(path)?)).transpose()?;
    if wrong == 0 { Ok(()) } else { Err("the receiver made mistakes".into()) }
}
