//! Keeping the job's catalog entry in step with its table.

use std::sync::Arc;

use lakemark_formats::NULL_FOLDER;
use serde::{Deserialize, Serialize};

use crate::{
    Result,
    config::Settings,
    ledger::{Head, JobLedger, Stored},
    model::{Creation, digest::digest},
    ports::{Catalog, CatalogTable, Partition},
    table::{Home, Snapshot, Table, partition},
};

/// Raised when entries that an earlier release wrote must be written again.
const EDITION: u32 = 1;

/// How far the catalog has been told.
#[derive(Default, Serialize, Deserialize)]
struct Registered {
    txn: u64,
    version: Option<u64>,
    name: String,
    /// A digest of their names and types, and of those that are partitions.
    columns: String,
    #[serde(default)]
    edition: u32,
}

/// Tells a catalog of one job's table.
#[derive(Clone)]
pub(crate) struct Registrar {
    pub(crate) settings: Arc<Settings>,
    pub(crate) ledger: JobLedger,
    pub(crate) table: Arc<dyn Table>,
    pub(crate) catalog: Arc<dyn Catalog>,
}

impl Registrar {
    /// Follows the commit and is no part of it, so a refusing catalog never holds up a load. Each
    /// tick catches up.
    pub(crate) async fn register_table(&self) -> Result<()> {
        self.register(false).await
    }

    /// Tells the catalog of every partition, and has it drop those that the table no longer has.
    pub(crate) async fn register_anew(&self) -> Result<()> {
        self.register(true).await
    }

    async fn register(&self, is_anew: bool) -> Result<()> {
        // An Iceberg table's entry changes with each of its commits.
        let glue_table = self.settings.glue_table.clone().filter(|_| !self.settings.is_iceberg());
        let Some((database, name)) = glue_table else { return Ok(()) };
        let key = self.ledger.catalog_key();
        let full_name = format!("{database}.{name}");
        let [head, stored] = self.ledger.get_raw([self.ledger.head_key(), key.clone()]).await?;
        let Some(head) = self.ledger.decode_some::<Head>(head)?.map(|head| head.value) else {
            return Ok(());
        };
        let stored = self.ledger.decode_some::<Registered>(stored)?;
        let revision = Stored::revision_of(&stored);
        let known = stored
            .map(|stored| stored.value)
            .filter(|known| !is_anew && known.name == full_name && known.edition >= EDITION)
            .unwrap_or_default();
        if known.txn >= head.txn {
            return Ok(());
        }

        let Some(table) = self.table.latest().await? else { return Ok(()) };
        let columns = table.columns()?;
        let spelt: String = columns.iter().map(|one| format!("{} {};", one.name, one.ty)).collect();
        let columns_digest = digest((spelt + &table.partition_columns().join(",")).as_bytes());
        // Each partition has columns of its own, and Athena refuses one whose types differ.
        let since = known.version.filter(|_| known.columns == columns_digest);
        let entry = CatalogTable {
            database,
            name,
            table_id: head.table_id.clone(),
            location: self.settings.target.clone(),
            format: self.settings.table_format,
            columns,
            partition_by: table.partition_columns().to_vec(),
            partitions: self.catalog_partitions(&table, since)?,
            drops_other_partitions: is_anew,
        };
        // An entry that someone dropped has lost the earlier partitions too.
        if self.catalog.register(&entry).await? == Creation::Created && since.is_some() {
            let partitions = self.catalog_partitions(&table, None)?;
            self.catalog.register(&CatalogTable { partitions, ..entry }).await?;
        }

        let registered = Registered {
            txn: table.txn(&head.app_id()),
            version: Some(table.version),
            name: full_name,
            columns: columns_digest,
            edition: EDITION,
        };
        self.ledger.swap(key, revision, &registered).await.map(drop)
    }

    /// The partitions that gained files after the version `since`. A Delta table needs none,
    /// as readers find them in its log.
    fn catalog_partitions(&self, table: &Snapshot, since: Option<u64>) -> Result<Vec<Partition>> {
        let columns = table.partition_columns();
        if !self.settings.is_plain_parquet() || columns.is_empty() {
            return Ok(Vec::new());
        }

        // A new file is in its partition's home, so the older ones need not be looked at.
        let partitions = partition::group(table, table.files_since(since))?.into_iter();
        let in_catalog = partitions.map(|(partition, files)| {
            let Home { folder, values } = Home::of(table, &partition, &files);
            let value = |name| values.get(name).cloned().flatten().unwrap_or(NULL_FOLDER.into());
            let location = format!("{}{folder}", self.settings.target);
            Partition { values: columns.iter().map(value).collect(), location }
        });
        Ok(in_catalog.collect())
    }
}
