//! Each kernel, on each instruction set, against its formula written one value at a time.

use half::f16;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::bnb4::{self, CodeBook};
use super::gptq::CalibratedQuantizer;
use super::int8::{Quantizer, Scheme};
use super::moments::Moments;
use super::nbits::{Format, Packed, Strip};
use super::range::{Channels, Magnitude, Ranges};
use super::simd::Simd;
use super::tile::{Region, Tile, transpose};
use super::{distance, float16, histogram};

const Q4: Format = Format {
    bits: 4,
    block_size: 16,
    symmetric: true,
    half_scales: false,
};

fn paths() -> [Simd; 2] {
    [Simd::PORTABLE, Simd::best()]
}

/// Runs `check`, which asserts, on the same 200 random cases every time.
fn for_all<S: Strategy>(cases: S, check: impl Fn(S::Value)) {
    let config = ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let outcome = TestRunner::new(config).run(&cases, |case| {
        check(case);
        Ok(())
    });
    outcome.unwrap();
}

#[derive(Clone, Debug)]
struct TestMatrix {
    width: usize,
    /// Row by row.
    values: Vec<f32>,
}

impl TestMatrix {
    fn any() -> impl Strategy<Value = Self> {
        (1usize..80, 1usize..40).prop_flat_map(|(height, width)| {
            // Sixteenths make exact ties and zeros common.
            let sixteenths = (-32i8..32).prop_map(|count| f32::from(count) / 16.0);
            prop::collection::vec(prop_oneof![-4.0f32..4.0, sixteenths], height * width)
                .prop_map(move |values| Self { width, values })
        })
    }

    /// Values between -1 and 1 that look random.
    fn noise(height: usize, width: usize, seed: usize) -> Self {
        let values = (seed..seed + height * width)
            .map(|index| ((index * index) as f64).sin() as f32)
            .collect();
        Self { width, values }
    }

    fn height(&self) -> usize {
        self.values.len() / self.width
    }

    fn column(&self, column: usize) -> Vec<f32> {
        let from_first = self.values[column..].iter();
        from_first.step_by(self.width).copied().collect()
    }

    fn tile(&self) -> Tile<'_> {
        Tile {
            region: Region::whole(self.height(), self.width),
            values: &self.values,
        }
    }

    fn quantize_blocks(&self, simd: Simd, format: Format) -> Option<Packed> {
        let mut strip = Strip::new(format, self.height(), 0..self.width);
        strip.add(simd, &self.tile());
        strip.finish()
    }
}

/// A block's scale and codes.
fn block_formula(format: Format, block: &[f32]) -> (f32, Vec<u8>) {
    let middle = f32::from(1u8 << (format.bits - 1));
    let top = f32::from(u8::MAX >> (8 - format.bits));
    let included = if format.symmetric { block[0] } else { 0.0 };
    let low = block.iter().copied().fold(included, f32::min);
    let high = block.iter().copied().fold(included, f32::max);
    let (scale, zero) = if format.symmetric {
        let largest = if high.abs() > low.abs() { high } else { low };
        (-largest / middle, middle)
    } else if low == high {
        (0.0, 0.0)
    } else {
        let scale = (high - low) / top;
        (scale, (-low / scale).round().clamp(0.0, top))
    };
    let reciprocal = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let codes = block
        .iter()
        .map(|value| (value * reciprocal + zero).round().clamp(0.0, top) as u8)
        .collect();
    (scale, codes)
}

fn unpack(bits: usize, bytes: &[u8]) -> Vec<u8> {
    if bits == 8 {
        return bytes.to_vec();
    }
    bytes
        .iter()
        .flat_map(|byte| [byte & 15, byte >> 4])
        .collect()
}

#[test]
fn block_codes_follow_the_formula() {
    let bits = prop::sample::select(vec![4, 8]);
    let block_sizes = prop::sample::select(vec![16, 32, 64]);
    let cases = (TestMatrix::any(), bits, block_sizes, any::<bool>());
    for_all(cases, |(matrix, bits, block_size, symmetric)| {
        let format = Format {
            bits,
            block_size,
            symmetric,
            half_scales: false,
        };
        for simd in paths() {
            let packed = matrix.quantize_blocks(simd, format).unwrap();
            let mut found = packed.codes.chunks(format.block_bytes()).zip(packed.scales);
            for column in 0..matrix.width {
                for block in matrix.column(column).chunks(block_size) {
                    let (bytes, scale) = found.next().unwrap();
                    let codes = unpack(bits, bytes)[..block.len()].to_vec();
                    assert_eq!((scale, codes), block_formula(format, block));
                }
            }
        }
    });
}

fn check_eight_bit_codes(simd: Simd, matrix: &TestMatrix, channels: Channels, scheme: Scheme) {
    let channel_of = |index: usize| match channels {
        Channels::Whole => 0,
        Channels::Rows => index / matrix.width,
        Channels::Columns => index % matrix.width,
    };
    let mut expected = vec![(0f32, 0f32); channel_of(matrix.values.len() - 1) + 1];
    for (index, value) in matrix.values.iter().enumerate() {
        let (low, high) = &mut expected[channel_of(index)];
        *low = low.min(*value);
        *high = high.max(*value);
    }
    let tile = matrix.tile();
    let mut ranges = Ranges::new(channels, &tile.region);
    ranges.add(simd, &tile);
    assert_eq!(ranges.iter().collect::<Vec<_>>(), expected);

    let (scales, zero_points) = ranges
        .iter()
        .map(|(low, high)| scheme.fit(low, high))
        .unzip();
    let quantizer = Quantizer {
        signed: scheme.signed,
        channels,
        scales,
        zero_points,
    };
    let mut codes = vec![0; matrix.values.len()];
    quantizer.quantize(simd, &tile, &tile.region, &mut codes);
    for (index, value) in matrix.values.iter().enumerate() {
        let channel = channel_of(index);
        let steps = (value / quantizer.scales[channel]).round_ties_even();
        let code = steps + quantizer.zero_points[channel] as f32;
        let byte = if scheme.signed {
            code as i8 as u8
        } else {
            code as u8
        };
        assert_eq!(codes[index], byte);
    }
}

#[test]
fn eight_bit_codes_follow_the_formula() {
    let channels = prop::sample::select(vec![Channels::Whole, Channels::Rows, Channels::Columns]);
    let cases = (TestMatrix::any(), channels, any::<bool>(), any::<bool>());
    for_all(cases, |(matrix, channels, signed, reduced)| {
        let scheme = Scheme {
            signed,
            symmetric: signed,
            reduced,
            wide: false,
        };
        for simd in paths() {
            check_eight_bit_codes(simd, &matrix, channels, scheme);
        }
    });
}

#[test]
fn code_books_agree_across_paths() {
    let books = prop::sample::select(vec![CodeBook::Nf4, CodeBook::Fp4]);
    for_all((TestMatrix::any(), books), |(matrix, book)| {
        let [portable, best] = paths().map(|simd| bnb4::quantize(simd, book, 64, &matrix.values));
        assert_eq!(portable, best);
    });
}

#[test]
fn transposing_moves_each_value() {
    for_all(TestMatrix::any(), |matrix| {
        let mut target = vec![f32::NAN; matrix.values.len()];
        transpose(&matrix.values, matrix.width, &mut target);
        for (column, row) in target.chunks(matrix.height()).enumerate() {
            assert_eq!(row, matrix.column(column));
        }
    });
}

#[test]
fn narrowing_agrees_at_every_half_and_on_both_sides_of_every_tie() {
    let mut values = Vec::new();
    for half in 0..=u16::MAX {
        let bits = f16::from_bits(half).to_f32().to_bits();
        for offset in [0, 0xfff, 0x1000, 0x1001] {
            values.push(f32::from_bits(bits.wrapping_add(offset)));
        }
    }
    values.extend([f32::MAX, 1e-30, 2.9802322e-8]);
    let [portable, best] = paths().map(|simd| {
        let mut halves = vec![f16::ZERO; values.len()];
        float16::narrow(simd, &values, &mut halves);
        halves.into_iter().map(f16::to_bits).collect::<Vec<u16>>()
    });
    assert!(portable == best);
    let one = f16::ONE.to_bits();
    let expected = [0, 0, 0, 1, 1, 1, 2, 2].map(|steps| one + steps);
    assert_eq!(best[4 * usize::from(one)..][..8], expected);
}

#[test]
fn narrowing_quiets_a_nan_and_keeps_its_sign_and_payload_in_any_lane() {
    let cases = [
        (0x7fc0_0000, 0x7e00),
        (0xffc0_2000, 0xfe01),
        (0x7fa0_0000, 0x7f00),
        (0xff80_0001, 0xfe00),
    ];
    for simd in paths() {
        for (nan, expected) in cases {
            // Two whole vectors, and three values that are left over.
            let mut halves = [f16::ZERO; 19];
            float16::narrow(simd, &[f32::from_bits(nan); 19], &mut halves);
            assert_eq!(halves.map(f16::to_bits), [expected; 19]);
        }
    }
}

#[test]
fn non_finite_values_are_noticed_in_any_lane() {
    for simd in paths() {
        for position in 0..40 {
            for bad in [f32::NAN, f32::NEG_INFINITY] {
                let mut values = vec![-3.0; 40];
                values[position] = bad;
                let expected = Magnitude {
                    largest: 3.0,
                    has_non_finite: true,
                    has_nan: bad.is_nan(),
                };
                assert_eq!(Magnitude::of(simd, &values), expected);
                let matrix = TestMatrix { width: 20, values };
                assert!(matrix.quantize_blocks(simd, Q4).is_none());
            }
        }
    }
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

#[test]
fn moments_are_the_products_of_channels_across_panels() {
    let inputs = TestMatrix::noise(5, 130, 0);
    let mut moments = Moments::new(inputs.width, true);
    for sample in inputs.values.chunks(3 * inputs.width) {
        moments.add(sample);
    }
    let moments = Moments::from_bytes(inputs.width, true, &moments.into_bytes()).unwrap();
    assert_eq!(moments.rows, 5);
    let matrix = moments.matrix().unwrap();
    for row in 0..inputs.width {
        for column in 0..inputs.width {
            let expected = dot(&inputs.column(row), &inputs.column(column));
            assert!((matrix[(row, column)] - expected).abs() < 1e-5);
        }
    }
}

/// The squared error of `inputs × weights`, for weights in the format `Q4`.
fn output_error(inputs: &TestMatrix, weights: &TestMatrix, packed: &Packed) -> f32 {
    let stored: Vec<f32> = unpack(4, &packed.codes)
        .iter()
        .enumerate()
        .map(|(index, code)| (f32::from(*code) - 8.0) * packed.scales[index / Q4.block_size])
        .collect();
    let mut error = 0.0;
    for (column, stored) in stored.chunks(weights.height()).enumerate() {
        let exact = weights.column(column);
        for row in inputs.values.chunks(inputs.width) {
            error += (dot(row, &exact) - dot(row, stored)).powi(2);
        }
    }
    error
}

#[test]
fn more_knowledge_of_the_inputs_gives_closer_outputs() {
    let weights = TestMatrix::noise(48, 20, 1);
    // Neighbouring channels are correlated, so that one can make up for another.
    let mut inputs = TestMatrix::noise(400, 48, 5000);
    for index in 1..inputs.values.len() {
        inputs.values[index] += 0.9 * inputs.values[index - 1];
    }
    let calibrated = |is_full| {
        let mut moments = Moments::new(inputs.width, is_full);
        moments.add(&inputs.values);
        let quantizer = CalibratedQuantizer::new(&moments).unwrap();
        quantizer.quantize(Simd::best(), Q4, &weights.values)
    };
    let plain = weights.quantize_blocks(Simd::best(), Q4);
    let [plain, searched, gptq] = [plain, calibrated(false), calibrated(true)]
        .map(|packed| output_error(&inputs, &weights, &packed.unwrap()));
    assert!(searched < plain, "{searched} {plain}");
    assert!(gptq < 0.7 * searched, "{gptq} {searched}");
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
