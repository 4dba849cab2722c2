//! A catalog of Iceberg tables that enforces its condition, which the AWS emulator's Glue does not.

use async_trait::async_trait;
use lakemark_core::{
    Error, Result,
    ports::{Catalog, CatalogName, CatalogTable, Creation, NextMetadata, Pointer, Race},
};

use super::{Guard, Link, State, UNWATCHED};

impl State {
    pub(crate) fn swap_pointer(
        &mut self,
        name: &CatalogName,
        from: Option<&str>,
        to: &str,
    ) -> Race {
        let is_current = self.catalog.get(name).map(String::as_str) == from;
        if !is_current && self.lacks != Some(Guard::CatalogCondition) {
            return Race::Lost;
        }
        self.catalog.insert(name.clone(), to.to_owned());
        if !to.contains(UNWATCHED) {
            self.see_iceberg_commit(to);
        }
        Race::Won
    }
}

#[async_trait]
impl Catalog for Link {
    async fn register(&self, _: &CatalogTable) -> Result<Creation> {
        Err(Error::config("this world's catalog has only Iceberg tables"))
    }

    async fn find(&self, name: &CatalogName) -> Result<Option<Pointer>> {
        let name = name.clone();
        let pointer = |file: &String| Pointer { metadata: Some(file.clone()), token: file.clone() };
        self.call(move |state, _| Ok(state.catalog.get(&name).map(pointer))).await
    }

    async fn reserve(&self, _: &CatalogName) -> Result<String> {
        Err(Error::config("this world has no table buckets"))
    }

    async fn swap(
        &self,
        name: &CatalogName,
        from: Option<&Pointer>,
        to: &NextMetadata,
    ) -> Result<Race> {
        let (name, from, to) = (name.clone(), from.map(|it| it.token.clone()), to.file.clone());
        self.call(move |state, _| Ok(state.swap_pointer(&name, from.as_deref(), &to))).await
    }
}
