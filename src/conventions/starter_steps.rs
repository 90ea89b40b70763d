//! The steps of a first recipe.

use super::usefulness::{VariantKind, WeightCensus};
use crate::spelling;
use crate::targets::{Platform, Target};

/// A line for an `nbits` step, which by default leaves Gemm alone.
const OPS_WITH_GEMM: &str =
    "ops = [\"MatMul\", \"Gemm\"]  # Many of this model's layers are Gemm.\n";

/// The lines of an `nbits` step that give a language model its least error, and its speed on a CPU.
const BEST_FOUR_BITS: &str = r#"method = "sequential"
calibration = { generate = true }  # The model writes its own samples.
ops = ["MatMul", "Gemm", "Gather"]  # The embedding too, stored once if the output layer shares it.
accuracy_level = 4  # Multiplies in int8.
"#;

/// A table that the output layer shares needs this version.
const FOUR_BIT_TARGET: &str = "cpu@1.22";

/// Without these, a few loud channels ruin a language model's dynamic int8.
const SMOOTHING: &str = "smooth = true\ncalibration = { generate = true, samples = 32 }\n";
/// A past in float32 would be cast at each token.
const HALF_PAST: &str = "keep_io_types = [\"logits\"]  # The past stays in fp16.\n";
const SEVEN_BITS: &str = "reduce_range = true  # Seven bits, which no CPU saturates.\n";

pub struct StarterSteps {
    /// Each model's name in the recipe.
    pub names: Vec<String>,
    pub censuses: Vec<WeightCensus>,
    pub target: Option<Target>,
    /// Whether the one model is a decoder that can write its own samples.
    pub can_generate: bool,
    /// Whether the recipe exports a checkpoint, so that there are no older files to match.
    pub is_new_export: bool,
}

impl StarterSteps {
    pub fn plain(&self) -> String {
        let ops_line = self.four_bit_lines();
        let int8_lines = self.int8_lines(SEVEN_BITS);
        let past_line = if self.can_generate { HALF_PAST } else { "" };
        let mut text = self.only_auto("{model}.auto.onnx");
        text += &self.where_useful(
            VariantKind::FourBits,
            "q4",
            &format!(
                "op = \"nbits\"\n{ops_line}output = \"{{model}}.q4.onnx\"\n\n\
                 [steps.q4f16]\nop = \"fp16\"\nfrom = \"q4\"\n{past_line}output = \"{{model}}.q4f16.onnx\"\n"
            ),
        );
        text += &format!(
            "\n[steps.fp16]\nop = \"fp16\"\n{past_line}output = \"{{model}}.fp16.onnx\"\n"
        );
        text + &self.where_useful(
            VariantKind::DynamicInt8,
            "int8",
            &format!("op = \"int8-dynamic\"\nweight_type = \"auto\"\n{int8_lines}output = \"{{model}}.int8.onnx\"\n"),
        )
    }

    /// `q8` always stays, since it is what transformers.js loads unless it is told otherwise.
    pub fn for_transformers_js(&self) -> String {
        let output = "output = \"onnx/{model}_auto.onnx\"\n\
            external_data = \"{external_data}\"\nchunk_size = \"{chunk_size}\"\n";
        let mut text = self.auto("auto", output);
        text += &self.int8_for_transformers_js();
        let without_four_bits = self.switch_off(VariantKind::FourBits, &["q4", "bnb4"]);
        if !without_four_bits.is_empty() {
            text + &without_four_bits
        } else if self.four_bit_lines().is_empty() {
            text + "\n# To change a step, state its keys:\n# [steps.q4]\n# block_size = 64\n"
        } else {
            text + "\n[steps.q4]\n" + self.four_bit_lines() + &self.decoder_tables()
        }
    }

    fn int8_for_transformers_js(&self) -> String {
        let left_out = self.switch_off(VariantKind::DynamicInt8, &["int8", "uint8"]);
        let signed_lines = self.int8_lines(SEVEN_BITS);
        if signed_lines.is_empty() {
            return left_out;
        }
        let q8 = format!(
            "\n# What transformers.js loads in WASM, where it is the fastest.\n[steps.q8]\n{signed_lines}"
        );
        if !left_out.is_empty() {
            return q8 + &left_out;
        }
        if self.can_generate {
            return q8 + &switched_off(&["int8", "uint8"], "it would only repeat q8");
        }
        format!(
            "{q8}\n[steps.int8]\n{signed_lines}\n[steps.uint8]\n{}",
            self.int8_lines("")
        )
    }

    /// The end of a decoder's `q4` table, and the tables of its `q4f16` and `fp16`.
    fn decoder_tables(&self) -> String {
        if !self.can_generate {
            return String::new();
        }
        format!(
            "target = \"{FOUR_BIT_TARGET}\"  # For onnxruntime-genai and Node. In WASM, load q8.\n\
             \n[steps.q4f16]\ntarget = \"webgpu@1.30\"\n{HALF_PAST}\n[steps.fp16]\n{HALF_PAST}"
        )
    }

    /// Empty where the files should be those that the Python tools wrote.
    fn int8_lines(&self, range_line: &str) -> String {
        if !self.is_new_export && !self.can_generate {
            return String::new();
        }
        let smoothing = if self.can_generate { SMOOTHING } else { "" };
        format!("per_channel = true\n{range_line}{smoothing}")
    }

    /// For a recipe whose include has the other steps.
    pub fn only_auto(&self, output: &str) -> String {
        self.auto("auto", &format!("output = \"{output}\"\n"))
    }

    /// `key` is that which sets the metadata of the models that need it.
    pub fn auto_with_metadata(&self, key: &str) -> String {
        let with_metadata = format!(
            "\n[steps.auto]\nop = \"metadata\"\nfrom = \"auto-weights\"\n\
             output = \"{{model}}.auto.onnx\"\n{key} = \"{{metadata}}\"\n"
        );
        self.auto("auto-weights", &with_metadata)
    }

    pub fn without_useless(&self, dynamic_int8_steps: &[&str], four_bit_steps: &[&str]) -> String {
        self.switch_off(VariantKind::DynamicInt8, dynamic_int8_steps)
            + &self.switch_off(VariantKind::FourBits, four_bit_steps)
    }

    pub fn for_optimix(&self) -> String {
        self.auto(
            "auto",
            "output = \"{model}-auto.onnx\"\nexternal_data = false\n",
        )
    }

    fn four_bit_lines(&self) -> &'static str {
        if self.can_generate {
            BEST_FOUR_BITS
        } else if self.together().has_many_gemms() {
            OPS_WITH_GEMM
        } else {
            ""
        }
    }

    fn together(&self) -> WeightCensus {
        WeightCensus::together(&self.censuses)
    }

    fn auto(&self, name: &str, last_lines: &str) -> String {
        let target = self.target.unwrap_or(Platform::Cpu.into());
        let step = format!(
            "[steps.{name}]\nop = \"auto\"\ntarget = \"{target}\"\nprefer = \"speed\"  # Or \"size\".\n"
        );
        if target.platform == Platform::Qnn {
            let lines = format!("{step}calibration = \"samples.npz\"\n{last_lines}");
            let lines = lines
                .lines()
                .map(|line| format!("# {line}").trim_end().to_owned() + "\n");
            return format!(
                "\n# The best file for the target. It needs samples: name yours, and take the comment signs away.\n{}",
                String::from_iter(lines)
            );
        }
        format!(
            "\n# The best file for the target. Without samples it makes the safe choice; with them it tries quicker ones.\n\
             {step}# calibration = \"samples.npz\"\n\
             # verify = {{ data = \"held_out.npz\", min_cosine = 0.99 }}\n{last_lines}"
        )
    }

    /// The step `name` with these keys, for the models that gain from it.
    fn where_useful(&self, kind: VariantKind, name: &str, keys: &str) -> String {
        let objections = Vec::from_iter(
            self.censuses
                .iter()
                .map(|census| census.objection(kind, self.target)),
        );
        let Some(objection) = objections.iter().flatten().next() else {
            return format!("\n[steps.{name}]\n{keys}");
        };
        let useful = self
            .names
            .iter()
            .zip(&objections)
            .filter(|(_, objection)| objection.is_none());
        let useful = Vec::from_iter(useful.map(|(model, _)| spelling::literal(model)));
        if useful.is_empty() {
            return format!("\n# There is no {name}, since {objection}.\n");
        }
        format!(
            "\n[steps.{name}]\nmodels = [{}]  # Not the others, since {objection}.\n{keys}",
            useful.join(", ")
        )
    }

    /// Keeps included steps from running. A consumer loads all parts of a model in one variant, so they count together.
    fn switch_off(&self, kind: VariantKind, steps: &[&str]) -> String {
        let Some(objection) = self.together().objection(kind, self.target) else {
            return String::new();
        };
        switched_off(steps, &objection)
    }
}

fn switched_off(steps: &[&str], reason: &str) -> String {
    let tables = steps
        .iter()
        .map(|step| format!("\n[steps.{step}]\nmodels = []  # Left out, since {reason}.\n"));
    tables.collect()
}
