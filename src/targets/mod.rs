//! Where a file runs: what each runtime loads, from which version, and what it runs slowly.

mod arithmetic;
mod findings;
mod form;
mod table;
mod target;
mod used_forms;

pub use arithmetic::Arithmetic;
pub use findings::{ShippedRuntime, warnings_for};
pub use form::{Form, TableFormat};
pub use target::{Platform, Target};
pub use used_forms::UsedForms;
