//! Claiming a target for a job, and checking that its table is still the ledger's.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::Committer;
use crate::{
    Error, Result,
    ledger::{Head, Stored},
    model::{BatchId, Time},
    table::{
        self, Home, Snapshot,
        partition::{self, Partition},
    },
};

/// Other engines expect to find a removed file in the log for this long.
const MIN_TOMBSTONE_RETENTION: Duration = Duration::from_secs(7 * 86_400);

impl Committer {
    /// Claims the target for this job. Returns the head of whoever did so first.
    pub(crate) async fn create_head(&self, adopting: bool) -> Result<Stored<Head>> {
        if let Some(refusal) = self.occupied_target(adopting).await? {
            // They may be the files of a first run that began after this one.
            return self.ledger.find_head().await?.ok_or(refusal);
        }

        let head = Head {
            table_id: self.new_table_id(),
            format: self.settings.table_format,
            partition_by: self.settings.partition_by.clone(),
            generation: 0,
            sequence: 0,
            txn: 0,
            plan: None,
            lease: None,
            checkpointed_by: BatchId::default(),
            retyped: 0,
            is_adopting: adopting,
            loaded_at: None,
        };
        self.ledger
            .update(self.ledger.head_key(), None, |found| found.is_none().then(|| head.clone()))
            .await?
            .ok_or_else(|| self.ledger.never_ran())
    }

    /// A random UUID of version 4.
    fn new_table_id(&self) -> String {
        let high = self.runtime.random();
        let low = self.runtime.random();
        format!(
            "{:08x}-{:04x}-4{:03x}-8{:03x}-{:012x}",
            high >> 32,
            (high >> 16) & 0xffff,
            high & 0xfff,
            low >> 52,
            low & 0xffff_ffff_ffff
        )
    }

    /// Why a new job may not have the target, if it may not. One that is `adopting` expects data
    /// files there, but no log.
    pub(crate) async fn occupied_target(&self, adopting: bool) -> Result<Option<Error>> {
        let store = &self.io.store;
        let target = &self.settings.target;
        let first_in = async |folder: &str| table::first_file(store.as_ref(), folder).await;
        let is_iceberg = self.settings.is_iceberg();
        let log_folder = format!(
            "{}_delta_log/",
            if is_iceberg { target.clone() } else { self.settings.log_root() }
        );
        let (in_target, in_log) = futures::try_join!(first_in(target), first_in(&log_folder))?;
        let snapshot =
            if is_iceberg || in_log.is_some() { self.table.latest().await? } else { None };

        if let Some(owner) = snapshot.as_deref().and_then(Snapshot::job) {
            return Ok(Some(Error::blocked(format!(
                "the target {target} was written by Lakemark job {owner:?}, \
                 but this ledger has no record of it under the name {:?}. \
                 Use the job name and `state` that it was written with, restore the ledger, \
                 or choose an empty target",
                self.settings.name
            ))));
        }
        if is_iceberg && snapshot.is_some() {
            return Ok(Some(Error::blocked(format!(
                "{} is a table that this job did not make. Choose another name, or drop it",
                self.settings.log_root().trim_end_matches('/')
            ))));
        }
        let foreign = if adopting { in_log } else { in_log.or(in_target) };
        Ok(foreign.map(|file| {
            Error::blocked(format!(
                "the target {target} already holds files that this job did not write, \
                 such as {file}. \
                 Choose an empty target, or take over a Parquet folder with `lakemark adopt`"
            ))
        }))
    }

    /// The table, once it is known to be the one that `head` describes. `head` must have been read
    /// first.
    pub(crate) async fn checked_table(&self, head: &Head) -> Result<Option<Arc<Snapshot>>> {
        let snapshot = self.table.latest().await?;
        let txn = snapshot.as_ref().map_or(0, |snapshot| snapshot.txn(&head.app_id()));
        // An unfinished plan may or may not have reached the table.
        let least = head.txn - u64::from(head.plan.as_ref().is_some_and(|plan| plan.writes_table));
        let fault = match &snapshot {
            Some(snapshot) if snapshot.id() != head.table_id => {
                "is another table than the one its ledger describes"
            }
            None if least > 0 => "is gone",
            _ if txn < least => {
                "lacks commits that its ledger records, so it was restored or replaced"
            }
            _ if txn > head.txn && txn > self.ledger.head().await?.value.txn => {
                "has commits that its ledger lacks, so the ledger was restored"
            }
            Some(table) => return table.check_writable().map(|()| snapshot),
            None => return Ok(None),
        };
        self.table.forget();
        Err(Error::blocked(format!(
            "the table of job {:?} at {} {fault}. \
             Restore the table and the ledger to the same moment, \
             or start again with an empty target, under a new job name or with another --state",
            self.settings.name,
            self.settings.log_root(),
        )))
    }

    /// The home of each partition, if the table began with another writer's files.
    pub(crate) async fn adopted_homes(&self) -> Result<BTreeMap<Partition, Home>> {
        let is_adopted = self.ledger.head().await?.value.is_adopting;
        let table = if is_adopted { self.table.latest().await? } else { None };
        let Some(table) = table else { return Ok(BTreeMap::new()) };
        let partitions = partition::group(&table, table.files())?.into_iter();
        let with_home = partitions.map(|(partition, files)| {
            let home = Home::of(&table, &partition, &files);
            (partition, home)
        });
        Ok(with_home.collect())
    }

    /// A checkpoint may leave out the removals from before this time. If another engine removed a
    /// file, the log is the only proof that it is dead, so a removal stays until clean-up has seen
    /// it.
    pub(crate) async fn removal_expiry(&self, table: &Snapshot) -> Result<Time> {
        let expiry =
            self.runtime.now() - self.settings.compaction.retention.max(MIN_TOMBSTONE_RETENTION);
        if self.settings.is_plain_parquet() || !table.has_removals_before(expiry) {
            return Ok(expiry);
        }
        Ok(expiry.min(self.ledger.upkeep().await?.cleaned_until))
    }
}
