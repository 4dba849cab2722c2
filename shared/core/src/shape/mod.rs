//! What a job does to rows between decoding and writing. None of it affects a bookmark.
//!
//! The order is erasures, `filter`, `hash`, `transforms`, `sql`, `expect`, the lineage, and date parts.

mod bound;
mod counts;
mod erasure;
mod hash;
mod lineage;
mod partitions;
mod query;
mod room;
mod rules;
mod transform;

use std::sync::Arc;

use arrow::{
    array::{AsArray, BooleanArray, RecordBatch, UInt32Array},
    compute::{filter, filter_record_batch, not},
};
use bound::Test;
pub(crate) use counts::Counts;
pub(crate) use erasure::{Erasures, REDACTED, erasable_text};
use hash::Hasher;
pub use hash::sign;
use lakemark_formats::{BadRecord, Chunk, Decoded, Findings, RESCUED, Schema, render, retype};
use lineage::Keys;
pub(crate) use lineage::{KeyTest, Selection, identities};
pub(crate) use partitions::rescue_folder_names;
pub(crate) use query::{QueryStep, ResultFitter};
pub(crate) use room::Room;

use crate::{
    Error, Result,
    config::{Settings, WriteMode},
    model::{
        rows::{is_rescued, rescued_rows, with_columns},
        sql::Environment,
    },
    ports::Secrets,
};

/// How many of a row's values a message shows, and how much of each.
const VALUES_SHOWN: usize = 8;
const VALUE_CHARS: usize = 40;

/// The shaping of one batch's rows.
pub(crate) struct Shaper {
    settings: Arc<Settings>,
    environment: Environment,
    batch: String,
    filter: Option<Test>,
    hasher: Option<Hasher>,
    /// One for each of the job's rules.
    checks: Vec<Test>,
    delete_when: Option<Test>,
    /// The rows take the place of those in their partitions.
    replaces_partitions: bool,
    /// For the rows that are decoded from the source.
    pub(crate) room: Room,
    pub(crate) query: Option<QueryStep>,
    pub(crate) selection: Option<Selection>,
    pub(crate) erasures: Arc<Erasures>,
}

/// Some rows, and for each the index of the source's row that it is or was made from.
#[derive(Clone)]
pub(crate) struct Rows {
    pub(crate) batch: RecordBatch,
    pub(crate) origins: UInt32Array,
}

/// What became of some of a source's rows.
pub(crate) struct Shaped {
    /// As they are stored, lineage included.
    pub(crate) rows: Rows,
    /// Their schema, if that is not the source's.
    pub(crate) schema: Option<Arc<Schema>>,
    /// Rows of the source, with their lineage and rule.
    pub(crate) quarantined: Option<Rows>,
    pub(crate) counts: Counts,
    pub(crate) findings: Findings,
    pub(crate) bad_records: Vec<BadRecord>,
}

impl Rows {
    fn of(batch: RecordBatch) -> Self {
        Self { origins: UInt32Array::from_iter_values(0..batch.num_rows() as u32), batch }
    }

    fn only(&self, keeps: &BooleanArray) -> Result<Self> {
        let origins = filter(&self.origins, keeps)?.as_primitive().clone();
        Ok(Self { batch: filter_record_batch(&self.batch, keeps)?, origins })
    }

    /// `error`, if it is about one of these rows, as one about the source's row. It gains the row's
    /// values in the columns that are `relevant`.
    fn blame(&self, error: Error, relevant: impl Fn(&str) -> bool) -> Error {
        let Some(row) = error.row().filter(|row| *row < self.origins.len()) else { return error };
        let columns = self.batch.schema_ref().fields().iter().zip(self.batch.columns());
        let values = columns.filter(|(field, _)| relevant(field.name())).map(|(field, values)| {
            let mut json = String::new();
            render::json(values, row, &mut json);
            match json.char_indices().nth(VALUE_CHARS) {
                Some((end, _)) => format!("{} = {}…", field.name(), &json[..end]),
                None => format!("{} = {json}", field.name()),
            }
        });
        let values = values.take(VALUES_SHOWN).collect::<Vec<_>>().join(", ");
        let error = error.at_row(self.origins.value(row) as usize);
        if values.is_empty() { error } else { error.and(format_args!(", where {values}")) }
    }
}

impl Shaper {
    pub(crate) async fn new(
        settings: &Arc<Settings>,
        secrets: &dyn Secrets,
        environment: Environment,
        batch: &str,
    ) -> Result<Self> {
        let shaping = &settings.shaping;
        let hasher = match &shaping.hash {
            Some((columns, key)) => {
                Some(Hasher::new(columns.clone(), &secrets.reveal(key).await?)?)
            }
            None => None,
        };
        let test = |condition| Test::new(condition, environment);
        Ok(Self {
            settings: settings.clone(),
            environment,
            batch: batch.to_owned(),
            filter: shaping.filter.clone().map(test),
            hasher,
            checks: shaping.rules.iter().map(|rule| test(rule.check.clone())).collect(),
            delete_when: settings.changes.delete_when.clone().map(test),
            replaces_partitions: false,
            room: Room::default(),
            query: None,
            selection: None,
            erasures: Arc::default(),
        })
    }

    pub(crate) fn under(self, mode: WriteMode) -> Self {
        Self { replaces_partitions: mode == WriteMode::OverwritePartitions, ..self }
    }

    /// Whether a row can fail for a column or a type that only a later row of its file brings.
    pub(crate) fn needs_whole_schema(&self) -> bool {
        self.query.is_some() || self.filter.is_some() || !self.checks.is_empty()
    }

    /// The rows of `chunk`, which was `decoded` under `schema` and is part of the file `key`.
    pub(crate) fn shape(
        &self,
        chunk: &Chunk,
        decoded: Decoded,
        schema: &Arc<Schema>,
        key: &str,
    ) -> Result<Shaped> {
        let Decoded { batch, mut findings, mut bad_records } = decoded;
        for BadRecord { text, cause, .. } in &mut bad_records {
            [text, cause].into_iter().try_for_each(|text| self.erasures.redact(text))?;
        }
        let mut read = batch.num_rows();
        let rescued = rescued_rows(&batch);
        let kept = self.without_erased(Rows::of(batch), schema)?;
        findings.forget_rows(rescued - rescued_rows(&kept.batch));
        let mut rows = self.filtered(kept, schema)?;
        if let Some(hasher) = &self.hasher {
            rows.batch = hasher.apply(rows.batch, schema)?;
        }
        let transforms = &self.settings.shaping.transforms;
        for transform in transforms {
            rows.batch = transform::apply(transform.as_ref(), rows.batch, schema)?;
            if rows.batch.num_rows() != rows.origins.len() {
                rows = Rows::of(rows.batch);
                read = read.max(rows.origins.len());
            }
        }
        if self.query.is_none() && (self.hasher.is_some() || !transforms.is_empty()) {
            rows.batch = rescue_folder_names(rows.batch, schema, &self.settings)?;
        }

        let keys = if self.settings.follows() { Keys::followed(chunk)? } else { Keys::One(key) };
        if !transforms.is_empty() {
            rows = self.without_erased(rows, schema)?;
        }
        let mut shaped = self.finish(rows, schema, &keys)?;
        shaped.counts.read = read as u64;
        shaped.counts.bad_records = bad_records.len() as u64;
        findings.merge_rescues(shaped.findings);
        Ok(Shaped { findings, bad_records, ..shaped })
    }

    /// Rows that have left the quarantine, and so have been filtered and hashed.
    pub(crate) fn shape_again(&self, rows: &RecordBatch, schema: &Arc<Schema>) -> Result<Shaped> {
        let (mut batch, keys) = Keys::split_off(rows)?;
        // A column may have been retyped since, to take the value that broke the rule.
        for column in &schema.columns {
            let Some(rescued) = batch.column_by_name(RESCUED) else { break };
            if column.ty.to_arrow().is_some()
                && (0..batch.num_rows()).any(|row| is_rescued(&column.name, row, &batch, schema))
            {
                let values = batch.column_by_name(&column.name);
                let [values, rescued] = retype(column, values, rescued, &self.settings.read)?;
                batch = with_columns(&batch, [(column.name.as_str(), values), (RESCUED, rescued)])?;
            }
        }
        self.finish(self.without_erased(Rows::of(batch), schema)?, schema, &keys)
    }

    /// The result of a derived table's query, which `key` stands for.
    pub(crate) fn shape_result(
        &self,
        rows: Decoded,
        schema: &Arc<Schema>,
        key: &str,
    ) -> Result<Shaped> {
        let kept = self.without_erased(Rows::of(rows.batch), schema)?;
        let mut shaped = self.finish(kept, schema, &Keys::One(key))?;
        shaped.findings.merge_rescues(rows.findings);
        Ok(shaped)
    }

    /// The indexes of those quarantined `rows` of which the query makes an erased row.
    pub(crate) fn erased_by_result(
        &self,
        rows: &RecordBatch,
        schema: &Arc<Schema>,
    ) -> Result<Vec<u32>> {
        let Some(query) = &self.query else { return Ok(Vec::new()) };
        let (batch, keys) = Keys::split_off(rows)?;
        let (made, schema, _) =
            query.apply(&Rows::of(batch), schema, &keys, &mut Counts::default())?;
        let erased =
            self.erasures.find(&made.batch, &schema)?.map(|it| made.only(&it)).transpose()?;
        Ok(erased.map_or(Vec::new(), |rows| rows.origins.values().to_vec()))
    }

    fn without_erased(&self, rows: Rows, schema: &Schema) -> Result<Rows> {
        match self.erasures.find(&rows.batch, schema)? {
            Some(erased) => rows.only(&not(&erased)?),
            None => Ok(rows),
        }
    }

    /// Keeps the rows for which the filter is true, and those for which it is unknown because a
    /// value was rescued.
    fn filtered(&self, rows: Rows, schema: &Arc<Schema>) -> Result<Rows> {
        let Some(filter) = &self.filter else { return Ok(rows) };
        let filter = filter.bound(schema)?;
        let is_secret = |name: &String| {
            let column = schema.column(name).or_else(|| Some(schema.parent_of(name)?.0));
            let column = self.hasher.as_ref().zip(column);
            column.is_some_and(|(hasher, column)| hasher.touches(column))
        };
        let answers = filter.evaluate(&rows.batch).map_err(|error| match error.row() {
            Some(row) if filter.columns().iter().any(is_secret) => {
                Error::content("`filter` fails on it, and reads a column whose values are secret")
                    .at_row(row)
            }
            Some(_) => {
                bound::blame(&rows, error.about("`filter` fails"), &**filter, schema).and(MEND)
            }
            None => error,
        })?;
        let is_in_doubt =
            |row| filter.columns().iter().any(|name| is_rescued(name, row, &rows.batch, schema));
        let keeps = answers
            .iter()
            .enumerate()
            .map(|(row, answer)| answer.unwrap_or_else(|| is_in_doubt(row)));
        rows.only(&keeps.collect())
    }

    /// Does everything from the query on.
    fn finish(&self, source: Rows, schema: &Arc<Schema>, keys: &Keys) -> Result<Shaped> {
        let mut counts = Counts { read: source.origins.len() as u64, ..Counts::default() };
        let (mut rows, made_schema, findings) = match &self.query {
            Some(query) => {
                let (rows, made, findings) = query.apply(&source, schema, keys, &mut counts)?;
                self.erasures.check_result(&rows.batch, &made, schema)?;
                (self.without_erased(rows, &made)?, Some(made), findings)
            }
            None => (source.clone(), None, Findings::default()),
        };
        let stored = made_schema.as_ref().unwrap_or(schema);
        if let Some(erased) = self.erasures.find_keys(&rows.batch, stored)? {
            rows = rows.only(&not(&erased)?)?;
        }
        if let Some(selection) = &self.selection {
            rows = selection.among(rows, keys)?;
        }
        let (rows, quarantined) = self.judge(rows, &source, stored, &mut counts)?;
        let mut quarantined = quarantined.map(|rows| self.with_lineage(rows, keys)).transpose()?;
        if let Some(selection) = &self.selection {
            quarantined =
                quarantined.map(|rows| selection.new_to_quarantine(rows, keys)).transpose()?;
            quarantined.take_if(|rows| rows.origins.is_empty());
        }
        counts.quarantined_rows = quarantined.as_ref().map_or(0, |rows| rows.origins.len() as u64);
        self.check_changes(&rows, stored)?;

        let mut rows = self.with_lineage(rows, keys)?;
        // After the lineage, since a part may be of `_ingested_at`.
        for part in &self.settings.shaping.date_parts {
            rows.batch = part.add_rescuing(&rows.batch, stored)?;
        }
        counts.rows = rows.origins.len() as u64;
        counts.rescued_rows = rescued_rows(&rows.batch);
        counts.by_key = keys.count(&rows.origins);
        if self.replaces_partitions && counts.rescued_rows > 0 {
            self.check_partitions(&rows.batch, stored)?;
        }
        Ok(Shaped {
            rows,
            schema: made_schema,
            quarantined,
            counts,
            findings,
            bad_records: Vec::new(),
        })
    }
}

/// What to do about a row that some SQL fails on.
const MEND: &str = ". Correct the row, or guard the SQL with try_cast, nullif or case";
