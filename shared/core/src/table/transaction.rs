//! What a commit asks of a table, and what one did to its rows, in terms that suit any format.

use lakemark_formats::Schema;

use crate::model::{DataFile, Runtime, Time};

/// One commit of a job.
pub(crate) struct Transaction<'a> {
    pub(crate) job: &'a str,
    pub(crate) table_id: &'a str,
    pub(crate) partition_by: &'a [String],
    /// `Some` if it replaces the table's partitions with those. It has the column and the unit of each
    /// that Iceberg is to hide.
    pub(crate) repartition: Option<&'a [(String, String)]>,
    /// The id of the erasure that it is. Its own metadata must have no value of what it removes.
    pub(crate) erasure: Option<&'a str>,
    /// The counter of the job's commits, and the number of this one.
    pub(crate) app_id: String,
    pub(crate) txn: u64,
    /// A further counter to set to `txn`, from which later finishers learn what this one decided.
    pub(crate) outcome_id: Option<String>,
    /// A further counter and its value, which tell whose commit it is.
    pub(crate) plan_mark: (String, u64),
    /// It adds files without depending on what the table holds.
    pub(crate) is_blind_append: bool,
    pub(crate) now: Time,
    /// For a format that needs new names for what each attempt writes.
    pub(crate) runtime: &'a Runtime,
    /// The schema to give the table, which must follow the table's own, with the mark of the
    /// ledger's item that it comes from. With `None` the schema stays.
    pub(crate) schema: Option<(Schema, u64)>,
    pub(crate) edits: &'a [Edit<'a>],
}

/// The data files that one batch adds and removes.
pub(crate) struct Edit<'a> {
    pub(crate) operation: Operation,
    pub(crate) run: &'a str,
    pub(crate) adds: &'a [DataFile],
    pub(crate) removes: &'a [DataFile],
}

/// Why a batch changes the table, as its history shows it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Write,
    Delete,
    Convert,
    /// The table has the same rows afterwards.
    Optimize,
    ChangeColumn,
}

/// What one version did to the table's rows. A compaction does nothing to them.
pub(crate) struct RowChange {
    pub(crate) version: u64,
    pub(crate) added: Vec<DataFile>,
    /// Another engine may have left out their sizes and partitions.
    pub(crate) removed: Vec<DataFile>,
    pub(crate) changes_schema: bool,
    /// A column has another name now than it had before this version.
    pub(crate) renames_columns: bool,
    /// A row that was in a removed file, and is in an added one, has the values that it had.
    pub(crate) keeps_values: bool,
    /// See [`Transaction::erasure`].
    pub(crate) erasure: Option<String>,
}
