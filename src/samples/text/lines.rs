//! One sample for each line of a file, or for each cell of a column.

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::{PostProcessor, Tokenizer, TruncationParams};

use super::options::LineOptions;
use super::past::is_past;
use super::records::{self, Columns, TextRecord};
use super::roles::{TokenRow, fixed_length};
use super::table;
use super::tokenizer::{ids_of, tokenizer_of};
use crate::onnx::DataType;
use crate::paths::has_any_extension;
use crate::samples::array::Array;
use crate::samples::classes::ModelConfig;
use crate::samples::input::InputSpec;
use crate::samples::sample::{Sample, VisitSample};
use crate::samples::source::{SampleFile, SampleFiles};

/// A longer line is cut, unless the model or the recipe has a length.
const DEFAULT_MAX_TOKENS: usize = 256;
/// Enough to show a model some padding, and too little to swamp its statistics.
const PADDING_MULTIPLE: usize = 8;

pub fn for_each_line(
    source: &SampleFiles,
    options: &LineOptions,
    inputs: &[InputSpec],
    visit: VisitSample,
) -> Result<()> {
    let file = &source.files[0];
    let columns = Columns {
        text: options.column.as_deref(),
        label: source.labels.as_deref(),
    };
    // Counting also finds a fault in the last line before a model has run on the first.
    let mut total = 0;
    for_each_record(file, columns, &mut |_| {
        total += 1;
        Ok(())
    })?;
    ensure!(total > 0, "it has no text");
    let mut picked = source.picking.positions(total).peekable();
    ensure!(
        picked.peek().is_some(),
        "it has only one text, so its `split` has none"
    );

    let takes_strings = inputs
        .iter()
        .all(|input| input.data_type() == DataType::String);
    let mut encoder = None;
    if !takes_strings {
        encoder = Some(LineEncoder::new(source, options, inputs)?);
    }
    let config = ModelConfig::of(source)?;
    let mut position = 0;
    for_each_record(file, columns, &mut |record| {
        let is_picked = picked.next_if_eq(&position).is_some();
        position += 1;
        if !is_picked {
            return Ok(());
        }
        let mut visit_record = || {
            let feeds = match &encoder {
                Some(encoder) => encoder.encode(&record.text)?.feeds(source, inputs)?,
                None => inputs
                    .iter()
                    .map(|input| as_string(&record.text, input))
                    .collect(),
            };
            visit(Sample {
                inputs: feeds,
                labels: record
                    .label
                    .as_deref()
                    .map(|cell| config.labels_of_cell(cell))
                    .transpose()?,
                batch_share: 1.0,
                origin: format!("{}, line {}", file.shown, record.line),
            })
        };
        visit_record().with_context(|| format!("line {}", record.line))
    })
}

fn for_each_record(
    file: &SampleFile,
    columns: Columns,
    visit: &mut dyn FnMut(TextRecord) -> Result<()>,
) -> Result<()> {
    ensure!(
        !has_any_extension(
            &file.name,
            &[".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".gz", ".zip"]
        ),
        "it is no text file; save it as CSV, TSV or JSON Lines"
    );
    if has_any_extension(&file.name, &[".jsonl", ".ndjson", ".json"]) {
        records::for_each_json_line(&file.path, columns, visit)
    } else if has_any_extension(&file.name, &[".csv"]) {
        table::for_each_row(&file.path, b',', columns, visit)
    } else if has_any_extension(&file.name, &[".tsv", ".tab"]) || columns.text.is_some() {
        table::for_each_row(&file.path, b'\t', columns, visit)
    } else {
        ensure!(
            columns.label.is_none(),
            "plain lines have no `labels`; a table with a `column` can"
        );
        records::for_each_plain_line(&file.path, visit)
    }
}

fn as_string(text: &str, input: &InputSpec) -> Array {
    Array::from_strings(vec![1; input.shape.len()], &[text])
}

struct LineEncoder {
    /// It cuts what is too long, and keeps the special tokens.
    tokenizer: Tokenizer,
    pad_id: i64,
    max_length: usize,
    /// Rows are padded to a multiple of this.
    multiple: usize,
}

impl LineEncoder {
    fn new(source: &SampleFiles, options: &LineOptions, inputs: &[InputSpec]) -> Result<Self> {
        let file = tokenizer_of(source)?;
        let length = fixed_length(source, inputs).or(options.length);
        let has_mask = inputs
            .iter()
            .any(|input| source.role_of(input).ends_with("attention_mask"));
        // A decoder goes on from its last token, which must then be a real one.
        let is_padded = has_mask && !inputs.iter().any(is_past);
        let multiple = match length {
            Some(length) => length,
            None if is_padded => PADDING_MULTIPLE,
            None => 1,
        };
        let max_length = length.unwrap_or(DEFAULT_MAX_TOKENS);

        let mut tokenizer = file.tokenizer;
        let processor = tokenizer.get_post_processor();
        let special_tokens = processor.map_or(0, |processor| processor.added_tokens(false));
        ensure!(
            max_length > special_tokens,
            "a `length` of {max_length} leaves no room beside the special tokens"
        );
        let truncation = TruncationParams {
            max_length,
            ..TruncationParams::default()
        };
        tokenizer
            .with_truncation(Some(truncation))
            .map_err(|error| anyhow!(error))?;
        Ok(Self {
            tokenizer,
            pad_id: file.pad_id,
            max_length,
            multiple,
        })
    }

    fn encode(&self, text: &str) -> Result<TokenRow> {
        let encoding = self.tokenizer.encode(text, true);
        let encoding = encoding.map_err(|error| anyhow!("cannot tokenize it: {error}"))?;
        let mut ids = ids_of(&encoding);
        ensure!(!ids.is_empty(), "the tokenizer makes no token of it");
        let length = ids
            .len()
            .next_multiple_of(self.multiple)
            .min(self.max_length);
        let padding = length.saturating_sub(ids.len());
        ids.resize(length, self.pad_id);
        Ok(TokenRow { ids, padding })
    }
}
