//! The head: the one item that puts a job's commits in order, and ties the ledger to its table.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Batch, JobLedger, Manifest, Stored, is_default};
use crate::{
    Error, Result,
    config::{Settings, TableFormat},
    model::{BatchId, Time, WorkerId, digest::short_hash, error::shell_word},
    ports::Key,
};

const PLAN_HASH_BITS: u32 = 24;

/// Every commit of a job is first a conditional write to this item.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Head {
    /// Also the id in the table's metadata.
    pub(crate) table_id: String,
    pub(crate) format: TableFormat,
    pub(crate) partition_by: Vec<String>,
    /// Rises when a rewind or a retype makes earlier judgements unsound.
    pub(crate) generation: u64,
    /// The number of plans so far.
    pub(crate) sequence: u64,
    /// The number of those that write to the table, which is the table's `txn` once the plan is
    /// applied.
    pub(crate) txn: u64,
    /// `None` once it is finished.
    pub(crate) plan: Option<Plan>,
    /// Keeps a crowd from competing. Nothing is safe or unsafe because of it.
    pub(crate) lease: Option<Lease>,
    /// The batch whose manifest holds the current source checkpoint; empty if there is none.
    #[serde(rename = "carried")]
    pub(crate) checkpointed_by: BatchId,
    /// The sequence of the last retype.
    pub(crate) retyped: u64,
    /// The target held files when the job began, which nothing but `adopt` may build on.
    #[serde(default)]
    pub(crate) is_adopting: bool,
    /// When the table last gained rows.
    pub(crate) loaded_at: Option<Time>,
    /// The table's rows, by the [options](super::Batch::options) of their batches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) rows_by_options: BTreeMap<String, i64>,
    /// The name of the work file that has the job's erasures; empty if there are none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) erasures: String,
}

/// What becomes of some sealed batches.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) publish: Vec<BatchId>,
    pub(crate) refuse: Vec<BatchId>,
    pub(crate) writes_table: bool,
}

/// A worker's turn at the head.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub(crate) holder: WorkerId,
    pub(crate) until: Time,
}

impl Head {
    /// That of a job which has committed nothing.
    pub(crate) fn new(table_id: String, settings: &Settings) -> Self {
        Self {
            table_id,
            format: settings.table_format,
            partition_by: settings.partition_by.clone(),
            generation: 0,
            sequence: 0,
            txn: 0,
            plan: None,
            lease: None,
            checkpointed_by: BatchId::default(),
            retyped: 0,
            is_adopting: false,
            loaded_at: None,
            rows_by_options: BTreeMap::new(),
            erasures: String::new(),
        }
    }

    /// Puts in force the erasures that another head has left in `file`. Its name starts with that
    /// head's sequence, and the names of later ones must sort after it.
    pub(crate) fn keep_erasures(&mut self, file: String) {
        let theirs = file.split('-').next().and_then(|number| number.parse::<u64>().ok());
        self.sequence = self.sequence.max(theirs.map_or(0, |sequence| sequence.saturating_add(1)));
        self.erasures = file;
    }

    /// The sequence of the last plan that is finished.
    pub(crate) fn finished_sequence(&self) -> u64 {
        self.sequence - u64::from(self.plan.is_some())
    }

    /// Counts the rows of a published batch. `options_of` has the options of the batches whose rows it
    /// takes out.
    pub(crate) fn count_rows<'a>(
        &mut self,
        batch: &'a Batch,
        manifest: &Manifest,
        options_of: impl Fn(&str) -> Option<&'a str>,
    ) {
        let added = manifest
            .files
            .values()
            .map(|record| (batch.options.as_str(), record.rows.cast_signed()));
        let removed = manifest.removed_rows.iter().filter_map(|(id, files)| {
            Some((options_of(id)?, -files.values().sum::<u64>().cast_signed()))
        });
        for (options, rows) in added.chain(removed).filter(|(options, _)| !options.is_empty()) {
            *self.rows_by_options.entry(options.to_owned()).or_default() += rows;
        }
        self.rows_by_options.retain(|_, rows| *rows > 0);
    }

    /// Whether `worker` need not wait for anyone.
    pub(crate) fn is_free_for(&self, worker: &WorkerId, now: Time) -> bool {
        self.lease.as_ref().is_none_or(|lease| lease.holder == *worker || lease.until <= now)
    }

    /// The name of the table's `txn` that counts this job's commits.
    pub(crate) fn app_id(&self) -> String {
        format!("lakemark/{}", self.table_id)
    }

    /// The `txn` that records whose plan the last commit was. See [`Self::plan_mark`].
    pub(crate) fn plan_id(&self) -> String {
        format!("{}/plan", self.app_id())
    }

    /// `txn`, followed by a hash of the plan's batches. A ledger that was restored makes another plan
    /// for a `txn` that the table has already, and must not take that commit for its own.
    pub(crate) fn plan_mark(&self) -> u64 {
        let ids: String = self.plan.iter().flat_map(|plan| &plan.publish).map(|id| &**id).collect();
        self.txn << PLAN_HASH_BITS | short_hash(ids.as_bytes()) >> (u64::BITS - PLAN_HASH_BITS)
    }

    /// Whether `mark` is that of another plan for the same commit. The first release made no marks.
    pub(crate) fn is_rival(&self, mark: u64) -> bool {
        let is_planned = self.plan.as_ref().is_some_and(|plan| plan.writes_table);
        is_planned && mark >> PLAN_HASH_BITS == self.txn && mark != self.plan_mark()
    }

    /// The `txn` that records the last swap to be applied, as opposed to refused.
    pub(crate) fn applied_id(&self) -> String {
        format!("{}/applied", self.app_id())
    }

    /// The `txn` that records the last plan of appends to be refused, as opposed to applied.
    pub(crate) fn refused_id(&self) -> String {
        format!("{}/refused", self.app_id())
    }
}

impl JobLedger {
    pub(crate) fn head_key(&self) -> Key {
        self.key("job", "head")
    }

    pub(crate) async fn find_head(&self) -> Result<Option<Stored<Head>>> {
        self.get(self.head_key()).await
    }

    pub(crate) async fn head(&self) -> Result<Stored<Head>> {
        self.find_head().await?.ok_or_else(|| self.never_ran())
    }

    pub(crate) fn never_ran(&self) -> Error {
        Error::blocked(format!(
            "job {:?} has loaded nothing in this state. \
             Check `state`, or start with `lakemark run {1}`. If its ledger is lost, \
             rebuild that with `lakemark recover {1}`",
            self.job,
            shell_word(&self.job)
        ))
    }
}
