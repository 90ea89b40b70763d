//! Masks the values of variables in what a program prints.

use std::cmp::Reverse;
use std::ffi::OsString;

/// Shorter values, such as 1, are no secrets, and hiding them would garble the text.
const MIN_SECRET_BYTES: usize = 8;
const MASK: &[u8] = b"***";

/// The longest first: one may hold another, and masking the shorter would leave the rest to be seen.
#[derive(Default)]
pub struct Secrets(Vec<Vec<u8>>);

impl Secrets {
    pub fn new(values: impl IntoIterator<Item = OsString>) -> Self {
        let mut secrets = Vec::new();
        for value in values {
            // A program may indent the lines of a value, or print only some of them.
            for part in value
                .as_encoded_bytes()
                .split(|byte| b"\n\r\t".contains(byte))
            {
                let part = part.trim_ascii();
                if part.len() >= MIN_SECRET_BYTES {
                    secrets.push(part.to_vec());
                }
            }
        }
        secrets.sort_by_key(|secret| Reverse(secret.len()));
        Self(secrets)
    }

    pub fn hide(&self, text: &[u8]) -> Vec<u8> {
        self.hide_until(text, |_| false).0
    }

    /// Takes the text out of `unread` and masks it. An end that more text could turn into a secret
    /// stays in `unread`.
    pub fn hide_so_far(&self, unread: &mut Vec<u8>) -> Vec<u8> {
        let may_become_secret = |rest: &[u8]| {
            let mut secrets = self.0.iter();
            secrets.any(|secret| secret.len() > rest.len() && secret.starts_with(rest))
        };
        let (masked, rest) = self.hide_until(unread, may_become_secret);
        *unread = rest.to_vec();
        masked
    }

    /// Returns the masked text, and the rest at which `stops` held.
    fn hide_until<'a>(
        &self,
        mut rest: &'a [u8],
        stops: impl Fn(&[u8]) -> bool,
    ) -> (Vec<u8>, &'a [u8]) {
        if self.0.is_empty() {
            return (rest.to_vec(), &[]);
        }
        let mut masked = Vec::with_capacity(rest.len());
        while !rest.is_empty() && !stops(rest) {
            if let Some(secret) = self.0.iter().find(|secret| rest.starts_with(secret)) {
                masked.extend(MASK);
                rest = &rest[secret.len()..];
            } else {
                masked.push(rest[0]);
                rest = &rest[1..];
            }
        }
        (masked, rest)
    }
}
