//! Holding a table against its database, row by row.
//!
//! The database's rows are shaped as a load would shape them. Each row of either side becomes its
//! key and a hash, and one sort brings those of a key together. Keys with changes that the next
//! run will load are left out, so a busy database shows no false differences.

use std::{collections::HashSet, pin::pin, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch, UInt8Array, UInt64Array, new_null_array},
    compute::{cast, filter_record_batch, not, prep_null_mask_filter},
    datatypes::{FieldRef, Schema as ArrowSchema, UInt8Type, UInt64Type},
};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use lakemark_formats::{Chunk, RESCUED, Schema, SourceFile, render};
use serde::Serialize;

use super::{
    Capture, Extract, Reading, Stretch,
    deduplicator::RowDeduplicator,
    lines::schema_for,
    log::{Feeds, Pending, rank},
};
use crate::{
    Error, Result,
    commit::Basis,
    config::WriteMode,
    ingest::{Load, Tally, sequence_prefix},
    ledger::Manifest,
    model::{digest::short_hash, rows::SEQUENCE},
    ports::RowRange,
    rewrite::Lineage,
    shape::{Shaped, Shaper},
    table::TableReader,
    write::{Order, Sorted, SortedRows, Sorter, comparable_arrays},
};

/// Differences are summed up for ranges of this many keys, and the last range takes all that are
/// left.
const KEYS_PER_RANGE: u64 = 100_000;
const MAX_RANGES: usize = 50;
/// More differences than this are counted, but not remembered for mending.
pub(super) const MAX_MENDED: usize = 4_000_000;

/// Where a row is.
const SOURCE: u8 = 0;
const TABLE: u8 = 1;
const IN_FLIGHT: u8 = 2;

/// How a table differs from its database.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Comparison {
    /// In the database, as the job would load them.
    pub rows: u64,
    /// The keys that were left out, since they have changes that the next run loads.
    pub in_flight: u64,
    /// In the order of their keys.
    pub ranges: Vec<DifferingRange>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct DifferingRange {
    /// The first and the last key that differ. Empty for a table without a key.
    pub first: String,
    pub last: String,
    /// The rows that only the database has, that only the table has, and that have other values.
    pub missing: u64,
    pub unexpected: u64,
    pub changed: u64,
}

/// A snapshot of a table's source, and how its rows are told apart.
pub(super) struct Comparer<'a> {
    load: &'a Load<'a>,
    basis: &'a Basis,
    pub(super) extract: Extract<'a>,
    /// From a log. A cursor's are what `extract` would read at first.
    in_flight: Option<Feeds>,
    file: Arc<SourceFile>,
    /// What the source is decoded under.
    pub(super) schema: Arc<Schema>,
    shaper: Arc<Shaper>,
    digester: Digester,
    /// The `_sequence` of a row that is mended.
    pub(super) sequence: String,
    /// The identities of the rows that differ.
    pub(super) differing: HashSet<u64>,
    /// The source has several rows with one of those.
    pub(super) has_repeated_key: bool,
    /// It has met every row that the cursor has seen and that the source still has.
    pub(super) overlap: Option<RowDeduplicator>,
}

#[derive(Clone)]
struct Digester {
    /// Without any, a row's values identify it.
    key: Vec<FieldRef>,
    /// The columns that are compared.
    fields: Vec<FieldRef>,
}

/// What the rows of one key add up to.
#[derive(Default)]
struct Group {
    counts: [u64; 3],
    sums: [u64; 3],
}

fn columns(rows: &RecordBatch, fields: &[FieldRef]) -> Result<Vec<ArrayRef>> {
    let column = |field: &FieldRef| match rows.column_by_name(field.name()) {
        Some(values) => Ok(cast(values, field.data_type())?),
        None => Ok(new_null_array(field.data_type(), rows.num_rows())),
    };
    fields.iter().map(column).collect()
}

fn hashes(columns: &[ArrayRef]) -> Result<UInt64Array> {
    Ok(comparable_arrays(columns)?.iter().map(|row| short_hash(row.data())).collect())
}

impl Digester {
    fn identities(&self, rows: &RecordBatch) -> Result<UInt64Array> {
        hashes(&columns(rows, if self.key.is_empty() { &self.fields } else { &self.key })?)
    }

    /// Each row's key, identity, hash and side.
    fn digest(&self, rows: &RecordBatch, side: u8) -> Result<RecordBatch> {
        let own: [ArrayRef; 3] = [
            Arc::new(self.identities(rows)?),
            Arc::new(hashes(&columns(rows, &self.fields)?)?),
            Arc::new(UInt8Array::from_value(side, rows.num_rows())),
        ];
        let all = columns(rows, &self.key)?.into_iter().chain(own);
        Ok(RecordBatch::try_from_iter_with_nullable(all.map(|column| ("", column, true)))?)
    }
}

impl Load<'_> {
    /// It may run beside loads.
    pub(crate) async fn compare(&self) -> Result<Comparison> {
        let attempt = async || {
            let basis = self.settled_basis().await?;
            Comparer::open(self, &basis, None).await?.compare().await
        };
        self.loader.ledger.head().await?;
        self.loader.committer.until_committed(self.deadline, attempt).await
    }
}

impl<'a> Comparer<'a> {
    /// `batch` is the id of the one that is to mend the table.
    pub(super) async fn open(
        load: &'a Load<'a>,
        basis: &'a Basis,
        batch: Option<&str>,
    ) -> Result<Self> {
        let (loader, settings) = (load.loader, &load.loader.settings);
        let source =
            settings.database().filter(|_| settings.log().is_none() || settings.mirrors_log());
        let source = source.ok_or_else(|| {
            Error::config(format!(
                "job {:?} does not keep a copy of a database's rows",
                settings.name
            ))
        })?;
        let (extract, in_flight, key, sequence) = if source.log.is_some() {
            let capture = Capture::connect(loader, load.deadline).await?;
            let Pending { session, feeds, key, position, by } =
                capture.snapshot_with_pending(batch.is_some()).await?;
            if by != basis.head.checkpointed_by {
                return Err(Error::conflict(
                    "the table keeps changing; verify it at a quieter time",
                ));
            }
            (Extract::of_everything(source, session), Some(feeds), key, rank(position, 0))
        } else {
            let checkpoint = loader.committer.manifests.source_checkpoint(&basis.head).await?;
            let password = loader.password(source).await?;
            let session = loader.database.open(source, password, &settings.read).await?;
            // By another cursor than its key, an append has a row for each version.
            let is_keyed = load.mode == WriteMode::Upsert || source.bookmark_keys.is_empty();
            let key = if is_keyed { load.primary_key(session.shape())? } else { Vec::new() };
            let mut unheeded = Tally::default();
            let planned =
                load.plan_extract(source, session, &checkpoint, settings.bookmark, &mut unheeded);
            (planned.await?, None, key, sequence_prefix(basis.head.sequence, 0))
        };

        let (file, shape) = (loader.source_file("", Vec::new()), extract.session.shape());
        let schema = Arc::new(schema_for(&basis.source, shape, &file)?);
        // A column that the source has lost keeps its values in the table.
        let current = schema_for(&Schema::default(), shape, &file)?;
        let has_query = settings.shaping.sql.is_some();
        let mut compared = Schema::clone(if has_query { &basis.schema } else { &schema });
        let of_load = |name: &str| settings.shaping.date_parts.iter().any(|it| it.column() == name);
        compared.columns.retain(|column| {
            let is_current = has_query || current.column(&column.source).is_some();
            is_current && column.name != SEQUENCE && !of_load(&column.name)
        });

        let stored = compared.stored();
        let field = |name: &str| Some(stored.find(name)?.1.clone());
        let key = key.iter().map(|name| field(&compared.column(name)?.name));
        let names = compared.columns.iter().map(|column| column.name.as_str()).chain([RESCUED]);
        let digester = Digester {
            key: key.collect::<Option<_>>().unwrap_or_default(),
            fields: names.filter_map(field).collect(),
        };
        let lookups = loader.latest_lookups(&mut Manifest::default()).await?;
        let shaper = Arc::new(
            loader
                .shaper(batch.unwrap_or_default(), Some(&basis.head), &basis.schema, &lookups)
                .await?,
        );
        Ok(Self {
            load,
            basis,
            extract,
            in_flight,
            file,
            schema,
            shaper,
            digester,
            sequence,
            differing: HashSet::new(),
            has_repeated_key: false,
            overlap: None,
        })
    }

    /// `chunks` as a load would write them.
    fn shaped(
        &self,
        chunks: impl Stream<Item = Result<Chunk>>,
    ) -> impl Stream<Item = Result<Shaped>> {
        let compute = &self.load.loader.io.compute;
        let shape = |chunk: Chunk| {
            let (shaper, schema, key) =
                (self.shaper.clone(), self.schema.clone(), self.extract.source.key());
            compute.run(move || shaper.shape(&chunk, chunk.decode(&schema)?, &schema, &key))
        };
        chunks.map_ok(shape).try_buffered(compute.width() + 1)
    }

    /// The rows that the table should have, each batch with its schema.
    pub(super) fn source_rows(&self) -> impl Stream<Item = Result<(RecordBatch, Arc<Schema>)>> {
        let loader = self.load.loader;
        self.shaped(self.extract.chunks(self.file.clone())).map(|shaped| {
            let Shaped { rows, schema, .. } = shaped?;
            let schema = schema.unwrap_or_else(|| self.schema.clone());
            let Some(delete_when) = &loader.settings.changes.delete_when else {
                return Ok((rows.batch, schema));
            };
            let mut deletes =
                delete_when.bind(&schema, loader.environment())?.evaluate(&rows.batch)?;
            if deletes.nulls().is_some() {
                deletes = prep_null_mask_filter(&deletes);
            }
            Ok((filter_record_batch(&rows.batch, &not(&deletes)?)?, schema))
        })
    }

    pub(super) fn reader(&self) -> TableReader {
        let (loader, schema) = (self.load.loader, ArrowSchema::new(self.digester.fields.clone()));
        TableReader::new(&loader.io, &loader.settings.target, Arc::new(schema))
    }

    /// Which of `rows` have been found to differ.
    pub(super) fn differ(&self, rows: &RecordBatch) -> Result<Vec<bool>> {
        let identities = self.digester.identities(rows)?;
        Ok(identities.values().iter().map(|identity| self.differing.contains(identity)).collect())
    }

    pub(super) async fn compare(&mut self) -> Result<Comparison> {
        let committer = &self.load.loader.committer;
        let sorted = Box::pin(self.sort()).await;
        let sorted = Lineage::of(committer).unless_moved_on(&self.basis.head, sorted).await?;
        let (mut found, mut group) = (Comparison::default(), Group::default());
        let (mut keys, mut last_range) = (0, None);
        let mut sorted = sorted.scan(None);
        while let Some(SortedRows { rows, is_last_of_key }) = sorted.try_next().await? {
            let (key, own) = rows.columns().split_at(self.digester.key.len());
            let [identities, hashes] =
                [0, 1].map(|at| own[at].as_primitive::<UInt64Type>().values());
            for (row, &side) in own[2].as_primitive::<UInt8Type>().values().iter().enumerate() {
                group.counts[usize::from(side)] += 1;
                group.sums[usize::from(side)] =
                    group.sums[usize::from(side)].wrapping_add(hashes[row]);
                if !is_last_of_key.value(row) {
                    continue;
                }
                keys += 1;
                let Group { counts: [source, table, in_flight], sums } = std::mem::take(&mut group);
                found.rows += source;
                found.in_flight += in_flight.min(1);
                // Which of several rows with one key is the latest, only the order of loading says.
                let is_repeated = source > 1 && !key.is_empty();
                let is_equal = (source, sums[0]) == (table, sums[1]) || (is_repeated && table == 1);
                if in_flight > 0 || is_equal {
                    continue;
                }

                self.has_repeated_key |= is_repeated;
                if self.differing.len() <= MAX_MENDED {
                    self.differing.insert(identities[row]);
                }
                let spelt = key
                    .iter()
                    .map(|values| render::text(values, row))
                    .collect::<Vec<_>>()
                    .join(", ");
                let range = Some(if key.is_empty() { 0 } else { keys / KEYS_PER_RANGE });
                if last_range != range && found.ranges.len() < MAX_RANGES {
                    found
                        .ranges
                        .push(DifferingRange { first: spelt.clone(), ..Default::default() });
                    last_range = range;
                }
                if let Some(range) = found.ranges.last_mut() {
                    range.last = spelt;
                    range.missing += source.saturating_sub(table);
                    range.unexpected += table.saturating_sub(source);
                    range.changed += u64::from(source == table);
                }
            }
        }
        Ok(found)
    }

    async fn sort(&mut self) -> Result<Sorted> {
        let loader = self.load.loader;
        let table = loader.committer.checked_table(&self.basis.head).await?.unwrap_or_default();
        if table.txn(&self.basis.head.app_id()) != self.basis.head.txn {
            return Err(Error::conflict("the table keeps changing; verify it at a quieter time"));
        }
        let mut sorter =
            Sorter::new(&loader.io, Order::by((0..self.digester.key.len().max(1)).collect()));

        let chunks = match &self.in_flight {
            Some(feeds) => {
                feeds.chunks(0, self.extract.session.shape(), self.file.clone()).boxed_local()
            }
            None if self.extract.reading.next.is_none() => stream::empty().boxed_local(),
            None => self.extract.chunks(self.file.clone()).boxed_local(),
        };
        let in_flight = self.shaped(chunks).map_ok(|shaped| shaped.rows.batch);
        self.gather(in_flight, IN_FLIGHT, &mut sorter).await?;

        self.overlap = self.extract.deduplicator.take().filter(|_| self.extract.reading.is_last);
        self.extract.reading =
            Reading::of(Stretch { range: RowRange::default(), is_tracked: false });

        self.gather(self.source_rows().map_ok(|(rows, _)| rows), SOURCE, &mut sorter).await?;
        let stored = self.reader().rows(table.files().cloned().collect());
        self.gather(stored.map_ok(|(_, rows)| rows), TABLE, &mut sorter).await?;
        sorter.finish().await
    }

    async fn gather(
        &self,
        rows: impl Stream<Item = Result<RecordBatch>>,
        side: u8,
        sorter: &mut Sorter,
    ) -> Result<()> {
        let compute = &self.load.loader.io.compute;
        let digest = |rows: RecordBatch| {
            let digester = self.digester.clone();
            compute.run(move || digester.digest(&rows, side))
        };
        let mut digests = pin!(rows.map_ok(digest).try_buffered(compute.width()));
        while let Some(rows) = digests.try_next().await? {
            self.load.deadline.check_cancelled()?;
            sorter.push(rows).await?;
        }
        Ok(())
    }
}
