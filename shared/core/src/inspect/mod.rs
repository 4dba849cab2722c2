//! Looking at files, tables and the ledger.

mod explain;
mod preview;
mod show;
mod status;
mod totals;
mod verify;

use std::sync::Arc;

use crate::{
    commit::Committer,
    config::Settings,
    ingest::Loader,
    ledger::{JobLedger, Manifests},
    maintenance::Maintenance,
    model::Runtime,
    ports::FileIo,
    scheduler::Scheduler,
    table::Table,
};

pub use crate::model::Column;
pub use explain::{Explanation, Version};
pub use preview::Preview;
pub use show::{Shown, show};
pub use status::{HeldList, SchemaReport, Status};
pub use verify::{Difference, Verification};

/// Answers questions about one job.
#[derive(Clone)]
pub(crate) struct Inspector {
    settings: Arc<Settings>,
    runtime: Runtime,
    io: FileIo,
    ledger: JobLedger,
    manifests: Manifests,
    table: Arc<dyn Table>,
    committer: Committer,
    loader: Loader,
    maintenance: Maintenance,
    scheduler: Scheduler,
}

impl Inspector {
    pub(crate) fn new(loader: Loader, maintenance: Maintenance, scheduler: Scheduler) -> Self {
        let committer = loader.committer.clone();
        let Committer { settings, runtime, io, ledger, manifests, table, .. } = committer.clone();
        Self {
            settings,
            runtime,
            io,
            ledger,
            manifests,
            table,
            committer,
            loader,
            maintenance,
            scheduler,
        }
    }
}
