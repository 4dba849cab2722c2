//! A derived table: the result of a query over one version of each of its inputs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::TryStreamExt;
use lakemark_formats::{Schema, same_name};
use serde::{Deserialize, Serialize};

use super::{
    Load, Tally,
    inputs::{Input, Inputs, moved_on},
    sink::{Output, Sequence, Sink},
    source::{Advance, CursorSource, Start},
};
use crate::{
    Error, ErrorKind, Result,
    commit::{OpenBatch, Prepared},
    config::{BookmarkMode, Sql},
    ledger::{Head, SourceCheckpoint},
    model::{DataFile, Reached, error::optional, sql::TableQuery},
    rewrite::{self, Replaced},
    shape::ResultFitter,
    table::{View, partition},
    write::Writer,
};

/// The `_source_file` of a derived table's rows.
const KEY: &str = "sql";

/// What the table was computed from.
#[derive(Serialize, Deserialize)]
struct Cursor {
    /// The digest of the query, its rules and its options.
    query: String,
    /// By name: each table's id and version.
    inputs: BTreeMap<String, (String, u64)>,
}

/// What has become of an input's rows since the cursor.
enum Change {
    /// These files were added or removed, other than by compaction.
    Files(Vec<DataFile>),
    Unknown,
}

/// The query to run, and the rows that its result replaces.
struct Computation {
    query: Box<dyn TableQuery>,
    schema: Arc<Schema>,
    replaced: Replaced,
    cursor: Cursor,
}

struct Derived<'a> {
    load: &'a Load<'a>,
    sql: &'a Sql,
    inputs: &'a Inputs,
    fitter: Arc<ResultFitter>,
}

impl Load<'_> {
    /// Computes the table again if its query or an input has changed.
    pub(crate) async fn derive(
        &self,
        bookmark: BookmarkMode,
        tally: &mut Tally,
    ) -> Result<Reached> {
        let settings = &self.loader.settings;
        let parts = settings.shaping.sql.as_ref().zip(self.loader.inputs.as_deref());
        let (sql, inputs) = parts.ok_or_else(|| Error::bug("a derived table has no query"))?;
        let derived =
            Derived { load: self, sql, inputs, fitter: Arc::new(ResultFitter::new(settings)) };
        match self.follow(&derived, bookmark, tally, || ()).await {
            Err(error) if error.is(ErrorKind::Stopped) && !self.deadline.is_cancelled() => {
                Err(Error::blocked(format!(
                    "the query takes longer than an invocation. Partition the table by a column \
                     that its input is partitioned by, give the function more time and memory, or \
                     use `lakemark run {}`, which has no deadline",
                    settings.name
                )))
            }
            other => other,
        }
    }
}

impl CursorSource for Derived<'_> {
    type Increment = Computation;

    const SAVES_PROGRESS: bool = false;

    async fn since(&self, start: &Start, tally: &mut Tally) -> Result<Option<Computation>> {
        let inputs = match self.inputs.latest().await? {
            Ok(inputs) => inputs,
            Err(job) => {
                tally.warn(format!("job {job:?} has no table yet, so nothing was computed"));
                return Ok(None);
            }
        };
        let version =
            |Input { view, .. }: &Input| (view.name.clone(), (view.table_id.clone(), view.version));
        let cursor = Cursor {
            query: self.load.loader.settings.reading_digest(),
            inputs: inputs.iter().map(version).collect(),
        };
        let is_comparable = |last: &Cursor| {
            last.query == cursor.query
                && !self.sql.query.is_volatile()
                && start.bookmark == BookmarkMode::Enable
        };

        let mut changed = Vec::new();
        if let Some(last) = start.checkpoint.cursor::<Cursor>()?.filter(is_comparable) {
            for (index, input) in inputs.iter().enumerate() {
                match change(input, &last).await? {
                    Change::Files(files) if files.is_empty() => {}
                    change => changed.push((index, change)),
                }
            }
            if changed.is_empty() {
                return Ok(None);
            }
        }

        let mut views: Vec<_> = inputs.iter().map(|input| input.view.clone()).collect();
        let whole = self.plan(&views)?;
        let schema = Arc::new(self.fitter.schema(&Schema::default(), &whole.schema())?);
        if let [(index, Change::Files(files))] = &changed[..]
            && schema.has_same_columns(&start.basis.schema)
            && let Some(replaced) = self.narrow(&*whole, &inputs[*index], files, &mut views[*index])
        {
            return Ok(Some(Computation { query: self.plan(&views)?, schema, replaced, cursor }));
        }
        Ok(Some(Computation { query: whole, schema, replaced: Replaced::All, cursor }))
    }

    async fn prepare(
        &self,
        Computation { query, schema, replaced, cursor }: Computation,
        start: &Start,
        batch: &OpenBatch<'_>,
    ) -> Result<(Prepared, Advance)> {
        let Self { load, .. } = self;
        let mut manifest = start.basis.new_manifest();
        manifest.inputs =
            cursor.inputs.iter().map(|(name, (_, version))| (name.clone(), *version)).collect();
        let cursor = serde_json::to_value(cursor).map_err(Error::bug)?;
        manifest.source_checkpoint =
            Some(SourceCheckpoint { cursor, ..SourceCheckpoint::default() });
        if !schema.has_same_columns(&start.basis.schema) {
            self.check_partitions(&schema, start).await?;
            manifest.schema = Some(Schema::clone(&schema));
        }

        let mut output = Output::default();
        let fill = async |writer: &mut Writer<'_>| {
            self.write(batch, &start.basis.head, query, &schema, &mut output, writer).await
        };
        manifest.adds =
            Writer::for_load(batch, load.loader.settings.staging_root()).collect(fill).await?;

        let mut tally = Tally::default();
        let warnings = output.findings.warnings();
        load.account_for(batch, KEY, output, warnings, &mut manifest, &mut tally).await;
        rewrite::overwrite(batch, &replaced, &mut manifest).await?;
        Ok((manifest.into(), Advance { tally, stop: Some(Reached::End) }))
    }
}

impl Derived<'_> {
    fn plan(&self, views: &[View]) -> Result<Box<dyn TableQuery>> {
        let loader = self.load.loader;
        let tables: Vec<_> = views.iter().map(|view| view.clone().relation(&loader.io)).collect();
        let planned = self.sql.query.for_tables(&tables, loader.environment());
        let named = planned.and_then(|query| query.check_names().map(|()| query));
        named.map_err(|error| Error::config(format!("`sql`: {error}")))
    }

    /// Leaves in `view` only the partitions that `changed` files are in, if the table can be
    /// computed for those alone. Returns the table's rows that are then replaced.
    fn narrow(
        &self,
        query: &dyn TableQuery,
        input: &Input,
        changed: &[DataFile],
        view: &mut View,
    ) -> Option<Replaced> {
        let settings = &self.load.loader.settings;
        // The quarantine is replaced whole, or not at all.
        if settings.shaping.has_quarantine() {
            return None;
        }
        let (column, theirs) = settings.partition_by.iter().find_map(|column| {
            let (table, theirs) = query.origin_of(column)?;
            let theirs =
                input.snapshot.partition_columns().iter().find(|name| same_name(name, &theirs))?;
            same_name(&table, &view.name).then_some((column, theirs))
        })?;
        let ty = view.columns.iter().find(|field| field.name == *theirs)?.ty.to_arrow()?;
        let value = |file: &DataFile| partition::value_of(file, theirs, &ty);
        let values = changed.iter().map(value).collect::<Option<BTreeSet<_>>>()?;
        view.files.retain(|file| value(file).is_none_or(|value| values.contains(&value)));
        Some(Replaced::Values { column: column.clone(), ty, values })
    }

    /// A new schema may change any column but those that name the table's folders.
    async fn check_partitions(&self, schema: &Schema, start: &Start) -> Result<()> {
        let loader = self.load.loader;
        let Some(table) = loader.committer.checked_table(&start.basis.head).await? else {
            return Ok(());
        };
        let wanted = partition::columns(schema, &loader.settings.partition_by)?;
        if wanted == table.partition_columns() {
            return Ok(());
        }
        Err(Error::config(format!(
            "the table's folders are named after {:?}, and `sql` spells that {wanted:?}. Spell it \
             as before, with AS",
            table.partition_columns()
        )))
    }

    async fn write(
        &self,
        batch: &OpenBatch<'_>,
        head: &Head,
        query: Box<dyn TableQuery>,
        schema: &Arc<Schema>,
        output: &mut Output,
        writer: &mut Writer<'_>,
    ) -> Result<()> {
        let loader = self.load.loader;
        let shaper = Arc::new(loader.shaper(&batch.id, Some(head), schema, &[]).await?);
        let mut sink = Sink::new(batch, KEY, Sequence::None);
        let mut results = query.run();
        loop {
            batch.check()?;
            let next = tokio::select! {
                biased;
                () = batch.deadline.reached(&loader.runtime) => return batch.deadline.check(&loader.runtime),
                next = results.try_next() => next.map_err(|error| moved_on("an input", error.about("`sql` fails")))?,
            };
            let Some(rows) = next else { return sink.flush(output).await };
            let (shaper, fitter, stored) = (shaper.clone(), self.fitter.clone(), schema.clone());
            let shape = move || shaper.shape_result(fitter.fit(&rows, &stored)?, &stored, KEY);
            sink.write(loader.io.compute.run(shape).await?, [schema, schema], output, writer)
                .await?;
        }
    }
}

async fn change(input: &Input, last: &Cursor) -> Result<Change> {
    let View { name, table_id, version, .. } = &input.view;
    let seen = last.inputs.get(name).filter(|(id, seen)| id == table_id && seen <= version);
    let Some((_, seen)) = seen else { return Ok(Change::Unknown) };
    let commits = optional(input.table.changes(seen + 1, *version).try_collect::<Vec<_>>().await)?;
    Ok(match commits {
        Some(commits) if commits.iter().all(|commit| !commit.changes_schema) => Change::Files(
            commits
                .into_iter()
                .flat_map(|commit| [commit.added, commit.removed])
                .flatten()
                .collect(),
        ),
        // A new column changes every row of `select *`, and an expired commit may have done anything.
        _ => Change::Unknown,
    })
}
