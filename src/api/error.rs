//! A build that failed.

use std::fmt;

use super::results::Step;
use crate::cancel::Cancelled;
use crate::recipe::RecipeError;

/// Why a build failed, with all causes in its text.
pub struct Error {
    causes: Vec<anyhow::Error>,
    steps: Vec<Step>,
}

impl Error {
    pub(super) fn new(causes: Vec<anyhow::Error>, steps: Vec<Step>) -> Self {
        Self { causes, steps }
    }

    /// Whether the recipe or the settings are at fault, for which the command exits with 2.
    pub fn is_usage(&self) -> bool {
        self.causes.iter().any(|error| error.is::<RecipeError>())
    }

    /// Whether a [`CancelToken`](crate::CancelToken) stopped the build.
    pub fn is_cancelled(&self) -> bool {
        self.causes.iter().any(|error| error.is::<Cancelled>())
    }

    /// The build's steps, also those that did not run. A gate that failed has its figures here.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let causes = self.causes.iter().map(|error| format!("{error:#}"));
        f.write_str(&Vec::from_iter(causes).join("\n"))
    }
}

/// This is what `main` prints when it returns the error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
