//! Choosing how to read a delimited file, from its first records and the job's table.
//!
//! A *reading* is a dialect, the record at which the table starts, and whether that is a header.
//! Every reading that the options allow gets a cost, and the cheapest is taken. If another comes
//! within [`SURE`] of it, the user is told, with the option that decides between the two.

mod cell;
mod quoting;
mod reading;
mod sheet;

pub(crate) use quoting::Quoting;
pub(super) use quoting::{Records, joins_rows};
use reading::{KnownNames, Reading, Scorer, has_only_names};
use sheet::Sheet;

use super::{Delimiter, Dialect, Layout, placeholder, sniff};
use crate::{ReadOptions, Schema, decode::Unparsable, error::excerpt};

/// How unlikely something is, roughly in bits: each point halves its chance.
type Cost = i32;

/// A reading that leads by this much is taken without a word.
const SURE: Cost = 6;
/// The job's table or names may overrule a reading that the file alone favours, but from this lead
/// on that is said.
const OVERRULED: Cost = 12;
/// Quotes and escapes within so many lines are settled first, as they may decide where the header
/// ends.
const LEADING_LINES: usize = 20;

/// What `count` cases of one oddity cost. Each further one is less of a surprise.
fn repeated(first: Cost, count: usize) -> Cost {
    (f64::from(first) * (1.0 + count as f64).log2()).round() as Cost
}

/// The start of a file.
#[derive(Clone, Copy)]
pub(super) struct Sample<'a> {
    /// Whole lines.
    pub(super) text: &'a str,
    pub(super) newline: u8,
    /// The number in the file of its first line.
    pub(super) first_line: u64,
    /// As the options or a `sep=` line give it.
    pub(super) delimiter: Option<Delimiter>,
}

/// All readings of a sample.
pub(super) struct Guess<'a> {
    sample: Sample<'a>,
    options: &'a ReadOptions,
    known: KnownNames<'a>,
    /// The first line has only names that the job knows. That leaves little to find out, and a feed
    /// may have millions of small files.
    has_known_header: bool,
    /// Each with the usual dialect that it started from, and what was settled about that.
    sheets: Vec<(Sheet<'a>, Dialect, Quoting)>,
    readings: Vec<Reading>,
}

/// The cheapest reading of a [`Guess`].
pub(super) struct Choice<'a> {
    guess: &'a Guess<'a>,
    sheet: &'a Sheet<'a>,
    reading: Reading,
}

impl<'a> Guess<'a> {
    pub(super) fn new(sample: Sample<'a>, table: &'a Schema, options: &'a ReadOptions) -> Self {
        let known = KnownNames::new(table, options);
        let first_line = sample.text.split(char::from(sample.newline)).next().unwrap_or_default();
        let of_header = known.delimiter_of(first_line).filter(|&found| {
            options.csv.header != Some(false) && sample.delimiter.is_none_or(|given| given == found)
        });
        let has_known_header = of_header.is_some();
        let mut guess = Self {
            sample,
            options,
            known,
            has_known_header,
            sheets: Vec::new(),
            readings: Vec::new(),
        };
        let delimiters = match sample.delimiter.or(of_header) {
            Some(given) => vec![given],
            None => sniff::delimiters(sample.text, sample.newline),
        };
        for &delimiter in &delimiters {
            guess.add(guess.usual_dialect(delimiter), &delimiters);
        }

        let is_settled = guess.choice().is_none_or(|choice| choice.is_plain());
        if !is_settled && sample.delimiter.or(of_header).is_none() {
            for faint in sniff::faint_delimiters(sample.text, sample.newline) {
                let (usual, all) =
                    (guess.usual_dialect(faint), [&delimiters[..], &[faint]].concat());
                guess.add(usual, &all);
                // Trimming makes a run of spaces one delimiter, as between aligned columns.
                if faint.as_str() == " " && options.csv.trim.is_none() && sample.text.contains("  ")
                {
                    guess.add(Dialect { trim: true, ..usual }, &all);
                }
            }
        }
        guess
    }

    fn usual_dialect(&self, delimiter: Delimiter) -> Dialect {
        sniff::dialect(self.sample.text, delimiter, self.sample.newline, &self.options.csv)
    }

    /// Adds the readings under one dialect, which is among those with these `delimiters`.
    fn add(&mut self, usual: Dialect, delimiters: &[Delimiter]) {
        let Self { sample: Sample { text, newline, .. }, options, .. } = *self;
        let asked_until =
            memchr::memchr_iter(newline, text.as_bytes()).nth(LEADING_LINES).unwrap_or(text.len());
        let mut quoting = Quoting::new(&usual, options);
        quoting.settle(&Records { text, asked_until, width: None }, usual, options);

        let records = if self.has_known_header { 2 } else { sniff::SAMPLE_RECORDS };
        let sheet = Sheet::new(text, quoting.applied_to(usual), records, options);
        let scorer = Scorer {
            sheet: &sheet,
            place: self.sheets.len(),
            delimiters,
            known: &self.known,
            options,
        };
        match self.has_known_header {
            true => self.readings.extend(scorer.under_known_header()),
            false => self.readings.extend(scorer.readings()),
        }
        self.sheets.push((sheet, usual, quoting));
    }

    /// `None` if the sample has no record. Of readings that cost the same, the plainer is taken.
    pub(super) fn choice(&self) -> Option<Choice<'_>> {
        let reading = *self.readings.iter().min_by_key(|reading| reading.cost())?;
        Some(Choice { guess: self, sheet: &self.sheets[reading.sheet].0, reading })
    }

    fn chosen_sheet(&self) -> &(Sheet<'a>, Dialect, Quoting) {
        &self.sheets[self.choice().map_or(0, |choice| choice.reading.sheet)]
    }

    /// The chosen dialect with quotes and escapes as is usual, and what has been settled about
    /// those.
    pub(super) fn dialect(&self) -> (Dialect, Quoting) {
        let &(_, usual, quoting) = self.chosen_sheet();
        (usual, quoting)
    }

    /// The first record that cannot be parsed, if it is above the rows.
    pub(super) fn leading_fault(&self) -> Option<&Unparsable<'a>> {
        let rows_start = self.choice().map_or(usize::MAX, |choice| choice.rows_start());
        self.chosen_sheet().0.table.unparsable.first().filter(|fault| fault.start < rows_start)
    }
}

impl Choice<'_> {
    pub(super) fn has_header(&self) -> bool {
        self.reading.has_header
    }

    /// Whether the job's table or options have most of its names.
    pub(super) fn is_known(&self) -> bool {
        self.reading.is_known()
    }

    /// Whether the sample has no record below its header.
    pub(super) fn lacks_rows(&self) -> bool {
        self.reading.has_header
            && self.reading.start + 1 == self.sheet.lines.len()
            && self.sheet.table.unparsable.is_empty()
    }

    /// Whether it is a regular table of several columns, with nothing above it.
    fn is_plain(&self) -> bool {
        self.reading.columns > 1 && self.reading.is_regular && self.reading.start == 0
    }

    /// Whether it has rows that a delimiter divides evenly, as running text has not.
    pub(super) fn is_divided(&self) -> bool {
        let Reading { columns, ragged, start, is_too_narrow, .. } = self.reading;
        let is_even =
            columns > 1 && start == 0 && !is_too_narrow && ragged * 10 < self.sheet.lines.len();
        is_even
            && !sniff::is_faint(self.sheet.dialect.delimiter)
            && !self.lacks_rows()
            && !self.first_line().contains(", ")
    }

    /// Whether it is one column, and no other delimiter would divide it evenly.
    pub(super) fn is_undivided(&self) -> bool {
        self.reading.columns == 1 && self.even_division().is_none()
    }

    /// The header, or else the first row, as it is written.
    pub(super) fn first_line(&self) -> &str {
        self.sheet.text(self.reading.start)
    }

    /// The offset in the sample at which the rows start.
    pub(super) fn rows_start(&self) -> usize {
        let span = &self.sheet.record(self.reading.start).span;
        if self.reading.has_header { span.end } else { span.start }
    }

    pub(super) fn layout(&self) -> Layout {
        let Reading { start, has_header, .. } = self.reading;
        let csv = &self.guess.options.csv;
        let given = &csv.column_names;
        let line = &self.sheet.lines[start];
        // R leaves the column of row names out of its header.
        let names_itself = || {
            has_only_names(self.sheet, start, given)
                && !(self.reading.is_too_narrow && given.len() > line.width)
        };
        let (names, width) = if has_header && (given.is_empty() || names_itself()) {
            let name = |(index, cell): (usize, &str)| {
                if cell.is_empty() { placeholder(index) } else { cell.to_owned() }
            };
            (self.sheet.cells(start).enumerate().map(name).collect(), line.extent())
        } else if given.is_empty() {
            ((0..line.width).map(placeholder).collect(), line.width)
        } else {
            (given.clone(), given.len())
        };

        // A row that equals a doubtful header may be data, and so may any in a single column.
        let drops_repeats = has_header && width > 1 && self.rival_header().is_none();
        Layout {
            names,
            width,
            names_are_made_up: !has_header && csv.header.is_none() && given.is_empty(),
            header_line: drops_repeats.then(|| self.first_line().to_owned()),
        }
    }

    /// The readings that are too close to call, or that only the job's table or names rule out.
    fn rivals(&self) -> impl Iterator<Item = &Reading> {
        let chosen = self.reading;
        self.guess.readings.iter().filter(move |rival| {
            let is_overruled =
                rival.sheet == chosen.sheet && rival.own_cost + OVERRULED <= chosen.own_cost;
            !rival.is_too_narrow && (rival.cost() < chosen.cost() + SURE || is_overruled)
        })
    }

    fn rival_header(&self) -> Option<&Reading> {
        let Reading { sheet, start, has_header, .. } = self.reading;
        self.rivals().find(|rival| {
            (rival.sheet, rival.start, rival.has_header) == (sheet, start, !has_header)
        })
    }

    /// A reading that divides this one's single column evenly, however unusual its delimiter.
    fn even_division(&self) -> Option<&Reading> {
        let is_open = self.reading.columns == 1 && !self.is_known();
        // A header of several words may be a title.
        let last_start = self.reading.start + usize::from(self.first_line().contains(' '));
        let divides = |other: &&Reading| {
            other.columns > 1
                && other.is_regular
                && other.start <= last_start
                && other.start + 1 < self.sheet.lines.len()
        };
        self.guess.readings.iter().find(divides).filter(|_| is_open && !self.lacks_rows())
    }

    /// The number in the file of a record's line.
    fn line_of(&self, record: usize) -> u64 {
        let Sample { text, newline, first_line, .. } = self.guess.sample;
        let above = &text.as_bytes()[..self.sheet.record(record).span.start];
        first_line + memchr::memchr_iter(newline, above).count() as u64
    }

    /// What the user should hear of, each with the option that settles it.
    pub(super) fn notes(&self) -> Vec<String> {
        [self.note_delimiter(), self.note_start(), self.note_header(), self.note_second_header()]
            .into_iter()
            .flatten()
            .collect()
    }

    fn note_delimiter(&self) -> Option<String> {
        let chosen = self.reading;
        let differs = |rival: &&Reading| {
            let other = self.guess.sheets[rival.sheet].0.dialect;
            other.delimiter != self.sheet.dialect.delimiter && rival.columns + chosen.columns > 2
        };
        let rival = self.rivals().find(differs);
        let Some(rival) = rival.or(self.even_division()) else {
            let delimiter = self.sheet.dialect.delimiter;
            let is_doubtful = sniff::is_faint(delimiter)
                && self.guess.sample.delimiter.is_none()
                && !self.is_known();
            return is_doubtful.then(|| {
                format!(
                    "it was divided at {delimiter:?}, which values may have too; set `delimiter` \
                     to decide that yourself"
                )
            });
        };
        let rival = self.guess.sheets[rival.sheet].0.dialect;
        let how = match chosen.columns {
            1 => "it was read as one column".to_owned(),
            _ => format!("it was divided at {:?}", self.sheet.dialect.delimiter),
        };
        let trim = if rival.trim && rival.delimiter.as_str() == " " {
            ", with `trim = true`,"
        } else {
            ""
        };
        Some(format!(
            "{how}, but {:?} would fit too; set `delimiter`{trim} to decide that yourself",
            rival.delimiter
        ))
    }

    fn note_start(&self) -> Option<String> {
        let Reading { sheet, start, has_header, .. } = self.reading;
        if start > 0 {
            let first = if has_header { "header" } else { "first row" };
            return Some(format!(
                "{start} line(s) above the {first} were left out; set `skip_rows` to decide that yourself"
            ));
        }
        let rival = self.rivals().find(|rival| rival.sheet == sheet && rival.start > 0)?;
        let (line, role) =
            (self.line_of(rival.start), if rival.has_header { "header" } else { "first row" });
        // Where the first row may be data, the note on that says enough.
        self.rival_header().is_none().then(|| {
            format!(
                "what is above line {line} may be a title, and that line the {role}; set `skip_rows = {}` if so, \
                 or `skip_rows = 0` if not",
                line - 1
            )
        })
    }

    fn note_header(&self) -> Option<String> {
        let csv = &self.guess.options.csv;
        let first = excerpt(self.first_line());
        if self.reading.has_header {
            return self.rival_header().map(|_| {
                format!(
                    "{first} was taken for the header, but looks like a row too; set `header = true` \
                     to say so, or `header = false` if it is one"
                )
            });
        }
        if csv.header.is_none() && csv.column_names.is_empty() && !self.is_known() {
            return Some(
                "its first row is data, so its columns are column_1, column_2, …; \
                 set `column_names`, or `header = true`"
                    .to_owned(),
            );
        }
        self.rival_header().map(|_| {
            format!(
                "{first} was read as a row, but looks like a header; set `header = true` if it is \
                 one, or `header = false` if not"
            )
        })
    }

    fn note_second_header(&self) -> Option<String> {
        let csv = &self.guess.options.csv;
        let is_open = csv.skip_rows.is_none() && csv.header.is_none();
        let record = self.sheet.second_header(self.reading.start).filter(|_| is_open)?;
        Some(format!(
            "line {} looks like the header of another table, or like units, and was read as a row; \
             give each table a file of its own, or set `skip_rows` and `skip_footer` to choose the rows",
            self.line_of(record)
        ))
    }
}
