//! One way to read a whole sample, and what it costs.

use std::{cell::OnceCell, collections::HashSet};

use super::{Cost, SURE, cell::is_term, repeated, sheet::Sheet};
use crate::{
    ReadOptions, Schema,
    csv::{Delimiter, placeholder, sniff},
    same_name,
    schema::names::folded,
};

/// Most files have a header.
const NO_HEADER: Cost = 5;
/// What a header gains by having only the table's columns. That outweighs the file's own looks.
const KNOWN_HEADER: Cost = 100;
/// What a file without a header gains by being as wide as a table made from such files. It is
/// small, so that a real header is held and not loaded as a row.
const KNOWN_WIDTH: Cost = 10;
/// A reading that `column_names` rules out. It is kept so that it can be warned of.
const RULED_OUT: Cost = 10_000;

/// The names that the job's table or its options have for columns.
pub(super) struct KnownNames<'a> {
    names: Vec<&'a str>,
    /// Made only once a name is not where the table has it.
    folded: OnceCell<HashSet<String>>,
}

impl<'a> KnownNames<'a> {
    pub(super) fn new(table: &'a Schema, options: &'a ReadOptions) -> Self {
        let stored =
            table.columns.iter().flat_map(|column| column.aliases().chain([&column.source]));
        let declared = options.columns.iter().map(|declared| &declared.name);
        let renamed = options.rename.iter().map(|(source, _)| source);
        let listed = options.select.iter().chain(&options.drop).chain(&options.csv.column_names);
        let names: Vec<_> =
            stored.chain(declared).chain(renamed).chain(listed).map(String::as_str).collect();
        Self { names, folded: OnceCell::new() }
    }

    /// `column` is where it stands in its file.
    fn has(&self, column: usize, name: &str) -> bool {
        self.names.get(column) == Some(&name)
            || (!self.names.is_empty() && self.all().contains(&folded(name)))
    }

    fn all(&self) -> &HashSet<String> {
        self.folded.get_or_init(|| self.names.iter().map(|name| folded(name)).collect())
    }

    /// The common delimiter that divides `line` into nothing but known names, as in most files of a
    /// feed.
    pub(super) fn delimiter_of(&self, line: &str) -> Option<Delimiter> {
        let divides = |delimiter: &Delimiter| {
            let mut cells = line
                .split(delimiter.as_str())
                .map(|cell| cell.trim_matches([' ', '"', '\r']))
                .enumerate();
            line.contains(delimiter.as_str())
                && cells.all(|(column, cell)| !cell.is_empty() && self.has(column, cell))
        };
        sniff::common_delimiters().find(divides)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// The place of its dialect among those that were tried.
    pub(super) sheet: usize,
    /// The record that is the header, or else the first row. Those above it are left out.
    pub(super) start: usize,
    pub(super) has_header: bool,
    /// The number of columns that its rows use.
    pub(super) columns: usize,
    /// How many rows have an unusual number of cells.
    pub(super) ragged: usize,
    /// Every row has as many cells as the first record.
    pub(super) is_regular: bool,
    /// Its rows have more cells than its first record, so the file would be held.
    pub(super) is_too_narrow: bool,
    /// How unlikely it is, going by the file alone.
    pub(super) own_cost: Cost,
    /// What the job's table and options add to that.
    pub(super) job_cost: Cost,
}

impl Reading {
    pub(super) fn cost(&self) -> Cost {
        self.own_cost + self.job_cost
    }

    /// Whether the job knows most of the names that it gives.
    pub(super) fn is_known(&self) -> bool {
        self.job_cost < 0
    }
}

/// Weighs the readings of one sheet.
pub(super) struct Scorer<'a> {
    pub(super) sheet: &'a Sheet<'a>,
    pub(super) place: usize,
    /// All that are tried, with this sheet's.
    pub(super) delimiters: &'a [Delimiter],
    pub(super) known: &'a KnownNames<'a>,
    pub(super) options: &'a ReadOptions,
}

impl Scorer<'_> {
    /// Those that the options allow, the plainest first.
    pub(super) fn readings(&self) -> Vec<Reading> {
        let csv = &self.options.csv;
        if self.sheet.lines.is_empty() {
            return Vec::new();
        }
        let is_fixed = csv.skip_rows.is_some() || csv.header == Some(false);
        let starts = 0..=if is_fixed { 0 } else { self.sheet.last_start() };
        let headers =
            [true, false].into_iter().filter(|&has| csv.header.is_none_or(|given| given == has));
        let dialect_cost = self.cost_of_dialect();
        starts
            .flat_map(|start| {
                headers.clone().map(move |has| self.reading(start, has, dialect_cost))
            })
            .collect()
    }

    /// The one reading of a sheet that starts with the table's own header.
    pub(super) fn under_known_header(&self) -> Option<Reading> {
        self.sheet
            .lines
            .first()
            .map(|_| Reading { job_cost: -KNOWN_HEADER, ..self.outline(0, true) })
    }

    /// A reading with only the cost of its rows' widths.
    fn outline(&self, start: usize, has_header: bool) -> Reading {
        let first = &self.sheet.lines[start];
        let first_row = start + usize::from(has_header);
        let (width, columns) = self.sheet.widths_from(first_row);
        let ragged =
            self.sheet.lines[first_row..].iter().filter(|line| line.width != width).count();
        let missing = columns.saturating_sub(first.width).min(4) as Cost;
        let mismatch =
            if missing > 0 { 2 + 2 * missing } else { 3 * Cost::from(first.extent() > width) };
        Reading {
            sheet: self.place,
            start,
            has_header,
            columns: columns.max(first.extent()),
            ragged,
            is_regular: ragged == 0 && mismatch == 0,
            is_too_narrow: missing > 0,
            own_cost: repeated(8, ragged) + mismatch,
            job_cost: 0,
        }
    }

    fn reading(&self, start: usize, has_header: bool, dialect_cost: Cost) -> Reading {
        let sheet = self.sheet;
        let first_row = start + usize::from(has_header);
        let (width, columns) = sheet.widths_from(first_row);

        // What all records would cost as rows depends on the dialect, and is left out so that
        // dialects can be compared. So a record that is not a row earns that cost back.
        let not_rows: Cost = sheet.lines[..first_row].iter().map(|line| line.cost_as_row).sum();
        let titles: Cost = (0..start).map(|index| sheet.cost_as_title(index, columns, start)).sum();
        let head = match has_header {
            true => sheet.cost_as_header(start, columns),
            false if (0..start).all(|index| sheet.is_comment(index)) => NO_HEADER,
            false => NO_HEADER + 2,
        };

        let outline = self.outline(start, has_header);
        let delimiter = dialect_cost + self.cost_of_delimiter(start, has_header, width);
        Reading {
            own_cost: outline.own_cost + delimiter + titles + head - not_rows,
            job_cost: self.job_cost(start, has_header, columns),
            ..outline
        }
    }

    /// What every reading of the sheet pays. It matters only beside another sheet.
    fn cost_of_dialect(&self) -> Cost {
        if self.delimiters.len() == 1 {
            return 0;
        }
        repeated(12, self.sheet.table.unparsable.len())
            + repeated(3, self.sheet.records_with_loose_quotes())
    }

    /// How rare the delimiter is, and how much the cells look as if another divided them.
    fn cost_of_delimiter(&self, start: usize, has_header: bool, width: usize) -> Cost {
        let sheet = self.sheet;
        let own = sheet.dialect.delimiter;
        let rivals = || self.delimiters.iter().filter(|&&rival| rival != own);
        let left_in_cells = |rival: &Delimiter| {
            let weight = match rival.as_str() {
                "," => 2,
                "\t" | "\x01" | "\x1f" => 10,
                _ if sniff::is_faint(*rival) => 0,
                _ => 3,
            };
            let count = sheet.records_with(rival.as_str(), start..sheet.lines.len());
            match sheet.records_with(rival.as_str(), start..start + 1) {
                // One column may have it in every value, but hardly in its name too.
                0 if width > 1 || is_term(sheet.text(start)) => weight * Cost::from(count > 0),
                0 => repeated(weight, count),
                _ if width == 1 => 3 * repeated(weight, count),
                _ => repeated(weight, count),
            }
        };

        // Under a part of `|~|` or `||`, the rest would be columns without names or values.
        // Without a header, `||` may as well be an empty column.
        let is_part = rivals().any(|rival| {
            rival.as_str().contains(own.as_str())
                && (has_header || !rival.as_str().trim_matches('|').is_empty())
        });
        let rarity = match width {
            _ if sniff::is_common(own) => 0,
            // Many a single value has two parts, such as a date and a time.
            ..=2 if sniff::is_faint(own) => 14,
            _ if sniff::is_faint(own) => 7,

            _ => 2,
        };
        rarity + 8 * Cost::from(is_part) + rivals().map(left_in_cells).sum::<Cost>()
    }

    fn job_cost(&self, start: usize, has_header: bool, columns: usize) -> Cost {
        let csv = &self.options.csv;
        let line = &self.sheet.lines[start];
        if !csv.column_names.is_empty() {
            // Only a header shows that the records above it are no rows.
            let is_named = has_only_names(self.sheet, start, &csv.column_names);
            let is_possible =
                csv.header.is_some() || (has_header == is_named && (is_named || start == 0));
            return match is_possible {
                false => RULED_OUT,
                true if is_named => -KNOWN_HEADER,
                true => -KNOWN_WIDTH * Cost::from(line.width == csv.column_names.len()),
            };
        }
        if !has_header {
            let has_column = |index| self.known.has(index, &placeholder(index));
            let is_as_wide = has_column(0) && has_column(line.width - 1) && !has_column(line.width);
            return -KNOWN_WIDTH * Cost::from(is_as_wide);
        }

        let count = columns.max(line.extent()).max(1);
        let cells = || self.sheet.cells(start).take(count).enumerate();
        let named = cells()
            .filter(|&(index, cell)| !cell.is_empty() && self.known.has(index, cell))
            .count();
        // A value in a row may be a column's name by chance.
        if named * 2 <= line.filled && named * 2 <= self.known.all().len() {
            return 0;
        }
        let unnamed = cells().filter(|(index, cell)| {
            cell.is_empty() && self.known.has(*index, &placeholder(*index))
        });

        let share = (named + unnamed.count()) as f64 / count as f64;
        -((f64::from(KNOWN_HEADER) * share * share) as Cost).max(SURE)
    }
}

/// Whether a record has some of `names` in it, and nothing else.
pub(super) fn has_only_names(sheet: &Sheet, index: usize, names: &[String]) -> bool {
    let mut cells = sheet.cells(index).filter(|cell| !cell.is_empty()).peekable();
    cells.peek().is_some() && cells.all(|cell| names.iter().any(|name| same_name(cell, name)))
}
