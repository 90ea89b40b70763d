//! Picks the kind of decoding that a model's parts call for.

use anyhow::{Context, Result};

use super::generation::Generation;
use super::options::DecodingOptions;
use super::parts::PartRole;
use super::steps::{Encoded, PartRunner};
use super::vocabulary::Vocabulary;
use super::{ctc, seq2seq, transducer};
use crate::samples::{SampleFiles, SideFile};

pub struct GreedyDecoder {
    /// Present for a transformer's decoder.
    generation: Option<Generation>,
    vocabulary: Vocabulary,
    blank: Option<usize>,
}

impl GreedyDecoder {
    pub fn new(
        files: &SampleFiles,
        options: &DecodingOptions,
        mut roles: impl Iterator<Item = PartRole>,
    ) -> Result<Self> {
        let mut generation = None;
        if roles.any(|role| role == PartRole::Decoder) {
            generation = Some(Generation::new(
                files.side_files.get(&SideFile::Generation),
                options,
            )?);
        }
        let side_file = |kind| files.side_files.get(&kind);
        let vocabulary = match side_file(SideFile::Vocabulary).or(side_file(SideFile::Tokenizer)) {
            Some(file) => Vocabulary::read(file)
                .with_context(|| format!("cannot read the tokens in {}", file.shown))?,
            None => Vocabulary::Unknown,
        };
        let stated_blank = options.blank.map(|blank| blank as usize);
        Ok(Self {
            generation,
            blank: stated_blank.or(vocabulary.blank()),
            vocabulary,
        })
    }

    /// A text for each row of the encoder's batch.
    pub fn transcribe(&self, parts: &mut PartRunner, encoded: &Encoded) -> Result<Vec<String>> {
        let mut texts = Vec::new();
        for row in encoded.rows()? {
            let tokens = match &self.generation {
                Some(generation) => seq2seq::decode(parts, &row, generation)?,
                None if parts.models.is_empty() => {
                    ctc::decode(&row, self.blank, self.vocabulary.size())?
                }
                None => transducer::decode(parts, &row, self.blank)?,
            };
            texts.push(self.vocabulary.text_of(&tokens)?);
        }
        Ok(texts)
    }
}
