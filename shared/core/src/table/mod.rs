//! Tables over any [`Store`]: Delta, plain Parquet on top of it, and Iceberg.

mod bounds;
mod delta;
mod either;
mod format;
mod groups;
mod home;
mod iceberg;
mod inventory;
mod overlay;
pub(crate) mod partition;
mod plain;
mod read;
mod snapshot;
#[cfg(test)]
mod tests;
mod transaction;
mod view;

use std::ops::RangeInclusive;

pub(crate) use bounds::{bounds, may_hold};
pub(crate) use format::{Table, at, of_job};
use futures::TryStreamExt;
pub(crate) use groups::{FetchedGroup, Located, StoredGroup, row_groups};
pub(crate) use home::Home;
pub(crate) use iceberg::{FieldIds, metrics_tag};
pub(crate) use inventory::Inventory;
pub(crate) use overlay::overlay;
pub(crate) use read::{TableReader, open_footer};
pub(crate) use snapshot::{Removal, Snapshot};
pub(crate) use transaction::{Edit, Operation, RowChange, Transaction};
pub(crate) use view::View;

use crate::{
    Result,
    config::TableFormat,
    ports::{Store, list_pages},
};

/// The endings of placeholders for folders, and of files that operating systems and tools leave.
const LITTER: [&str; 4] = ["/", "_$folder$", "/.DS_Store", "/.gitkeep"];

/// The locations of the metadata, if `root` has any.
pub(crate) fn log_of(root: &str, format: TableFormat) -> RangeInclusive<String> {
    let folder = if format == TableFormat::Iceberg { "metadata/" } else { "_delta_log/" };
    format!("{root}{folder}")..=format!("{root}{folder}~")
}

/// Any file in `folder` that is not litter.
pub(crate) async fn first_file(store: &dyn Store, folder: &str) -> Result<Option<String>> {
    let mut pages = std::pin::pin!(list_pages(store, folder, None));
    while let Some(objects) = pages.try_next().await? {
        for object in objects {
            if !LITTER.iter().any(|end| object.location.ends_with(end)) {
                return Ok(Some(object.location));
            }
        }
    }
    Ok(None)
}
