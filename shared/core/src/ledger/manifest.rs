//! A batch's manifest: everything about it that is too large for its status. Written once, before
//! the seal.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use futures::{StreamExt, TryStreamExt, stream};
use lakemark_formats::{Field, Schema, Type, Widening};
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{Batch, Entry, Head, JobLedger, Stored, batch::is_default};
use crate::{
    Error, Result,
    model::{
        BatchId, DataFile, RowCounts, WorkerId, add_counts,
        checksum::JsonChecksum,
        error::{optional, shell_word},
        lock,
    },
    ports::Store,
};

const CHECKSUM: JsonChecksum = JsonChecksum { opening: "{" };
const CONCURRENT_READS: usize = 32;

/// What a batch read, and what it does to the table and the ledger once it is published.
///
/// An unknown key is refused: in a manifest without a checksum it is a damaged one, whose value
/// would otherwise count as empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Manifest {
    /// It is added to the text when that is written, and checked before it is parsed.
    #[serde(rename = "lakemarkChecksum", skip_serializing)]
    pub(crate) _checksum: IgnoredAny,
    /// The batch's status as it was sealed, for a ledger that has to be rebuilt. The first release
    /// wrote none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) status: Option<Batch>,
    /// By key.
    pub(crate) files: BTreeMap<String, FileRecord>,
    pub(crate) adds: Vec<DataFile>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) removes: Vec<DataFile>,
    /// The rows that it takes out of the table, and those of its own that it never puts in.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) removed_rows: RowCounts,
    #[serde(rename = "carry", skip_serializing_if = "Option::is_none")]
    pub(crate) source_checkpoint: Option<SourceCheckpoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rewound: Option<Rewound>,
    /// For a load: the epoch of the schema under which it converted its rows.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) schema_epoch: u64,
    /// A column and its new type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) retype: Option<(String, Type)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) widened: Vec<Widening>,
    /// Columns by the names that they had, each as it is from now on. `None` takes one out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) altered: Vec<(String, Option<Field>)>,
    /// What the schema's history is to say of that.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) alteration: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) partitioning: Option<Partitioning>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) erasure: Option<Erasure>,
    /// The columns that a derived or copied table has from now on, in place of all that it had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) schema: Option<Schema>,
    /// The table gains the columns of the job's schema, even if no row brings them.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) shows_columns: bool,
    /// The version that its query read of each other table.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) inputs: BTreeMap<String, u64>,
    /// The files that it adds to the quarantine, and the paths of those that it takes out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) quarantined: Vec<DataFile>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) replayed: BTreeSet<String>,
    /// No earlier row counts any more, whether in the table, the quarantine or a tombstone.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) replaces_all: bool,
}

/// What a batch did with one version of a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FileRecord {
    pub(crate) fingerprint: String,
    pub(crate) size: u64,
    pub(crate) outcome: FileOutcome,
    /// `None` if it was not read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) hash: Option<String>,
    pub(crate) rows: u64,
    /// The rows of the file's earlier versions were taken out, so their entries never count again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) replaces: bool,
    /// The entry that counted before this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) superseded: Option<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FileOutcome {
    Loaded,
    /// It has the bytes of the version that was loaded.
    Unchanged,
    /// It has the bytes of another file that was loaded.
    Duplicate,
    /// It overwrote a loaded version, under `on_overwrite = "ignore"`.
    Ignored,
    Skipped,
    Unloaded,
    /// It announces a delivery, and has no rows.
    Marker,
}

/// State that one batch hands to the next, committed with the rows that it describes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SourceCheckpoint {
    /// How far a database or an upstream table has been read.
    pub(crate) cursor: serde_json::Value,
    /// Files in the work folder with the keys that upserts have deleted.
    pub(crate) tombstones: Vec<DataFile>,
    /// A follower has upserted one version of a key over another that upstream still has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) has_outranked: bool,
    /// The columns by which the last upsert has ordered the table's rows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) key: Vec<String>,
}

/// How the table is partitioned from now on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Partitioning {
    pub(crate) columns: Vec<String>,
    /// The column and the unit of each of those that Iceberg derives from a date by itself.
    pub(crate) hidden: Vec<(String, String)>,
    /// Every row has the columns and the values that it had.
    pub(crate) keeps_rows: bool,
}

/// Says that a batch erases rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Erasure {
    /// The same whenever the same values are erased from this table.
    pub(crate) id: String,
    /// See [`Head::erasures`].
    pub(crate) file: String,
}

/// The batches that a rewind undoes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Rewound {
    pub(crate) batches: Vec<BatchId>,
    pub(crate) keeps_rows: bool,
}

impl SourceCheckpoint {
    /// `None` only if nothing has been read yet. Were a cursor that cannot be parsed taken for
    /// none, every row would be loaded again.
    pub(crate) fn cursor<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Option::deserialize(&self.cursor).map_err(|cause| {
            Error::blocked(format!(
                "the job's cursor cannot be read ({cause}), so it is unknown which rows are \
                 loaded. If `source` is of another kind than before, set it back. Otherwise \
                 restore the work folder from a backup, or start again with `lakemark reset`"
            ))
        })
    }
}

impl Manifest {
    /// Fails if the table would refuse its rows, as the job's schema has begun a new `epoch`.
    pub(crate) fn check_epoch(&self, epoch: u64) -> Result<()> {
        if self.schema_epoch == epoch {
            return Ok(());
        }
        Err(Error::conflict("another engine changed the table's columns meanwhile"))
    }

    /// Counts rows that have no source file. `origin` is their `_source_file`: a database's table,
    /// an upstream table's version, or nothing for adopted rows.
    pub(crate) fn count_added(&mut self, origin: &str, rows: u64) {
        self.record_of(origin).rows += rows;
    }

    /// Says that the earlier rows of a follower's group are taken out.
    pub(crate) fn replace(&mut self, origin: &str) {
        self.record_of(origin).replaces = true;
    }

    /// The `_source_file`s whose earlier rows it takes out.
    pub(crate) fn replaced_keys(&self) -> BTreeSet<String> {
        self.files
            .iter()
            .filter(|(_, record)| record.replaces)
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// Whether it changes the table's columns or partitions, and so must replace every data file.
    pub(crate) fn changes_layout(&self) -> bool {
        self.retype.is_some()
            || self.schema.is_some()
            || self.partitioning.is_some()
            || !(self.widened.is_empty() && self.altered.is_empty())
    }

    /// Whether it removes data files or may, and so is a commit by itself.
    pub(crate) fn is_swap(&self) -> bool {
        !self.removes.is_empty() || self.changes_layout() || self.erasure.is_some()
    }

    pub(crate) fn writes_table(&self) -> bool {
        self.is_swap() || !self.adds.is_empty() || self.shows_columns
    }

    /// The table's schema once it is published. `schema` may have followed the table there already.
    pub(crate) fn applied_to(&self, schema: Schema) -> Schema {
        let mut schema = match (&self.retype, &self.schema) {
            (Some((column, ty)), _) => schema.retyped(column, ty),
            (None, new) => new.clone().unwrap_or_else(|| schema.widened(&self.widened)),
        };
        for (name, new) in &self.altered {
            let is_it = |it: &Field| it.name == *name || new.iter().any(|new| it.name == new.name);
            let place = schema.columns.iter().position(is_it).unwrap_or(schema.columns.len());
            schema.columns.retain(|column| !is_it(column));
            schema.columns.splice(place..place, new.clone());
        }
        schema
    }

    fn record_of(&mut self, origin: &str) -> &mut FileRecord {
        // The stored form has one kind of record, so the members that describe a file stay blank.
        let blank = || FileRecord {
            fingerprint: String::new(),
            size: 0,
            outcome: FileOutcome::Loaded,
            hash: None,
            rows: 0,
            replaces: false,
            superseded: None,
        };
        self.files.entry(origin.to_owned()).or_insert_with(blank)
    }

    pub(crate) fn count_removed(&mut self, rows: RowCounts) {
        add_counts(&mut self.removed_rows, rows);
    }
}

/// The manifests, and the other JSON files, in one job's work folder.
#[derive(Clone)]
pub(crate) struct Manifests {
    pub(super) ledger: JobLedger,
    pub(super) store: Arc<dyn Store>,
    pub(super) work_folder: String,
    /// The manifest written last, by location: its writer is usually its publisher too.
    last: Arc<Mutex<Option<Written>>>,
}

type Written = (String, Arc<Manifest>);

impl Manifests {
    pub(crate) fn new(ledger: JobLedger, store: Arc<dyn Store>, work_folder: &str) -> Self {
        Self { ledger, store, work_folder: work_folder.to_owned(), last: Arc::default() }
    }

    /// `location` is that of [`Self::manifest_location`].
    pub(crate) async fn write_manifest(
        &self,
        location: String,
        manifest: &Arc<Manifest>,
    ) -> Result<()> {
        self.write_work_json(&location, manifest).await?;
        *lock(&self.last) = Some((location, manifest.clone()));
        Ok(())
    }

    /// The owner is in the name, so that a stalled one cannot overwrite its successor's.
    pub(crate) fn manifest_location(&self, id: &BatchId, owner: &WorkerId) -> String {
        format!("{}manifests/{id}-{owner}.json", self.work_folder)
    }

    fn lost_work_file(&self, location: &str, state: &str) -> Error {
        Error::blocked(format!(
            "{location}, which job {:?} needs, is {state}. Restore the work folder from a backup. \
             Without one, run `lakemark recover {} --force`",
            self.ledger.job,
            shell_word(&self.ledger.job)
        ))
    }

    /// Reads a file of the work folder that the ledger says is there.
    pub(crate) async fn read_work_json<T: DeserializeOwned>(&self, location: &str) -> Result<T> {
        let bytes = optional(self.store.read(location, None, None).await)?
            .ok_or_else(|| self.lost_work_file(location, "missing"))?;
        let damaged = |cause: &str| self.lost_work_file(location, &format!("damaged ({cause})"));
        CHECKSUM.verify(&bytes).map_err(damaged)?;
        serde_json::from_slice(&bytes).map_err(|cause| damaged(&cause.to_string()))
    }

    /// `value` must be a struct.
    pub(crate) async fn write_work_json(
        &self,
        location: &str,
        value: &impl Serialize,
    ) -> Result<()> {
        let json = serde_json::to_vec(value).map_err(Error::bug)?;
        self.store.put(location, CHECKSUM.add(&json).into()).await
    }

    pub(crate) async fn manifest(&self, id: &BatchId, batch: &Batch) -> Result<Arc<Manifest>> {
        let location = self.manifest_location(id, &batch.owner);
        let kept = lock(&self.last).clone().filter(|(kept, _)| *kept == location);
        match kept {
            Some((_, manifest)) => Ok(manifest),
            None => self.read_work_json(&location).await,
        }
    }

    pub(crate) async fn manifests<'a>(
        &self,
        batches: impl IntoIterator<Item = (&'a BatchId, &'a Stored<Batch>)>,
    ) -> Result<BTreeMap<BatchId, Arc<Manifest>>> {
        let reads = batches.into_iter().map(|(id, batch)| async move {
            Ok((id.clone(), self.manifest(id, &batch.value).await?))
        });
        stream::iter(reads).buffered(CONCURRENT_READS).try_collect().await
    }

    /// The source checkpoint as of `head`; empty if no batch has left one.
    pub(crate) async fn source_checkpoint(&self, head: &Head) -> Result<SourceCheckpoint> {
        if head.checkpointed_by.is_empty() {
            return Ok(SourceCheckpoint::default());
        }
        let id = &head.checkpointed_by;
        let batch = &self.ledger.batches([id]).await?[id].value;
        self.manifest(id, batch).await?.source_checkpoint.clone().ok_or_else(|| {
            let location = self.manifest_location(id, &batch.owner);
            self.lost_work_file(&location, "damaged (it has no cursor)")
        })
    }
}
