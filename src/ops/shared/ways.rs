//! The values that computed weights are made from.
//!
//! A value's way is itself and all that it is made from. Ways overlap, and to list each would take
//! quadratic time on a chain. So a question is answered for all of them in one sweep.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use indexmap::IndexMap;

use crate::onnx::ValueId;

/// Each value with its direct sources, which come before it.
#[derive(Clone, Default)]
pub struct Ways(IndexMap<ValueId, Vec<ValueId>>);

impl Ways {
    /// Each of `sources` must have been added.
    pub fn add(&mut self, value: ValueId, sources: Vec<ValueId>) {
        self.0.insert(value, sources);
    }

    pub fn contains(&self, value: ValueId) -> bool {
        self.0.contains_key(&value)
    }

    /// For each value on the way of a marked one, the greatest mark of those that it leads to.
    pub fn spread_back<Mark: Ord + Copy>(
        &self,
        marked: impl IntoIterator<Item = (ValueId, Mark)>,
    ) -> HashMap<ValueId, Mark> {
        let mut marks = HashMap::new();
        for (value, mark) in marked {
            if self.contains(value) {
                raise(&mut marks, value, mark);
            }
        }
        for (value, sources) in self.0.iter().rev() {
            if let Some(&mark) = marks.get(value) {
                for source in sources {
                    raise(&mut marks, *source, mark);
                }
            }
        }
        marks
    }

    /// For each value that has a mark on its way, the greatest. `mark_of` is asked once of each value.
    pub fn spread_forward<Mark: Ord + Copy>(
        &self,
        mut mark_of: impl FnMut(ValueId) -> Option<Mark>,
    ) -> HashMap<ValueId, Mark> {
        let mut marks = HashMap::new();
        for (value, sources) in &self.0 {
            let inherited = sources.iter().filter_map(|source| marks.get(source));
            if let Some(mark) = inherited.copied().chain(mark_of(*value)).max() {
                marks.insert(*value, mark);
            }
        }
        marks
    }

    /// The values on the way of any of `ends`, in order.
    pub fn leading_to(&self, ends: impl IntoIterator<Item = ValueId>) -> Vec<ValueId> {
        let marks = self.spread_back(ends.into_iter().map(|end| (end, ())));
        let mut values = Vec::from_iter(marks.into_keys());
        values.sort();
        values
    }

    /// The values on whose way `test` holds somewhere.
    pub fn passing(&self, mut test: impl FnMut(ValueId) -> bool) -> HashSet<ValueId> {
        let marks = self.spread_forward(|value| test(value).then_some(()));
        marks.into_keys().collect()
    }
}

/// Gives `key` this mark, unless it has a greater one.
pub fn raise<Key: Hash + Eq, Mark: Ord + Copy>(
    marks: &mut HashMap<Key, Mark>,
    key: Key,
    mark: Mark,
) {
    let known = marks.entry(key).or_insert(mark);
    *known = mark.max(*known);
}
