//! A CTC model's tokens: the likeliest of each frame, without repeats and blanks.

use anyhow::{Result, ensure};

use super::steps::{Encoded, require_sound};
use crate::kernels::distance::argmax;

/// `vocabulary_size` is what the model's list of tokens has, if there is one.
pub fn decode(
    encoded: &Encoded,
    blank: Option<usize>,
    vocabulary_size: Option<usize>,
) -> Result<Vec<usize>> {
    let logits = encoded.states()?;
    let classes = logits.shape[2];
    ensure!(
        classes > 1,
        "the output `{}` has no scores of tokens",
        logits.name
    );
    // An encoder whose decoder is missing from the recipe would otherwise be read as if it wrote words. Some
    // vocabularies lack the blank, or list a few special tokens that the model has no score for.
    ensure!(
        vocabulary_size.is_none_or(|size| size.abs_diff(classes) <= 4),
        "the output `{}` has {classes} values for each frame, and the vocabulary {} tokens; \
         if this is an encoder, add its decoder to [models]",
        logits.name,
        vocabulary_size.unwrap_or_default()
    );
    // NeMo's blank follows its last token.
    let blank = blank
        .or(vocabulary_size.filter(|size| *size < classes))
        .unwrap_or(0);

    let mut scores = logits.numbers();
    scores.truncate(classes * encoded.frame_count(logits.shape[1]));
    require_sound(&logits.name, &scores)?;
    let mut tokens = Vec::from_iter(scores.chunks_exact(classes).map(argmax));
    tokens.dedup();
    tokens.retain(|token| *token != blank);
    Ok(tokens)
}
