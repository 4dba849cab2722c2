//! Glue and S3 Tables as one [`Catalog`].

use std::sync::Arc;

use async_trait::async_trait;
use lakemark_core::{
    Error, Result,
    ports::{Catalog, CatalogName, CatalogTable, Creation, NextMetadata, Pointer, Race},
};

use super::{Aws, S3Tables, glue::Glue};

pub(crate) struct Catalogs {
    glue: Glue,
    tables: Arc<S3Tables>,
}

impl Catalogs {
    pub(crate) fn new(aws: Arc<Aws>, tables: Arc<S3Tables>) -> Self {
        Self { glue: Glue(aws), tables }
    }
}

#[async_trait]
impl Catalog for Catalogs {
    async fn register(&self, table: &CatalogTable) -> Result<Creation> {
        self.glue.register(table).await
    }

    async fn find(&self, table: &CatalogName) -> Result<Option<Pointer>> {
        match table {
            CatalogName::Glue { database, name } => self.glue.pointer(database, name).await,
            CatalogName::S3Tables { .. } => self.tables.pointer(table).await,
        }
    }

    async fn reserve(&self, table: &CatalogName) -> Result<String> {
        self.tables.reserve(table).await
    }

    async fn swap(
        &self,
        table: &CatalogName,
        from: Option<&Pointer>,
        to: &NextMetadata,
    ) -> Result<Race> {
        match (table, from) {
            (CatalogName::Glue { database, name }, _) => {
                self.glue.swap(database, name, from, to).await
            }
            (CatalogName::S3Tables { .. }, Some(from)) => {
                self.tables.swap(table, from, &to.file).await
            }
            (CatalogName::S3Tables { .. }, None) => Err(Error::blocked(format!(
                "{table} was dropped. Restore it, or load a new job into a new table"
            ))),
        }
    }
}
