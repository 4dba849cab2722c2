//! A table at one version.

use std::{collections::BTreeMap, sync::Arc};

use lakemark_formats::{Field, Schema, Widening};

use super::{delta, iceberg};
use crate::{
    Error, Result,
    model::{DataFile, Time},
};

/// The table property that names the job which made the table.
pub(super) const JOB_PROPERTY: &str = "lakemark.job";

pub(super) fn schema_mark_id(table_id: &str) -> String {
    format!("lakemark/{table_id}/schema")
}

/// What a table has recorded of a file that it no longer lists. Other engines may leave out either.
pub(crate) struct Removal {
    pub(crate) at: Option<Time>,
    pub(crate) size: Option<u64>,
}

/// What each format keeps in a way of its own. [`Snapshot`] has a method for each of these.
pub(super) trait Description {
    fn id(&self) -> &str;
    fn job(&self) -> Option<&str>;
    fn txn(&self, app_id: &str) -> u64;
    fn partition_columns(&self) -> &[String];
    fn columns(&self, table: &Snapshot) -> Result<Vec<Field>>;
    fn removals(&self, root: &str) -> BTreeMap<String, Removal>;
    fn check_readable(&self, table: &Snapshot) -> Result<()>;
    fn check_writable(&self, table: &Snapshot) -> Result<()>;
}

/// The default is a table without columns or files.
#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    /// For messages.
    pub(super) root: String,
    pub(crate) version: u64,
    /// By name, each with a version no earlier than the one that added it.
    pub(super) files: BTreeMap<String, (DataFile, u64)>,
    /// Empty for an Iceberg table.
    pub(super) delta: delta::Header,
    pub(super) iceberg: Option<Arc<iceberg::Header>>,
}

impl Snapshot {
    fn description(&self) -> &dyn Description {
        match &self.iceberg {
            Some(iceberg) => iceberg.as_ref(),
            None => &self.delta,
        }
    }

    /// It stays the same until the table is made anew.
    pub(crate) fn id(&self) -> &str {
        self.description().id()
    }

    /// The Lakemark job that made the table.
    pub(crate) fn job(&self) -> Option<&str> {
        self.description().job()
    }

    /// The last version that `app_id` committed, or 0.
    pub(crate) fn txn(&self, app_id: &str) -> u64 {
        self.description().txn(app_id)
    }

    pub(crate) fn partition_columns(&self) -> &[String] {
        self.description().partition_columns()
    }

    pub(crate) fn columns(&self) -> Result<Vec<Field>> {
        self.description().columns(self)
    }

    /// The removals that the table still knows of, by the locations of their files under `root`.
    pub(crate) fn removals(&self, root: &str) -> BTreeMap<String, Removal> {
        self.description().removals(root)
    }

    pub(crate) fn check_readable(&self) -> Result<()> {
        self.description().check_readable(self)
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        self.description().check_writable(self)
    }

    /// The partition columns that other engines know only as parts of a date.
    pub(crate) fn hidden_columns(&self) -> Vec<Field> {
        self.iceberg.iter().flat_map(|iceberg| iceberg.hidden_columns()).collect()
    }

    /// A tag or a branch, whose files must stay whatever the table has done since.
    pub(crate) fn other_ref(&self) -> Option<&str> {
        self.iceberg.as_ref()?.other_ref()
    }

    /// The table's entry for `file`, unless it has been removed or has lost rows since.
    pub(super) fn live(&self, file: &DataFile) -> Option<&DataFile> {
        let (live, _) = self.files.get(file.name().as_ref())?;
        Some(live).filter(|live| live.deletes == file.deletes)
    }

    pub(crate) fn is_live(&self, file: &DataFile) -> bool {
        self.live(file).is_some()
    }

    /// The `txn` that says which state of the ledger's schema the table was last given.
    pub(crate) fn schema_mark_id(&self) -> String {
        schema_mark_id(self.id())
    }

    /// The live files, by name.
    pub(crate) fn files(&self) -> impl Iterator<Item = &DataFile> {
        self.files.values().map(|(add, _)| add)
    }

    /// The live files that were added after `version`, and perhaps more.
    pub(crate) fn files_since(&self, version: Option<u64>) -> impl Iterator<Item = &DataFile> {
        self.files.values().filter(move |(_, added)| Some(*added) > version).map(|(add, _)| add)
    }

    /// Not if they are only of columns that it has yet to gain.
    pub(crate) fn is_changed_by(&self, widenings: &[Widening]) -> Result<bool> {
        let schema = Schema { columns: self.columns()? };
        Ok(schema.widened(widenings) != schema)
    }

    /// The columns besides Lakemark's own. Fails if another engine has changed one of those.
    pub(crate) fn user_columns(&self) -> Result<Vec<Field>> {
        let own = Schema::own_columns();
        let mut columns = self.columns()?;
        for column in &columns {
            let namesake = own.iter().find(|own| own.name.eq_ignore_ascii_case(&column.name));
            if let Some(Field { name, ty, .. }) = namesake.filter(|own| *own != column) {
                return Err(Error::blocked(format!(
                    "the table at {} has the column {:?} as {}, where Lakemark writes {name:?} as \
                     {ty}. Change it back with the engine that changed it",
                    self.root, column.name, column.ty
                )));
            }
        }
        columns.retain(|column| !own.contains(column));
        Ok(columns)
    }

    /// Whether `file` has a value for each of the table's partition columns, and for no others.
    pub(crate) fn has_layout_of(&self, file: &DataFile) -> bool {
        let columns = self.partition_columns();
        columns.len() == file.partition_values.len()
            && columns.iter().all(|name| file.partition_values.contains_key(name))
    }
}
