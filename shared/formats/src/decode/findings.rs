//! What decoding noticed, summed over a file, and the verdict that follows from it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use serde::{Deserialize, Serialize};

use super::{SURPLUS, doubts::Doubts};
use crate::{BadContent, Needs, NewColumns, ReadOptions, Schema, error::excerpt, same_name};

const EXAMPLES: usize = 3;
/// Keys that are really data would otherwise grow the summary with the file.
const COLUMNS_REPORTED: usize = 100;
/// How many of them a message describes.
const COLUMNS_DESCRIBED: usize = 5;

/// Why a value went to `_rescued`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Reason {
    /// It is not of its column's type, given here.
    Misfit(String),
    /// Its row has too many or too few fields.
    Ragged,
    /// The schema has no such column.
    NoColumn,
    /// Its column has no type yet.
    NoType,
    /// It is an empty list or object, which gives its column no type.
    Hollow,
    /// Its column divides the table, and it cannot name a folder.
    NoFolder,
}

/// A record that could not be parsed.
#[derive(Clone, Debug, Serialize)]
pub struct BadRecord {
    /// The line on which it starts.
    pub line: u64,
    /// What is wrong with it.
    pub cause: String,
    /// The record as written.
    pub text: String,
}

/// One column's rescued values, under the reason for the first of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Tally {
    reason: Reason,
    count: u64,
    /// The line, if known, and an excerpt of the value.
    examples: Vec<(Option<u64>, String)>,
}

/// Counts and examples of everything that did not simply become a value.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    pub(super) rows: u64,
    pub(super) misfit_rows: u64,
    pub(super) bad_records: u64,
    pub(super) truncated_times: u64,
    pub(super) repeated_headers: u64,
    /// The file had a column of the table's.
    pub(super) saw_own_column: bool,
    pub(super) saw_dropped: bool,
    pub(super) saw_no_column: bool,
    pub(super) saw_no_type: bool,
    /// The required columns that were there.
    pub(super) present: BTreeSet<String>,
    rescued: BTreeMap<String, Tally>,
    #[serde(default)]
    pub(super) doubts: Doubts,
    /// They are acted on at once, so a saved batch has none.
    #[serde(skip)]
    pub(super) needs: Needs,
}

impl Findings {
    /// Counts a rescued value. Finding its `line` is slow, so that is done only for an example.
    pub(super) fn count(
        &mut self,
        column: &str,
        reason: Reason,
        text: &str,
        line: impl FnOnce() -> Option<u64>,
    ) {
        self.saw_no_column |= reason == Reason::NoColumn;
        self.saw_no_type |= reason == Reason::NoType;
        if let Some(tally) = self.tally(column, reason) {
            tally.count += 1;
            if tally.examples.len() < EXAMPLES {
                tally.examples.push((line(), excerpt(text)));
            }
        }
    }

    fn tally(&mut self, column: &str, reason: Reason) -> Option<&mut Tally> {
        // A misfit is always tallied, since `has_misfits` must not miss one.
        let has_room = self.rescued.len() < COLUMNS_REPORTED || matches!(reason, Reason::Misfit(_));
        if has_room && !self.rescued.contains_key(column) {
            self.rescued
                .insert(column.to_owned(), Tally { reason, count: 0, examples: Vec::new() });
        }
        self.rescued.get_mut(column)
    }

    /// Adds the findings of a later chunk.
    pub fn merge(&mut self, later: Self) {
        self.rows += later.rows;
        self.misfit_rows += later.misfit_rows;
        self.bad_records += later.bad_records;
        self.truncated_times += later.truncated_times;
        self.repeated_headers += later.repeated_headers;
        self.saw_own_column |= later.saw_own_column;
        self.saw_dropped |= later.saw_dropped;
        self.saw_no_column |= later.saw_no_column;
        self.saw_no_type |= later.saw_no_type;
        self.present.extend(later.present);
        self.doubts.merge(later.doubts);
        self.needs.merge(later.needs);
        for (column, theirs) in later.rescued {
            if let Some(ours) = self.tally(&column, theirs.reason) {
                ours.count += theirs.count;
                ours.examples.extend(theirs.examples);
                ours.examples.truncate(EXAMPLES);
            }
        }
    }

    /// This many of the rows with rescued values are erased. They must not hold their file, and no
    /// example may quote them.
    pub fn forget_rows(&mut self, count: u64) {
        self.misfit_rows = self.misfit_rows.saturating_sub(count);
        for tally in self.rescued.values_mut().filter(|_| count > 0) {
            tally.examples.iter_mut().for_each(|(_, text)| "a value".clone_into(text));
        }
    }

    /// Adds what was rescued when rows that were made from these were fitted to a table.
    pub fn merge_rescues(&mut self, later: Self) {
        let Self { rescued, truncated_times, .. } = later;
        self.merge(Self { rescued, truncated_times, ..Self::default() });
    }

    /// Whether observing the data would give `schema` a place for values that were rescued for want
    /// of one.
    pub fn outgrows(&self, schema: &Schema, options: &ReadOptions) -> bool {
        self.saw_no_type || (self.saw_no_column && schema.policy(options) != NewColumns::Rescue)
    }

    /// What the columns that may widen need.
    pub(crate) fn needs(&self, options: &ReadOptions) -> Needs {
        let mut needs = self.needs.clone();
        needs
            .0
            .retain(|path, _| !options.fixes_type(path) && !self.doubts.may_have_thousands(path));
        needs
    }

    /// Whether no more than this share of the rows has values that do not fit.
    pub(crate) fn is_within(&self, max_rescued: f64) -> bool {
        self.misfit_rows as f64 <= max_rescued * self.rows as f64
    }

    /// Whether the file had any row, even if the job's filter then left it out.
    pub fn has_rows(&self) -> bool {
        self.rows > 0
    }

    /// Whether a value failed its column's type, which refutes that type if it was a guess.
    pub fn has_misfits(&self) -> bool {
        self.rescued.values().any(|tally| matches!(tally.reason, Reason::Misfit(_)))
    }

    /// Whether an empty list or object was rescued for want of a type, which a later value may
    /// bring.
    pub fn has_hollows(&self) -> bool {
        self.rescued.values().any(|tally| tally.reason == Reason::Hollow)
    }

    /// How many values were rescued, by column.
    pub fn rescued_by_column(&self) -> impl Iterator<Item = (&str, u64)> {
        self.rescued.iter().map(|(column, tally)| (column.as_str(), tally.count))
    }

    /// Judges a whole file: its warnings if it may load, or why it may not.
    pub fn verdict(&self, options: &ReadOptions) -> Result<Vec<String>, BadContent> {
        self.check_required(options)?;
        if self.rows == 0 && self.bad_records > 0 {
            return Err(BadContent::new(
                "none of its records can be parsed",
                "Check the job's `format` and dialect with `lakemark preview`",
            ));
        }
        if self.rows > 0 && !self.saw_own_column && (self.saw_no_column || self.saw_dropped) {
            return Err(no_kinship());
        }
        let doubts = self.doubts.verdict()?;
        if !self.is_within(options.max_rescued) {
            return Err(self.too_many_misfits(options.max_rescued));
        }
        Ok([self.warnings(), doubts].concat())
    }

    fn check_required(&self, options: &ReadOptions) -> Result<(), BadContent> {
        if self.rows == 0 {
            return Ok(());
        }
        let is_present = |name: &str| self.present.iter().any(|present| same_name(present, name));
        match options.columns.iter().find(|column| column.required && !is_present(&column.name)) {
            Some(missing) => Err(BadContent::new(
                format!("it lacks the required column {:?}", missing.name),
                "Have the file sent again with that column, or map its new name with `rename`",
            )),
            None => Ok(()),
        }
    }

    /// What was rescued or left out, in words.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings: Vec<_> = self
            .worst_first()
            .map(|(column, tally)| format!("{}; kept in _rescued", tally.describe(column)))
            .collect();
        if self.truncated_times > 0 {
            warnings.push(format!(
                "digits below a microsecond were dropped from {} timestamp(s)",
                self.truncated_times
            ));
        }
        if self.repeated_headers > 0 {
            warnings
                .push(format!("{} repeat(s) of the header were left out", self.repeated_headers));
        }
        warnings
    }

    fn worst_first(&self) -> impl Iterator<Item = (&String, &Tally)> {
        let mut tallies: Vec<_> = self.rescued.iter().collect();
        tallies.sort_by_key(|(_, tally)| (!tally.reason.is_fault(), Reverse(tally.count)));
        tallies.into_iter().take(COLUMNS_DESCRIBED)
    }

    fn too_many_misfits(&self, limit: f64) -> BadContent {
        let faults: Vec<_> =
            self.worst_first().filter(|(_, tally)| tally.reason.is_fault()).collect();
        let details: Vec<_> = faults.iter().map(|(column, tally)| tally.describe(column)).collect();
        let remedy = match faults.first() {
            Some((column, Tally { reason: Reason::Misfit(_), .. })) => {
                format!(
                    "Correct the file, change the type with \
                     `lakemark schema JOB --retype {column}=TYPE`, or raise `max_rescued`"
                )
            }
            _ => "Correct the file, set its dialect (`delimiter`, `quote`, `skip_rows`, \
                  `skip_footer`, `column_names`), or raise `max_rescued`"
                .to_owned(),
        };
        let cause = format!(
            "{} of {} rows do not fit, above max_rescued = {limit}: {}",
            self.misfit_rows,
            self.rows,
            details.join("; ")
        );
        let misfits = faults.iter().filter(|(_, tally)| tally.reason != Reason::Ragged);
        misfits.fold(BadContent::new(cause, remedy), |fault, (column, _)| fault.in_column(column))
    }
}

/// The fault of a file that would leave every one of the table's columns null.
pub(super) fn no_kinship() -> BadContent {
    BadContent::new(
        "none of its columns is one of the table's, or is selected",
        "Check it with `lakemark preview`. Then set `column_names`, `row_element`, `rename` or \
         `select`, or declare a column of it under `columns`",
    )
}

impl Reason {
    /// Whether it counts against `max_rescued`. What the job chose to rescue does not.
    pub(super) fn is_fault(&self) -> bool {
        matches!(self, Self::Misfit(_) | Self::Ragged)
    }
}

impl Tally {
    fn describe(&self, column: &str) -> String {
        let examples = self.examples.iter().map(|(line, text)| {
            line.map_or_else(|| text.clone(), |line| format!("{text} on line {line}"))
        });
        let count = self.count;
        let examples = examples.collect::<Vec<_>>().join(", ");

        match &self.reason {
            Reason::Misfit(ty) => {
                format!(
                    "column {column:?} is {ty}, but {count} value(s) are not, such as {examples}"
                )
            }
            Reason::Ragged if column == SURPLUS => {
                format!("{count} row(s) have too many fields, such as {examples}")
            }
            Reason::Ragged => format!("{count} row(s) have too few fields, lacking {examples}"),
            Reason::NoColumn | Reason::NoType => {
                format!(
                    "the table has no column {column:?} for {count} value(s), such as {examples}"
                )
            }
            Reason::NoFolder => format!(
                "column {column:?} names folders, which {count} empty, long or out-of-range \
                 value(s) cannot, such as {examples}"
            ),
            Reason::Hollow => {
                format!(
                    "column {column:?} has no type yet, as its {count} value(s) are empty, such as \
                     {examples}"
                )
            }
        }
    }
}
