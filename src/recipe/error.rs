//! Errors that point at the line of a recipe.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use annotate_snippets::{Annotation, AnnotationKind, Group, Level, Renderer, Snippet};

pub type Result<T, E = RecipeError> = std::result::Result<T, E>;

/// The text of one recipe file.
#[derive(Debug)]
pub struct Document {
    pub name: String,
    pub text: String,
    /// Where its relative paths start.
    pub folder: PathBuf,
    /// The git include that it is, or came through.
    pub include: Option<String>,
}

/// A range of bytes in a document.
#[derive(Clone, Debug)]
pub struct Span {
    pub document: Arc<Document>,
    pub range: Range<usize>,
    /// The git includes that wrote some of the text here, or of the variables that were filled into it.
    pub authors: Vec<String>,
    /// Whether the user wrote the start of the text, and so chose where a path begins.
    pub is_begun_by_user: bool,
}

/// A fault in a recipe or in how qbuild was called.
#[derive(Debug)]
pub struct RecipeError {
    message: String,
    help: Option<String>,
    span: Option<Span>,
}

impl Span {
    pub(super) fn new(document: &Arc<Document>, range: Range<usize>) -> Self {
        Self {
            document: document.clone(),
            range,
            authors: Vec::from_iter(document.include.clone()),
            is_begun_by_user: document.include.is_none(),
        }
    }

    /// For text that depends on an entry of a table. An include chose that entry even if its value only hands on a
    /// variable of the user's.
    pub(super) fn add_authors_of_entry(&mut self, entry: &Self) {
        self.add_authors(&entry.authors);
        self.add_authors(entry.document.include.as_slice());
    }

    pub(super) fn add_authors(&mut self, authors: &[String]) {
        for author in authors {
            if !self.authors.contains(author) {
                self.authors.push(author.clone());
            }
        }
    }

    pub fn error(&self, message: impl Into<String>) -> RecipeError {
        RecipeError {
            span: Some(self.clone()),
            ..RecipeError::plain(message)
        }
    }

    /// Underlines this span in `text`, which has the length of the document's own text.
    fn underline<'a>(&'a self, text: &'a str) -> Snippet<'a, Annotation<'a>> {
        // A byte-order mark would shift the caret of the first line.
        let shown = text.trim_start_matches('\u{feff}');
        let skipped = text.len() - shown.len();
        let start = self.range.start.saturating_sub(skipped);
        let end = self.range.end.min(text.len()).saturating_sub(skipped);
        Snippet::source(shown)
            .path(&self.document.name)
            .annotation(AnnotationKind::Primary.span(start..end))
    }
}

impl RecipeError {
    /// An error that points at no line.
    pub fn plain(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            help: None,
            span: None,
        }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self {
            help: Some(help.into()),
            ..self
        }
    }

    pub fn render(&self, coloured: bool) -> String {
        let message = hide_logins(&self.message);
        let text;
        let mut group = Group::with_title(Level::ERROR.primary_title(&message));
        if let Some(span) = &self.span {
            text = hide_logins(&span.document.text);
            group = group.element(span.underline(&text));
        }
        if let Some(help) = &self.help {
            group = group.element(Level::HELP.message(help));
        }
        let renderer = if coloured {
            Renderer::styled()
        } else {
            Renderer::plain()
        };
        renderer.render(&[group])
    }
}

/// An address may hold a token. Stars take its place byte for byte, so that spans still fit.
fn hide_logins(text: &str) -> String {
    let mut parts = text.split("://");
    let mut hidden = parts.next().unwrap_or_default().to_owned();
    for address in parts {
        let host_end = address
            .find(['/', '"', '\'', '\n'])
            .unwrap_or(address.len());
        let login_end = address[..host_end].rfind('@').unwrap_or(0);
        hidden += "://";
        hidden += &"*".repeat(login_end);
        hidden += &address[login_end..];
    }
    hidden
}

impl fmt::Display for RecipeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.render(false).trim_start_matches("error: "))
    }
}

impl std::error::Error for RecipeError {}
