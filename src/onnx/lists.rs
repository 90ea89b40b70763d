//! Many short lists in one vector, which takes a fraction of the memory of a vector for each.

pub struct Lists<T> {
    /// Where each list starts in `items`, and last where they all end.
    starts: Vec<usize>,
    items: Vec<T>,
}

impl<T: Copy> Lists<T> {
    /// Sorts items into `count` lists, keeping their order. `entries` gives each item after the number of its list,
    /// and is called twice: once to count and once to fill.
    pub fn group<I>(count: usize, entries: impl Fn() -> I) -> Self
    where
        I: Iterator<Item = (usize, T)>,
    {
        let mut starts = vec![0; count + 1];
        let mut filler = None;
        for (list, item) in entries() {
            starts[list + 1] += 1;
            filler = Some(item);
        }
        for list in 0..count {
            starts[list + 1] += starts[list];
        }
        let mut items = filler.map_or_else(Vec::new, |item| vec![item; starts[count]]);
        let mut next = starts.clone();
        for (list, item) in entries() {
            items[next[list]] = item;
            next[list] += 1;
        }
        Self { starts, items }
    }

    /// A list beyond the last is empty.
    pub fn get(&self, list: usize) -> &[T] {
        match self.starts.get(list..list + 2) {
            Some(&[start, end]) => &self.items[start..end],
            _ => &[],
        }
    }
}
