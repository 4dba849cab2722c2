//! The traits through which this crate reaches the world.

mod change_log;
mod compute;
mod database;
pub(crate) mod fetch;
mod ledger;
mod services;
mod store;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

pub use change_log::{
    Cell, Change, ChangeLog, Commit, Layout, LogSetup, LoggedColumn, LoggedTable, Lsn, Relation,
    RowChange, Slot, Storage, Visibility,
};
pub use compute::Compute;
pub(crate) use compute::{Pending, Task};
pub use database::{Bound, Database, Moment, RowRange, Session, SortKey, SourceColumn, TableShape};
pub use ledger::{Item, Key, Ledger, Span, Write, Written};
pub use services::{
    Catalog, CatalogTable, NextMetadata, Notifier, Partition, Pointer, Queue, Secrets, Undelivered,
};
pub use store::{Object, Page, Store, Upload};
pub(crate) use store::{list_all, list_pages, list_pages_without};

pub use crate::model::{CatalogName, Clock, Creation, Race, Random, TableName, Time, sql};

/// Everything outside the process that a job may use.
#[derive(Clone)]
pub struct Ports {
    pub ledger: Arc<dyn Ledger>,
    pub store: Arc<dyn Store>,
    pub clock: Arc<dyn Clock>,
    pub random: Arc<dyn Random>,
    /// Without one, whoever finds work does it.
    pub queue: Option<Arc<dyn Queue>>,
    pub notifier: Arc<dyn Notifier>,
    pub catalog: Arc<dyn Catalog>,
    pub secrets: Arc<dyn Secrets>,
    pub database: Arc<dyn Database>,
    pub compute: Compute,
    pub tuning: Tuning,
    pub progress: Arc<Progress>,
}

/// The ports that reading and writing files takes.
#[derive(Clone)]
pub(crate) struct FileIo {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) catalog: Arc<dyn Catalog>,
    pub(crate) compute: Compute,
    pub(crate) tuning: Tuning,
    pub(crate) progress: Arc<Progress>,
}

impl Ports {
    pub(crate) fn file_io(&self) -> FileIo {
        FileIo {
            store: self.store.clone(),
            catalog: self.catalog.clone(),
            compute: self.compute.clone(),
            tuning: self.tuning,
            progress: self.progress.clone(),
        }
    }
}

/// Bytes to read, for whoever draws a progress bar.
#[derive(Debug, Default)]
pub struct Progress {
    pub total: AtomicU64,
    pub done: AtomicU64,
}

impl Progress {
    pub(crate) fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Ordering::Relaxed);
    }
}

/// Sizes that trade memory for speed and never change a row. The simulation shrinks them to reach
/// every path.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Text per parsing task.
    pub chunk_bytes: usize,
    /// A file that expands to no more than this is converted in one task.
    pub small_file_bytes: usize,
    /// Arrow memory per row group.
    pub row_group_bytes: usize,
    /// Encoded rows of one file that wait in memory to share a data file with others'.
    pub staged_bytes: u64,
    /// Files per batch.
    pub batch_files: usize,
    /// A batch's first growths of the schema go to the ledger one by one, and further ones together.
    pub single_growths: usize,
    /// Files classified together in a scan.
    pub window_files: usize,
    /// Unsettled batches above which publishers take turns before they read.
    pub crowd: usize,
    /// How much of a database's log one commit covers at most, unless a transaction is longer.
    pub log_bytes: u64,
    /// Table commits between checkpoints.
    pub checkpoint_interval: u64,
    /// Workers that may die with a file before it is held.
    pub deaths_before_hold: u32,
    /// Scans leave a file that changed within this time, as it may still be being written.
    pub settle: std::time::Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            chunk_bytes: 1 << 20,
            small_file_bytes: 1 << 20,
            row_group_bytes: 16 << 20,
            staged_bytes: 16 << 20,
            batch_files: 10_000,
            single_growths: 4,
            window_files: 25_000,
            crowd: 32,
            log_bytes: 256 << 20,
            checkpoint_interval: 20,
            deaths_before_hold: 5,
            settle: std::time::Duration::ZERO,
        }
    }
}
