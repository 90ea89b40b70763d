//! Which variant to pick for which platform.

use std::cmp::Reverse;

use indexmap::IndexMap;

use super::variant::Variant;
use crate::targets::{Arithmetic, Platform};

/// An accelerator is listed only if a step was made for it.
const PLACES: [(Platform, &str); 6] = [
    (Platform::Cpu, "A CPU"),
    (Platform::Wasm, "A browser, with WASM"),
    (Platform::Webgpu, "A browser, with WebGPU"),
    (Platform::Cuda, "A GPU, with CUDA"),
    (Platform::Tensorrt, "TensorRT"),
    (Platform::Qnn, "A Qualcomm NPU"),
];

/// A published model.
pub struct Offer<'a> {
    pub variant: &'a Variant<'a>,
    /// That of its step's `target`.
    pub made_for: Option<Platform>,
    pub arithmetic: Arithmetic,
}

pub struct Advice<'a> {
    pub place: &'static str,
    /// One for each part of the model. Empty if none suits.
    pub files: Vec<&'a str>,
    pub reason: String,
}

/// The fields are in the order of their weight, and more is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    is_made_for_it: bool,
    gated_parts: usize,
    /// Four bits ruin some models, so they need a gate to speak for them.
    is_safe: bool,
    is_quick: bool,
    bytes: Reverse<u64>,
}

pub fn advice<'a>(offers: &'a [Offer]) -> Vec<Advice<'a>> {
    let mut by_step: IndexMap<&str, Vec<&Offer>> = IndexMap::new();
    for offer in offers {
        by_step
            .entry(&offer.variant.step.step)
            .or_default()
            .push(offer);
    }
    // A step that leaves out a part is no whole model.
    let part_count = by_step.values().map(Vec::len).max();
    by_step.retain(|_, parts| Some(parts.len()) == part_count);

    let mut all = Vec::new();
    for (platform, place) in PLACES {
        let candidates = by_step
            .values()
            .filter_map(|parts| Some((merit(parts, platform)?, parts)));
        // Of equals, the last is taken.
        match candidates.rev().max_by(|a, b| a.0.cmp(&b.0)) {
            Some((merit, parts)) => all.push(Advice {
                place,
                files: parts
                    .iter()
                    .map(|part| part.variant.name.as_str())
                    .collect(),
                reason: reason(&merit, parts.len()),
            }),
            None if platform.is_accelerator() => {}
            None => all.push(Advice {
                place,
                files: Vec::new(),
                reason: "None of these suits it, so use the fp32 model.".to_owned(),
            }),
        }
    }
    all
}

/// `None` for a variant that should not be used there.
fn merit(parts: &[&Offer], platform: Platform) -> Option<Merit> {
    let all = |test: &dyn Fn(&Offer) -> bool| parts.iter().all(|part| test(part));
    let any = |test: &dyn Fn(&Offer) -> bool| parts.iter().any(|part| test(part));
    let is_made_for_it = all(&|part| part.made_for == Some(platform));
    let suits = all(&|part| part.arithmetic.suits(platform));
    let is_slower = |part: &Offer| {
        let latency = part.variant.step.latency.as_ref();
        platform == Platform::Cpu && latency.is_some_and(|latency| latency.ratio_low > 1.0)
    };
    let has_warnings = any(&|part| !part.variant.step.warnings.is_empty());
    if !is_made_for_it && (!suits || any(&is_slower)) || has_warnings {
        return None;
    }
    let gated_parts = parts
        .iter()
        .filter(|part| part.variant.gate_word() == "passed")
        .count();
    Some(Merit {
        is_made_for_it,
        gated_parts,
        is_safe: gated_parts > 0 || !any(&|part| part.arithmetic.has_four_bits),
        is_quick: any(&|part| part.arithmetic.is_quick_on(platform)),
        bytes: Reverse(parts.iter().map(|part| part.variant.bytes).sum()),
    })
}

fn reason(merit: &Merit, part_count: usize) -> String {
    let choice = if merit.is_made_for_it {
        "It was made for this target."
    } else if merit.is_quick {
        "Its arithmetic is the quick kind there."
    } else {
        "Nothing is known against it there."
    };
    let evidence = if merit.gated_parts == part_count {
        "It passed its gate."
    } else if merit.gated_parts > 0 {
        "Only some of its parts had a gate."
    } else {
        "No gate judged its quality."
    };
    format!("{choice} {evidence}")
}
