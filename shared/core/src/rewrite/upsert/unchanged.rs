//! Completing the updates whose long values a database's log has left out.
//!
//! The changes are sorted together with the stored rows of their keys. Each missing value is then
//! that of the version before.

use std::collections::BTreeMap;

use arrow::{
    array::{ArrayRef, BooleanArray, RecordBatch, new_null_array},
    buffer::BooleanBuffer,
    compute::{filter_record_batch, interleave},
};
use futures::TryStreamExt;

use super::{
    changes::{Changes, sequences},
    columns::Columns,
    keys::ChangedKeys,
};
use crate::{
    Result,
    commit::OpenBatch,
    ledger::Manifest,
    model::{DataFile, RowCounts, rows::UNCHANGED},
    rewrite::{KeyRange, Lineage},
    table::TableReader,
    write::{Sorted, SortedRows, Sorter, Writer, comparable},
};

/// Where a value is: in which of three arrays, and at what index.
type Place = (usize, usize);
const NOWHERE: Place = (0, 0);
const CARRIED: Place = (1, 0);
const IN_ROWS: usize = 2;

/// A column of which some values are missing.
struct Gap {
    /// What a change's `_sequence` calls it.
    number: String,
    index: usize,
    /// The latest value of the key with which the last rows ended, or null.
    carried: ArrayRef,
}

/// Replaces the changes that `manifest` adds with each key's latest, complete. `names` has the
/// table's columns by the numbers that the changes give them.
///
/// `false` if the table lacks a value too. A long value is never null, so that is how it shows.
pub(crate) async fn fill_unchanged(
    batch: &OpenBatch<'_>,
    key: &[String],
    names: &BTreeMap<usize, String>,
    manifest: &mut Manifest,
) -> Result<bool> {
    let committer = batch.committer;
    let head = batch.hold_head().await?;
    let (stored, table) = committer.followed_table(&head).await?;
    let columns = Columns::new(committer, &stored.schema, key)?;
    let schema = columns.table.schema.clone();
    let files = table.iter().flat_map(|table| table.files()).cloned().collect();
    let versions = sort_versions(batch, &columns, &manifest.adds, files).await;
    let versions = Lineage::of(committer).unless_moved_on(&head, versions).await?;

    let gap = |(number, name): (&usize, &String)| {
        let (index, field) = schema.column_with_name(&stored.schema.column(name)?.name)?;
        Some(Gap {
            number: number.to_string(),
            index,
            carried: new_null_array(field.data_type(), 1),
        })
    };
    let mut gaps: Vec<_> = names.iter().filter_map(gap).collect();
    let (mut is_complete, mut outranked) = (true, RowCounts::new());
    let fill = async |writer: &mut Writer<'_>| {
        let mut versions = versions.scan(None);
        while is_complete && let Some(sorted) = versions.try_next().await? {
            batch.check()?;
            let is_change = TableReader::origins(&sorted.rows)?.map(|(id, _)| id == &*batch.id);
            let is_change: BooleanBuffer = is_change.collect();
            let pick = |picks: BooleanBuffer| filter_record_batch(&sorted.rows, &picks.into());
            let earlier = pick(&is_change & &!&sorted.is_last_of_key)?;
            TableReader::count_lineage(&earlier, &mut outranked)?;

            let mut latest = pick(&is_change & &sorted.is_last_of_key)?.columns().to_vec();
            for gap in &mut gaps {
                match gap.values(&sorted, &is_change)? {
                    Some(values) => latest[gap.index] = values,
                    None => is_complete = false,
                }
            }
            writer.write(RecordBatch::try_new(schema.clone(), latest)?).await?;
        }
        Ok(())
    };
    let root = committer.settings.upsert_input_root();
    manifest.adds = Writer::new(batch, root, schema.clone(), Vec::new()).collect(fill).await?;
    manifest.count_removed(outranked);
    Ok(is_complete)
}

/// The rows of `changes`, and those of the `stored` files that may have one of their keys.
async fn sort_versions(
    batch: &OpenBatch<'_>,
    columns: &Columns,
    changes: &[DataFile],
    mut stored: Vec<DataFile>,
) -> Result<Sorted> {
    let (changes, _) = Changes::sort(batch, columns, changes, |_| false).await?;
    let keys = ChangedKeys::of(&changes, columns).await?;
    let mut sorter = Sorter::new(&batch.committer.io, columns.order.clone());
    let mut sorted = changes.rows();
    while let Some(SortedRows { mut rows, .. }) = sorted.try_next().await? {
        rows.remove_column(rows.num_columns() - 1);
        sorter.push(rows).await?;
    }

    stored.retain(|file| keys.may_be_in(KeyRange::of_file(columns.key_fields(), file)));
    let mut stored = columns.table.rows(stored);
    while let Some((_, rows)) = stored.try_next().await? {
        batch.check()?;
        let own = comparable(&rows, &columns.order.key)?;
        let passes: BooleanArray = own.iter().map(|key| keys.may_contain(key.data())).collect();
        sorter.push(filter_record_batch(&rows, &passes)?).await?;
    }
    sorter.finish().await
}

impl Gap {
    /// Its value for each change among `sorted` that is its key's last. `None` if one is unknown.
    fn values(
        &mut self,
        sorted: &SortedRows,
        is_change: &BooleanBuffer,
    ) -> Result<Option<ArrayRef>> {
        let own = sorted.rows.column(self.index);
        let (mut place, mut places, mut filled) = (CARRIED, Vec::new(), Vec::new());
        for (row, rank) in sequences(&sorted.rows)?.iter().enumerate() {
            let missing = rank.and_then(|rank| rank.split_once(UNCHANGED));
            let is_missing = is_change.value(row)
                && missing
                    .is_some_and(|(_, numbers)| numbers.split(',').any(|it| it == self.number));
            if !is_missing {
                place = (IN_ROWS, row);
            }
            if sorted.is_last_of_key.value(row) {
                filled.extend(is_missing.then_some(places.len()));
                places.extend(is_change.value(row).then_some(place));
                place = NOWHERE;
            }
        }

        let null = new_null_array(own.data_type(), 1);
        let arrays = [&*null, &*self.carried, &**own];
        let values = interleave(&arrays, &places)?;
        self.carried = interleave(&arrays, &[place])?;
        Ok(filled.iter().all(|&index| values.is_valid(index)).then_some(values))
    }
}
