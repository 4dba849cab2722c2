//! Whether quotes protect cells, and whether backslashes escape.
//!
//! Every reading agrees on a text until its first quote or escape, which may be gigabytes in. So
//! each question is left open until then, and is settled by the records from there on.

use serde::{Deserialize, Serialize};

use super::{Cost, SURE, cell::Class, repeated};
use crate::{
    BadRecords, ReadOptions,
    csv::{Dialect, sniff, tokenize::Table},
};

const QUOTE: u8 = b'"';
const BACKSLASH: u8 = b'\\';

/// What has been made of one character.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Role {
    /// It has not come up yet.
    Open,
    /// It is as the options or the usual dialect have it.
    Usual,
    /// The records refuted the usual role.
    Switched,
}

/// The state of both questions at some place in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Quoting {
    quote: Role,
    backslash: Role,
    /// The records fitted about as well with the other role for backslashes.
    doubts_backslash: bool,
}

/// Some whole records, from the start of one.
pub(in crate::csv) struct Records<'a> {
    pub(in crate::csv) text: &'a str,
    /// The questions are those that come up before this offset. The rest is evidence.
    pub(in crate::csv) asked_until: usize,
    /// The number of cells in a row, if that is known.
    pub(in crate::csv) width: Option<usize>,
}

impl Quoting {
    pub(super) fn new(dialect: &Dialect, options: &ReadOptions) -> Self {
        let role = |is_open| if is_open { Role::Open } else { Role::Usual };
        Self {
            quote: role(options.csv.quote.is_none() && dialect.quote == Some(QUOTE)),
            backslash: role(options.csv.escape.is_none()),
            doubts_backslash: false,
        }
    }

    /// `dialect` with what has been settled.
    pub(in crate::csv) fn applied_to(self, mut dialect: Dialect) -> Dialect {
        if self.quote == Role::Switched {
            dialect.quote = None;
        }
        if self.backslash == Role::Switched {
            dialect.escape = Some(BACKSLASH);
        }
        dialect
    }

    /// The first place in `bytes` at which the answer to an open question would matter.
    pub(in crate::csv) fn first_question(self, bytes: &[u8], dialect: &Dialect) -> Option<usize> {
        self.first_quote(bytes, dialect).into_iter().chain(self.first_escape(bytes, dialect)).min()
    }

    fn first_quote(self, bytes: &[u8], dialect: &Dialect) -> Option<usize> {
        let opens_cell = |&at: &usize| {
            let before = &bytes[..at];
            let unpadded = before.iter().rfind(|&&byte| byte != b' ');
            dialect.ends_in_delimiter(before) || unpadded.is_none_or(|byte| b"\r\n".contains(byte))
        };
        memchr::memchr_iter(QUOTE, if self.quote == Role::Open { bytes } else { &[] })
            .find(opens_cell)
    }

    fn first_escape(self, bytes: &[u8], dialect: &Dialect) -> Option<usize> {
        let bytes = if self.backslash == Role::Open { bytes } else { &[] };
        memchr::memchr_iter(BACKSLASH, bytes).find(|&at| protects_next(bytes, at, dialect))
    }

    /// Answers the questions that come up in `records`, under the `usual` dialect.
    pub(in crate::csv) fn settle(
        &mut self,
        records: &Records,
        usual: Dialect,
        options: &ReadOptions,
    ) {
        let asked = &records.text.as_bytes()[..records.asked_until.min(records.text.len())];
        // Escapes come first, as a quote after one would seem to be a stray one.
        if self.first_escape(asked, &usual).is_some() {
            let plain = self.applied_to(usual);
            let escaping = Dialect { escape: Some(BACKSLASH), ..plain };
            let gain = cost(records, &plain)
                - cost(records, &escaping)
                - cost_of_escaping(records.text, &plain);
            self.backslash = if gain > 0 { Role::Switched } else { Role::Usual };
            self.doubts_backslash = gain.abs() < SURE;
        }
        if let Some(first) = self.first_quote(asked, &usual) {
            let are_stray = are_stray(records, first, &self.applied_to(usual), options);
            self.quote = if are_stray { Role::Switched } else { Role::Usual };
        }
    }

    /// Leaves the usual roles to whatever comes up in `bytes`, which are too little to judge by.
    pub(in crate::csv) fn default_for(&mut self, bytes: &[u8], dialect: &Dialect) {
        if self.first_quote(bytes, dialect).is_some() {
            self.quote = Role::Usual;
        }
        if self.first_escape(bytes, dialect).is_some() {
            self.backslash = Role::Usual;
        }
    }

    /// What the user should hear of.
    pub(in crate::csv) fn notes(self) -> impl Iterator<Item = &'static str> {
        let quote = (self.quote == Role::Switched).then_some(
            "its quotes were read as ordinary text, since they do not close as a cell's would; \
             set `quote = \"\"` to say so, or `quote = '\"'` if they enclose cells",
        );
        let backslash = self.doubts_backslash.then_some(match self.backslash {
            Role::Switched => {
                "its backslashes were read as escapes, but may be text; set `escape` to decide \
                 that yourself"
            }
            _ => {
                "its backslashes were read as text, but may be escapes; set `escape = \"\"` to say \
                 so, or `escape = \"\\\\\"` if they are"
            }
        });
        quote.into_iter().chain(backslash)
    }
}

/// Whether the backslash at `at` would change the cell if it were an escape.
fn protects_next(bytes: &[u8], at: usize, dialect: &Dialect) -> bool {
    dialect.delimiter.is_at(bytes, at + 1)
        || bytes.get(at + 1).is_some_and(|next| b"\\\"'\r\n".contains(next))
}

/// The records of `table`, and the number of cells that they should have.
fn parse<'a>(records: &Records<'a>, dialect: &Dialect) -> (Table<'a>, usize) {
    let table = Table::parse(records.text, dialect, sniff::SAMPLE_RECORDS);
    let widths = table.records.iter().map(|record| table.cells(record).len());
    let width = records.width.unwrap_or_else(|| sniff::usual_width(widths));
    (table, width)
}

/// How far `records` are from a table under `dialect`.
fn cost(records: &Records, dialect: &Dialect) -> Cost {
    let (table, width) = parse(records, dialect);
    let ragged = table.records.iter().filter(|record| table.cells(record).len() != width);
    repeated(20, table.unparsable.len()) + repeated(8, ragged.count())
}

/// The signs that whoever wrote `text` did not escape.
fn cost_of_escaping(text: &str, dialect: &Dialect) -> Cost {
    let bytes = text.as_bytes();
    let mut backslashes = memchr::memchr_iter(BACKSLASH, bytes);
    let mut has_lone = false;
    while let Some(at) = backslashes.next() {
        match bytes.get(at + 1) {
            Some(&BACKSLASH) => _ = backslashes.next(),
            // `\N` is null to the programs that escape.
            Some(b'N') => {}
            _ => has_lone |= !protects_next(bytes, at, dialect),
        }
    }
    let doubles_quotes = memchr::memmem::find_iter(bytes, b"\"\"")
        .any(|at| at > 0 && bytes[at - 1].is_ascii_alphanumeric());
    1 + SURE * Cost::from(has_lone || doubles_quotes)
}

/// Whether the records refute that quotes enclose cells, and bear out that they are text. The
/// `first` quote is at that offset.
fn are_stray(records: &Records, first: usize, dialect: &Dialect, options: &ReadOptions) -> bool {
    // A quote that opens on the last line is what a file that was cut short has.
    let is_last = |at: usize| !records.text[at..].trim_end().contains(char::from(dialect.newline));
    let is_broken =
        parse(records, dialect).0.unparsable.first().is_some_and(|fault| !is_last(fault.at));
    // A job that quarantines has said what is to become of a broken record.
    if !is_broken || options.bad_records == BadRecords::Quarantine {
        return false;
    }

    let (plain, width) = parse(records, &Dialect { quote: None, ..*dialect });
    let mut affected = plain.records.iter().filter(|record| record.span.end > first);
    // One column is even under any reading.
    width > 1
        && affected.all(|record| {
            plain.cells(record).len() == width && !plain.texts(record).any(is_enclosed)
        })
}

fn is_enclosed(cell: &str) -> bool {
    cell.len() > 1 && cell.starts_with('"') && cell.ends_with('"')
}

/// Whether the lines of a `record` that spans several would be rows if its quotes were text.
pub(in crate::csv) fn joins_rows(
    record: &str,
    dialect: &Dialect,
    width: usize,
    options: &ReadOptions,
) -> bool {
    let delimiter = dialect.delimiter.as_str();
    let lines = || {
        record
            .split(char::from(dialect.newline))
            .map(|line| line.trim_end_matches('\r'))
            .filter(|line| !line.is_empty())
    };
    let (Some(first), Some(last)) = (lines().next(), lines().next_back()) else { return false };
    let is_figure = |cell: &str| {
        let class = Class::of(cell, options);
        (class.is_filled() && !cell.contains('"'))
            .then(|| matches!(class.family(), Class::Number | Class::Time))
    };
    let is_alike = |(above, below): (&str, &str)| {
        // Sentences have a space after their commas.
        let is_prose = below.starts_with(' ') && !dialect.trim;
        !is_prose
            && is_figure(above).zip(is_figure(below)).is_none_or(|(above, below)| above == below)
    };
    let is_row = |line: &str| {
        line.split(delimiter).count() == width
            && first.split(delimiter).zip(line.split(delimiter)).all(is_alike)
    };
    // Whoever quotes a record's other cells means these quotes too.
    width > 1
        && record.matches('"').count() == 2
        && is_row(first)
        && is_row(last)
        && lines().filter(|line| !is_row(line)).count() * 4 <= lines().count()
}
