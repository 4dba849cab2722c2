//! The commit protocol: classify, open, claim, seal, publish. `docs/architecture.md` gives its
//! invariants.

mod basis;
mod catalog;
mod claim;
mod classify;
mod erasures;
mod finish;
mod open;
mod publish;
pub(crate) mod schema;
mod source_schema;
mod target;
#[cfg(test)]
mod tests;
mod transact;

use std::sync::{Arc, Mutex};

pub(crate) use basis::Basis;
pub(crate) use catalog::Registrar;
pub(crate) use claim::{Claim, Correction};
pub(crate) use classify::{BookmarkState, Counted, FileStatus};
pub(crate) use open::OpenBatch;

pub(crate) use transact::{Begin, Prepared};

use crate::{
    config::Settings,
    ledger::{JobLedger, Manifests},
    model::Runtime,
    notify::Outbox,
    ports::{FileIo, Notifier, Ports},
    shape::Erasures,
    table::{self, Table},
};

/// Takes one job's batches from opening to the table. Whatever changes a table goes through it.
#[derive(Clone)]
pub(crate) struct Committer {
    pub(crate) settings: Arc<Settings>,
    pub(crate) runtime: Runtime,
    pub(crate) io: FileIo,
    pub(crate) ledger: JobLedger,
    pub(crate) manifests: Manifests,
    pub(crate) table: Arc<dyn Table>,
    pub(crate) outbox: Outbox,
    /// With the name of their file.
    last_erasures: Arc<Mutex<(String, Arc<Erasures>)>>,
}

impl Committer {
    pub(crate) fn new(settings: Settings, ports: &Ports) -> Self {
        let runtime = Runtime::new(ports.clock.clone(), ports.random.clone());
        let ledger = JobLedger::new(&settings.name, ports.ledger.clone(), runtime.clone())
            .for_job(&settings.name, &settings.ledger_name);
        Self::of_parts(settings, runtime, ports.file_io(), ledger, ports.notifier.clone())
    }

    /// The committer of another job in the same ledger and store.
    pub(crate) fn for_job(&self, settings: Settings) -> Self {
        let ledger = self.ledger.for_job(&settings.name, &settings.ledger_name);
        Self::of_parts(
            settings,
            self.runtime.clone(),
            self.io.clone(),
            ledger,
            self.outbox.notifier.clone(),
        )
    }

    fn of_parts(
        settings: Settings,
        runtime: Runtime,
        io: FileIo,
        ledger: JobLedger,
        notifier: Arc<dyn Notifier>,
    ) -> Self {
        let settings = Arc::new(settings);
        Self {
            manifests: Manifests::new(ledger.clone(), io.store.clone(), &settings.work_folder),
            table: table::of_job(&io, &settings),
            outbox: Outbox {
                settings: settings.clone(),
                runtime: runtime.clone(),
                ledger: ledger.clone(),
                notifier,
            },
            settings,
            runtime,
            io,
            ledger,
            last_erasures: Arc::default(),
        }
    }
}
