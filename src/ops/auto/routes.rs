//! The chains of steps that suit each target.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::options::Preference;
use super::plan::{PlainOp, Plan, Stage};
use crate::targets::{Form, Platform, Target};

/// It has LayerNormalization, and every runtime in the table loads it. A CPU or a GPU fuses Gelu and RMS norms itself.
const USUAL_OPSET: i64 = 17;

/// A plan that may be quicker or smaller than one that only stores weights in 8 bits.
pub struct Route {
    pub plan: Plan,
    /// To try in turn if the plan is not good enough. Each is kept if it helps.
    pub variations: Vec<Value>,
}

pub struct Routes {
    pub target: Target,
    /// Whether there are enough samples to both calibrate on and judge by.
    pub can_calibrate: bool,
    /// Whether enough of the weights are kernels for their speed to matter.
    pub has_convolutions: bool,
    /// Smaller weights are not stored in 8 bits.
    pub min_elements: Option<usize>,
    /// The shapes to give to inputs that have free dimensions.
    pub shapes: BTreeMap<String, Vec<usize>>,
}

impl Routes {
    /// The plan that loses least, and needs no samples.
    pub fn safest(&self) -> Plan {
        Plan::of([self.optimize(), self.storage()])
    }

    /// The plans that compute in float, the better first.
    pub fn in_float(&self) -> Vec<Plan> {
        let in_half = Plan::of([self.optimize(), half(), self.storage()]);
        match self.target.platform {
            Platform::Cpu | Platform::Wasm | Platform::Tensorrt => vec![self.safest()],
            Platform::Webgpu | Platform::Cuda => vec![in_half, self.safest()],
            Platform::Qnn => Vec::new(),
        }
    }

    /// `in_float` is the plan from [`Self::in_float`] that has proved good enough.
    pub fn better(&self, preference: Preference, in_float: &Plan) -> Vec<Route> {
        match (self.target.platform, preference) {
            (Platform::Cpu, Preference::Speed) if self.has_convolutions && self.can_calibrate => {
                vec![self.dynamic(), self.static_convolutions()]
            }
            (Platform::Cpu | Platform::Wasm, Preference::Speed) => vec![self.dynamic()],
            (
                Platform::Cpu | Platform::Wasm | Platform::Webgpu | Platform::Cuda,
                Preference::Size,
            ) => self.four_bits(in_float),
            (Platform::Webgpu | Platform::Cuda, Preference::Speed) => Vec::new(),
            (Platform::Tensorrt, _) => vec![self.tensorrt()],
            (Platform::Qnn, _) => vec![self.qnn()],
        }
    }

    fn optimize(&self) -> Stage {
        let mut options = json!({ "max_opset": USUAL_OPSET, "skip": ["pointwise"] });
        if self.target.platform == Platform::Qnn {
            options["max_opset"] = self.target.newest_opset().into();
        }
        if !self.shapes.is_empty() {
            options["shapes"] = json!(self.shapes);
        }
        Stage::new(PlainOp::Optimize, options)
    }

    /// For ops that are quick with a MatMul, and slow with a Conv.
    pub fn optimize_for_products() -> Stage {
        Stage::new(PlainOp::Optimize, json!({ "max_opset": USUAL_OPSET }))
    }

    fn storage(&self) -> Stage {
        let mut options = match self.target.platform {
            // It takes 8-bit constants only before a DequantizeLinear, and folds that when it builds its engine.
            Platform::Tensorrt => {
                json!({ "ops": ["Conv", "ConvTranspose", "Gather", "Gemm", "MatMul"] })
            }
            _ => json!({ "expand": "load" }),
        };
        if let Some(min_elements) = self.min_elements {
            options["min_elements"] = min_elements.into();
        }
        Stage::new(PlainOp::Weights, options)
    }

    fn dynamic(&self) -> Route {
        Route {
            plan: Plan::of([
                Self::optimize_for_products(),
                dynamic_products(),
                self.storage(),
            ]),
            variations: self.with_samples([json!({ "smooth": true }), json!({ "smooth": 0.5 })]),
        }
    }

    fn static_convolutions(&self) -> Route {
        let ops = [
            "Add",
            "AveragePool",
            "Clip",
            "Concat",
            "Conv",
            "GlobalAveragePool",
            "LeakyRelu",
            "MaxPool",
            "Mul",
            "Pad",
            "Relu",
            "Resize",
            "Sigmoid",
            "Split",
        ];
        let options =
            json!({ "placement": "cpu", "ops": ops, "per_channel": true, "reduce_range": true });
        let convolutions = Stage::new(PlainOp::Static, options);
        Route {
            plan: Plan::of([
                self.optimize(),
                convolutions,
                dynamic_products(),
                self.storage(),
            ]),
            variations: vec![
                json!({ "bias_correction": true }),
                json!({ "smooth": 0.5 }),
                json!({ "method": "percentile" }),
                json!({ "ops": ["Clip", "Conv", "MaxPool", "Relu"] }),
            ],
        }
    }

    /// Tables alone cost no time, so they come first.
    fn four_bits(&self, in_float: &Plan) -> Vec<Route> {
        let mut products = vec!["Gemm", "MatMul"];
        let mut choices = Vec::new();
        if self.target.suits(Form::Table) {
            products.push("Gather");
            choices.push((self.optimize(), json!({ "ops": ["Gather"] }), Vec::new()));
        }
        if self.target.suits(Form::FourBitBlocks) {
            let mut options = json!({ "ops": products });
            if self.target.platform == Platform::Cpu {
                options["accuracy_level"] = 4.into();
            }
            choices.push((
                Self::optimize_for_products(),
                options,
                self.with_samples([json!({ "method": "gptq" })]),
            ));
        }

        let mut routes = Vec::new();
        for (optimize, options, mut variations) in choices {
            let later = in_float
                .stages
                .iter()
                .filter(|stage| stage.op != PlainOp::Optimize);
            let stages = [optimize, Stage::new(PlainOp::NBits, options)]
                .into_iter()
                .chain(later.cloned());
            variations.push(json!({ "symmetric": false }));
            routes.push(Route {
                plan: Plan::of(stages),
                variations,
            });
        }
        routes
    }

    fn tensorrt(&self) -> Route {
        let options = json!({
            "placement": "tensorrt",
            "ops": ["Add", "Conv", "ConvTranspose", "Gemm", "MatMul"],
            "activation_type": "int8",
            "symmetric": true,
            "per_channel": true,
            "quantize_bias": false,
        });
        Route {
            plan: Plan::of([
                self.optimize(),
                Stage::new(PlainOp::Static, options),
                self.storage(),
            ]),
            variations: vec![
                json!({ "smooth": true }),
                json!({ "smooth": 0.5 }),
                json!({ "bias_correction": true }),
                json!({ "method": "percentile" }),
            ],
        }
    }

    fn qnn(&self) -> Route {
        let options =
            json!({ "placement": "qnn", "activation_type": "uint16", "weight_type": "uint8" });
        Route {
            plan: Plan::of([self.optimize(), Stage::new(PlainOp::Static, options)]),
            variations: vec![
                json!({ "bias_correction": true }),
                json!({ "smooth": 0.5 }),
                json!({ "weight_type": "int8", "per_channel": true }),
            ],
        }
    }

    fn with_samples<const COUNT: usize>(&self, variations: [Value; COUNT]) -> Vec<Value> {
        if self.can_calibrate {
            variations.into()
        } else {
            Vec::new()
        }
    }
}

/// Seven bits cannot saturate, so the file is right on a CPU without VNNI too.
fn dynamic_products() -> Stage {
    let ops = ["Attention", "Gemm", "LSTM", "MatMul"];
    Stage::new(
        PlainOp::Dynamic,
        json!({ "ops": ops, "per_channel": true, "reduce_range": true }),
    )
}

fn half() -> Stage {
    Stage::new(PlainOp::Fp16, json!({}))
}
