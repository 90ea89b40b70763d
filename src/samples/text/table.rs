//! A column of a CSV or TSV file, as spreadsheets and scripts write them.

use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use csv::{Reader, ReaderBuilder, StringRecord};

use super::records::{self, Columns, DEFAULT_COLUMN, MAX_RECORD_BYTES, VisitRecord};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// Titles and notes may stand above the header.
const MAX_ROWS_ABOVE_HEADER: usize = 20;

struct TableHeader {
    delimiter: u8,
    /// How many rows come before it.
    row: usize,
    names: StringRecord,
    text_column: usize,
}

/// `usual_delimiter` is what the file's extension says. The header has the last word.
pub fn for_each_row(
    path: &Path,
    usual_delimiter: u8,
    columns: Columns,
    visit: VisitRecord,
) -> Result<()> {
    // This names a line that is too long or not UTF-8, before a reader of tables meets it.
    records::for_each_line(path, |_, _| Ok(()))?;
    let header = find_header(path, usual_delimiter, columns.text)?;
    let label_column = match columns.label {
        Some(name) => {
            let column = position_of(&header.names, name)?;
            Some(column.with_context(|| format!("it has no column `{name}` for `labels`"))?)
        }
        None => None,
    };
    // Many TSV files know no quoting, and have texts that begin with a quotation mark.
    let stray_quote = line_of_stray_quote(path, header.delimiter)?;
    if let Some(line) = stray_quote
        && header.delimiter != b'\t'
    {
        bail!(
            "line {line} has a quote that does not end with its cell; inside a quoted cell, write each quote twice"
        );
    }

    let mut reader = open(path, header.delimiter, stray_quote.is_none())?;
    for row in reader.records().skip(header.row + 1) {
        let row = row?;
        let line = row
            .position()
            .map_or(0, |position| position.line() as usize);
        let filled = filled_width(&row);
        // Files that were joined repeat their header.
        if filled == 0 || row.iter().map(clean).eq(header.names.iter().map(clean)) {
            continue;
        }
        ensure!(
            filled <= filled_width(&header.names),
            "line {line} has more cells than the header; put a text with `{}` in it between double quotes, with no space before them",
            char::from(header.delimiter).escape_default()
        );
        let cell = |column: usize| {
            let name = clean(&header.names[column]);
            row.get(column)
                .with_context(|| format!("line {line} ends before the column `{name}`"))
        };
        let text = cell(header.text_column)?.replace("\r\n", "\n");
        let label = label_column.map(cell).transpose()?.map(str::to_owned);
        records::visit_unless_blank(line, &text, label, visit)?;
    }
    Ok(())
}

fn open(path: &Path, delimiter: u8, has_quoting: bool) -> Result<Reader<BufReader<fs_err::File>>> {
    Ok(ReaderBuilder::new()
        .delimiter(delimiter)
        .quoting(has_quoting)
        .has_headers(false)
        .flexible(true)
        .from_reader(BufReader::new(fs_err::File::open(path)?)))
}

/// The first row that names the column, under the delimiter that gives that row the most cells.
fn find_header(path: &Path, usual_delimiter: u8, column: Option<&str>) -> Result<TableHeader> {
    let name = column.unwrap_or(DEFAULT_COLUMN);
    let mut best: Option<TableHeader> = None;
    let mut widest = StringRecord::new();
    for delimiter in [usual_delimiter].into_iter().chain(DELIMITERS) {
        let mut reader = open(path, delimiter, true)?;
        for (row, names) in reader.records().take(MAX_ROWS_ABOVE_HEADER + 1).enumerate() {
            let names = names?;
            if let Some(text_column) = position_of(&names, name)? {
                if best
                    .as_ref()
                    .is_none_or(|best| (row, best.names.len()) < (best.row, names.len()))
                {
                    best = Some(TableHeader {
                        delimiter,
                        row,
                        names,
                        text_column,
                    });
                }
                break;
            }
            if row == 0 && names.len() > widest.len() {
                widest = names;
            }
        }
    }
    ensure!(best.is_some() || !widest.is_empty(), "it has no text");
    best.with_context(|| {
        let names = Vec::from_iter(widest.iter().map(|name| format!("`{}`", clean(name))));
        format!(
            "it has no column `{name}`, and `column` names the one with the text; its first row has {}",
            names.join(", ")
        )
    })
}

/// A name in another letter case counts if none matches exactly.
fn position_of(names: &StringRecord, wanted: &str) -> Result<Option<usize>> {
    let wanted = wanted.trim();
    let mut matches =
        Vec::from_iter((0..names.len()).filter(|column| clean(&names[*column]) == wanted));
    if matches.is_empty() {
        let wanted = wanted.to_lowercase();
        matches.extend(
            (0..names.len()).filter(|column| clean(&names[*column]).to_lowercase() == wanted),
        );
    }
    ensure!(
        matches.len() < 2,
        "it has {} columns named `{wanted}`",
        matches.len()
    );
    Ok(matches.pop())
}

fn clean(name: &str) -> &str {
    name.trim_start_matches('\u{feff}').trim()
}

/// The number of cells, without the empty ones at the end.
fn filled_width(row: &StringRecord) -> usize {
    let filled = (0..row.len()).rfind(|column| !row[*column].trim().is_empty());
    filled.map_or(0, |column| column + 1)
}

#[derive(Clone, Copy, PartialEq)]
enum CellState {
    Start,
    Unquoted,
    Quoted,
    /// At a quote that ends a quoted cell, unless another follows.
    AfterQuote,
    /// In the spaces after that quote.
    Closed,
}

/// Where a quoted cell starts that is never closed, or that goes on after its closing quote. A reader of tables would
/// join the lines after it into one text without a word.
fn line_of_stray_quote(path: &Path, delimiter: u8) -> Result<Option<usize>> {
    let mut state = CellState::Start;
    let mut opened_on = 0;
    let mut quoted_bytes = 0;
    let mut stray = None;
    records::for_each_line(path, |line, text| {
        for byte in text.bytes().chain([b'\n']) {
            let ends_cell = byte == delimiter || byte == b'\n';
            state = match state {
                CellState::Quoted if byte == b'"' => CellState::AfterQuote,
                CellState::Quoted => CellState::Quoted,
                _ if ends_cell => CellState::Start,
                CellState::Start if byte == b'"' => {
                    opened_on = line;
                    quoted_bytes = 0;
                    CellState::Quoted
                }
                CellState::AfterQuote if byte == b'"' => CellState::Quoted,
                CellState::AfterQuote | CellState::Closed if byte == b' ' => CellState::Closed,
                CellState::AfterQuote | CellState::Closed => {
                    stray.get_or_insert(opened_on);
                    CellState::Unquoted
                }
                _ => CellState::Unquoted,
            };
            quoted_bytes += 1;
            // Two lone quotes in a file without quoting would swallow the rows between them.
            let swallows_row = byte == b'\t' && delimiter == b'\t' && line > opened_on;
            if state == CellState::Quoted && (quoted_bytes > MAX_RECORD_BYTES || swallows_row) {
                stray.get_or_insert(opened_on);
            }
        }
        Ok(())
    })?;
    if state == CellState::Quoted {
        stray.get_or_insert(opened_on);
    }
    Ok(stray)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(content: &str, delimiter: u8) -> Result<Vec<String>> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, content)?;
        let columns = Columns {
            text: None,
            label: None,
        };
        let mut texts = Vec::new();
        for_each_row(file.path(), delimiter, columns, &mut |record| {
            texts.push(record.text);
            Ok(())
        })?;
        Ok(texts)
    }

    #[test]
    fn a_table_reads_the_same_however_it_was_saved() {
        for content in [
            "id,text\n1,\"a, b\"\n2,\"say \"\"c\"\"\"\n",
            "\u{feff}text,id\r\n\"a, b\",1\r\n,\r\n\r\nsay \"c\",2",
            "sep=;\nMy list;;\n\nid; Text ;\n1;a, b;\n2;say \"c\";\n",
            "id\ttext\r1\ta, b\rid\ttext\r2\tsay \"c\"\r",
        ] {
            assert_eq!(
                texts(content, b',').unwrap(),
                ["a, b", "say \"c\""],
                "{content}"
            );
        }
    }

    #[test]
    fn tabs_need_no_quoting() {
        let content = "text\tid\n\"Go\" he said\t1\n\"open\t2\nlast\t3\n";
        assert_eq!(
            texts(content, b'\t').unwrap(),
            ["\"Go\" he said", "\"open", "last"]
        );
        assert_eq!(
            texts("text\n\"two\r\nlines\"\n", b'\t').unwrap(),
            ["two\nlines"]
        );
    }

    #[test]
    fn quotes_that_are_part_of_a_text_stay() {
        let content = "text\tid\n\"Good, he said.\t1\nbad\t2\nThe end.\"\t3\n";
        assert_eq!(
            texts(content, b'\t').unwrap(),
            ["\"Good, he said.", "bad", "The end.\""]
        );
        assert_eq!(
            texts("text\n\"Up\" is good\n", b'\t').unwrap(),
            ["\"Up\" is good"]
        );
    }

    #[test]
    fn what_could_be_misread_is_refused_with_its_line() {
        for (content, complaint) in [
            ("id,text\n1,a\n2,b, c\n", "line 3 has more cells"),
            ("id,text\n1,\"a\n2,b\n", "line 2 has a quote"),
            ("id,text\n1\n", "line 2 ends before the column `text`"),
            ("text,text\na,b\n", "2 columns named `text`"),
            ("id;sentence\n1;a\n", "its first row has `id`, `sentence`"),
            ("t\0e\0x\0t\0", "line 1 is not UTF-8"),
        ] {
            let error = texts(content, b',').unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
