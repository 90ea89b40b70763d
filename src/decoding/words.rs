//! The word errors of one model's transcripts against another's.

use anyhow::{Result, ensure};
use serde::Serialize;

/// Its names are those of `--json`.
#[derive(Clone, Serialize)]
pub struct WordErrors {
    /// The errors as a share of the words. Insertions can take it above one.
    pub wer: f64,
    pub errors: usize,
    /// In the fp32 model's transcripts.
    pub words: usize,
    pub samples: usize,
    /// The sample with the most errors, unless there are none.
    pub worst: Option<TranscriptPair>,
    pub in_true_half_precision: bool,
}

#[derive(Clone, Serialize)]
pub struct TranscriptPair {
    /// Counted from zero.
    pub sample: usize,
    /// Present if each sample is a file.
    pub file: Option<String>,
    pub fp32: String,
    pub result: String,
}

impl WordErrors {
    pub fn between(references: &[String], results: &[String]) -> Result<Self> {
        ensure!(
            references.len() == results.len(),
            "it gives another number of transcripts than the fp32 model"
        );
        let mut words = 0;
        let mut errors = 0;
        let mut most_errors = 0;
        let mut worst = None;
        for (sample, (reference, result)) in references.iter().zip(results).enumerate() {
            let expected = words_of(reference);
            let distance = strsim::generic_levenshtein(&expected, &words_of(result));
            words += expected.len();
            errors += distance;
            if distance > most_errors {
                most_errors = distance;
                worst = Some(TranscriptPair {
                    sample,
                    file: None,
                    fp32: reference.clone(),
                    result: result.clone(),
                });
            }
        }
        ensure!(
            words > 0,
            "the fp32 model finds no word in the samples, so `max_wer` can judge nothing; check them with `qbuild samples`"
        );
        Ok(Self {
            wer: errors as f64 / words as f64,
            errors,
            words,
            samples: references.len(),
            worst,
            in_true_half_precision: false,
        })
    }
}

/// In lower case and without punctuation. In scripts without spaces, each character counts as a word.
fn words_of(text: &str) -> Vec<String> {
    let mut spaced = String::new();
    for letter in text.to_lowercase().chars() {
        match letter {
            '\'' | '’' => {}
            _ if is_punctuation(letter) => spaced.push(' '),
            _ if has_no_spaces(letter) => spaced.extend([' ', letter, ' ']),
            _ => spaced.push(letter),
        }
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

/// Not all that is no letter: many scripts have marks that belong to a word.
fn is_punctuation(letter: char) -> bool {
    let is_in_block = matches!(letter, '\u{2010}'..='\u{2027}' | '\u{3001}'..='\u{3003}' | '\u{3008}'..='\u{3011}');
    letter.is_ascii_punctuation() || is_in_block || "¡¿«»،؟।，．！？：；（）".contains(letter)
}

/// Thai, Lao, Burmese, Khmer, Japanese and Chinese.
fn has_no_spaces(letter: char) -> bool {
    matches!(
        letter,
        '\u{0e00}'..='\u{0eff}' | '\u{1000}'..='\u{109f}' | '\u{1780}'..='\u{17ff}' | '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}'
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn errors(pairs: &[(&str, &str)]) -> Result<WordErrors> {
        let references = Vec::from_iter(pairs.iter().map(|pair| pair.0.to_owned()));
        let results = Vec::from_iter(pairs.iter().map(|pair| pair.1.to_owned()));
        WordErrors::between(&references, &results)
    }

    #[test]
    fn each_kind_of_edit_counts_once() {
        let edits = |reference, result| errors(&[("a", "a"), (reference, result)]).unwrap().errors;
        assert_eq!(edits("k i t t e n", "s i t t i n g"), 3);
        assert_eq!(edits("", "a b c"), 3);
        assert_eq!(edits("a b c", ""), 3);
        assert_eq!(edits("a b c", "a b c"), 0);
    }

    #[test]
    fn errors_are_summed_over_samples_without_case_and_punctuation() {
        let found = errors(&[
            ("It's well-known, Ann.", "its well known ann"),
            ("one two three", "one to"),
            ("你好。", "你们好"),
            ("", "uh"),
        ])
        .unwrap();
        assert_eq!((found.errors, found.words), (4, 9));
        assert_eq!(found.worst.unwrap().sample, 1);
        assert!(errors(&[("...", "word")]).is_err());
    }
}
