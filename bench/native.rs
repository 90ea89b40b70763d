//! The two measurements of the benchmark that need Rust. Each prints seconds.
//!
//! `kernels THREADS`: the arithmetic alone, on a matrix in memory.
//! `floor SOURCE OUT SIZE...`: the least that a build must do, which is to hash the source and write the outputs.

#[allow(dead_code, unused_imports)]
#[path = "../src/kernels/mod.rs"]
mod kernels;

use std::hint::black_box;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail};
use fs_err::File;
use rayon::prelude::*;

use kernels::int8::Quantizer;
use kernels::nbits::{Format, Strip};
use kernels::range::{Channels, Ranges};
use kernels::{Region, Simd, Tile, float16};

const CHUNK: u64 = 4 << 20;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args()
        .skip(1)
        .filter(|argument| argument != "--bench")
        .collect();
    let started = Instant::now();
    match &arguments[..] {
        [mode, threads] if mode == "kernels" => rayon::ThreadPoolBuilder::new()
            .num_threads(threads.parse()?)
            .build()?
            .install(run_kernels),
        [mode, source, out, sizes @ ..] if mode == "floor" => {
            hash_files(source.as_ref())?;
            write_files(out.as_ref(), sizes)?;
        }
        _ => bail!("bench/run.py runs this"),
    }
    println!("{}", started.elapsed().as_secs_f64());
    Ok(())
}

/// Runs the kernels of the usual variants over one tile, again and again.
fn run_kernels() {
    const ROWS: usize = 32;
    const COLUMNS: usize = 1024;
    const ROUNDS: usize = 10_000;

    let simd = Simd::best();
    let region = Region::whole(ROWS, COLUMNS);
    let values: Vec<f32> = (0..region.area())
        .map(|index| (index as f32).sin())
        .collect();
    let tile = Tile {
        region: region.clone(),
        values: &values,
    };
    let q4 = Format {
        bits: 4,
        block_size: 32,
        symmetric: true,
        half_scales: false,
    };
    let int8 = Quantizer {
        signed: true,
        channels: Channels::Whole,
        scales: vec![0.01],
        zero_points: vec![0],
    };
    let new_buffers = || (vec![0; values.len()], vec![half::f16::ZERO; values.len()]);
    (0..ROUNDS)
        .into_par_iter()
        .for_each_init(new_buffers, |(codes, halves), _| {
            let mut strip = Strip::new(q4, ROWS, 0..COLUMNS);
            strip.add(simd, black_box(&tile));
            let mut ranges = Ranges::new(Channels::Whole, &region);
            ranges.add(simd, &tile);
            int8.quantize(simd, &tile, &region, codes);
            float16::narrow(simd, &values, halves);
            black_box((strip.finish(), ranges, codes, halves));
        });
}

fn hash_files(folder: &Path) -> Result<()> {
    let mut chunks = Vec::new();
    for entry in fs_err::read_dir(folder)? {
        let path = entry?.path();
        if !path.is_file() {
            continue;
        }
        for offset in (0..path.metadata()?.len()).step_by(CHUNK as usize) {
            chunks.push((path.clone(), offset));
        }
    }
    chunks.par_iter().try_for_each(|(path, offset)| {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(*offset))?;
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(file.take(CHUNK))?;
        black_box(hasher.finalize());
        Ok(())
    })
}

fn write_files(folder: &Path, sizes: &[String]) -> Result<()> {
    fs_err::create_dir_all(folder)?;
    let bytes = vec![1; CHUNK as usize];
    let files = sizes.par_iter().enumerate().with_max_len(1);
    files.try_for_each(|(index, size)| {
        let mut file = File::create(folder.join(index.to_string()))?;
        let size: u64 = size.parse()?;
        for offset in (0..size).step_by(CHUNK as usize) {
            file.write_all(&bytes[..CHUNK.min(size - offset) as usize])?;
        }
        Ok(())
    })
}
