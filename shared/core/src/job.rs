//! A job: its parts, joined to the world. Each method is described where it is carried out.

use std::sync::Arc;

use crate::{
    Adopted, Altered, ColumnChange, Compacted, Comparison, Deadline, Error, HeldFile, Marked,
    Recovered, ReloadRequest, Reloaded, Repaired, Repartitioned, Request, Result, RewindRequest,
    Rewinding, Run, SkipRequest, SlotReport, Work, Worked,
    commit::Committer,
    config::Settings,
    ingest::{Capture, Load},
    inspect::{
        Explanation, HeldList, Inspector, Preview, SchemaReport, Shown, Status, Verification,
    },
    ledger::JobLedger,
    maintenance::Maintenance,
    model::{
        Runtime, Time,
        sql::{Query, Relation},
    },
    notify::Outbox,
    ports::{Object, Ports, Progress},
    scheduler::{Members, Scheduler},
};

/// What the CLI and the handlers call. It lives as long as its process, so that warm invocations
/// reuse what it has read.
#[derive(Clone)]
pub struct Job {
    settings: Arc<Settings>,
    runtime: Runtime,
    ledger: JobLedger,
    outbox: Outbox,
    pub(crate) maintenance: Maintenance,
    scheduler: Scheduler,
    inspector: Inspector,
}

impl Job {
    pub fn new(settings: Settings, ports: Ports) -> Self {
        Self::of(Scheduler::new(settings, &ports))
    }

    fn of(scheduler: Scheduler) -> Self {
        let Scheduler { loader, maintenance, .. } = scheduler.clone();
        let Committer { settings, runtime, ledger, outbox, .. } = loader.committer.clone();
        let inspector = Inspector::new(loader, maintenance.clone(), scheduler.clone());
        Self { settings, runtime, ledger, outbox, maintenance, scheduler, inspector }
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn progress(&self) -> &Progress {
        &self.scheduler.loader.io.progress
    }

    pub fn now(&self) -> Time {
        self.runtime.now()
    }
}

/// What a family's source has now.
pub struct Surveyed {
    pub members: Vec<Job>,
    /// The tables that can have no job, each with the reason.
    pub refused: Vec<(String, Error)>,
}

/// A family's members. Any other job has none.
impl Job {
    /// Those that a run or an event has found.
    pub async fn members(&self) -> Result<Vec<Self>> {
        let Some(members) = &self.scheduler.members else { return Ok(Vec::new()) };
        Ok(members.all().await?.into_iter().map(Self::of).collect())
    }

    /// Looks in the source, and changes nothing.
    pub async fn survey(&self) -> Result<Surveyed> {
        let members = self.family()?;
        let survey = members.survey().await?;
        survey.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Surveyed {
            members: members.surveyed(&survey)?.into_iter().map(Self::of).collect(),
            refused: survey.refused.into_iter().map(|(it, why)| (it.to_string(), why)).collect(),
        })
    }

    /// Whether `name` is or was this job's, or would be that of one of its members.
    pub fn answers_to(&self, name: &str) -> bool {
        let mut rests = [self.name(), &self.settings.ledger_name]
            .into_iter()
            .filter_map(|own| name.strip_prefix(own));
        rests.any(|rest| rest.is_empty() || self.settings.is_family() && rest.starts_with('.'))
    }

    /// Whether `name` is its own, or the one that it had first.
    pub fn is_called(&self, name: &str) -> bool {
        name == self.name() || name == self.settings.ledger_name
    }

    pub async fn member(&self, name: &str) -> Result<Self> {
        let of_old_name = name.strip_prefix(&format!("{}.", self.settings.ledger_name));
        let renamed = of_old_name.map(|table| format!("{}.{table}", self.name()));
        self.family()?.named(renamed.as_deref().unwrap_or(name)).await.map(Self::of)
    }

    /// The job that loads the file that a user means by `written`, and what it calls that file.
    pub async fn with_file(&self, written: &str) -> Result<(Self, String)> {
        let Some(members) = &self.scheduler.members else {
            return Ok((self.clone(), written.to_owned()));
        };
        members.with_file(written).await.map(|(member, location)| (Self::of(member), location))
    }

    fn family(&self) -> Result<&Members> {
        let members = self.scheduler.members.as_deref();
        members.ok_or_else(|| Error::config(format!("job {:?} is no family", self.name())))
    }
}

/// The replication slot of a job that captures a log.
impl Job {
    pub async fn slot(&self, deadline: &Deadline) -> Result<SlotReport> {
        Capture::connect(&self.scheduler.loader, deadline).await?.report().await
    }

    /// Tries what the log of `tables` needs. Each outcome comes with the name of its job, and with
    /// what was tried.
    pub async fn log_checks(&self, tables: &[Self]) -> Vec<(String, &'static str, Result<()>)> {
        let loaders: Vec<_> = tables.iter().map(|table| &table.scheduler.loader).collect();
        let deadline = Deadline::default();
        let checks = async {
            Capture::connect(&self.scheduler.loader, &deadline).await?.checks(&loaders).await
        };
        let checks = checks.await.unwrap_or_else(|error| vec![(None, "log", Err(error))]);
        let name =
            |index: Option<usize>| index.map_or(self, |index| &tables[index]).name().to_owned();
        checks.into_iter().map(|(index, check, outcome)| (name(index), check, outcome)).collect()
    }

    pub async fn drop_slot(&self, deadline: &Deadline) -> Result<()> {
        Capture::connect(&self.scheduler.loader, deadline).await?.drop_slot().await
    }

    /// Returns the request for the run that then copies the job's tables again.
    pub async fn recopy(&self, deadline: &Deadline) -> Result<Request> {
        let capture = Capture::connect(&self.scheduler.loader, deadline).await?;
        let has_slot = self.settings.has_slot();
        if has_slot {
            capture.begin_anew().await?;
        }
        Ok(Request { copies_again: !has_slot, ..Request::default() })
    }
}

/// Runs, events and ticks.
impl Job {
    pub fn addressee(&self, location: &str) -> Option<String> {
        self.scheduler.addressee(location)
    }

    pub async fn arrive(&self, locations: Vec<String>, deadline: &Deadline) -> Result<Worked> {
        self.scheduler.arrive(locations, deadline).await
    }

    pub async fn run(&self, request: Request, deadline: &Deadline) -> Result<Run> {
        self.scheduler.run(request, deadline).await
    }

    pub async fn find_run(&self, run: &str) -> Result<Run> {
        self.scheduler.find_run(run).await
    }

    pub async fn runs(&self, limit: usize) -> Result<Vec<Run>> {
        self.scheduler.runs(limit).await
    }

    pub async fn request(&self, request: Request) -> Result<Run> {
        self.scheduler.request(request).await
    }

    pub async fn request_remotely(&self, request: Request) -> Result<Run> {
        self.scheduler.request_remotely(request).await
    }

    pub async fn release(&self, written: &[String]) -> Result<Option<Request>> {
        self.scheduler.release(written).await
    }

    pub async fn plan(&self, request: &Request, deadline: &Deadline) -> Result<Vec<(String, u64)>> {
        self.scheduler.plan(request, deadline).await
    }

    pub async fn awaited(&self, deadline: &Deadline) -> Result<Vec<(String, String)>> {
        self.scheduler.awaited(deadline).await
    }

    pub fn next_slots(&self, count: usize) -> Vec<Time> {
        self.scheduler.next_slots(count)
    }

    pub fn triggers(&self) -> Vec<String> {
        self.scheduler.triggers()
    }

    pub async fn tick(&self, deadline: &Deadline) -> Result<Worked> {
        self.scheduler.tick(deadline).await
    }

    pub async fn start_waiting(&self) -> Result<Worked> {
        self.scheduler.start_waiting().await
    }

    pub async fn set_suspended(&self, suspended: bool) -> Result<()> {
        self.scheduler.set_suspended(suspended).await
    }

    pub async fn cancel(&self, run: Option<&str>) -> Result<Vec<String>> {
        self.scheduler.cancel(run).await
    }

    pub async fn work(&self, work: Work, deadline: &Deadline) -> Result<Worked> {
        self.scheduler.work(work, deadline).await
    }

    pub async fn deliver_notifications(&self) -> Result<()> {
        self.outbox.deliver_notifications().await
    }
}

/// Upkeep and repairs.
impl Job {
    pub async fn adopt(&self, dry_run: bool, deadline: &Deadline) -> Result<Adopted> {
        self.maintenance.adopt(dry_run, deadline).await
    }

    pub async fn compact(&self, dry_run: bool, deadline: &Deadline) -> Result<Compacted> {
        let mut done = self.scheduler.compact(dry_run, deadline).await?;
        if let Some(members) = self.scheduler.members.as_ref().filter(|_| !dry_run) {
            done.add(members.compact(deadline).await?);
        }
        Ok(done)
    }

    pub async fn mend(&self, dry_run: bool, deadline: &Deadline) -> Result<Comparison> {
        let run = self.runtime.new_id();
        let load = Load::new(&self.scheduler.loader, &run, deadline);
        if dry_run { Box::pin(load.compare()).await } else { Box::pin(load.mend()).await }
    }

    pub async fn skip(&self, request: &SkipRequest, deadline: &Deadline) -> Result<Marked> {
        self.maintenance.skip(request, deadline).await
    }

    pub async fn repair(
        &self,
        force: bool,
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Repaired> {
        self.maintenance.repair(force, dry_run, deadline).await
    }

    pub async fn alter(
        &self,
        changes: &[ColumnChange],
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Altered> {
        self.maintenance.alter(changes, dry_run, deadline).await
    }

    pub async fn repartition(&self, dry_run: bool, deadline: &Deadline) -> Result<Repartitioned> {
        self.maintenance.repartition(dry_run, deadline).await
    }

    pub async fn reload(
        &self,
        request: &ReloadRequest,
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Reloaded> {
        self.maintenance.reload(request, dry_run, deadline).await
    }

    pub async fn recover(
        &self,
        force: bool,
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Recovered> {
        self.maintenance.recover(force, dry_run, deadline).await
    }

    pub async fn rewind(&self, request: &RewindRequest, deadline: &Deadline) -> Result<Rewinding> {
        self.maintenance.rewind(request, deadline).await
    }

    pub async fn unload(
        &self,
        written: &str,
        dry_run: bool,
        deadline: &Deadline,
    ) -> Result<Marked> {
        self.maintenance.unload(written, dry_run, deadline).await
    }
}

/// Questions.
impl Job {
    pub async fn explain(&self, written: &str) -> Result<Explanation> {
        self.inspector.explain(written).await
    }

    pub async fn sample_files(&self, most: usize) -> Result<Vec<Object>> {
        self.inspector.sample_files(most).await
    }

    pub fn admits(&self, location: &str) -> bool {
        self.inspector.admits(location)
    }

    pub async fn preview(&self, location: &str, limit: usize) -> Result<Preview> {
        self.inspector.preview(location, limit).await
    }

    pub async fn preview_alone(&self, location: &str, limit: usize) -> Result<Preview> {
        self.inspector.preview_alone(location, limit).await
    }

    pub async fn glance(&self, location: &str, limit: usize) -> Result<Preview> {
        self.inspector.glance(location, limit).await
    }

    pub async fn show(&self, limit: usize) -> Result<Shown> {
        self.inspector.show(limit).await
    }

    pub(crate) async fn relation(&self, query: &dyn Query) -> Result<Arc<dyn Relation>> {
        self.inspector.relation(query).await
    }

    pub(crate) async fn quarantined(&self, name: &str) -> Result<Arc<dyn Relation>> {
        self.inspector.quarantined(name).await
    }

    pub async fn status(&self, list: HeldList) -> Result<Status> {
        self.inspector.status(list).await
    }

    pub async fn schema(&self) -> Result<SchemaReport> {
        self.inspector.schema().await
    }

    pub async fn file_sizes(&self) -> Result<Vec<u64>> {
        self.inspector.file_sizes().await
    }

    pub async fn checks(&self) -> Vec<(&'static str, Result<()>)> {
        self.inspector.checks().await
    }

    pub async fn verify(&self, compares: bool, deadline: &Deadline) -> Result<Verification> {
        self.inspector.verify(compares, deadline).await
    }

    pub async fn held_files(&self) -> Result<Vec<HeldFile>> {
        self.ledger.held_files().await
    }

    pub async fn count_held(&self) -> Result<usize> {
        Ok(self.ledger.first_held().await?.1)
    }
}
