//! Dividing a table's rows into the partitions that the config names.

use std::{collections::HashSet, sync::Arc};

use arrow::{
    array::{Array, RecordBatch},
    datatypes::Schema as ArrowSchema,
};
use lakemark_formats::{Field, Moved, RESCUED, Schema};
use serde::{Deserialize, Serialize};

use super::{
    Bin, Counts, Plan,
    convert::{Convert, each_converted},
};
use crate::{
    Deadline, Error, Result,
    commit::Committer,
    config::Settings,
    ledger::{Manifest, Partitioning},
    model::{DataFile, DatePart},
    rewrite::Rewriter,
    shape::rescue_folder_names,
    table::{Snapshot, TableReader, partition},
};

/// A dry run counts this many partitions at most.
const MAX_COUNTED: usize = 1_000_000;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Repartition {
    pub(super) columns: Vec<String>,
}

/// The columns that the job's date parts add to `schema`.
fn new_parts(settings: &Settings, schema: &Schema) -> Vec<Field> {
    let parts =
        settings.shaping.date_parts.iter().filter(|it| schema.column(&it.column()).is_none());
    parts.map(|part| Field::new(&part.column(), part.column_type())).collect()
}

/// The hidden partitions of `table` that the job no longer has. They were never columns of its own.
fn gone_parts(settings: &Settings, table: &Snapshot) -> Vec<String> {
    let hidden = table.hidden_columns().into_iter().map(|column| column.name);
    hidden.filter(|name| !settings.partition_by.contains(name)).collect()
}

fn with_new_parts(settings: &Settings, schema: &Schema) -> Schema {
    Schema { columns: [schema.columns.clone(), new_parts(settings, schema)].concat() }
}

/// Gives rows their date parts, and rescues the values that can name no folder, as a load would.
fn converter(settings: &Arc<Settings>, schema: Schema, table: &Snapshot) -> Convert {
    let (settings, earlier) = (settings.clone(), table.partition_columns().to_vec());
    let rescued = |rows: &RecordBatch| rows.column_by_name(RESCUED).cloned();
    Arc::new(move |mut rows, moved: &mut Moved| {
        let before = rescued(&rows);
        for part in &settings.shaping.date_parts {
            rows = match earlier.contains(&part.column()) {
                true => part.add_to(&rows, &schema)?,
                false => part.add_rescuing(&rows, &schema)?,
            };
        }
        rows = rescue_folder_names(rows, &schema, &settings)?;
        if let Some((before, after)) = before.zip(rescued(&rows)).filter(|(old, new)| old != new) {
            let differs = |row: &usize| before.slice(*row, 1) != after.slice(*row, 1);
            moved.rescued += (0..after.len()).filter(differs).count() as u64;
        }
        Ok(rows)
    })
}

impl Repartition {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self { columns: settings.partition_by.clone() }
    }

    pub(super) fn plan(&self, settings: &Settings, schema: &Schema) -> Result<Plan> {
        if self.columns != settings.partition_by {
            return Err(Error::conflict("a repartition was begun under another `partition_by`"));
        }
        let schema = with_new_parts(settings, schema);
        for part in &settings.shaping.date_parts {
            let column = schema.column(&part.column()).filter(|it| it.ty != part.column_type());
            if let Some(Field { name, ty, .. }) = column {
                return Err(Error::config(format!(
                    "`partition_by` needs the name {name:?}, which a column of type {ty} has. \
                     Rename that with `lakemark schema`"
                )));
            }
        }
        partition::columns(&schema, &self.columns).map(|_| Plan::GoOn)
    }

    pub(super) async fn rewrite(
        &self,
        rewriter: &Rewriter<'_>,
        schema: &Schema,
        files: Vec<DataFile>,
    ) -> Result<Bin> {
        let settings = &rewriter.batch.committer.settings;
        let (mut schema, gone) =
            (with_new_parts(settings, schema), gone_parts(settings, &rewriter.table));
        schema.columns.retain(|column| !gone.contains(&column.name));
        let layout = (
            Arc::new(ArrowSchema::new(schema.stored())),
            partition::columns(&schema, &self.columns)?,
        );
        let convert = converter(settings, schema, &rewriter.table);
        rewriter.convert((&rewriter.reader, files), &convert, layout).await
    }

    /// What [`Self::rewrite`] would count, and the number of partitions.
    pub(crate) async fn try_out(
        &self,
        committer: &Committer,
        table: &Snapshot,
        deadline: &Deadline,
    ) -> Result<(Counts, usize)> {
        let (settings, schema) = (&committer.settings, committer.current_schema().await?.schema);
        self.plan(settings, &schema)?;
        let schema = with_new_parts(settings, &schema);
        let columns = partition::columns(&schema, &self.columns)?;
        let dates = settings.shaping.date_parts.iter().map(|part| part.source_in(&schema));
        let names = columns.iter().map(String::as_str).chain(dates).chain([RESCUED]);
        let reader = TableReader::of(&committer.io, &settings.target, table)?
            .only(&names.collect::<Vec<_>>());

        let mut partitions = HashSet::new();
        let count = async |rows: RecordBatch| {
            let values: Vec<_> =
                columns.iter().filter_map(|name| rows.column_by_name(name)).collect();
            let of_row =
                |row| values.iter().map(|it| partition::value(it, row)).collect::<Vec<_>>();
            let room = MAX_COUNTED.saturating_sub(partitions.len());
            partitions.extend((0..rows.num_rows().min(room)).map(of_row));
            Ok(())
        };
        let (source, convert) = (
            (&reader, table.files().cloned().collect()),
            converter(settings, schema.clone(), table),
        );
        let counts = each_converted(committer, source, &convert, deadline, count).await?;
        Ok((counts, partitions.len()))
    }

    pub(super) fn finish(
        &self,
        settings: &Settings,
        schema: &Schema,
        table: Option<&Snapshot>,
        counts: &Counts,
        manifest: &mut Manifest,
    ) {
        let stored = schema.stored();
        let parts = &settings.shaping.date_parts;
        let hidden = |part: &DatePart| {
            Some((part.hidden_source(&stored)?.to_owned(), part.unit().to_owned()))
        };
        let hidden: Vec<_> = parts.iter().filter_map(hidden).collect();
        let added =
            new_parts(settings, schema).into_iter().map(|new| (new.name.clone(), Some(new)));
        let gone =
            table.iter().flat_map(|table| gone_parts(settings, table)).map(|name| (name, None));
        manifest.altered = added.chain(gone).collect();
        manifest.alteration = format!("partitioned by {:?}", self.columns);
        // A date part that was there may have been worked out in another zone.
        let keeps_rows =
            parts.is_empty() && manifest.altered.is_empty() && counts.moved.rescued == 0;
        manifest.partitioning =
            Some(Partitioning { columns: self.columns.clone(), hidden, keeps_rows });
    }
}
