//! `--events`: a build's progress as lines of JSON, for a program that shows it in its own way.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::terminal::to_stdout;

#[derive(Default)]
pub struct EventLines {
    /// The last that was told of each task.
    percentages: Mutex<HashMap<String, Option<u64>>>,
}

impl EventLines {
    /// Tells only of each whole percent.
    pub fn progress(&self, task: &str, done: u64, total: u64) {
        let percentage = done.saturating_mul(100).checked_div(total);
        let told = self.percentages.lock().insert(task.to_owned(), percentage);
        if told != Some(percentage) {
            print(json!({ "event": "progress", "task": task, "done": done, "total": total }));
        }
    }

    pub fn ended(&self, task: &str) {
        if self.percentages.lock().remove(task).is_some() {
            print(json!({ "event": "ended", "task": task }));
        }
    }
}

/// What a person would have been shown.
pub fn print_line(text: &str) {
    print(json!({ "event": "line", "text": console::strip_ansi_codes(text) }));
}

pub fn print_warning(text: &str) {
    print(json!({ "event": "warning", "text": text }));
}

/// `document` is that of `--json`.
pub fn print_result(document: Value) {
    print(json!({ "event": "result", "result": document }));
}

fn print(event: Value) {
    to_stdout(&event.to_string());
}
