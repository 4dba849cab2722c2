//! A world in memory, whose time and chance a test controls.

mod catalog;
mod database;
mod faults;
mod forms;
pub(crate) mod iceberg;
mod log;
mod memory;
mod table;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use chrono::TimeDelta;
pub(crate) use faults::{Faults, Link};
pub(crate) use forms::Forms;
use lakemark_core::{
    Error, Job, Message, Result,
    config::{Config, Destination, SecretRef, Surroundings},
    ports::{Compute, Notifier, Ports, Secrets, Time, Tuning, Undelivered},
};
pub(crate) use log::{Content, Edit};
pub(crate) use memory::{Guard, State};
pub(crate) use table::{LiveFile, Row, Table, name};
use tokio::time::Instant;

pub(crate) const SOURCE: &str = "/landing/";
pub(crate) const TARGET: &str = "/lake/";
/// The target of a job that follows the first one's table.
pub(crate) const DOWNSTREAM: &str = "/downstream/";
/// The folder of tables that the world does not follow commit by commit.
pub(crate) const UNWATCHED: &str = "/unwatched/";
/// What the names of another engine's data files start with.
pub(crate) const FOREIGN_FILES: &str = "foreign-";

#[derive(Clone)]
pub(crate) struct World {
    state: Arc<Mutex<State>>,
    began: (Instant, Time),
}

/// Runs `test` on one thread, under a clock that jumps ahead whenever everything waits.
pub(crate) fn simulate<T: Send>(test: impl AsyncFnOnce() -> T + Send) -> T {
    // Unoptimised futures need more than a test's thread has.
    const STACK_BYTES: usize = 64 << 20;
    let run = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
            .block_on(test())
    };
    let outcome = std::thread::scope(|scope| {
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run).unwrap().join()
    });
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            state: Arc::new(Mutex::new(State::new(seed))),
            began: (Instant::now(), "2026-10-17T00:00:00Z".parse().unwrap()),
        }
    }

    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        act(&mut self.state.lock().unwrap())
    }

    pub(crate) fn now(&self) -> Time {
        self.began.1 + (Instant::now() - self.began.0)
    }

    pub(crate) fn put(&self, path: &str, text: &str) {
        self.with(|state| {
            state.put(&format!("{SOURCE}{path}"), text.to_owned().into(), self.now())
        });
    }

    /// A worker's way to this world, with no faults and a true clock.
    pub(crate) fn link(&self) -> Link {
        Link {
            world: self.clone(),
            faults: Faults::default(),
            skew: TimeDelta::zero(),
            listing_time: Duration::ZERO,
            reading_time: Duration::ZERO,
            slow_read: None,
        }
    }
}

impl Link {
    /// A process of its own for the job with these `options`.
    pub(crate) fn job(self, options: &str, tuning: Tuning, has_queue: bool) -> Job {
        let config = format!("[jobs.t]\nsource = {SOURCE:?}\ntarget = {TARGET:?}\n{options}");
        self.job_of(&config, tuning, has_queue)
    }

    /// The same for the one job of a whole `config`.
    pub(crate) fn job_of(self, config: &str, tuning: Tuning, has_queue: bool) -> Job {
        self.job_among(config, "", tuning, has_queue)
    }

    /// The same for the first job whose name starts with `name`.
    pub(crate) fn job_among(
        self,
        config: &str,
        name: &str,
        tuning: Tuning,
        has_queue: bool,
    ) -> Job {
        let around = Surroundings::bare("test", "/state", lakemark_sql::DataFusion);
        let link = Arc::new(self);
        let ports = Ports {
            ledger: link.clone(),
            store: link.clone(),
            clock: link.clone(),
            random: link.clone(),
            queue: has_queue.then(|| link.clone() as _),
            notifier: link.clone(),
            catalog: link.clone(),
            secrets: Arc::new(Absent),
            database: link,
            compute: Compute::inline(),
            tuning,
            progress: Arc::default(),
        };
        let mut jobs = Config::parse(config, around).unwrap().jobs.into_iter();
        Job::new(jobs.find(|job| job.name.starts_with(name)).unwrap(), ports)
    }
}

#[async_trait]
impl Notifier for Link {
    async fn send(&self, _: &Destination, message: &Message) -> Result<(), Undelivered> {
        if let Some(pause) = self.world.with(|state| state.receiver_asks_for.take()) {
            return Err(Undelivered { error: Error::transient("429"), retry_after: Some(pause) });
        }
        let message = message.clone();
        let deliver = move |state: &mut State, now| {
            state.delivered.push((now, message));
            Ok(())
        };
        Ok(self.call(deliver).await?)
    }
}

struct Absent;

#[async_trait]
impl Secrets for Absent {
    async fn reveal(&self, _: &SecretRef) -> Result<String> {
        Err(Error::config("this world has no secrets"))
    }
}
