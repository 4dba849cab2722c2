//! `watch`: the ticks and the file events of a deployed stack, in one process.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use lakemark_backends::{Project, Setup};
use lakemark_core::{
    Deadline, Error, Job, Result, Run, Worked,
    ports::{Time, Tuning},
};
use notify::{RecommendedWatcher, RecursiveMode, Watcher as _};
use tokio::{
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time::{MissedTickBehavior, interval},
};

use crate::context::Context;

/// A file that has not changed for this long is taken to be complete.
const SETTLE: Duration = Duration::from_secs(2);
/// Sources are also listed this often: buckets and network drives send no events here.
const POLL: Duration = Duration::from_secs(60);
const COMPACTION: Duration = Duration::from_secs(3600);
/// How often chores are looked at, and with them whether Ctrl-C was pressed.
const PULSE: Duration = Duration::from_millis(100);

/// Something that is done for a job again and again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Chore {
    Tick,
    Notify,
    Poll,
    Load,
    Compact,
}

/// What a task yields.
enum Finished {
    Worked(Box<Worked>),
    /// Locations with their fingerprints.
    Found(Vec<(String, String)>),
    Nothing,
}

impl Finished {
    fn worked(worked: Result<Worked>) -> Result<Self> {
        worked.map(|worked| Self::Worked(Box::new(worked)))
    }
}

/// One job, and what is pending for it.
struct Watched<'a> {
    job: &'a Job,
    /// Where file events come from, if the source is on this machine.
    folder: Option<PathBuf>,
    /// Files and folders, with the time from which they count as complete.
    changing: BTreeMap<String, Time>,
    /// What the last listing found to be new, so that it is announced only once.
    announced: BTreeSet<(String, String)>,
    due: BTreeMap<Chore, Time>,
    /// At most one of each is under way.
    busy: BTreeSet<Chore>,
    /// Each chore's last error, so that one which repeats is logged once.
    errors: BTreeMap<Option<Chore>, String>,
}

/// A task's result, and whose it is.
struct Done {
    /// The job's place among those that are watched.
    index: usize,
    /// `None` for a step of a run that a chore started.
    chore: Option<Chore>,
    finished: Result<Finished>,
}

type Pending<'a> = LocalBoxFuture<'a, Result<Finished>>;
type Task<'a> = LocalBoxFuture<'a, Done>;
type FileEvent = notify::Result<notify::Event>;

fn task(index: usize, chore: Option<Chore>, pending: Pending<'_>) -> Task<'_> {
    pending.map(move |finished| Done { index, chore, finished }).boxed_local()
}

pub(super) async fn watch(context: &Context, job: Option<&str>, every: Duration) -> Result<()> {
    let project = context.project_with(&Setup {
        tuning: Tuning { settle: SETTLE, ..Tuning::default() },
        ..context.setup.clone()
    })?;
    let clock = &project.ports.clock;
    let deadline = context.start_writing();

    let jobs = project.select(job).await?;
    let mut watched: Vec<_> = jobs.iter().map(|job| Watched::new(&project, job)).collect();
    let (sender, mut events) = unbounded_channel();
    let _watcher = watch_folders(&watched, sender)?;
    let names: Vec<_> = watched.iter().map(|one| one.job.name()).collect();
    tracing::info!("watching {}; stop with Ctrl-C", names.join(", "));

    let mut tasks = FuturesUnordered::<Task>::new();
    let mut pulse = interval(PULSE);
    pulse.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // After Ctrl-C no chore starts, and those under way get to give up their claims.
    while !(deadline.is_cancelled() && tasks.is_empty()) {
        tokio::select! {
            Some(Done { index, chore, finished }) = tasks.next() => {
                let job = watched[index].job;
                let worked = watched[index].finish(chore, finished, clock.now());
                if let Some(run) = &worked.run {
                    print_run(context, run)?;
                }
                for work in worked.next {
                    let step = job.work(work, deadline).map(Finished::worked).boxed_local();
                    tasks.push(task(index, None, step));
                }
            }
            Some(event) = events.recv() => {
                for one in &mut watched {
                    one.notice(&event, clock.now());
                }
            }
            _ = pulse.tick() => {
                if !deadline.is_cancelled() {
                    for (index, one) in watched.iter_mut().enumerate() {
                        tasks.extend(one.start_due(index, clock.now(), every, deadline));
                    }
                }
            }
        }
    }
    Ok(())
}

/// Sends the events of the jobs' folders for as long as the result is kept.
fn watch_folders(
    watched: &[Watched],
    sender: UnboundedSender<FileEvent>,
) -> Result<RecommendedWatcher> {
    let mut watcher = notify::recommended_watcher(move |event: FileEvent| drop(sender.send(event)))
        .map_err(|cause| Error::blocked(format!("cannot watch folders: {cause}")))?;
    for folder in watched.iter().filter_map(|one| one.folder.as_ref()) {
        watcher.watch(folder, RecursiveMode::Recursive).map_err(|cause| {
            Error::blocked(format!(
                "cannot watch {}: {cause}. Check that the folder exists",
                folder.display()
            ))
        })?;
    }
    Ok(watcher)
}

fn print_run(context: &Context, run: &Run) -> Result<()> {
    context.answer(run, |run| format!("{}: {}", run.job, run.summary()))?;
    if let Some(error) = &run.error {
        tracing::error!("job {}: {error}", run.job);
    }
    Ok(())
}

impl<'a> Watched<'a> {
    fn new(project: &Project, job: &'a Job) -> Self {
        let folder = match job.settings().source_folder() {
            Some(source) if job.settings().loads_on_arrival() => project.local_folder(source),
            _ => None,
        };
        // The first listing waits for files that were written just before the watch began.
        let due = [(Chore::Poll, job.now() + SETTLE), (Chore::Compact, job.now() + POLL)].into();
        Self {
            job,
            folder,
            changing: BTreeMap::new(),
            announced: BTreeSet::new(),
            due,
            busy: BTreeSet::new(),
            errors: BTreeMap::new(),
        }
    }

    /// Notes the files that `event` says have changed.
    fn notice(&mut self, event: &FileEvent, now: Time) {
        let job = self.job;
        let (Some(folder), Some(source)) = (&self.folder, job.settings().source_folder()) else {
            return;
        };

        let mut needs_listing = false;
        match event {
            Ok(event) if event.need_rescan() => needs_listing = true,
            Ok(event) if event.kind.is_access() || event.kind.is_remove() => {}
            Ok(event) => {
                for path in &event.paths {
                    let Ok(key) = path.strip_prefix(folder) else { continue };
                    let location = format!("{source}{}", key.display());
                    if path.is_dir() {
                        needs_listing = true;
                    } else if job.addressee(&location).is_some() {
                        self.changing.insert(location, now + SETTLE);
                    }
                }
            }
            Err(_) => needs_listing = true,
        }

        // Events were lost, or a folder came with files in it.
        if needs_listing {
            self.due.entry(Chore::Poll).and_modify(|due| *due = (*due).min(now + SETTLE));
        }
    }

    /// Starts each chore that is due and not under way.
    fn start_due(
        &mut self,
        index: usize,
        now: Time,
        every: Duration,
        deadline: &'a Deadline,
    ) -> Vec<Task<'a>> {
        let periods = [
            (Chore::Tick, every),
            (Chore::Notify, every),
            (Chore::Poll, POLL),
            (Chore::Load, Duration::ZERO),
            (Chore::Compact, COMPACTION),
        ];

        let mut tasks = Vec::new();
        for (chore, period) in periods {
            if self.busy.contains(&chore) || self.due.get(&chore).is_some_and(|due| *due > now) {
                continue;
            }
            if let Some(pending) = self.start(chore, now, deadline) {
                self.due.insert(chore, now + period);
                self.busy.insert(chore);
                tasks.push(task(index, Some(chore), pending));
            }
        }
        tasks
    }

    /// `None` if there is nothing to do.
    fn start(&mut self, chore: Chore, now: Time, deadline: &'a Deadline) -> Option<Pending<'a>> {
        let job = self.job;
        Some(match chore {
            Chore::Tick => job.tick(deadline).map(Finished::worked).boxed_local(),
            Chore::Notify => job
                .deliver_notifications()
                .map(|done| done.map(|()| Finished::Nothing))
                .boxed_local(),
            Chore::Poll => {
                job.awaited(deadline).map(|found| found.map(Finished::Found)).boxed_local()
            }
            Chore::Compact => job
                .compact(false, deadline)
                .map(|done| done.map(|_| Finished::Nothing))
                .boxed_local(),
            Chore::Load => {
                let settled = self.take_settled(now);
                if settled.is_empty() {
                    return None;
                }
                job.arrive(settled, deadline).map(Finished::worked).boxed_local()
            }
        })
    }

    /// Those of one table, so that each of a family's has its own run.
    fn take_settled(&mut self, now: Time) -> Vec<String> {
        let mut table = None;
        let is_next = |location: &String, settled: &mut Time| {
            let own = || self.job.addressee(location);
            *settled <= now && *table.get_or_insert_with(own) == own()
        };
        self.changing.extract_if(.., is_next).map(|(location, _)| location).collect()
    }

    /// Takes in a task's result, and returns what of it is the caller's to print and to continue.
    fn finish(&mut self, chore: Option<Chore>, finished: Result<Finished>, now: Time) -> Worked {
        if let Some(chore) = chore {
            self.busy.remove(&chore);
        }

        let last_error = self.errors.remove(&chore);
        match finished {
            Ok(Finished::Worked(worked)) => return *worked,
            Ok(Finished::Nothing) => {}
            Ok(Finished::Found(found)) => {
                for (location, _) in found.iter().filter(|file| !self.announced.contains(*file)) {
                    self.changing.entry(location.clone()).or_insert(now);
                }
                self.announced = found.into_iter().collect();
            }
            Err(error) => {
                // The next listing finds again whatever was not loaded.
                self.announced.clear();
                let message = error.to_string();
                if last_error.as_ref() != Some(&message) {
                    tracing::error!("job {}: {message}", self.job.name());
                }
                self.errors.insert(chore, message);
            }
        }
        Worked::default()
    }
}
