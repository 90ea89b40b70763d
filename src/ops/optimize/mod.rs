//! `optimize`: the rewrites that make a quantized file better. General slimming is left to the runtime, which repeats
//! it at load.

mod activations;
mod affine;
mod constants;
mod dimensions;
mod duplicates;
mod editor;
mod fusion;
mod norms;
mod options;
mod pointwise;
mod polynomial;

use anyhow::Result;

use super::op::{Context, Converted, Op};
use super::options::OptionError;
use super::shared::selection::Selection;
use crate::onnx::{OLDEST_OPSET, STANDARD};
use crate::targets::Target;
use editor::Editor;
pub use options::Optimize;
use options::Rewrite;

impl Op for Optimize {
    fn normalize(&mut self) -> Result<(), OptionError> {
        self.check()
    }

    fn adapts_to(&self, _: Target) -> bool {
        true
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let selection = Selection::new(&self.exclude, &self.only);
        let mut editor = Editor::open(model, context.tensors, selection)?;
        dimensions::fix(&mut editor, self)?;
        if self.does(Rewrite::Constants) {
            constants::fold(&mut editor)?;
        }

        // Fusing comes before the folding of scales, which would take the constants out of its patterns.
        let mut matches = Vec::new();
        if self.does(Rewrite::Norms) {
            matches.extend(norms::find(&editor.graph));
        }
        if self.does(Rewrite::Activations) {
            matches.extend(activations::find(&editor.graph));
        }
        fusion::fuse(&mut editor, matches, self.newest_opset(context.target))?;

        let opset = editor.graph.opset(STANDARD);
        if opset.is_some_and(|opset| opset < OLDEST_OPSET) {
            editor.note(format!(
                "left all layers, since nodes broadcast by other rules before opset {OLDEST_OPSET}"
            ));
        } else {
            if self.does(Rewrite::Scales) {
                affine::fold(&mut editor)?;
            }
            if self.does(Rewrite::Pointwise) {
                pointwise::rewrite(&mut editor)?;
            }
        }
        if self.does(Rewrite::Duplicates) {
            duplicates::merge(&mut editor)?;
        }
        editor.finish(model)
    }
}
