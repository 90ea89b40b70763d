//! Remembers where long chains of nodes that pass a value on begin, so that each is walked once.

use std::collections::HashMap;

use parking_lot::{Mutex, MutexGuard};

use super::ids::ValueId;

/// The nodes that count as passing a value on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Through {
    /// Identity, and a Cast to the same type.
    ExactCopies,
    /// Identity and any Cast.
    Casts,
    /// Identity, Transpose, and a Cast that widens to float32.
    WeightForms,
}

/// The value at the start of a chain, and what the chain does to it.
#[derive(Clone, Copy)]
pub struct Origin {
    pub value: ValueId,
    pub has_transpose: bool,
    /// Whether the axes of a matrix end up swapped.
    pub transposed: bool,
}

pub type OriginTable = HashMap<(ValueId, Through), Origin>;

/// With any value it has all those before it on the chain, so an edit elsewhere cannot make it wrong.
#[derive(Default)]
pub struct KnownOrigins(Mutex<OriginTable>);

impl KnownOrigins {
    pub fn lock(&self) -> MutexGuard<'_, OriginTable> {
        self.0.lock()
    }

    /// Comes before any change to a value or to its producer.
    pub fn before_edit(&mut self, value: ValueId) {
        let table = self.0.get_mut();
        let kinds = [Through::ExactCopies, Through::Casts, Through::WeightForms];
        if kinds.iter().any(|kind| table.contains_key(&(value, *kind))) {
            *table = OriginTable::new();
        }
    }
}

/// A graph is copied in order to be edited, so the copy starts afresh.
impl Clone for KnownOrigins {
    fn clone(&self) -> Self {
        Self::default()
    }
}
