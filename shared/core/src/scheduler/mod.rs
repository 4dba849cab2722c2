//! Runs: asking for one, waiting for a slot, doing its work here or through the queue, and
//! recording how it ended.

mod arrive;
mod control;
mod event_run;
mod family;
mod foreground;
mod plan;
mod record;
mod request;
mod retry;
mod scan;
mod slot;
mod step;
mod trigger;
mod work;

use std::sync::Arc;

use crate::{
    commit::{Committer, Registrar},
    config::Settings,
    ingest::Loader,
    ledger::JobLedger,
    maintenance::Maintenance,
    model::Runtime,
    notify::Outbox,
    ports::{FileIo, Ports, Queue},
};

pub(crate) use control::{Control, Departures, RunSlot, Waiting};
pub(crate) use family::Members;
pub use record::{Outcome, Run};
pub use request::{Request, Trigger};
pub(crate) use work::Task;
pub use work::{Work, Worked};

/// Decides when one job runs and where, and keeps the history of its runs.
#[derive(Clone)]
pub(crate) struct Scheduler {
    settings: Arc<Settings>,
    runtime: Runtime,
    io: FileIo,
    ledger: JobLedger,
    outbox: Outbox,
    committer: Committer,
    registrar: Registrar,
    pub(crate) loader: Loader,
    /// Tells which commits a replay means.
    pub(crate) maintenance: Maintenance,
    /// Without one, whoever finds work does it.
    queue: Option<Arc<dyn Queue>>,
    /// `None` unless the job is a family.
    pub(crate) members: Option<Arc<Members>>,
}

impl Scheduler {
    pub(crate) fn new(settings: Settings, ports: &Ports) -> Self {
        let committer = Committer::new(settings, ports);
        let Committer { settings, runtime, io, ledger, table, outbox, .. } = committer.clone();
        let registrar = Registrar {
            settings: settings.clone(),
            ledger: ledger.clone(),
            table,
            catalog: ports.catalog.clone(),
        };
        let loader = Loader::new(committer.clone(), ports.secrets.clone(), ports.database.clone());
        let maintenance = Maintenance::new(loader.clone(), registrar.clone());
        Self {
            members: Members::of(&loader, ports).map(Arc::new),
            settings,
            runtime,
            io,
            ledger,
            outbox,
            committer,
            registrar,
            loader,
            maintenance,
            queue: ports.queue.clone(),
        }
    }
}
