//! Holding the files that a table lists against those in its store.

use std::{collections::BTreeMap, pin::pin};

use futures::TryStreamExt;

use super::{Snapshot, log_of};
use crate::{
    Result,
    config::TableFormat,
    model::{CatalogName, DataFile},
    ports::{Store, list_pages_without},
};

/// A table's files, by what the store has of them.
#[derive(Default)]
pub(crate) struct Inventory {
    /// They are there, with the size that the table says.
    pub(crate) present: Vec<DataFile>,
    /// Each has the size that it has now, or `None` if it is gone.
    pub(crate) lost: Vec<(DataFile, Option<u64>)>,
    /// The locations of the target's other files, outside its log.
    pub(crate) unlisted: Vec<String>,
}

impl Inventory {
    pub(crate) async fn take(store: &dyn Store, target: &str, table: &Snapshot) -> Result<Self> {
        let format =
            if table.iceberg.is_some() { TableFormat::Iceberg } else { TableFormat::Delta };
        let (log, mut sizes) = ([log_of(target, format)], BTreeMap::new());
        let mut pages = pin!(list_pages_without(store, target, None, &log));
        while let Some((listed, _)) = pages.try_next().await? {
            sizes.extend(listed.into_iter().map(|file| (file.location, file.size)));
        }
        let mut inventory = Self::default();
        for file in table.files() {
            let location = file.location(target);
            let size = match sizes.remove(&location) {
                // A table bucket cannot be listed.
                None if file.has_absolute_path() || CatalogName::split(target).is_some() => {
                    store.stat(&location).await?.map(|object| object.size)
                }
                size => size,
            };
            if size == Some(file.size) {
                inventory.present.push(file.clone());
            } else {
                inventory.lost.push((file.clone(), size));
            }
        }
        inventory.unlisted = sizes.into_keys().collect();
        Ok(inventory)
    }
}
