//! What every format shares in turning a chunk into a record batch: finding columns, and rescuing
//! what does not fit.

mod doubts;
pub(crate) mod findings;
pub(crate) mod leaf;
pub(crate) mod plain;

use std::{iter, sync::Arc};

use arrow::{
    array::{
        Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StringArray, StringBuilder,
    },
    compute::nullif,
    datatypes::{Field as ArrowField, Schema as ArrowSchema},
    error::ArrowError,
};
use serde::de::IgnoredAny;

use crate::{
    BadContent, BadRecords, Field, RESCUED, ReadOptions, Schema, Type, ValueFormat,
    error::excerpt,
    folder::FolderCheck,
    is_at_or_below, render, same_name,
    schema::names::{Matcher, qualified_like},
    text::{Lines, Piece},
    value::{Evidence, Origin},
};
use findings::{BadRecord, Findings, Reason};
use leaf::Leaf;

/// The key in `_rescued` for the fields of a row beyond its header's.
pub const SURPLUS: &str = "_surplus";
/// The key in `_rescued` that names the columns for which a short row had no field.
pub const MISSING: &str = "_missing";

/// The rows of one chunk.
pub struct Decoded {
    /// The columns that the chunk had, and `_rescued` if anything was.
    pub batch: RecordBatch,
    /// See [`Findings`].
    pub findings: Findings,
    /// The records set aside under [`BadRecords::Quarantine`].
    pub bad_records: Vec<BadRecord>,
}

/// Where one of a file's columns goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Binding {
    /// To the column at this index in the schema.
    Column(usize),
    /// To `_rescued`, as the schema has no such column.
    NoColumn,
    /// Nowhere, as the options leave it out.
    Dropped,
}

impl Binding {
    fn is_column(&self) -> bool {
        matches!(self, Self::Column(_))
    }
}

/// A value on its way to `_rescued`.
struct Rescue {
    row: usize,
    key: String,
    text: String,
    /// It counts against `max_rescued`.
    is_fault: bool,
}

/// A record batch in the making.
pub(crate) struct Rows<'a> {
    pub(crate) schema: &'a Schema,
    pub(crate) options: &'a ReadOptions,
    matcher: Matcher,
    lines: Option<Lines<'a>>,
    /// Where in the text each row starts.
    pub(crate) starts: Vec<usize>,
    /// By index in the schema.
    columns: Vec<Option<ArrayRef>>,
    rescues: Vec<Rescue>,
    findings: Findings,
    bad_records: Vec<BadRecord>,
    /// The records have been reshaped, so a column may be there for some of its fields.
    is_reshaped: bool,
}

impl<'a> Rows<'a> {
    pub(crate) fn new(
        schema: &'a Schema,
        options: &'a ReadOptions,
        piece: Option<&'a Piece>,
    ) -> Self {
        Self {
            schema,
            options,
            matcher: Matcher::of(&schema.columns),
            lines: piece.map(Piece::lines),
            starts: Vec::new(),
            columns: vec![None; schema.columns.len()],
            rescues: Vec::new(),
            findings: Findings::default(),
            bad_records: Vec::new(),
            is_reshaped: false,
        }
    }

    /// For records that have been reshaped, and that have these required nested fields.
    pub(crate) fn reshaped(&mut self, present: Vec<String>) {
        self.is_reshaped = true;
        self.findings.present.extend(present);
    }

    /// Notes which wider types would hold `text`, which does not fit the `ty` at `path`.
    #[cold]
    pub(crate) fn note_need(&mut self, path: &str, ty: &Type, text: &str, origin: Origin) {
        if self.options.widen
            && let Some(evidence) = Evidence::beyond(ty, text, origin, self.options)
        {
            self.findings.needs.add(path, evidence);
        }
    }

    /// The source has the column at `index` as `ty`. If that is exact, so is a wider type.
    pub(crate) fn note_source_type(&mut self, index: usize, ty: &Type) {
        let need = self.findings.needs.0.get_mut(&self.schema.columns[index].name);
        if let (Some(need), Type::Decimal(..)) = (need, ty) {
            need.rule_out_double();
        }
    }

    /// Finds the columns for the names of a header or a record.
    pub(crate) fn bind<'n>(&mut self, sources: impl Iterator<Item = &'n str>) -> Vec<Binding> {
        let bindings = self.find_columns(sources);
        self.findings.saw_own_column |= bindings.iter().any(Binding::is_column);
        self.findings.saw_dropped |= bindings.contains(&Binding::Dropped);
        bindings
    }

    fn find_columns<'n>(&mut self, sources: impl Iterator<Item = &'n str>) -> Vec<Binding> {
        let options = self.options;
        let column_for =
            if self.is_reshaped { ReadOptions::nested_column_for } else { ReadOptions::column_for };
        let names: Vec<_> = sources
            .map(|source| Some(qualified_like(column_for(options, source)?, source)))
            .collect();
        let required = names
            .iter()
            .flatten()
            .filter(|name| options.declared(name).is_some_and(|declared| declared.required));
        self.findings.present.extend(required.map(|name| name.to_string()));

        let mut pairs = self.matcher.pairs(names.iter().flatten().map(AsRef::as_ref)).into_iter();
        names
            .iter()
            .map(|name| match name {
                Some(_) => match pairs.next().flatten() {
                    Some(index) if self.schema.columns[index].is_dropped() => Binding::Dropped,
                    pair => pair.map_or(Binding::NoColumn, Binding::Column),
                },
                None => Binding::Dropped,
            })
            .collect()
    }

    /// Fails if a file with these columns has none of the table's, before they could be added to
    /// it.
    /// Where names come from a header or are guessed, that is a misread and no change of schema.
    pub(crate) fn check_kinship(&self, bindings: &[Binding]) -> Result<(), BadContent> {
        if bindings.is_empty() || bindings.iter().any(Binding::is_column) {
            return Ok(());
        }
        Err(findings::no_kinship())
    }

    /// Builds the column for `source` from one cell per row, `None` being null.
    #[inline]
    pub(crate) fn fill<'c>(
        &mut self,
        source: &str,
        binding: Binding,
        origin: Origin,
        cells: impl ExactSizeIterator<Item = Option<&'c str>>,
    ) {
        let (name, reason) = match binding {
            Binding::Dropped => return,
            Binding::NoColumn => (source, Reason::NoColumn),
            Binding::Column(index) => {
                let column = &self.schema.columns[index];
                let reason = if column.ty == Type::Unknown {
                    Reason::NoType
                } else {
                    Reason::Misfit(column.ty.to_string())
                };
                let declared =
                    origin == Origin::Exact || self.options.declares_type(&column.source);
                if let Some(mut leaf) = Leaf::new(&column.ty, cells.len(), declared, self.options) {
                    leaf.format =
                        self.options.format_of(&column.source).filter(|_| !leaf.holds_text());
                    for (row, cell) in cells.enumerate() {
                        match cell {
                            None => leaf.append_nulls(1),
                            Some(text) if leaf.append(text, origin) => {}
                            Some(text) => {
                                self.note_need(&column.name, &column.ty, text, origin);
                                self.rescue(row, &column.name, text, reason.clone());
                            }
                        }
                    }
                    self.count_truncated(leaf.truncated_times);
                    self.set_column(index, leaf.finish());
                    return;
                }
                (column.name.as_str(), reason)
            }
        };

        // No column can take these cells.
        for (row, cell) in cells.enumerate() {
            if let Some(text) = cell {
                self.rescue(row, name, text, reason.clone());
            }
        }
    }

    pub(crate) fn set_column(&mut self, index: usize, array: ArrayRef) {
        self.columns[index] = Some(array);
    }

    /// In a `json` column, a cell or a typed file's text is JSON as it stands, or else a string.
    pub(crate) fn quote_what_is_no_json(&mut self) {
        let declared =
            self.options.columns.iter().filter(|it| it.format == Some(ValueFormat::Json));
        for name in declared.map(|it| &it.name) {
            let index = self.schema.columns.iter().position(|it| same_name(&it.source, name));
            let Some(column) = index.and_then(|index| self.columns[index].as_mut()) else {
                continue;
            };
            let Some(texts) = column.as_string_opt::<i32>() else { continue };
            let json = |text: &str| match serde_json::from_str::<IgnoredAny>(text) {
                Ok(_) => text.to_owned(),
                Err(_) => serde_json::Value::from(text).to_string(),
            };
            *column = Arc::new(texts.iter().map(|text| text.map(json)).collect::<StringArray>());
        }
    }

    pub(crate) fn count_repeated_headers(&mut self, repeats: usize) {
        self.findings.repeated_headers += repeats as u64;
    }

    pub(crate) fn count_truncated(&mut self, times: u64) {
        self.findings.truncated_times += times;
    }

    /// Keeps `text` in the row's `_rescued`, under the name of its `column`.
    #[cold]
    pub(crate) fn rescue(&mut self, row: usize, column: &str, text: &str, reason: Reason) {
        self.rescue_as(row, column, column.to_owned(), text, reason);
    }

    /// As [`Self::rescue`], for a value inside a list, whose `key` tells it from the others of its
    /// `column`.
    pub(crate) fn rescue_as(
        &mut self,
        row: usize,
        column: &str,
        key: String,
        text: &str,
        reason: Reason,
    ) {
        self.rescues.push(Rescue { row, key, text: text.to_owned(), is_fault: reason.is_fault() });
        self.findings
            .count(column, reason, text, || Some(self.lines.as_mut()?.at(*self.starts.get(row)?)));
    }

    /// Fails, or under [`BadRecords::Quarantine`] sets the record aside.
    pub(crate) fn reject(&mut self, fault: Unparsable) -> Result<(), BadContent> {
        let mut line_at = |offset| self.lines.as_mut().map_or(0, |lines| lines.at(offset));
        if self.options.bad_records == BadRecords::Hold {
            let remedy =
                format!("{}, or set `bad_records = \"quarantine\"` to load the rest", fault.remedy);
            return Err(BadContent::new(fault.cause, remedy).at_line(line_at(fault.at)));
        }

        self.bad_records.push(BadRecord {
            line: line_at(fault.start),
            cause: fault.cause.to_owned(),
            text: fault.text.to_owned(),
        });
        self.findings.bad_records += 1;
        Ok(())
    }

    /// Adds the `supplied` columns that the file itself lacks, and checks what was declared.
    pub(crate) fn finish(
        mut self,
        count: usize,
        supplied: &[(String, Option<String>)],
        folder_bytes: usize,
    ) -> Result<Decoded, BadContent> {
        self.fill_supplied(supplied, count);
        self.rescue_folder_names(folder_bytes, count)?;
        self.findings.rows = count as u64;
        // With a column still to come, this decoding is only a probe, and the next will check.
        if !self.findings.outgrows(self.schema, self.options) {
            self.check_never_null(count)?;
            self.check_order()?;
            self.check_secrets()?;
        }

        let rescued = self.rescued_column(count).map(|array| (RESCUED, array));
        let columns = self
            .schema
            .columns
            .iter()
            .zip(self.columns)
            .filter_map(|(column, array)| Some((column.name.as_str(), array?)));
        let (fields, arrays): (Vec<_>, Vec<_>) = columns
            .chain(rescued)
            .map(|(name, array)| (ArrowField::new(name, array.data_type().clone(), true), array))
            .unzip();
        let batch = RecordBatch::try_new_with_options(
            Arc::new(ArrowSchema::new(fields)),
            arrays,
            &RecordBatchOptions::new().with_row_count(Some(count)),
        )?;
        Ok(Decoded { batch, findings: self.findings, bad_records: self.bad_records })
    }

    fn fill_supplied(&mut self, supplied: &[(String, Option<String>)], count: usize) {
        let bindings = self.find_columns(supplied.iter().map(|(name, _)| name.as_str()));
        for ((name, value), binding) in supplied.iter().zip(bindings) {
            let is_in_file =
                matches!(binding, Binding::Column(index) if self.columns[index].is_some());
            if !is_in_file {
                self.fill(name, binding, Origin::Cell, iter::repeat_n(value.as_deref(), count));
            }
        }
    }

    /// The index in the schema of the column that files call `source`.
    fn index_of(&self, source: &str) -> Option<usize> {
        self.schema.columns.iter().position(|column| same_name(&column.source, source))
    }

    /// Rescues the values of partition columns that no folder can be named after.
    fn rescue_folder_names(&mut self, path_bytes: usize, count: usize) -> Result<(), ArrowError> {
        let partition_by = self.options.columns.iter().filter(|declared| declared.names_folder);
        let indices: Vec<_> =
            partition_by.filter_map(|declared| self.index_of(&declared.name)).collect();
        if indices.is_empty() {
            return Ok(());
        }

        let columns = &self.schema.columns;
        let names = indices.iter().map(|&index| columns[index].name.as_str());
        let mut check = FolderCheck::new(names, path_bytes, count);
        for index in indices {
            let Some(values) = self.columns[index].clone() else { continue };
            let name = &columns[index].name;
            let unfit = check.unfit(name, &values);
            for row in (0..count).filter(|&row| unfit.is_valid(row) && unfit.value(row)) {
                self.rescue(row, name, &render::text(&values, row), Reason::NoFolder);
            }
            self.columns[index] = Some(nullif(&values, &unfit)?);
        }
        Ok(())
    }

    fn check_never_null(&mut self, count: usize) -> Result<(), BadContent> {
        for declared in self.options.columns.iter().filter(|declared| declared.never_null) {
            let array =
                self.index_of(&declared.name).and_then(|index| self.columns[index].as_ref());
            let first_null = (0..count).find(|&row| array.is_none_or(|array| array.is_null(row)));
            let Some(row) = first_null else { continue };

            let mut fault = BadContent::new(
                format!(
                    "column {:?} may never be null, but a row has no value of its type there",
                    declared.name
                ),
                format!(
                    "Correct the file, or change the type with `lakemark schema JOB --retype {}=TYPE`. \
                     Unless it is in `primary_key`, you can also declare the column with `nullable = true`",
                    declared.name
                ),
            );
            fault.line = self.line_of(row);
            let column = self.schema.column(&declared.name);
            return Err(fault.in_column(column.map_or(&declared.name, |column| &column.name)));
        }
        Ok(())
    }

    fn check_order(&mut self) -> Result<(), BadContent> {
        let order_by = self.options.order_by.as_ref().and_then(|name| self.schema.column(name));
        let Some(Field { name, ty, .. }) = order_by else { return Ok(()) };
        let is_misfit = |rescue: &&Rescue| rescue.is_fault && rescue.key == *name;
        let Some(Rescue { row, text, .. }) = self.rescues.iter().find(is_misfit) else {
            return Ok(());
        };
        let mut fault = BadContent::new(
            format!("column {name:?} orders versions and is {ty}, but {} is not", excerpt(text)),
            format!(
                "Correct the file, or change the type with `lakemark schema JOB --retype {name}=TYPE`"
            ),
        );
        fault.line = self.line_of(*row);
        Err(fault.in_column(name))
    }

    /// A value that does not fit is rescued whole, with any field in it that is to be hashed.
    fn check_secrets(&mut self) -> Result<(), BadContent> {
        for secret in self.options.columns.iter().filter(|it| it.is_secret && it.name.contains('.'))
        {
            let has_it = |rescue: &&Rescue| {
                let steps =
                    rescue.key.split('[').map(|step| step.rsplit(']').next().unwrap_or(step));
                is_at_or_below(&secret.name, &steps.collect::<String>())
            };
            let Some(Rescue { row, key, .. }) = self.rescues.iter().find(has_it) else { continue };
            let mut fault = BadContent::new(
                format!(
                    "{key:?} does not fit its column, and may hold {:?}, which is to be hashed",
                    secret.name
                ),
                "Correct the file",
            );
            fault.line = self.line_of(*row);
            return Err(fault);
        }
        Ok(())
    }

    fn line_of(&mut self, row: usize) -> Option<u64> {
        Some(self.lines.as_mut()?.at(*self.starts.get(row)?))
    }

    /// The column `_rescued`, unless it would be all null.
    fn rescued_column(&mut self, count: usize) -> Option<ArrayRef> {
        if self.rescues.is_empty() {
            return None;
        }
        self.rescues.sort_by_key(|rescue| rescue.row);

        let mut builder = StringBuilder::new();
        let mut next_row = 0;
        for of_row in self.rescues.chunk_by(|a, b| a.row == b.row) {
            builder.append_nulls(of_row[0].row - next_row);
            builder.append_value(rescued_object(of_row));
            next_row = of_row[0].row + 1;
            self.findings.misfit_rows += u64::from(of_row.iter().any(|rescue| rescue.is_fault));
        }
        builder.append_nulls(count - next_row);
        Some(Arc::new(builder.finish()))
    }
}

/// The JSON of one row's `_rescued`.
fn rescued_object(rescues: &[Rescue]) -> String {
    let mut object = serde_json::Map::new();
    for (position, rescue) in rescues.iter().enumerate() {
        // A repeated key must not overwrite the first.
        let key = if object.contains_key(&rescue.key) {
            format!("{}#{position}", rescue.key)
        } else {
            rescue.key.clone()
        };
        object.insert(key, rescue.text.as_str().into());
    }
    serde_json::Value::Object(object).to_string()
}

/// A record that breaks its format's grammar. Offsets are into the chunk's text.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unparsable<'a> {
    pub(crate) start: usize,
    /// Where the fault shows.
    pub(crate) at: usize,
    pub(crate) text: &'a str,
    pub(crate) cause: &'static str,
    pub(crate) remedy: &'static str,
}

impl From<ArrowError> for BadContent {
    fn from(error: ArrowError) -> Self {
        Self::new(
            format!("its values cannot be converted ({error})"),
            "Check the file with `lakemark preview`, and upload a sound copy",
        )
    }
}
