//! Each kernel, on each instruction set, against its formula written one value at a time.

use half::f16;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::int8::{Quantizer, Scheme};
use super::nbits::{Format, Strip};
use super::range::{Channels, Magnitude, Ranges};
use super::{Region, Simd, Tile, bnb4, distance, float16, histogram, transpose};

fn paths() -> [Simd; 2] {
    [Simd::PORTABLE, Simd::best()]
}

/// Sixteenths make exact ties and zeros common.
fn weight() -> impl Strategy<Value = f32> {
    prop_oneof![
        -4.0f32..4.0,
        (-32i8..32).prop_map(|count| f32::from(count) / 16.0)
    ]
}

/// The width, and the values row by row.
fn matrix() -> impl Strategy<Value = (usize, Vec<f32>)> {
    (1usize..80, 1usize..40)
        .prop_flat_map(|(rows, width)| (Just(width), prop::collection::vec(weight(), rows * width)))
}

fn tile(width: usize, values: &[f32]) -> Tile<'_> {
    Tile {
        region: Region::whole(values.len() / width, width),
        values,
    }
}

fn block_formula(format: Format, block: &[f32]) -> (f32, Vec<u8>) {
    let (middle, top) = (
        f32::from(1u8 << (format.bits - 1)),
        f32::from(u8::MAX >> (8 - format.bits)),
    );
    let [low, high] = [f32::min, f32::max].map(|pick| {
        block
            .iter()
            .copied()
            .fold(if format.symmetric { block[0] } else { 0.0 }, pick)
    });
    let (scale, zero) = match format.symmetric {
        true => (
            -(if high.abs() > low.abs() { high } else { low }) / middle,
            middle,
        ),
        false if low == high => (0.0, 0.0),
        false => (
            (high - low) / top,
            (-low / ((high - low) / top)).round().clamp(0.0, top),
        ),
    };
    let reciprocal = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    (
        scale,
        block
            .iter()
            .map(|value| (value * reciprocal + zero).round().clamp(0.0, top) as u8)
            .collect(),
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn block_codes_follow_the_formula((width, values) in matrix(), bits in prop_oneof![Just(4), Just(8)], doublings in 0..3usize, symmetric: bool) {
        let format = Format { bits, block_size: 16usize << doublings, symmetric, half_scales: false };
        for simd in paths() {
            let mut strip = Strip::new(format, values.len() / width, 0..width);
            strip.add(simd, &tile(width, &values));
            let packed = strip.finish().unwrap();
            let columns: Vec<Vec<f32>> = (0..width).map(|column| values[column..].iter().step_by(width).copied().collect()).collect();
            let blocks = columns.iter().flat_map(|column| column.chunks(format.block_size));
            for ((block, bytes), found_scale) in blocks.zip(packed.codes.chunks(format.block_bytes())).zip(packed.scales) {
                let found: Vec<u8> = (0..block.len()).map(|row| if bits == 8 { bytes[row] } else { bytes[row / 2] >> (row % 2 * 4) & 15 }).collect();
                prop_assert_eq!((found_scale, found), block_formula(format, block));
            }
        }
    }

    #[test]
    fn eight_bit_codes_follow_the_formula((width, values) in matrix(), signed: bool, reduced: bool, kind in 0..3usize) {
        let channels = [Channels::Whole, Channels::Rows, Channels::Columns][kind];
        let channel_of = |index: usize| [0, index / width, index % width][kind];
        let tile = tile(width, &values);
        for simd in paths() {
            let mut ranges = Ranges::new(channels, &tile.region);
            ranges.add(simd, &tile);
            for (channel, range) in ranges.iter().enumerate() {
                let members = values.iter().enumerate().filter(|(index, _)| channel_of(*index) == channel);
                prop_assert_eq!(range, members.fold((0.0, 0.0), |(low, high), (_, value)| (value.min(low), value.max(high))));
            }
            let (scales, zero_points) = ranges.iter().map(|(low, high)| Scheme { signed, symmetric: signed, reduced }.fit(low, high)).unzip();
            let (quantizer, mut codes) = (Quantizer { signed, channels, scales, zero_points }, vec![0; values.len()]);
            quantizer.quantize(simd, &tile, &tile.region, &mut codes);
            for (index, value) in values.iter().enumerate() {
                let code = (value / quantizer.scales[channel_of(index)]).round_ties_even() + quantizer.zero_points[channel_of(index)] as f32;
                prop_assert_eq!(codes[index], if signed { code as i8 as u8 } else { code as u8 });
            }
        }
    }

    #[test]
    fn code_books_agree_across_paths((_, values) in matrix(), is_nf4: bool) {
        let book = if is_nf4 { bnb4::CodeBook::Nf4 } else { bnb4::CodeBook::Fp4 };
        let [portable, best] = paths().map(|simd| bnb4::quantize(simd, book, 64, &values));
        prop_assert_eq!(portable, best);
    }

    #[test]
    fn transposing_moves_each_value((width, values) in matrix()) {
        let mut target = vec![f32::NAN; values.len()];
        transpose(&values, width, &mut target);
        for (index, value) in values.iter().enumerate() {
            prop_assert_eq!(target[index % width * (values.len() / width) + index / width], *value);
        }
    }
}

#[test]
fn narrowing_agrees_at_every_half_and_on_both_sides_of_every_tie() {
    let near = |bits: u16| {
        [0, 0xfff, 0x1000, 0x1001].map(|offset| {
            f32::from_bits(f16::from_bits(bits).to_f32().to_bits().wrapping_add(offset))
        })
    };
    let values: Vec<f32> = (0..=u16::MAX)
        .flat_map(near)
        .chain([f32::MAX, 1e-30, 2.9802322e-8])
        .collect();
    let [portable, best] = paths().map(|simd| {
        let mut halves = vec![f16::ZERO; values.len()];
        float16::narrow(simd, &values, &mut halves);
        halves.into_iter().map(f16::to_bits).collect::<Vec<u16>>()
    });
    assert!(portable == best);
    assert_eq!(
        best[4 * 0x3c00..][..8],
        [
            0x3c00, 0x3c00, 0x3c00, 0x3c01, 0x3c01, 0x3c01, 0x3c02, 0x3c02
        ]
    );
}

#[test]
fn non_finite_values_are_noticed_in_any_lane() {
    for (simd, position, bad) in paths().into_iter().flat_map(|simd| {
        (0..40).flat_map(move |at| [f32::NAN, f32::NEG_INFINITY].map(|bad| (simd, at, bad)))
    }) {
        let mut values = [-3.0; 40];
        values[position] = bad;
        assert_eq!(
            Magnitude::of(simd, &values),
            Magnitude {
                largest: 3.0,
                has_non_finite: true,
                has_nan: bad.is_nan()
            }
        );
        let mut strip = Strip::new(
            Format {
                bits: 4,
                block_size: 16,
                symmetric: true,
                half_scales: false,
            },
            2,
            0..20,
        );
        strip.add(simd, &tile(20, &values));
        assert!(strip.finish().is_none());
    }
}

#[test]
fn clipping_ignores_one_outlier_and_keeps_a_flat_distribution() {
    let counts_of = |values: &[f32], reach| {
        let mut counts = vec![0; histogram::BINS];
        histogram::add(&mut counts, reach, values);
        counts
    };
    let flat: Vec<f32> = (0..1_000_000).map(|index| index as f32 / 1e6).collect();
    assert!(histogram::entropy(&counts_of(&flat, 1.0), 128) > 0.99);
    let spiked = counts_of(&[&flat[..], &[8.0]].concat(), 8.0);
    assert_eq!(histogram::percentile(&spiked, 99.999), 255.0 / 2048.0);
    assert!(histogram::entropy(&spiked, 128) < 0.5);
}

#[test]
fn divergence_is_the_same_for_logits_and_probabilities() {
    let expected = 0.5 * (0.5f64 / 0.25).ln() + 0.5 * (0.5f64 / 0.75).ln();
    assert!((distance::kl_divergence(&[0.5, 0.5], &[0.25, 0.75]) - expected).abs() < 1e-12);
    assert!((distance::kl_divergence(&[7.0, 7.0], &[0.0, 3f64.ln()]) - expected).abs() < 1e-12);
}
