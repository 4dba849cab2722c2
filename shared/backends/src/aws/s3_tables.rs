//! S3 Tables: the entries of its tables, and their files, which lie in a bucket that it chooses.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use lakemark_core::{
    Error, ErrorKind, Result,
    ports::{CatalogName, Creation, Object, Page, Pointer, Race, Store, Upload},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::{Aws, Service, fault::Fault};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// How the service says that more than the table is missing.
const ABSENT_PARENTS: [&str; 2] = ["The specified bucket", "The specified namespace"];

pub(crate) struct S3Tables {
    aws: Arc<Aws>,
    /// Each table's location, as it was when its entry was last read.
    warehouses: Mutex<BTreeMap<CatalogName, String>>,
}

impl S3Tables {
    pub(crate) fn new(aws: Arc<Aws>) -> Self {
        Self { aws, warehouses: Mutex::default() }
    }

    /// With an `input` the call is a PUT. Only `CreateTable` is about the namespace.
    async fn call(
        &self,
        table: &CatalogName,
        action: &str,
        input: Option<Value>,
    ) -> Result<Value, Fault> {
        let CatalogName::S3Tables { bucket, namespace, name } = table else {
            return Err(Error::bug(format!("{table} is in no table bucket")).into());
        };
        let steps = match action {
            "CreateTable" => vec!["tables", bucket, namespace],
            _ => vec!["tables", bucket, namespace, name, "metadata-location"],
        };
        let path: Vec<_> =
            steps.into_iter().map(|step| utf8_percent_encode(step, ESCAPED).to_string()).collect();
        self.aws.call_at(Service::S3_TABLES.of(bucket), action, &path.join("/"), input).await
    }

    pub(super) async fn pointer(&self, table: &CatalogName) -> Result<Option<Pointer>> {
        let entry = match self.call(table, "GetTableMetadataLocation", None).await {
            Err(fault) if fault.status() == Some(404) && !fault.starts_with(&ABSENT_PARENTS) => {
                self.warehouses.lock().await.remove(table);
                return Ok(None);
            }
            entry => entry.map_err(|fault| fault.about(&table.to_string()))?,
        };
        let text =
            |key: &str| entry[key].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        let warehouse = text("warehouseLocation").map(|location| (table.clone(), location));
        self.warehouses.lock().await.extend(warehouse);
        Ok(Some(Pointer {
            metadata: text("metadataLocation"),
            token: text("versionToken").unwrap_or_default(),
        }))
    }

    async fn warehouse(&self, table: &CatalogName) -> Result<Option<String>> {
        if !self.warehouses.lock().await.contains_key(table) {
            self.pointer(table).await?;
        }
        Ok(self.warehouses.lock().await.get(table).cloned())
    }

    pub(super) async fn reserve(&self, table: &CatalogName) -> Result<String> {
        if let (None, CatalogName::S3Tables { bucket, namespace, name }) =
            (self.warehouse(table).await?, table)
        {
            let input = json!({"name": name, "format": "ICEBERG"});
            match self.call(table, "CreateTable", Some(input)).await {
                Err(fault) if fault.status() != Some(409) => {
                    return Err(fault.about(&format!("the namespace {namespace} of {bucket}")));
                }
                _ => {}
            }
        }
        self.warehouse(table)
            .await?
            .ok_or_else(|| Error::transient(format!("{table} is still being made")))
    }

    pub(super) async fn swap(&self, table: &CatalogName, from: &Pointer, to: &str) -> Result<Race> {
        let input = json!({"versionToken": from.token, "metadataLocation": to});
        match self.call(table, "UpdateTableMetadataLocation", Some(input)).await {
            Ok(_) => Ok(Race::Won),
            Err(fault) if fault.status() == Some(409) => Ok(Race::Lost),
            Err(fault) => Err(fault.about(&table.to_string())),
        }
    }
}

/// A store that also takes locations below a table's [`CatalogName`]. The service allows neither
/// listing nor deleting there, and removes the files that no snapshot names.
pub(crate) struct TableBuckets<S> {
    pub(crate) store: S,
    pub(crate) tables: Arc<S3Tables>,
}

fn is_managed(location: &str) -> bool {
    CatalogName::is_of_table_bucket(location)
}

impl<S> TableBuckets<S> {
    async fn for_reading(&self, location: &str) -> Result<Option<String>> {
        let Some((table, path)) = CatalogName::split(location) else {
            return Ok(Some(location.to_owned()));
        };
        Ok(self.tables.warehouse(&table).await?.map(|warehouse| below(&warehouse, path)))
    }

    /// The first file makes the table.
    async fn for_writing(&self, location: &str) -> Result<String> {
        let Some((table, path)) = CatalogName::split(location) else {
            return Ok(location.to_owned());
        };
        Ok(below(&self.tables.reserve(&table).await?, path))
    }
}

fn below(warehouse: &str, path: &str) -> String {
    format!("{}/{path}", warehouse.trim_end_matches('/'))
}

#[async_trait]
impl<S: Store> Store for TableBuckets<S> {
    async fn list(&self, prefix: &str, after: Option<&str>, page: Option<&str>) -> Result<Page> {
        if is_managed(prefix) {
            Ok(Page::default())
        } else {
            self.store.list(prefix, after, page).await
        }
    }

    async fn children(&self, folder: &str) -> Result<Vec<String>> {
        self.store.children(folder).await
    }

    async fn check(&self, folder: &str) -> Result<()> {
        self.store.check(folder).await
    }

    async fn stat(&self, location: &str) -> Result<Option<Object>> {
        let Some(real) = self.for_reading(location).await? else { return Ok(None) };
        Ok(self
            .store
            .stat(&real)
            .await?
            .map(|object| Object { location: location.to_owned(), ..object }))
    }

    async fn may_be_same_file(&self, location: &str, earlier: &str) -> Result<bool> {
        self.store.may_be_same_file(location, earlier).await
    }

    async fn read(
        &self,
        location: &str,
        pinned: Option<&str>,
        range: Option<Range<u64>>,
    ) -> Result<Bytes> {
        let gone = || Error::new(ErrorKind::Missing, format!("the table of {location} is gone"));
        self.store.read(&self.for_reading(location).await?.ok_or_else(gone)?, pinned, range).await
    }

    async fn put(&self, location: &str, bytes: Bytes) -> Result<()> {
        self.store.put(&self.for_writing(location).await?, bytes).await
    }

    async fn create(&self, location: &str, bytes: Bytes) -> Result<Creation> {
        self.store.create(&self.for_writing(location).await?, bytes).await
    }

    async fn upload(&self, location: &str) -> Result<Box<dyn Upload>> {
        self.store.upload(&self.for_writing(location).await?).await
    }

    async fn copy(&self, from: &str, to: &str) -> Result<()> {
        self.store.copy(from, to).await
    }

    async fn delete(&self, locations: &[String]) -> Result<()> {
        let own: Vec<_> = locations.iter().filter(|it| !is_managed(it)).cloned().collect();
        self.store.delete(&own).await
    }
}
