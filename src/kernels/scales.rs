//! Tells whether a list of magnitudes falls into groups of unlike scales.

/// Within one kind of value, neighbours in size do not lie this far apart.
const GAP: f64 = 8.0;
/// Probabilities span many scales, and are one kind of value all the same.
const LARGER_THAN_PROBABILITIES: f64 = 2.0;
/// A few small entries are channels that are nearly dead, and no kind of their own.
const MIN_SHARE_BELOW: f64 = 0.1;

/// The positions of each group in order, from the group of the smallest magnitudes up. Zeros are in none.
pub fn groups_by_scale(magnitudes: &[f64]) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..magnitudes.len()).collect();
    order.retain(|index| magnitudes[*index] > 0.0);
    order.sort_by(|a, b| magnitudes[*a].total_cmp(&magnitudes[*b]));

    let mut groups = Vec::new();
    let mut start = 0;
    for end in 1..order.len() {
        let (below, above) = (magnitudes[order[end - 1]], magnitudes[order[end]]);
        if above >= GAP * below
            && above > LARGER_THAN_PROBABILITIES
            && end as f64 >= MIN_SHARE_BELOW * magnitudes.len() as f64
        {
            groups.push(order[start..end].to_vec());
            start = end;
        }
    }
    groups.push(order[start..].to_vec());
    for group in &mut groups {
        group.sort_unstable();
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boxes_classes_and_scores_are_three_groups() {
        let groups = groups_by_scale(&[640.0, 480.0, 620.0, 470.0, 0.9, 17.0, 0.0]);
        assert_eq!(groups, [vec![4], vec![5], vec![0, 1, 2, 3]]);
    }

    #[test]
    fn probabilities_and_nearly_dead_channels_are_one_group() {
        assert_eq!(groups_by_scale(&[0.99, 1e-3, 1e-7]).len(), 1);
        let mut channels = vec![5.0; 30];
        channels[3] = 1e-3;
        assert_eq!(groups_by_scale(&channels).len(), 1);
    }
}
