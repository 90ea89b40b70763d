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
    #[cfg(target_arch = "aarch64")]
    if simd.has_neon() {
        return narrow_neon(source, target);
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

/// Never inlined, so that `scripts/test-platforms` finds it in the binary.
#[cfg(target_arch = "aarch64")]
#[inline(never)]
#[allow(unsafe_code)]
fn narrow_neon(source: &[f32], target: &mut [f16]) {
    use std::arch::aarch64::{float32x4_t, uint16x8_t};

    // Two instructions narrow eight values. Their intrinsics need a newer Rust than qbuild asks for.
    let (vectors, rest) = source.as_chunks::<8>();
    let (halves, rest_target) = target.as_chunks_mut::<8>();
    for (half, vector) in halves.iter_mut().zip(vectors) {
        let [low, high]: [float32x4_t; 2] = bytemuck::cast(*vector);
        let narrowed: uint16x8_t;
        // SAFETY: every 64-bit Arm CPU has both instructions, and they touch only registers.
        unsafe {
            std::arch::asm!(
                "fcvtn {narrowed:v}.4h, {low:v}.4s",
                "fcvtn2 {narrowed:v}.8h, {high:v}.4s",
                narrowed = out(vreg) narrowed,
                low = in(vreg) low,
                high = in(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        *half = bytemuck::cast(narrowed);
    }
    narrow_portable(rest, rest_target);
}
