//! `auto`: tries chains of plain steps, and gives the best result for a target.

mod chain;
mod choice;
mod layers;
mod mixing;
mod options;
mod plan;
mod routes;
mod search;
mod trials;

use anyhow::Result;

use super::op::{Calibration, Context, Converted, Goal, Op};
use super::shared::selection::Selection;
use crate::targets::{Platform, Target};
pub use options::Auto;

impl Op for Auto {
    fn calibration(&self) -> Calibration {
        Calibration::Optional
    }

    fn goal(&self) -> Option<Goal> {
        Some(Goal::Quality)
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection::new(&self.exclude, &self.only))
    }

    fn adapts_to(&self, _: Target) -> bool {
        true
    }

    fn default_target(&self) -> Option<Target> {
        Some(Platform::Cpu.into())
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let target = context.target.unwrap_or(Platform::Cpu.into());
        let builder = chain::ChainBuilder::new(self, model, context, target)?;
        match context.judge {
            Some(judge) => choice::by_measuring(&builder, judge, self.prefer),
            None => choice::without_samples(&builder),
        }
    }
}
