//! What a chat template puts around a user's message.

use anyhow::{Context, Result};
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use crate::paths::has_extension;
use crate::samples::json::read_json;
use crate::samples::source::{SampleFile, SampleFiles, SideFile};

/// No template changes this, so it shows where the message goes.
const PLACEHOLDER: &str = "QBUILDMESSAGE";
/// Some templates tell the model today's date, which would make each day's samples differ.
const DATE: &str = "1 January 2025";
/// A template is a program, and must end.
const MOST_INSTRUCTIONS: u64 = 1_000_000;

#[derive(Debug, PartialEq)]
pub struct ChatFrame {
    pub before_message: String,
    /// Up to where the model's answer starts.
    pub after_message: String,
}

impl ChatFrame {
    /// `None` if the model has no template.
    pub fn of(source: &SampleFiles) -> Result<Option<Self>> {
        let Some(file) = source.side_files.get(&SideFile::ChatTemplate) else {
            return Ok(None);
        };
        let config = match source.side_files.get(&SideFile::TokenizerConfig) {
            Some(config) => read_json(&config.path).with_context(|| config.shown.clone())?,
            None => Map::new(),
        };
        let Some(template) = read_template(file, &config)? else {
            return Ok(None);
        };
        let frame = Self::render(&template, &config);
        frame.map(Some).with_context(|| file.shown.clone())
    }

    fn render(template: &str, config: &Map<String, Value>) -> Result<Self> {
        // These are the settings and functions that transformers gives a template.
        let mut environment = Environment::new();
        let syntax = environment
            .syntax()
            .to_builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?;
        environment.set_syntax(syntax);
        environment.set_fuel(Some(MOST_INSTRUCTIONS));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("strftime_now", |_: &str| DATE);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });

        let mut variables = json!({
            "messages": [{ "role": "user", "content": PLACEHOLDER }],
            "add_generation_prompt": true,
        });
        for (key, token) in config.iter().filter(|(key, _)| key.ends_with("_token")) {
            variables[key] = token.get("content").unwrap_or(token).clone();
        }
        let text = environment.render_str(&without_generation_tags(template), Serde(variables))?;
        let parts = text.split_once(PLACEHOLDER);
        let (before, after) = parts.context("it leaves the user's message out")?;
        Ok(Self {
            before_message: before.to_owned(),
            after_message: after.to_owned(),
        })
    }
}

fn read_template(file: &SampleFile, config: &Map<String, Value>) -> Result<Option<String>> {
    if has_extension(&file.name, ".jinja") {
        return Ok(Some(fs_err::read_to_string(&file.path)?));
    }
    let template = match config.get("chat_template") {
        Some(Value::Array(named)) => {
            let default = named.iter().find(|entry| entry["name"] == "default");
            default.map(|entry| &entry["template"])
        }
        other => other,
    };
    Ok(template.and_then(Value::as_str).map(str::to_owned))
}

/// transformers has a block of its own that marks the model's words for training, and prints its content.
fn without_generation_tags(template: &str) -> String {
    let mut plain = template.to_owned();
    for opening in ["{% ", "{%- "] {
        plain = plain.replace(
            &format!("{opening}generation "),
            &format!("{opening}if true "),
        );
        plain = plain.replace(
            &format!("{opening}endgeneration "),
            &format!("{opening}endif "),
        );
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame_of(template: &str) -> Result<ChatFrame> {
        let config = json!({ "bos_token": { "content": "<s>" }, "eos_token": "</s>" });
        ChatFrame::render(template, config.as_object().unwrap())
    }

    #[test]
    fn a_template_has_what_transformers_gives_it() {
        let template = "{{ bos_token }}{% for m in messages %}\n  {% generation %}[{{ m.role.upper() }}] \
            {{ m['content'].strip() }}{% endgeneration %}{{ eos_token }}{% endfor %}\
            {% if add_generation_prompt %}{{ strftime_now('%Y')[-4:] }}:{% endif %}";
        let expected = ChatFrame {
            before_message: "<s>[USER] ".to_owned(),
            after_message: "</s>2025:".to_owned(),
        };
        assert_eq!(frame_of(template).unwrap(), expected);
    }

    #[test]
    fn a_template_that_fails_or_never_ends_is_an_error() {
        let endless =
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        for (template, cause) in [
            (
                "{{ raise_exception('needs a system message') }}",
                "needs a system message",
            ),
            ("hello", "leaves the user's message out"),
            ("{% if", "syntax error"),
            (endless, "fuel"),
        ] {
            let error = frame_of(template).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
