//! Changing rows that are in the table. Every way is one: rewrite the data files concerned in an
//! open batch, and seal a swap of named files.

mod bereft;
mod clustering;
mod files;
mod loss;
mod origins;
mod rewriter;
mod row_set;
mod runs;
mod splice;
#[cfg(test)]
mod tests;
mod upsert;
mod whole;

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
pub(crate) use bereft::BereftKeys;
pub(crate) use clustering::{KeyRange, file_bytes};
pub(crate) use loss::Loss;
pub(crate) use origins::{Found, Origins};
pub(crate) use rewriter::Rewriter;
pub(crate) use upsert::{AtDeadline, Merge, fill_unchanged};
pub(crate) use whole::{
    Alter, Counts, Erase, Recipe, Repartition, Rewritten, TableRewrite, Turn, Widen,
};

use crate::{
    Error, ErrorKind, Result,
    commit::{Committer, OpenBatch},
    ledger::{Head, Manifest},
    model::DataFile,
    table::partition,
};

/// Finds out where a table's rows came from. It only reads.
#[derive(Clone, Copy)]
pub(crate) struct Lineage<'a> {
    committer: &'a Committer,
}

impl<'a> Lineage<'a> {
    pub(crate) fn of(committer: &'a Committer) -> Self {
        Self { committer }
    }

    /// A data file that is gone is no fault if the table has changed since `head`.
    pub(crate) async fn unless_moved_on<T>(&self, head: &Head, result: Result<T>) -> Result<T> {
        match result {
            Err(error) if error.is(ErrorKind::Missing) => {
                let now = self.committer.ledger.head().await?.value;
                if now.sequence > head.sequence || head.plan.is_some() {
                    return Err(Error::conflict("the table changed meanwhile"));
                }
                let table = self.committer.checked_table(head).await?.unwrap_or_default();
                Err(self.find_loss(&table).await?.refusal(&self.committer.settings.name, &error))
            }
            other => other,
        }
    }
}

/// Takes out the earlier rows of the files that `manifest` replaces.
pub(crate) async fn replace(batch: &OpenBatch<'_>, manifest: &mut Manifest) -> Result<()> {
    let keys = manifest.replaced_keys();
    if keys.is_empty() {
        return Ok(());
    }

    let head = batch.hold_head().await?;
    let origins = Origins::Files(keys);
    let Some(rewriter) = Rewriter::new(batch, &head).await? else { return Ok(()) };
    let work = async {
        let found = Lineage::of(batch.committer).find_rows(&rewriter.table, &origins).await?;
        rewriter.take_out(found, &origins, manifest).await
    };
    Lineage::of(batch.committer).unless_moved_on(&head, work.await).await
}

/// The rows that an overwrite takes out.
pub(crate) enum Replaced {
    All,
    /// Those of the partitions that it adds to.
    Touched,
    /// Those with one of `values` in the partition column `column`, which is of type `ty`.
    Values {
        column: String,
        ty: DataType,
        values: BTreeSet<Option<String>>,
    },
}

pub(crate) async fn overwrite(
    batch: &OpenBatch<'_>,
    replaced: &Replaced,
    manifest: &mut Manifest,
) -> Result<()> {
    let head = batch.hold_head().await?;
    // Only a quarantine needs to be told, and other jobs' manifests stay as they were released.
    let has_rules = !batch.committer.settings.shaping.rules.is_empty();
    manifest.replaces_all |= has_rules && matches!(replaced, Replaced::All);
    let Some(Rewriter { table, reader, .. }) = Rewriter::new(batch, &head).await? else {
        return Ok(());
    };
    table.check_removable()?;

    manifest.removes = match replaced {
        Replaced::All => table.files().cloned().collect(),
        Replaced::Touched => {
            let touched = partition::group(&table, &manifest.adds)?;
            let mut partitions = partition::group(&table, table.files())?;
            partitions.retain(|partition, _| touched.contains_key(partition));
            partitions.into_values().flatten().cloned().collect()
        }
        Replaced::Values { column, ty, values } => {
            let is_meant = |file: &&DataFile| {
                partition::value_of(file, column, ty).is_some_and(|value| values.contains(&value))
            };
            if !manifest.adds.iter().all(|file| is_meant(&file)) {
                return Err(Error::blocked(format!(
                    "a value of {column:?} is too long to name a folder of this table, so its \
                     partition cannot be replaced by itself. Use `lakemark run {} --bookmark disable`",
                    batch.committer.settings.name
                )));
            }
            table.files().filter(is_meant).cloned().collect()
        }
    };

    let count = async {
        let error = match reader.lineage(&manifest.removes).await {
            Err(error) => error,
            counts => return counts,
        };
        let loss = Lineage::of(batch.committer).loss_behind(&table, &error).await?;
        let (lost, readable) = loss.divide(manifest.removes.clone());
        // The rows are known only for all the lost files together.
        if lost.len() < loss.files.len() {
            return Err(error);
        }
        Ok([reader.lineage(&readable).await?, vec![loss.rows]].concat())
    };
    for counts in Lineage::of(batch.committer).unless_moved_on(&head, count.await).await? {
        manifest.count_removed(counts);
    }
    Ok(())
}
