//! A transaction as the actions of a Delta commit.

use std::collections::BTreeSet;

use lakemark_formats::Schema;
use serde_json::{Value, json};

use super::{
    action::{Action, Metadata, Protocol, Remove, Txn},
    entry::ENGINE,
    schema,
};
use crate::{
    Error, Result,
    model::DataFile,
    table::{
        Edit, Operation, Snapshot, Transaction, partition,
        snapshot::{JOB_PROPERTY, schema_mark_id},
    },
};

/// The actions that carry out `transaction` on `table`.
pub(super) fn actions(transaction: &Transaction, table: Option<&Snapshot>) -> Result<Vec<Action>> {
    let mut change = Change::new(transaction, table);
    if let Some((schema, mark)) = &transaction.schema {
        change.set_schema(schema, *mark)?;
    }
    transaction.edits.iter().for_each(|edit| change.include(edit));
    Ok(change.into_actions())
}

const CHANGE_COLUMN: &str = "CHANGE COLUMN";
/// The member of a `commitInfo` for [`Transaction::erasure`].
pub(super) const ERASURE: &str = "lakemarkErasure";

/// See [`RowChange::keeps_values`](crate::table::RowChange::keeps_values). `info` is a `commitInfo`.
pub(super) fn keeps_values(info: &Value) -> bool {
    let is_ours = info["engineInfo"].as_str().is_some_and(|engine| engine.starts_with(ENGINE));
    is_ours && info["operation"] != CHANGE_COLUMN
}

/// The actions of one table commit, gathered batch by batch.
struct Change<'a> {
    transaction: &'a Transaction<'a>,
    table: Option<&'a Snapshot>,
    now: i64,
    actions: Vec<Action>,
    operation: &'static str,
    runs: BTreeSet<String>,
}

impl<'a> Change<'a> {
    fn new(transaction: &'a Transaction<'a>, table: Option<&'a Snapshot>) -> Self {
        Self {
            transaction,
            table,
            now: transaction.now.timestamp_millis(),
            actions: Vec::new(),
            operation: "WRITE",
            runs: BTreeSet::new(),
        }
    }

    /// Creates the table, or changes its metadata if it does not have these columns. `schema` must
    /// follow the table's, and `mark` is that of the ledger's item.
    fn set_schema(&mut self, schema: &Schema, mark: u64) -> Result<()> {
        let id = schema_mark_id(self.transaction.table_id);
        if self.table.is_none_or(|table| table.txn(&id) != mark) {
            self.actions.push(self.txn(id, mark));
        }

        let current = match self.table {
            Some(table) => {
                serde_json::from_str(&table.delta.metadata.schema_string).map_err(Error::bug)?
            }
            None => Value::Null,
        };
        let wanted = schema::merged(&schema.stored(), &current);
        let repartitions = self.transaction.repartition.is_some();
        if wanted == current && !repartitions {
            return Ok(());
        }

        let metadata = match self.table {
            Some(table) => table.delta.metadata.clone(),
            None => {
                // Athena's DDL accepts nothing above reader version 1.
                let protocol = Protocol {
                    min_reader_version: 1,
                    min_writer_version: 2,
                    ..Protocol::default()
                };
                self.actions.push(Action { protocol: Some(protocol), ..Action::default() });
                self.first_metadata(schema)?
            }
        };
        let mut metadata = Metadata { schema_string: wanted.to_string(), ..metadata };
        if repartitions {
            metadata.partition_columns = partition::columns(schema, self.transaction.partition_by)?;
        }
        self.actions.push(Action { meta_data: Some(metadata), ..Action::default() });
        Ok(())
    }

    fn txn(&self, app_id: String, version: u64) -> Action {
        let txn = Txn { app_id, version: version.cast_signed(), last_updated: Some(self.now) };
        Action { txn: Some(txn), ..Action::default() }
    }

    /// The metadata of a new table, but for its schema.
    fn first_metadata(&self, schema: &Schema) -> Result<Metadata> {
        Ok(Metadata {
            id: self.transaction.table_id.to_owned(),
            format: json!({"provider": "parquet", "options": {}}),
            partition_columns: partition::columns(schema, self.transaction.partition_by)?,
            configuration: [(JOB_PROPERTY.to_owned(), Some(self.transaction.job.to_owned()))]
                .into(),
            created_time: Some(self.now),
            ..Metadata::default()
        })
    }

    /// Adds and removes the data files of one batch.
    fn include(&mut self, &Edit { operation, run, adds, removes }: &Edit) {
        let data_change = operation != Operation::Optimize;
        self.runs.insert(run.to_owned());
        self.operation = match operation {
            Operation::Write => "WRITE",
            Operation::Delete => "DELETE",
            Operation::Convert => "CONVERT",
            Operation::Optimize => "OPTIMIZE",
            Operation::ChangeColumn => CHANGE_COLUMN,
        };

        for file in removes {
            let remove = Remove {
                path: file.path.clone(),
                deletion_timestamp: Some(self.now),
                data_change,
                extended_file_metadata: Some(true),
                partition_values: Some(file.partition_values.clone()),
                size: Some(file.size),
            };
            self.actions.push(Action { remove: Some(remove), ..Action::default() });
        }
        for file in adds {
            let add = DataFile { data_change, ..file.clone() };
            self.actions.push(Action { add: Some(add), ..Action::default() });
        }
    }

    fn into_actions(self) -> Vec<Action> {
        let mut info = json!({ "timestamp": self.now,
            "operation": self.operation,
            "operationParameters": {},
            "isBlindAppend": self.transaction.is_blind_append,
            "engineInfo": format!("{ENGINE}{}", env!("CARGO_PKG_VERSION")),
            "userMetadata": json!({"job": self.transaction.job, "runs": self.runs}).to_string(),
        });
        if let Some(id) = self.transaction.erasure {
            info[ERASURE] = id.into();
        }
        let ids = [self.transaction.app_id.clone()]
            .into_iter()
            .chain(self.transaction.outcome_id.clone());
        let counters = ids.map(|id| (id, self.transaction.txn));

        let counters = [self.transaction.plan_mark.clone()].into_iter().chain(counters);
        let txns: Vec<_> = counters.map(|(id, version)| self.txn(id, version)).collect();
        let info = Action { commit_info: Some(info), ..Action::default() };
        [info].into_iter().chain(self.actions).chain(txns).collect()
    }
}
