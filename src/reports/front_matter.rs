//! The YAML at the top of a model card. Entries are carried over as they were written, so none is parsed.

use indexmap::IndexMap;

const FENCE: &str = "---";
/// YAML reads these as something other than text.
const YAML_WORDS: [&str; 9] = ["true", "false", "null", "yes", "no", "on", "off", "y", "n"];

/// For each key, all that follows its colon.
#[derive(Default)]
pub struct FrontMatter(IndexMap<String, String>);

impl FrontMatter {
    /// Empty if the card has none.
    pub fn of(card: &str) -> Self {
        let mut entries: IndexMap<String, String> = IndexMap::new();
        let mut lines = card.trim_start_matches('\u{feff}').trim_start().lines();
        if lines.next().map(str::trim_end) != Some(FENCE) {
            return Self::default();
        }
        for line in lines.map(str::trim_end) {
            if line == FENCE {
                return Self(entries);
            }
            if line.starts_with(' ') || line.starts_with("- ") {
                if let Some((_, value)) = entries.last_mut() {
                    *value += &format!("\n{line}");
                }
            } else if let Some((key, value)) = line.split_once(':')
                && !line.starts_with('#')
            {
                entries.insert(key.to_owned(), value.to_owned());
            }
        }
        Self::default()
    }

    /// A key's text, or the texts of its list.
    pub fn texts(&self, key: &str) -> Vec<&str> {
        let mut texts = Vec::new();
        for line in self.0.get(key).into_iter().flat_map(|value| value.lines()) {
            let line = line.split(" #").next().unwrap_or(line).trim();
            let items = match line.strip_prefix('[') {
                Some(list) => list.trim_end_matches(']').split(',').collect(),
                None => vec![line.trim_start_matches("- ")],
            };
            texts.extend(items.iter().map(|item| item.trim_matches([' ', '"', '\''])));
        }
        texts.retain(|text| !matches!(*text, "" | ">-" | ">" | "|" | "null"));
        texts
    }

    /// Copies none of the keys unless all the `others` have the same texts for each.
    pub fn copy_if_agreed(&mut self, others: &[Self], keys: &[&str]) {
        let Some(first) = others.first() else {
            return;
        };
        let agrees = |other: &Self| keys.iter().all(|key| other.texts(key) == first.texts(key));
        if !others.iter().all(agrees) {
            return;
        }
        for key in keys.iter().filter(|key| !first.texts(key).is_empty()) {
            self.0.insert((*key).to_owned(), first.0[*key].clone());
        }
    }

    pub fn set(&mut self, key: &str, text: &str) {
        self.0.insert(key.to_owned(), format!(" {}", scalar(text)));
    }

    pub fn set_list(&mut self, key: &str, texts: &[&str]) {
        let items = texts.iter().map(|text| format!("\n- {}", scalar(text)));
        self.0.insert(key.to_owned(), items.collect());
    }

    pub fn to_text(&self) -> String {
        let lines = self.0.iter().map(|(key, value)| format!("{key}:{value}\n"));
        format!("{FENCE}\n{}{FENCE}\n", String::from_iter(lines))
    }
}

/// A JSON string is a YAML string too.
fn scalar(text: &str) -> String {
    let is_plain = text.starts_with(|first: char| first.is_ascii_alphabetic())
        && text
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "._-/".contains(character))
        && !YAML_WORDS.contains(&text.to_lowercase().as_str());
    if is_plain {
        return text.to_owned();
    }
    serde_json::Value::from(text).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_are_found_however_they_are_spelt() {
        let spellings = [
            ("license: mit", vec!["mit"]),
            ("license: 'mit'  # A comment.\r\ntags:\r\n- a", vec!["mit"]),
            ("license:\n- mit\n# note: b\n- \"gpl\"", vec!["mit", "gpl"]),
            ("license: [mit, 'gpl']", vec!["mit", "gpl"]),
            ("license: >-\n  mit", vec!["mit"]),
            ("license:\nother:\n  license: mit", vec![]),
        ];
        for (lines, expected) in spellings {
            let card = format!("\u{feff}---\n{lines}\n---\nlicense: none");
            assert_eq!(FrontMatter::of(&card).texts("license"), expected, "{lines}");
        }
        assert!(
            FrontMatter::of("---\nlicense: mit")
                .texts("license")
                .is_empty()
        );
    }

    #[test]
    fn a_text_cannot_add_a_key() {
        let mut front_matter = FrontMatter::default();
        front_matter.set("a", "x\nb: y");
        front_matter.set("c", "no");
        assert_eq!(
            front_matter.to_text(),
            "---\na: \"x\\nb: y\"\nc: \"no\"\n---\n"
        );
    }
}
