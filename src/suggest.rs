//! Hints for misspelt names.

/// How alike two names must be, from 0 to 1, for one to be offered for the other.
const LEAST_SIMILARITY: f64 = 0.8;

/// The known name that `wrong` most likely stands for.
pub fn nearest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let wrong = wrong.to_lowercase();
    known
        .into_iter()
        .map(|name| (name, strsim::jaro_winkler(&wrong, &name.to_lowercase())))
        .filter(|(_, similarity)| *similarity > LEAST_SIMILARITY)
        .max_by(|(_, a), (_, b)| a.total_cmp(b))
        .map(|(name, _)| name)
}

/// The nearest known name as a question or, failing that, the whole list.
pub fn hint<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    match nearest(wrong, known.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None if known.is_empty() => "none is defined".to_owned(),
        None => format!("expected one of `{}`", known.join("`, `")),
    }
}

#[cfg(test)]
mod tests {
    use super::hint;

    #[test]
    fn a_hint_is_the_nearest_name_or_the_whole_list() {
        let known = ["bits", "block_size"];
        assert_eq!(hint("BlockSize", known), "did you mean `block_size`?");
        assert_eq!(
            hint("method", known),
            "expected one of `bits`, `block_size`"
        );
        assert_eq!(hint("method", []), "none is defined");
    }
}
