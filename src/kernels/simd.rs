//! Picks the instruction set at run time.

use std::sync::LazyLock;

/// Which code path kernels take. `avx2` is only ever true on a CPU with AVX2 and F16C.
#[derive(Clone, Copy, Debug)]
pub struct Simd {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    avx2: bool,
    /// Every 64-bit Arm CPU has NEON, and the compiler uses it throughout. This allows the code
    /// that is written for it by hand.
    #[cfg_attr(not(target_arch = "aarch64"), allow(dead_code))]
    neon: bool,
}

impl Simd {
    pub const PORTABLE: Self = Self {
        avx2: false,
        neon: false,
    };

    /// The best path for this CPU, unless `QBUILD_SIMD=portable` is set.
    pub fn best() -> Self {
        static BEST: LazyLock<Simd> = LazyLock::new(Simd::detect);
        *BEST
    }

    fn detect() -> Self {
        if std::env::var_os("QBUILD_SIMD").is_some_and(|choice| choice == "portable") {
            return Self::PORTABLE;
        }
        Self {
            #[cfg(target_arch = "x86_64")]
            avx2: is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c"),
            #[cfg(not(target_arch = "x86_64"))]
            avx2: false,
            neon: cfg!(target_arch = "aarch64"),
        }
    }

    #[cfg(target_arch = "aarch64")]
    pub(super) fn has_neon(self) -> bool {
        self.neon
    }

    #[cfg(target_arch = "x86_64")]
    pub(super) fn has_avx2(self) -> bool {
        self.avx2
    }

    /// Runs `kernel`, compiled for this instruction set. It and all that it calls must be
    /// `#[inline(always)]`. Rust never fuses or reorders float operations, so both compilations give
    /// the same bytes.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(super) fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            #[target_feature(enable = "avx2,f16c")]
            fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
            // SAFETY: `avx2` is set only after both features were detected.
            return unsafe { with_avx2(kernel) };
        }
        kernel()
    }
}
