//! The one table of what runtimes refuse, get wrong and run slowly. `docs/targets.md` says how each row is known.

use std::ops::RangeInclusive;

use super::form::Form;
use super::target::OLDEST_VERSION;
use super::target::Platform::{self, Cpu, Cuda, Qnn, Tensorrt, Wasm, Webgpu};
use Effect::{LeftOutOfSomeBuilds, Refused, Slow, Wrong};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    Refused,
    Wrong,
    /// The build in transformers.js lacks it, though plain onnxruntime-web has it.
    LeftOutOfSomeBuilds,
    Slow,
}

pub struct Limit {
    pub form: Form,
    pub effect: Effect,
    pub platforms: &'static [Platform],
    pub versions: RangeInclusive<u32>,
}

const ALWAYS: RangeInclusive<u32> = since(OLDEST_VERSION);
const EVERYWHERE: &[Platform] = &[Cpu, Wasm, Webgpu, Cuda, Tensorrt, Qnn];

/// A fault is taken to last until the first version that was seen without it. Where several rows cover a form,
/// the one that lasts longest comes first.
#[rustfmt::skip]
static LIMITS: &[Limit] = &[
    limit(Form::Opset(29),                    Refused, EVERYWHERE,           before(33)),
    limit(Form::Opset(27),                    Refused, EVERYWHERE,           before(32)),
    limit(Form::Opset(26),                    Refused, EVERYWHERE,           before(25)),
    limit(Form::Opset(24),                    Refused, EVERYWHERE,           before(24)),
    limit(Form::Opset(23),                    Refused, EVERYWHERE,           before(23)),
    limit(Form::IrVersion(15),                Refused, EVERYWHERE,           before(33)),
    limit(Form::IrVersion(14),                Refused, EVERYWHERE,           before(32)),
    limit(Form::IrVersion(12),                Refused, EVERYWHERE,           before(24)),
    limit(Form::IrVersion(11),                Refused, EVERYWHERE,           before(23)),

    limit(Form::EightBitBlocks,               Refused, &[Cpu, Cuda],         before(22)),
    limit(Form::EightBitBlocks,               Refused, &[Wasm, Webgpu],      before(30)),
    limit(Form::PartialFourBitBlocks,         Wrong,   &[Webgpu],            before(31)),
    limit(Form::SignedIntegerConv,            Refused, &[Cpu, Wasm, Webgpu], before(24)),

    limit(Form::Table,                        LeftOutOfSomeBuilds, &[Wasm],  since(31)),
    limit(Form::Int4Table,                    Wrong,   &[Webgpu],            before(30)),
    limit(Form::PackedTable,                  Refused, &[Cpu, Wasm, Webgpu], before(22)),
    limit(Form::PackedTableWithZeroPoints,    Refused, &[Cpu, Wasm],         before(23)),
    limit(Form::PackedTableWithZeroPoints,    Refused, &[Webgpu],            before(30)),
    limit(Form::OddTableZeroPoints,           Wrong,   &[Cpu, Wasm],         23..=26),
    limit(Form::OddTableZeroPoints,           Refused, &[Webgpu],            since(30)),
    limit(Form::EightBitTable,                Refused, &[Cpu, Wasm],         before(23)),
    limit(Form::EightBitTable,                Refused, &[Webgpu],            before(30)),
    limit(Form::PackedTableWithoutZeroPoints, Wrong,   &[Cuda],              ALWAYS),
    limit(Form::PartialTableBlocks,           Wrong,   &[Cuda],              ALWAYS),

    limit(Form::HalfResize,                   Wrong,   &[Webgpu],            before(30)),
    limit(Form::HalfLargePool,                Wrong,   &[Webgpu],            before(30)),
    limit(Form::HalfCubicResize,              Refused, &[Webgpu],            since(30)),
    limit(Form::HalfThresholdedRelu,          Refused, &[Webgpu],            since(30)),

    limit(Form::RuntimeOperator,              Refused, &[Tensorrt],          ALWAYS),
    limit(Form::AsymmetricCodes,              Refused, &[Tensorrt],          ALWAYS),
    limit(Form::QuantizedBias,                Refused, &[Tensorrt],          ALWAYS),
    limit(Form::DynamicInt8,                  Refused, &[Tensorrt, Qnn],     ALWAYS),
    limit(Form::ControlFlow,                  Refused, &[Qnn],               ALWAYS),
    limit(Form::FreeDimensions,               Refused, &[Qnn],               ALWAYS),

    limit(Form::FourBitBlocks,                Slow,    &[Wasm],              ALWAYS),
    limit(Form::EightBitBlocksInFloat,        Slow,    &[Cpu],               ALWAYS),
    limit(Form::SignedActivations,            Slow,    &[Cpu],               ALWAYS),
    limit(Form::ExpandedConvWeights,          Slow,    &[Cpu],               ALWAYS),
    limit(Form::DynamicInt8,                  Slow,    &[Cuda],              ALWAYS),
];

/// What is known against a form on a platform, in any version.
pub fn limits_on(platform: Platform, form: Form) -> impl Iterator<Item = &'static Limit> {
    LIMITS
        .iter()
        .filter(move |limit| limit.platforms.contains(&platform) && limit.form.covers(form))
}

const fn limit(
    form: Form,
    effect: Effect,
    platforms: &'static [Platform],
    versions: RangeInclusive<u32>,
) -> Limit {
    Limit {
        form,
        effect,
        platforms,
        versions,
    }
}

const fn before(version: u32) -> RangeInclusive<u32> {
    OLDEST_VERSION..=version - 1
}

const fn since(version: u32) -> RangeInclusive<u32> {
    version..=u32::MAX
}
