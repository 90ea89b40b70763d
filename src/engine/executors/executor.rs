//! What every place that runs conversions must do, and the simplest such place.

use anyhow::Result;

use crate::digest::Digest;
use crate::engine::schedule::JobSlot;
use crate::engine::session::Session;
use crate::engine::work::{Conversion, ConversionResult};
use crate::store::RecordKind;

pub trait Executor {
    /// Runs a conversion, and leaves its result in the cache under `key`. While it only waits for
    /// another process, it gives up its `slot`.
    fn run(
        &self,
        session: &Session,
        conversion: &Conversion,
        key: Digest,
        slot: &JobSlot,
    ) -> Result<ConversionResult>;
}

pub struct LocalExecutor;

impl Executor for LocalExecutor {
    fn run(
        &self,
        session: &Session,
        conversion: &Conversion,
        key: Digest,
        _: &JobSlot,
    ) -> Result<ConversionResult> {
        let activity = session.activity(conversion.label.clone());
        let result = conversion.execute(session, &|done, total| activity.progress(done, total))?;
        session.keep(RecordKind::Actions, key, &result)?;
        Ok(result)
    }
}
