//! The distance between two sequences that need not be equally long.

/// The mean distance between frames of `width` values, along the warping of time that makes it least. The distance of
/// two frames is the root of their mean squared difference. Neither sequence may be empty.
pub fn warped_distance(first: &[f32], second: &[f32], width: usize) -> f64 {
    let columns = second.len() / width;
    let mut above = vec![f64::INFINITY; columns + 1];
    above[0] = 0.0;
    for one in first.chunks_exact(width) {
        let mut current = vec![f64::INFINITY];
        for (column, other) in second.chunks_exact(width).enumerate() {
            let squares: f32 = one.iter().zip(other).map(|(a, b)| (a - b) * (a - b)).sum();
            let distance = f64::from(squares / width as f32).sqrt();
            // A step in both counts twice, so that every path has the same weight.
            let in_both = above[column] + 2.0 * distance;
            let in_one = above[column + 1].min(current[column]) + distance;
            current.push(in_both.min(in_one));
        }
        above = current;
    }
    above[columns] / (first.len() / width + columns) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warping_forgives_time_but_not_level() {
        assert_eq!(
            warped_distance(&[0.0, 5.0, 9.0], &[0.0, 0.0, 5.0, 9.0, 9.0], 1),
            0.0
        );
        assert_eq!(
            warped_distance(&[0.0, 0.0, 50.0, 50.0], &[2.0, 2.0, 52.0, 52.0], 2),
            2.0
        );
    }
}
