//! Claiming a target for a job, and checking that its table is still the ledger's.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::Committer;
use crate::{
    Error, Result,
    ledger::{Head, Stored},
    model::{Time, error::shell_word},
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

        let mut head =
            Head { is_adopting: adopting, ..Head::new(self.new_table_id(), &self.settings) };
        // Rows that were erased from an earlier table in this place stay out of the new one.
        head.keep_erasures(self.last_erasures_file().await?);
        self.ledger
            .update(self.ledger.head_key(), None, |found| found.is_none().then(|| head.clone()))
            .await?
            .ok_or_else(|| self.ledger.never_ran())
    }

    /// A random UUID of version 4.
    pub(crate) fn new_table_id(&self) -> String {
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
            let name = &self.settings.name;
            let renamed = match *owner == self.settings.ledger_name {
                true => String::new(),
                false => format!("If the job was renamed, set `renamed_from = {owner:?}`. "),
            };
            return Ok(Some(Error::blocked(format!(
                "the target {target} was written by Lakemark job {owner:?}, but this ledger has \
                 no record of it under the name {name:?}. {renamed}Use the `state` that it was \
                 written with, rebuild the ledger from the table with `lakemark recover {}`, or \
                 choose an empty target",
                shell_word(name)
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
        let Some(fault) = self.disagreement(head, snapshot.as_deref()).await? else {
            return snapshot.as_deref().map_or(Ok(()), Snapshot::check_writable).map(|()| snapshot);
        };
        self.table.forget();
        let remedy = match snapshot {
            Some(_) => format!(
                "Rebuild the ledger from the table with `lakemark recover {}`, restore both to \
                 the same moment",
                shell_word(&self.settings.name)
            ),
            None => "Restore the table and the ledger to the same moment".to_owned(),
        };
        Err(Error::blocked(format!(
            "the table of job {:?} at {} {fault}. {remedy}, or start again with an empty target, \
             under a new job name or with another --state",
            self.settings.name,
            self.settings.log_root()
        )))
    }

    /// How `table`, which was read after `head`, is not the one that `head` describes.
    pub(crate) async fn disagreement(
        &self,
        head: &Head,
        table: Option<&Snapshot>,
    ) -> Result<Option<&'static str>> {
        let txn = table.map_or(0, |table| table.txn(&head.app_id()));
        let is_rival =
            txn == head.txn && table.is_some_and(|table| head.is_rival(table.txn(&head.plan_id())));
        // An unfinished plan may or may not have reached the table.
        let least = head.txn - u64::from(head.plan.as_ref().is_some_and(|plan| plan.writes_table));
        Ok(Some(match table {
            Some(table) if table.id() != head.table_id => {
                "is another table than the one its ledger describes"
            }
            None if least > 0 => "is gone",
            _ if txn < least => {
                "lacks commits that its ledger records, so it was restored or replaced"
            }
            _ if is_rival || (txn > head.txn && txn > self.ledger.head().await?.value.txn) => {
                "has commits that its ledger lacks, so the ledger was restored"
            }
            _ => return Ok(None),
        }))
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
