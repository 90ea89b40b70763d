//! Errors that point at the line of a recipe.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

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

#[derive(Clone, Debug)]
pub struct Span {
    pub document: Arc<Document>,
    pub range: Range<usize>,
}

/// A fault in a recipe or in how qbuild was called.
#[derive(Debug)]
pub struct RecipeError {
    message: String,
    help: Option<String>,
    span: Option<Span>,
    /// A file that could not be read.
    absent: Option<Box<Path>>,
}

impl Span {
    pub fn error(&self, message: impl Into<String>) -> RecipeError {
        RecipeError {
            span: Some(self.clone()),
            ..RecipeError::plain(message)
        }
    }
}

impl RecipeError {
    pub fn plain(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            help: None,
            span: None,
            absent: None,
        }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self {
            help: Some(help.into()),
            ..self
        }
    }

    pub(super) fn for_lack_of(self, path: &Path) -> Self {
        Self {
            absent: Some(path.into()),
            ..self
        }
    }

    /// The files whose change could mend the error.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let blamed = self.span.iter().map(|span| Path::new(&span.document.name));
        blamed
            .filter(|path| path.is_file())
            .chain(self.absent.as_deref())
    }

    pub fn render(&self, coloured: bool) -> String {
        let message = without_logins(&self.message);
        let text = self
            .span
            .as_ref()
            .map(|span| without_logins(&span.document.text))
            .unwrap_or_default();
        let mut group = Group::with_title(Level::ERROR.primary_title(&message));
        if let Some(Span { document, range }) = &self.span {
            // A byte-order mark would shift the caret of the first line.
            let skipped = text.len() - text.trim_start_matches('\u{feff}').len();
            let range = range.start.saturating_sub(skipped)
                ..range.end.min(text.len()).saturating_sub(skipped);
            group = group.element(
                Snippet::source(&text[skipped..])
                    .path(&document.name)
                    .annotation(AnnotationKind::Primary.span(range)),
            );
        }
        if let Some(help) = &self.help {
            group = group.element(Level::HELP.message(help));
        }
        if coloured {
            Renderer::styled()
        } else {
            Renderer::plain()
        }
        .render(&[group])
    }
}

/// An address may hold a token. Stars take its place byte for byte, so that spans still fit.
fn without_logins(text: &str) -> String {
    let hide = |rest: &str| {
        let host = rest
            .split(['/', '"', '\'', '\n'])
            .next()
            .unwrap_or_default();
        let login = host.rfind('@').unwrap_or(0);
        "*".repeat(login) + &rest[login..]
    };
    let mut parts = text.split("://");
    Vec::from_iter(
        parts
            .next()
            .map(str::to_owned)
            .into_iter()
            .chain(parts.map(hide)),
    )
    .join("://")
}

impl fmt::Display for RecipeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.render(false).trim_start_matches("error: "))
    }
}

impl std::error::Error for RecipeError {}
