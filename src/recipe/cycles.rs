//! Finds steps that wait for each other.

#[derive(Clone, Copy)]
enum SearchState {
    Unseen,
    OnPath,
    /// No cycle can be reached from the node.
    Cleared,
}

/// `waits_for` has the edges of each node. The cycle starts at its lowest node, and follows the edges.
pub fn find(waits_for: &[Vec<usize>]) -> Option<Vec<usize>> {
    let mut states = vec![SearchState::Unseen; waits_for.len()];
    let mut edges_left: Vec<_> = waits_for.iter().map(|edges| edges.iter()).collect();
    for root in 0..waits_for.len() {
        // A depth-first search with a stack of its own, since a chain of steps can be of any length.
        let mut path = vec![root];
        while let Some(&node) = path.last() {
            states[node] = SearchState::OnPath;
            let Some(&next) = edges_left[node].next() else {
                states[node] = SearchState::Cleared;
                path.pop();
                continue;
            };
            match states[next] {
                SearchState::Unseen => path.push(next),
                SearchState::OnPath => return Some(close_cycle(&path, next)),
                SearchState::Cleared => {}
            }
        }
    }
    None
}

/// The cycle that an edge from the end of `path` back to `target` makes.
fn close_cycle(path: &[usize], target: usize) -> Vec<usize> {
    let mut cycle: Vec<usize> = path
        .iter()
        .copied()
        .skip_while(|node| *node != target)
        .collect();
    let lowest = (0..cycle.len()).min_by_key(|position| cycle[*position]);
    cycle.rotate_left(lowest.unwrap_or(0));
    cycle
}

/// `names` has each step of a cycle once.
pub fn describe(names: &[String]) -> String {
    format!("steps form a cycle: {} -> {}", names.join(" -> "), names[0])
}
