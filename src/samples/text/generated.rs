//! Text that a model writes itself: how each row starts, and how its next token is drawn.

use std::collections::VecDeque;

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::Tokenizer;

use super::chat::ChatFrame;
use super::roles::TokenRow;
use super::tokenizer::{ids_of, tokenizer_of};
use crate::samples::input::InputSpec;
use crate::samples::sample::{Sample, VisitSample};
use crate::samples::source::{SampleFiles, SideFile};

/// One row in so many is a chat.
const CHAT_INTERVAL: usize = 8;
/// A random word nearly always leads to prose, so one row in so many has one of the technical starts instead.
const TECHNICAL_INTERVAL: usize = 4;
/// Of code, manuals, formulas and data.
const TECHNICAL_STARTS: [&str; 16] = [
    "import os\nimport sys\n\n\ndef",
    "#include <stdlib.h>\n\n/*",
    "## Usage\n\nThe",
    "function",
    "class",
    "    for (int i = 0; i < n; i++) {\n        if (",
    "\\begin{equation}\n",
    "OPTIONS\n  --",
    "        return self.",
    "<div class=\"",
    "pub fn",
    "$ cd",
    "SELECT",
    "{\n  \"name\": \"",
    "public static void",
    "| Name | Type |\n|",
];
/// The most tokens of the message that the model writes in the user's place.
const LONGEST_MESSAGE: usize = 32;
/// A model's own text surprises it less than real text does, so this share of tokens is drawn more freely.
const SURPRISE_SHARE: f64 = 0.1;
const SURPRISE_TEMPERATURE: f64 = 2.0;

pub fn for_each_generated_row(
    source: &SampleFiles,
    inputs: &[InputSpec],
    visit: VisitSample,
) -> Result<()> {
    for (index, ids) in source.generated_rows.iter().enumerate() {
        let row = TokenRow {
            ids: ids.clone(),
            padding: 0,
        };
        visit(Sample {
            inputs: row.feeds(source, inputs)?,
            labels: None,
            batch_share: 1.0,
            origin: format!("generated text, row {index}"),
        })?;
    }
    Ok(())
}

pub struct RowPrompts {
    seed: u64,
    /// The ids that stand for text, in rising order.
    words: Vec<i64>,
    /// All others, such as the end of a text.
    special_ids: Vec<i64>,
    /// What the tokenizer puts before any text.
    opening: Vec<i64>,
    technical_starts: Vec<Vec<i64>>,
    chat: Option<ChatTokens>,
}

struct ChatTokens {
    before_message: Vec<i64>,
    after_message: Vec<i64>,
}

/// A row that is being written.
pub struct RowDraft<'a> {
    pub tokens: Vec<i64>,
    prompts: &'a RowPrompts,
    /// These come next, whatever the model says.
    forced: VecDeque<i64>,
    part: RowPart<'a>,
    random: blake3::OutputReader,
}

#[derive(Clone, Copy)]
enum RowPart<'a> {
    /// It goes on without an end.
    Prose,
    /// The user's part of a chat.
    Message { room: usize, closing: &'a [i64] },
    /// The rest of a chat, whose turns the model ends and starts itself.
    Answer,
}

impl RowPrompts {
    /// `length` is that of a finished row.
    pub fn new(
        source: &SampleFiles,
        seed: u64,
        length: usize,
        warn: &dyn Fn(&str),
    ) -> Result<Self> {
        ensure!(
            source.side_files.contains_key(&SideFile::Tokenizer),
            "no tokenizer.json lies beside it; give the samples a `tokenizer`"
        );
        let tokenizer = tokenizer_of(source)?.tokenizer;
        let added = tokenizer.get_added_tokens_decoder();
        let mut words = Vec::new();
        let mut special_ids = Vec::new();
        for id in tokenizer.get_vocab(true).into_values() {
            if added.get(&id).is_some_and(|token| token.special) {
                special_ids.push(i64::from(id));
            } else {
                words.push(i64::from(id));
            }
        }
        words.sort_unstable();
        special_ids.sort_unstable();
        ensure!(!words.is_empty(), "the tokenizer has only special tokens");

        let frame = ChatFrame::of(source).unwrap_or_else(|error| {
            warn(&format!(
                "no generated row is a chat, since the template cannot be used: {error:#}"
            ));
            None
        });
        let mut chat = None;
        if let Some(frame) = frame {
            chat = Some(ChatTokens {
                // A space belongs to the word after it.
                before_message: encode(&tokenizer, frame.before_message.trim_end_matches(' '))?,
                after_message: encode(&tokenizer, &frame.after_message)?,
            });
        }
        let leaves_no_room =
            |chat: &mut ChatTokens| chat.before_message.len() + chat.after_message.len() >= length;
        if chat.take_if(leaves_no_room).is_some() {
            warn(
                "no generated row is a chat, since the template fills a whole row; raise `length`",
            );
        }
        Ok(Self {
            seed,
            opening: opening_of(&tokenizer, words[words.len() / 2])?,
            words,
            technical_starts: technical_starts(&tokenizer),
            special_ids,
            chat,
        })
    }

    /// It has its first token.
    pub fn draft(&self, row: usize) -> RowDraft<'_> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.seed.to_le_bytes());
        hasher.update(&(row as u64).to_le_bytes());
        let mut draft = RowDraft {
            tokens: Vec::new(),
            prompts: self,
            forced: self.opening.iter().copied().collect(),
            part: RowPart::Prose,
            random: hasher.finalize_xof(),
        };
        if let Some(chat) = &self.chat
            && row % CHAT_INTERVAL == CHAT_INTERVAL - 1
        {
            draft.forced = chat.before_message.iter().copied().collect();
            draft.part = RowPart::Message {
                room: LONGEST_MESSAGE,
                closing: &chat.after_message,
            };
        }
        if row % TECHNICAL_INTERVAL == 1 && !self.technical_starts.is_empty() {
            let turn = row / TECHNICAL_INTERVAL % self.technical_starts.len();
            draft.forced.extend(&self.technical_starts[turn]);
        } else {
            // Any word may come first, which gives each row a subject of its own.
            let first_word = self.words[(draft.uniform() * self.words.len() as f64) as usize];
            draft.forced.push_back(first_word);
        }
        draft.tokens.extend(draft.forced.pop_front());
        draft
    }
}

impl RowDraft<'_> {
    /// `logits` are the model's scores for the next token.
    pub fn add_token(&mut self, logits: &[f64]) -> Result<()> {
        if self.forced.is_empty() {
            self.choose_next(logits)?;
        }
        self.tokens.extend(self.forced.pop_front());
        Ok(())
    }

    fn choose_next(&mut self, logits: &[f64]) -> Result<()> {
        let may_end = !matches!(self.part, RowPart::Prose);
        let token = self.draw(logits, may_end)?;
        if let RowPart::Message { room, closing } = self.part {
            if room == 0 || self.prompts.special_ids.contains(&token) {
                self.part = RowPart::Answer;
                self.forced.extend(closing);
            } else {
                let room = room - 1;
                self.part = RowPart::Message { room, closing };
            }
        }
        if self.forced.is_empty() {
            self.forced.push_back(token);
        }
        Ok(())
    }

    fn draw(&mut self, logits: &[f64], with_special_ids: bool) -> Result<i64> {
        let RowPrompts {
            words, special_ids, ..
        } = self.prompts;
        let last_word = words[words.len() - 1];
        ensure!(
            (last_word as usize) < logits.len(),
            "it scores {} tokens, and the tokenizer has {}; `generate` needs a language model's logits, and its own `tokenizer`",
            logits.len(),
            last_word + 1
        );
        let mut choices = words.clone();
        if with_special_ids {
            choices.extend(
                special_ids
                    .iter()
                    .filter(|id| (**id as usize) < logits.len()),
            );
        }
        let is_surprise = self.uniform() < SURPRISE_SHARE;
        let temperature = if is_surprise {
            SURPRISE_TEMPERATURE
        } else {
            1.0
        };
        let scores = choices.iter().map(|id| logits[*id as usize] / temperature);
        let chosen = pick(&Vec::from_iter(scores), self.uniform());
        Ok(choices[chosen.context("its logits are not finite")?])
    }

    /// From 0 to just below 1.
    fn uniform(&mut self) -> f64 {
        let mut bytes = [0; 4];
        self.random.fill(&mut bytes);
        f64::from(u32::from_le_bytes(bytes)) / 2f64.powi(32)
    }
}

/// The entry at which the softmax of `scores`, summed up, passes `share`.
fn pick(scores: &[f64], share: f64) -> Option<usize> {
    let highest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let mut total = 0.0;
    let mut sums = Vec::with_capacity(scores.len());
    for score in scores {
        total += f64::from(((score - highest) as f32).exp());
        sums.push(total);
    }
    sums.iter().position(|sum| *sum > share * total)
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<i64>> {
    let encoding = tokenizer.encode(text, false);
    let encoding =
        encoding.map_err(|error| anyhow!("cannot tokenize the chat template: {error}"))?;
    Ok(ids_of(&encoding))
}

/// Those that the tokenizer can spell.
fn technical_starts(tokenizer: &Tokenizer) -> Vec<Vec<i64>> {
    let mut starts = Vec::new();
    for text in TECHNICAL_STARTS {
        if let Ok(encoding) = tokenizer.encode(text, false)
            && let Ok(spelled) = tokenizer.decode(encoding.get_ids(), true)
            && spelled.trim() == text.trim()
        {
            starts.push(ids_of(&encoding));
        }
    }
    starts
}

/// The special tokens that come before a text, such as that of one `word`.
fn opening_of(tokenizer: &Tokenizer, word: i64) -> Result<Vec<i64>> {
    let text = tokenizer.id_to_token(word as u32).unwrap_or_default();
    let encoding = tokenizer.encode(text, true);
    let encoding = encoding.map_err(|error| anyhow!("cannot use the tokenizer: {error}"))?;
    let tokens = encoding
        .get_ids()
        .iter()
        .zip(encoding.get_special_tokens_mask());
    let opening = tokens.take_while(|(_, is_special)| **is_special == 1);
    Ok(opening.map(|(id, _)| i64::from(*id)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const END: i64 = 0;

    fn prompts() -> RowPrompts {
        RowPrompts {
            seed: 0,
            words: vec![1, 2],
            technical_starts: vec![vec![1, 1, 1]],
            special_ids: vec![END, 7, 8, 9],
            opening: vec![7],
            chat: Some(ChatTokens {
                before_message: vec![8, 8],
                after_message: vec![END, 9],
            }),
        }
    }

    /// The model would most like to end, and else to say the word 2.
    fn written(row: usize) -> Vec<i64> {
        let prompts = prompts();
        let mut draft = prompts.draft(row);
        for _ in 0..5 {
            draft.add_token(&[200.0, 0.0, 100.0]).unwrap();
        }
        draft.tokens
    }

    #[test]
    fn prose_never_ends_and_a_message_ends_with_the_template() {
        assert!(matches!(written(0)[..], [7, 1 | 2, 2, 2, 2, 2]));
        assert_eq!(written(1), [7, 1, 1, 1, 2, 2]);
        assert!(matches!(written(7)[..], [8, 8, 1 | 2, END, 9, END]));
    }

    #[test]
    fn tokens_are_picked_by_their_probability() {
        let scores = [0.0, f64::NEG_INFINITY, 3f64.ln()];
        assert_eq!(pick(&scores, 0.24), Some(0));
        assert_eq!(pick(&scores, 0.26), Some(2));
        assert_eq!(pick(&[0.0, f64::NAN], 0.5), None);
    }
}
