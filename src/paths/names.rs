//! File names as text, and what their extensions say.

use std::ffi::OsStr;
use std::path::{MAIN_SEPARATOR, Path};

use anyhow::{Result, ensure};

const MODEL: &str = ".onnx";
const ARRAYS: &str = ".npz";
const RECIPE: &str = ".toml";
/// The extensions that mean something to qbuild. Each counts in any letter case.
pub const KNOWN_EXTENSIONS: [&str; 3] = [MODEL, ARRAYS, RECIPE];

pub fn is_model_name(name: impl AsRef<OsStr>) -> bool {
    has_extension(name, MODEL)
}

pub fn is_recipe_name(name: impl AsRef<OsStr>) -> bool {
    has_extension(name, RECIPE)
}

/// The name without `.onnx`, or `None` if it is not a model's.
pub fn model_stem(name: &str) -> Option<&str> {
    is_model_name(name).then(|| &name[..name.len() - MODEL.len()])
}

/// In any letter case. `extension` starts with its dot.
pub fn has_extension(name: impl AsRef<OsStr>, extension: &str) -> bool {
    let name = name.as_ref().as_encoded_bytes();
    let end = &name[name.len().saturating_sub(extension.len())..];
    end.eq_ignore_ascii_case(extension.as_bytes())
}

pub fn has_any_extension(name: &str, extensions: &[&str]) -> bool {
    extensions
        .iter()
        .any(|extension| has_extension(name, extension))
}

/// A path with `/` between its parts, as recipes, lock files and manifests write it. A byte that is not UTF-8 is
/// spelled as in `\xE9`, so that such names stay apart and can be told in a message.
pub fn with_slashes(path: &Path) -> String {
    let mut text = String::new();
    for chunk in path.as_os_str().as_encoded_bytes().utf8_chunks() {
        text += &chunk.valid().replace(MAIN_SEPARATOR, "/");
        for byte in chunk.invalid() {
            text += &format!("\\x{byte:02X}");
        }
    }
    text
}

/// As `with_slashes`, for text that must lead back to the file. It refuses a path that is not UTF-8.
pub fn as_text(path: &Path) -> Result<String> {
    let text = with_slashes(path);
    ensure!(
        path.to_str().is_some(),
        "the name `{text}` is not UTF-8; rename it"
    );
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_known_in_any_letter_case() {
        assert_eq!(model_stem("a/é.onnx"), Some("a/é"));
        assert_eq!(model_stem("UP.ONNX"), Some("UP"));
        for name in ["", "onnx", "a.onnx_data", "ééé"] {
            assert_eq!(model_stem(name), None);
        }
    }

    #[cfg(unix)]
    #[test]
    fn a_name_that_is_not_utf8_is_spelled_out() {
        use std::os::unix::ffi::OsStrExt;
        let path = Path::new(OsStr::from_bytes(b"a/caf\xe9.txt"));
        assert_eq!(with_slashes(path), r"a/caf\xE9.txt");
        assert!(as_text(path).is_err());
    }
}
