//! One invocation: its deadline, and the work that it does within that.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use lakemark_backends::Project;
use lakemark_core::{Deadline, Error, Job, Result, Run, Work, ports::Time};

use crate::metrics::Metrics;

const SHORTEST_MARGIN: Duration = Duration::from_millis(300);
const LONGEST_MARGIN: Duration = Duration::from_secs(45);
/// Lambda allows half an hour at most. A deadline further off than this is not an instant:
/// `cargo lambda watch` sends a length of time.
const LONGEST_INVOCATION: Duration = Duration::from_secs(86_400);

pub(crate) struct Invocation<'a> {
    pub(crate) project: &'a Project,
    pub(crate) deadline: Deadline,
    pub(crate) metrics: Metrics,
}

impl<'a> Invocation<'a> {
    /// Leaves a quarter of the time, within bounds, for committing or handing over.
    pub(crate) fn new(project: &'a Project, deadline_millis: u64) -> Self {
        let now = project.ports.clock.now();
        let plausible = now - LONGEST_INVOCATION..now + LONGEST_INVOCATION;
        let deadline = Time::from_timestamp_millis(deadline_millis.cast_signed());
        let wrap_up = deadline.filter(|time| plausible.contains(time)).map(|deadline| {
            let left = (deadline - now).to_std().unwrap_or_default();
            deadline - (left / 4).clamp(SHORTEST_MARGIN, LONGEST_MARGIN)
        });
        Self { project, deadline: Deadline::new(wrap_up), metrics: Metrics::default() }
    }

    pub(crate) fn now(&self) -> Time {
        self.project.ports.clock.now()
    }

    /// `files` by the table that each is for, with the job or the family that has that table.
    pub(crate) fn addressed<T: Clone>(
        &self,
        files: Vec<T>,
        location: impl Fn(&T) -> &str,
    ) -> Vec<(&'a Job, Vec<T>)> {
        let mut groups = BTreeMap::<_, (_, Vec<_>)>::new();
        for job in &self.project.jobs {
            for file in &files {
                if let Some(name) = job.addressee(location(file)) {
                    groups.entry(name).or_insert((job, Vec::new())).1.push(file.clone());
                }
            }
        }
        groups.into_values().collect()
    }

    /// Loads those of `locations` that concern `job`, and adds the run to `runs`.
    pub(crate) async fn arrive(
        &self,
        job: &Job,
        locations: Vec<String>,
        runs: &mut Vec<Run>,
    ) -> Result<()> {
        let worked = job.arrive(locations, &self.deadline).await.map_err(blame(job))?;
        self.metrics.count(&worked);
        runs.extend(worked.run);
        Ok(())
    }

    /// Does `work`, and whatever follows from it that no queue takes, and adds the runs that end to
    /// `runs`. A failure holds up none of the rest.
    pub(crate) async fn drive(&self, work: Vec<Work>, runs: &mut Vec<Run>) -> Result<()> {
        let mut waiting = VecDeque::from(work);
        let mut outcome = Ok(());
        while let Some(work) = waiting.pop_front() {
            match async { self.project.owner(&work.job)?.work(work, &self.deadline).await }.await {
                Ok(worked) => {
                    self.metrics.count(&worked);
                    runs.extend(worked.run);
                    waiting.extend(worked.next);
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }
}

/// Names the job in an error.
pub(crate) fn blame(job: &Job) -> impl Fn(Error) -> Error {
    |error| error.about(format_args!("job {}", job.name()))
}
