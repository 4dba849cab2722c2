//! Dividing rows among partitions.

use std::collections::BTreeMap;

use arrow::{
    array::{ArrayRef, RecordBatch, RecordBatchOptions, new_null_array},
    compute::{interleave_record_batch, partition as runs_of_equals},
    datatypes::{DataType, FieldRef, SchemaRef},
};
use lakemark_formats::conform;

use crate::{Result, table::partition::Partition};

/// Buffered rows, with the batch and row of each by partition.
pub(super) struct Divided {
    batches: Vec<RecordBatch>,
    /// The same with every column, so that rows can be picked from any. Empty if each batch is of
    /// one partition.
    aligned: Vec<RecordBatch>,
    pub(super) rows: BTreeMap<Partition, Vec<(usize, usize)>>,
}

impl Divided {
    pub(super) fn new(
        batches: Vec<RecordBatch>,
        schema: &SchemaRef,
        partition_by: &[String],
        value: fn(&ArrayRef, usize) -> Option<String>,
    ) -> Result<Self> {
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        let mut is_mixed = false;
        for (index, batch) in batches.iter().enumerate() {
            let absent = || new_null_array(&DataType::Utf8, batch.num_rows());
            let columns: Vec<ArrayRef> = partition_by
                .iter()
                .map(|name| batch.column_by_name(name).cloned().unwrap_or_else(absent))
                .collect();
            let runs = runs_of_equals(&columns)?.ranges();
            is_mixed |= runs.len() > 1;
            for run in runs {
                let partition = columns.iter().map(|column| value(column, run.start)).collect();
                rows.entry(partition).or_default().extend(run.map(|row| (index, row)));
            }
        }

        if !is_mixed {
            return Ok(Self { batches, aligned: Vec::new(), rows });
        }
        let aligned =
            batches.into_iter().map(|batch| aligned(&batch, schema)).collect::<Result<_>>()?;
        Ok(Self { batches: Vec::new(), aligned, rows })
    }

    /// The values of one partition's `rows`.
    pub(super) fn take(&self, rows: &[(usize, usize)]) -> Result<Vec<RecordBatch>> {
        if self.aligned.is_empty() {
            return Ok(rows
                .chunk_by(|a, b| a.0 == b.0)
                .map(|run| self.batches[run[0].0].clone())
                .collect());
        }
        Ok(vec![interleave_record_batch(&self.aligned.iter().collect::<Vec<_>>(), rows)?])
    }
}

/// `batch` with exactly the columns of `schema`.
fn aligned(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let column = |field: &FieldRef| match batch.column_by_name(field.name()) {
        Some(column) => conform(column, field.data_type()),
        None => Ok(new_null_array(field.data_type(), batch.num_rows())),
    };
    let columns = schema.fields().iter().map(column).collect::<Result<_, _>>()?;
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        columns,
        &RecordBatchOptions::new().with_row_count(Some(batch.num_rows())),
    )?)
}
