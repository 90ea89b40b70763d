//! Recognises the files that people mistake for ONNX models or their data.

use std::io::{self, Read};

const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// What a file that starts with `head` really is, and what to do about it.
pub fn mistaken_file(head: &[u8]) -> Option<&'static str> {
    let text = head
        .strip_prefix(b"\xef\xbb\xbf")
        .unwrap_or(head)
        .trim_ascii_start();
    Some(match head {
        [] => "it is empty; download or export it again",
        _ if head.starts_with(LFS_POINTER) => {
            "it is a Git LFS pointer; run `git lfs pull` to fetch the real file"
        }
        [b'G', b'G', b'U', b'F', ..] => {
            "it is a GGUF file; qbuild needs an ONNX export of the model"
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            "it is a safetensors file; export the model to ONNX first"
        }
        [b'P', b'K', 3, 4, ..] => {
            "it is a zip archive, such as a PyTorch checkpoint; export the model to ONNX first"
        }
        [0x1f, 0x8b, ..] => "it is compressed with gzip; unpack it first",
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => {
            "it is in ONNX Runtime's .ort format; use the .onnx file behind it"
        }
        _ if text.starts_with(b"<") => {
            "it is an HTML or XML page; download the raw file instead of the page about it"
        }
        _ if text.starts_with(b"{") => {
            "it is a JSON document, perhaps a server's error message; download it again"
        }
        _ => return None,
    })
}

pub fn is_lfs_pointer(head: &[u8]) -> bool {
    head.starts_with(LFS_POINTER)
}

/// As much of a file's start as it takes to recognise it.
pub fn head_of(file: impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    file.take(64).read_to_end(&mut head)?;
    Ok(head)
}
