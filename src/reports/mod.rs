//! What came of a build: its steps and files, and their figures for the terminal, `--report` files and model cards.

mod advice;
mod figures;
mod file;
mod front_matter;
mod html;
mod markdown;
mod model_card;
mod numbers;
mod outcome;
mod overview;
mod plot;
mod variant;

pub use advice::Offer;
pub use figures::FIGURE_TITLES;
pub use file::{parse_path, write};
pub use model_card::{CardSource, ModelCard};
pub use numbers::{figure, percent_of, size};
pub use outcome::{
    LimitCheck, OutputOrigin, OutputReport, ProgramVerdict, RankedNode, Ranking, Report,
    SpectralDistance, Status, StepReport, SuggestedOptions, Verdict, WrittenSample, WrittenSamples,
};
pub use variant::Variant;
