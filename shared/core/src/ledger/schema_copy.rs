//! Copies of the ledger's schemas in the work folder. A table does not know what files call its
//! columns, nor the columns of a query's source, so a ledger that is rebuilt takes them from here.

use lakemark_formats::Schema;

use super::Manifests;
use crate::{Result, ports::list_all};

/// Whose columns a copy has.
#[derive(Clone, Copy)]
pub(crate) enum SchemaOf {
    /// Its copies are numbered by the table's `txn`.
    Table,
    /// Its copies are numbered by the revision of the ledger's item.
    Source,
}

impl Manifests {
    fn copies_of(&self, of: SchemaOf) -> String {
        let name = match of {
            SchemaOf::Table => "table",
            SchemaOf::Source => "source",
        };
        format!("{}schemas/{name}-", self.work_folder)
    }

    pub(crate) async fn copy_schema(
        &self,
        of: SchemaOf,
        number: u64,
        schema: &Schema,
    ) -> Result<()> {
        self.write_work_json(&format!("{}{number:020}.json", self.copies_of(of)), schema).await
    }

    /// The last copy that is numbered `up_to` at most.
    pub(crate) async fn copied_schema(&self, of: SchemaOf, up_to: u64) -> Result<Option<Schema>> {
        let prefix = self.copies_of(of);
        let last = format!("{prefix}{up_to:020}.json");
        let copies = list_all(self.store.as_ref(), &prefix, None).await?;
        match copies.iter().rfind(|copy| copy.location <= last) {
            Some(copy) => self.read_work_json(&copy.location).await.map(Some),
            None => Ok(None),
        }
    }
}
