//! Work that one worker hands to another.

use std::time::Duration;

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tracing::Instrument;

use super::{Run, Scheduler, step::Step};
use crate::{Deadline, Error, Result, Tally, ledger::is_default, model::BatchId, ports::Queue};

/// Lambda's own check on loops is off, so this is the end of one.
const MAX_HOPS: u32 = 5000;
/// With keys of 1,024 bytes, a message of this many files is still within SQS's limit.
pub(super) const FILES_PER_MESSAGE: usize = 200;
const CONCURRENT_SENDS: usize = 16;
/// Waiting costs less in a queue than in a worker.
pub(super) const PATIENCE_WITH_QUEUE: Duration = Duration::from_secs(2);
const LONGEST_DELAY: Duration = Duration::from_secs(30);

/// A message from one worker to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub job: String,
    task: Task,
    /// How many workers have handed it on.
    #[serde(default, skip_serializing_if = "is_default")]
    hops: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Task {
    Step(Box<Step>),
    /// Files whose events were acknowledged before they were loaded.
    Arrive(Vec<String>),
    /// A batch that was saved part way.
    Resume(BatchId),
    /// Start the runs that are waiting.
    Wake,
}

/// What came of some [`Work`].
#[derive(Debug, Default)]
pub struct Worked {
    /// What this worker itself loaded.
    pub tally: Tally,
    /// The run, if this ended it.
    pub run: Option<Run>,
    /// The first steps of runs that this started, for a process with no queue to do.
    pub next: Vec<Work>,
    /// The runs that were found to have died.
    pub dead_runs: u64,
    /// From a family's tick: the files that its members hold.
    pub held_by_members: usize,
}

impl Worked {
    /// Only the later of two runs is kept.
    pub(super) fn add(&mut self, other: Self) {
        self.tally.add(other.tally);
        self.run = other.run.or(self.run.take());
        self.next.extend(other.next);
        self.dead_runs += other.dead_runs;
    }
}

impl Work {
    /// The JSON key under which a queue's message holds one.
    pub const KEY: &str = "lakemark";
}

impl Scheduler {
    /// An error means that the same work is to be tried again.
    pub(crate) async fn work(&self, work: Work, deadline: &Deadline) -> Result<Worked> {
        if let Some(members) = self
            .members
            .as_ref()
            .filter(|_| ![&self.settings.name, &self.settings.ledger_name].contains(&&work.job))
        {
            return Box::pin(members.named(&work.job).await?.work(work, deadline)).await;
        }
        let Work { task, hops, .. } = work;
        if hops > MAX_HOPS {
            return Err(Error::blocked(format!(
                "work for job {:?} was handed on {MAX_HOPS} times and is still not done. \
                 Finish it with `lakemark run`",
                self.settings.name
            )));
        }
        match task {
            Task::Step(step) => {
                self.step(&step, hops, deadline).instrument(self.settings.log_span(&step.run)).await
            }
            Task::Arrive(locations) => self.load_arrivals(locations, hops, deadline).await,
            Task::Resume(batch) => self.resume_saved(&batch, hops, deadline).await,
            Task::Wake => self.start_waiting().await,
        }
    }

    pub(crate) fn new_work(&self, task: Task, hops: u32) -> Work {
        Work { job: self.settings.name.clone(), task, hops }
    }

    pub(super) fn queue(&self) -> Result<&dyn Queue> {
        self.queue.as_deref().ok_or_else(|| {
            Error::config(
                "no queue is configured. Set `queue_url` or LAKEMARK_QUEUE_URL to the stack's \
                 QueueUrl output",
            )
        })
    }

    pub(super) async fn send(&self, work: Vec<Work>, delay: Duration) -> Result<()> {
        let queue = self.queue()?;
        let send = |work| queue.send(serde_json::json!({Work::KEY: work}).to_string(), delay);
        for some in work.chunks(CONCURRENT_SENDS) {
            try_join_all(some.iter().map(send)).await?;
        }
        Ok(())
    }

    /// How long to wait for a file that another worker has: until its lease would have run out.
    pub(super) fn patience(&self) -> Duration {
        self.settings.lease + Duration::from_secs(1)
    }

    /// Work that only ran out of time goes on at once. Otherwise another worker is to finish first.
    pub(super) fn delay_before_retry(&self, deadline: &Deadline) -> Duration {
        if deadline.is_reached(&self.runtime) {
            Duration::ZERO
        } else {
            LONGEST_DELAY.min(self.settings.lease / 2)
        }
    }
}
