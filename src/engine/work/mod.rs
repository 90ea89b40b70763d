//! The work behind steps: conversions, commands and gates, with their cache keys. Nothing here knows the
//! graph of actions, so a conversion runs the same on any machine.

mod command_dir;
mod comparing;
mod conversion;
mod feeds;
mod gate;
mod gate_program;
mod generated;
mod judging;
mod key;
mod limits;
mod measurements;
mod model_runner;
mod pair;
mod sound;
mod spot_check;
mod staged;
mod step_cache;
mod transcripts;
mod uv;

pub use command_dir::{command_input_digests, require_consent, run_export};
pub use comparing::compare;
pub use conversion::{Conversion, ConversionResult};
pub use feeds::{Feeds, for_each_feed};
pub use gate::judge;
pub use gate_program::ask_program;
pub use key::StepKey;
pub use limits::require_passed;
pub use measurements::{Sharing, measure_json};
pub use pair::ModelPair;
pub use spot_check::SpotCheck;
pub use staged::OpenModel;
pub use step_cache::{CachedResult, get_or_build};
pub use transcripts::PartGraphs;
