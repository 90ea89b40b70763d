//! Narrowing to IEEE half precision, rounding ties to even.

use half::f16;

use super::simd::Simd;

/// `source` and `target` have the same length.
#[allow(unsafe_code)]
pub fn narrow(simd: Simd, source: &[f32], target: &mut [f16]) {
    #[cfg(target_arch = "x86_64")]
    if simd.has_avx2() {
        // SAFETY: `has_avx2` vouches for AVX2 and F16C.
        return unsafe { narrow_f16c(source, target) };
    }
    simd.run(|| narrow_portable(source, target));
}

fn narrow_portable(source: &[f32], target: &mut [f16]) {
    for (half, value) in target.iter_mut().zip(source) {
        *half = f16::from_f32_const(*value);
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
fn narrow_f16c(source: &[f32], target: &mut [f16]) {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtps_ph};

    // One instruction narrows eight values. The few that are left over take the portable path.
    let (vectors, rest) = source.as_chunks::<8>();
    let (halves, rest_target) = target.as_chunks_mut::<8>();
    for (half, vector) in halves.iter_mut().zip(vectors) {
        let narrowed = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(*vector));
        *half = bytemuck::cast(narrowed);
    }
    narrow_portable(rest, rest_target);
}
