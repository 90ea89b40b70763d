//! Measures the candidates of a search against the fp32 model, on calibration samples that are set aside.

mod criterion;
mod judge;
mod profile;
mod record;
mod view;

pub use judge::TrialJudge;
