//! How a transformer's decoder starts and ends, from its `generation_config.json` or `config.json`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use super::options::DecodingOptions;
use crate::samples::{SampleFile, read_json};
use crate::suggest;

/// Half of Whisper's positions, as its own decoding has it.
const DEFAULT_MAX_TOKENS: usize = 224;

pub struct Generation {
    pub prompt: Vec<usize>,
    /// If there are any, the model picks one of them, which goes after the prompt's first token.
    pub languages: Vec<usize>,
    pub end_tokens: Vec<usize>,
    pub suppressed: Vec<usize>,
    pub suppressed_at_first: Vec<usize>,
    /// Without the prompt.
    pub max_tokens: usize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GenerationConfig {
    decoder_start_token_id: Option<usize>,
    forced_bos_token_id: Option<usize>,
    forced_decoder_ids: Option<Vec<(usize, Option<usize>)>>,
    eos_token_id: Option<OneOrMore>,
    suppress_tokens: Option<Vec<usize>>,
    begin_suppress_tokens: Option<Vec<usize>>,
    max_length: Option<usize>,
    is_multilingual: Option<bool>,
    lang_to_id: BTreeMap<String, usize>,
    task_to_id: BTreeMap<String, usize>,
    no_timestamps_token_id: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore {
    One(usize),
    More(Vec<usize>),
}

impl Generation {
    pub fn new(file: Option<&SampleFile>, options: &DecodingOptions) -> Result<Self> {
        let config: GenerationConfig = match file {
            Some(file) => {
                read_json(&file.path).with_context(|| format!("cannot read {}", file.shown))?
            }
            None => GenerationConfig::default(),
        };
        let (prompt, languages) = match &options.start_tokens {
            Some(tokens) => (
                tokens.iter().map(|token| *token as usize).collect(),
                Vec::new(),
            ),
            None => config.prompt_and_languages(options.language.as_deref())?,
        };
        let end_tokens = match (options.end_token, config.eos_token_id) {
            (Some(token), _) => vec![token as usize],
            (None, Some(OneOrMore::One(token))) => vec![token],
            (None, Some(OneOrMore::More(tokens))) => tokens,
            (None, None) => Vec::new(),
        };
        let prompt_length = prompt.len() + usize::from(!languages.is_empty());
        let room = config
            .max_length
            .map_or(usize::MAX, |length| length.saturating_sub(prompt_length));
        let max_tokens = options
            .max_tokens
            .map_or(DEFAULT_MAX_TOKENS.min(room), |count| count as usize);
        Ok(Self {
            prompt,
            languages,
            end_tokens,
            suppressed: config.suppress_tokens.unwrap_or_default(),
            suppressed_at_first: config.begin_suppress_tokens.unwrap_or_default(),
            max_tokens: max_tokens.max(1),
        })
    }
}

impl GenerationConfig {
    fn prompt_and_languages(&self, language: Option<&str>) -> Result<(Vec<usize>, Vec<usize>)> {
        let Some(start) = self.decoder_start_token_id else {
            bail!(
                "nothing says which token the decoder starts from; put its generation_config.json beside the \
                 encoder, or give the samples `start_tokens` and `end_token`"
            );
        };
        let mut prompt = vec![start];
        let mut languages = Vec::new();
        if self.is_multilingual != Some(false) && !self.lang_to_id.is_empty() {
            match language {
                Some(language) => prompt.push(self.token_of_language(language)?),
                None => languages.extend(self.lang_to_id.values()),
            }
            prompt.extend(self.task_to_id.get("transcribe"));
        } else if language.is_some_and(|language| language != "en") {
            bail!(
                "`language` needs a multilingual Whisper with its generation_config.json; `start_tokens` sets any prompt"
            );
        } else {
            let forced = self.forced_decoder_ids.iter().flatten();
            prompt.extend(
                forced
                    .filter_map(|(_, token)| *token)
                    .chain(self.forced_bos_token_id),
            );
        }
        if let Some(token) = self.no_timestamps_token_id
            && !prompt.contains(&token)
        {
            prompt.push(token);
        }
        Ok((prompt, languages))
    }

    fn token_of_language(&self, language: &str) -> Result<usize> {
        let token = self.lang_to_id.get(&format!("<|{language}|>"));
        token.copied().with_context(|| {
            let known = self
                .lang_to_id
                .keys()
                .map(|name| name.trim_matches(['<', '|', '>']));
            format!(
                "the model has no `language` `{language}`; {}",
                suggest::hint(language, known)
            )
        })
    }
}
