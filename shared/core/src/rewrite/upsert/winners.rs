//! Writing each key's latest change, unless a stored version outranks it: a delete as a tombstone,
//! and any other as a row.

use std::mem;

use arrow::{
    array::{RecordBatch, UInt64Array},
    buffer::BooleanBuffer,
    compute::{filter_record_batch, take_record_batch},
    row::Rows,
};
use futures::{TryStreamExt, stream::BoxStream};

use super::{
    Columns, Round,
    changes::{Changes, deletes},
};
use crate::{
    Result,
    commit::OpenBatch,
    model::{Reached, RowCounts, first_not},
    rewrite::{KeyRange, files::Inserts},
    table::TableReader,
    write::{SortedRows, Writer, comparable},
};

pub(super) struct Winners<'a, 'r> {
    batch: &'a OpenBatch<'a>,
    columns: &'a Columns,
    round: &'r mut Round,
    rest: BoxStream<'static, Result<SortedRows>>,
    /// The number of changes that `rest` has given.
    read: u64,
    waiting: Option<Waiting>,
    /// For the rows that join no stored row group.
    pub(super) rows: Writer<'a>,
    pub(super) tombstones: Writer<'a>,
    /// The changes that never reach the table.
    pub(super) dropped: RowCounts,
}

/// New rows, of which those from `next` on are yet to be placed.
struct Waiting {
    rows: RecordBatch,
    keys: Rows,
    next: usize,
}

impl Waiting {
    /// The next rows for as long as their keys pass `test`.
    fn take_while(&mut self, test: impl Fn(&[u8]) -> bool) -> Result<RecordBatch> {
        let length = self.rows.num_rows();
        let end = first_not(self.next, length, |row| test(self.keys.row(row).data()));
        let taken = mem::replace(&mut self.next, end)..end;
        if taken.len() == length {
            return Ok(self.rows.clone());
        }
        // A slice would count as large as the whole batch.
        let indices = UInt64Array::from_iter_values(taken.map(|row| row as u64));
        Ok(take_record_batch(&self.rows, &indices)?)
    }

    fn is_empty(&self) -> bool {
        self.next == self.rows.num_rows()
    }
}

impl<'a, 'r> Winners<'a, 'r> {
    pub(super) fn new(
        batch: &'a OpenBatch<'a>,
        columns: &'a Columns,
        changes: &Changes,
        round: &'r mut Round,
        [rows, tombstones]: [Writer<'a>; 2],
    ) -> Self {
        let (rest, dropped) = (changes.rows(), RowCounts::new());
        Self { batch, columns, round, rest, read: 0, waiting: None, rows, tombstones, dropped }
    }

    /// The rows that are next to be placed, or `None` at the end.
    async fn waiting(&mut self) -> Result<Option<&mut Waiting>> {
        while self.waiting.as_ref().is_none_or(Waiting::is_empty) {
            self.batch.check()?;
            let Some(sorted) = self.rest.try_next().await? else { return Ok(None) };
            let rows = self.sort_out(sorted).await?;
            let keys = comparable(&rows, &self.columns.order.key)?;
            self.waiting = Some(Waiting { rows, keys, next: 0 });
        }
        Ok(self.waiting.as_mut())
    }

    /// Writes the tombstones among some changes, and returns those that are to become rows.
    async fn sort_out(&mut self, sorted: SortedRows) -> Result<RecordBatch> {
        let SortedRows { mut rows, is_last_of_key } = sorted;
        let numbers = self.read..self.read + rows.num_rows() as u64;
        let is_due = BooleanBuffer::collect_bool(rows.num_rows(), |row| {
            numbers.start + row as u64 >= self.round.written
        });
        self.read = numbers.end;
        self.round.written = self.round.written.max(numbers.end);

        let wins = &(&is_due & &is_last_of_key) & &self.round.outranked.lacks(numbers);
        let (is_tombstone, is_row) = (&wins & deletes(&rows), &wins & &!deletes(&rows));
        rows.remove_column(rows.num_columns() - 1);
        let pick =
            |rows: &RecordBatch, picks: BooleanBuffer| filter_record_batch(rows, &picks.into());

        TableReader::count_lineage(&pick(&rows, &is_due & &!&is_row)?, &mut self.dropped)?;
        if !self.columns.is_of_log {
            self.tombstones
                .write(pick(&rows.project(&self.columns.of_tombstones)?, is_tombstone)?)
                .await?;
        }
        Ok(pick(&rows, is_row)?)
    }

    /// Writes the rows that have been read and not placed, so that the round can be saved.
    pub(super) async fn write_waiting(&mut self) -> Result<()> {
        match &mut self.waiting {
            Some(waiting) => self.rows.write(waiting.take_while(|_| true)?).await,
            None => Ok(()),
        }
    }

    /// Writes some of the rows that are left, and further ones until `must_stop`.
    pub(super) async fn write_rest(&mut self, must_stop: impl Fn() -> bool) -> Result<Reached> {
        while self.waiting().await?.is_some() {
            self.write_waiting().await?;
            if must_stop() {
                return Ok(Reached::Deadline);
            }
        }
        Ok(Reached::End)
    }
}

impl Inserts for Winners<'_, '_> {
    /// Rows before the file would stretch it over its neighbours' keys, so they go to files of their
    /// own. So do the first ones, if the group gets too many.
    async fn take(
        &mut self,
        file: &KeyRange,
        group: &KeyRange,
        max_bytes: usize,
    ) -> Result<Vec<RecordBatch>> {
        let (mut taken, mut bytes) = (Vec::new(), 0);
        while let Some(waiting) = self.waiting().await? {
            let before = waiting.take_while(|key| key < &file.least[..])?;
            let within = waiting.take_while(|key| key <= &group.greatest[..])?;
            let is_past_group = !waiting.is_empty();
            self.rows.write(before).await?;
            if within.num_rows() > 0 {
                if bytes >= max_bytes {
                    for rows in taken.drain(..) {
                        self.rows.write(rows).await?;
                    }
                    bytes = 0;
                }
                bytes += within.get_array_memory_size();
                taken.push(within);
            }
            if is_past_group {
                break;
            }
        }
        Ok(taken)
    }
}
