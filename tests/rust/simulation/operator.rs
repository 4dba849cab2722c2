//! A person who changes the job's table or rebuilds its ledger while the workers go on, with a
//! command that meets faults and deadlines, and may be killed at any moment.

use std::{cell::Cell, sync::Arc, time::Duration};

use lakemark_core::{
    Alteration, ColumnChange, Deadline, Erased, Error, Job, ReloadRequest, Request, Result, Type,
    arrow::{array::AsArray, datatypes::Int64Type},
    erase,
};
use lakemark_formats::ParquetFile;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{
    CALM,
    scenario::{ARRIVALS, ERASED, LEASE, Mode, Scenario},
    worker::{self, Role},
};
use crate::world::{FOREIGN_FILES, Faults, Link, SOURCE, State, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    /// The ledger is lost, or put back to an earlier state.
    Recover,
    Alter,
    Repartition,
    Reload,
    Erase,
}

/// The operation of a scenario, and how far it has come.
pub(super) struct Operator {
    pub(super) operation: Operation,
    /// The number of the table's commits when it first succeeded.
    pub(super) done_at: Cell<Option<usize>>,
    /// A backup is restored to a new place, so no process goes on from the old ledger to it.
    pub(super) restarts_workers: Notify,
}

impl Operation {
    /// Whether a job may rightly answer with `error` while this is under way.
    pub(super) fn explains(self, error: &Error) -> bool {
        let words: &[&str] = match self {
            Self::Recover => &["lakemark recover", "has no run", "which is not a column"],
            Self::Repartition => &["partition_by"],
            Self::Reload => &["nothing was reloaded"],
            Self::Alter | Self::Erase => &[],
        };
        words.iter().any(|words| error.to_string().contains(words))
    }

    pub(super) fn suits(self, mode: Mode) -> bool {
        match self {
            Self::Recover => true,
            Self::Alter | Self::Erase => mode != Mode::Database,
            Self::Repartition | Self::Reload => {
                !matches!(mode, Mode::Database | Mode::OverwritePartitions)
            }
        }
    }
}

/// Makes the operation once. `false` if it has more to do.
async fn operate(
    operation: Operation,
    scenario: &Scenario,
    link: Link,
    deadline: &Deadline,
) -> Result<bool> {
    let config = scenario.config_after(operation);
    let job = link.clone().job_of(&config, scenario.tuning, false);
    match operation {
        Operation::Recover => job.recover(false, false, deadline).await.map(drop)?,
        Operation::Alter => {
            let change =
                |path: &str, alteration| ColumnChange { path: path.to_owned(), alteration };
            let mut changes = vec![
                change("cost", Alteration::Rename("price".to_owned())),
                ColumnChange::retype("price", Type::Double),
            ];
            changes
                .extend((scenario.mode != Mode::Upsert).then(|| change("key", Alteration::Drop)));
            job.alter(&changes, false, deadline).await?;
        }
        Operation::Repartition => job.repartition(false, deadline).await.map(drop)?,
        Operation::Reload => {
            job.reload(&ReloadRequest::default(), false, deadline).await.map(drop)?
        }
        Operation::Erase => {
            return Ok(erase_row(scenario, link, deadline).await?.not_erased.is_empty());
        }
    }
    Ok(true)
}

async fn erase_row(scenario: &Scenario, link: Link, deadline: &Deadline) -> Result<Erased> {
    let job_of = |config: &String| link.clone().job_of(config, scenario.tuning, false);
    let config = scenario.config_after(Operation::Erase);
    let followers: Vec<_> = scenario.follower.iter().map(job_of).collect();
    let values = [("id".to_owned(), ERASED.to_string())];
    erase(&job_of(&config), &followers, &values, false, deadline).await
}

fn is_of_job(partition: &str) -> bool {
    partition.starts_with("t#")
}

pub(super) async fn live(
    world: &World,
    scenario: &Scenario,
    operator: &Operator,
) -> Result<(), String> {
    let (mut rng, operation) = (world.with(|state| state.rng.fork()), operator.operation);
    let end = world.now() + ARRIVALS + LEASE;
    sleep(ARRIVALS.mul_f64(rng.f64() / 2.0)).await;
    let backup = world.with(|state| state.items.clone());
    sleep(ARRIVALS.mul_f64(rng.f64() / 2.0)).await;
    if operation == Operation::Recover {
        // Before the first commit there is nothing to recover from.
        while world.with(|state| state.table.history.is_empty()) && world.now() < end {
            sleep(Duration::from_millis(10)).await;
        }
        let is_restored = rng.bool();
        if is_restored {
            operator.restarts_workers.notify_waiters();
        }
        world.with(|state| {
            let has_table = !state.table.history.is_empty();
            state.items.retain(|key, _| !(has_table && is_of_job(&key.partition)));
            state.items.extend(
                backup
                    .into_iter()
                    .filter(|(key, _)| has_table && is_restored && is_of_job(&key.partition)),
            );
        });
    }

    while world.now() < end {
        let chance = rng.choice([0.0, 0.002, 0.01]).unwrap();
        let faults =
            Faults { chance, latency: Duration::from_millis(rng.u64(2..30)), stall: LEASE * 3 };
        let lifetime =
            if rng.u8(..3) == 0 { Duration::from_millis(rng.u64(..1000)) } else { ARRIVALS * 2 };
        let deadline = Deadline::new(
            (rng.u8(..3) == 0).then(|| world.now() + Duration::from_millis(rng.u64(..600))),
        );
        match timeout(
            lifetime,
            operate(operation, scenario, Link { faults, ..world.link() }, &deadline),
        )
        .await
        {
            Ok(Ok(true)) => operator.note_done(world),
            Ok(Err(error)) if !worker::is_expected(&error, scenario, Role::Loader) => {
                return Err(format!("{operation:?}: {:?}: {error}", error.kind()));
            }
            _ => {}
        }
        sleep(Duration::from_millis(rng.u64(..2000))).await;
    }
    Ok(())
}

impl Operator {
    fn note_done(&self, world: &World) {
        self.done_at
            .set(self.done_at.get().or(Some(world.with(|state| state.table.history.len()))));
    }

    /// Makes the operation once more when all is calm, and checks what it must have achieved.
    pub(super) async fn finish(&self, world: &World, scenario: &Scenario) -> Result<(), String> {
        let (operation, deadline) = (self.operation, Deadline::new(None));
        sleep(CALM).await;
        let has_rows = world.with(|state| !state.table.history.is_empty());
        match operate(operation, scenario, world.link(), &deadline).await {
            Ok(true) => self.note_done(world),
            Err(error)
                if !has_rows || (operation == Operation::Reload && operation.explains(&error)) =>
            {
                return Ok(());
            }
            other => return Err(format!("{operation:?} at rest: {other:?}")),
        }
        if operation != Operation::Erase {
            return Ok(());
        }
        let Some(trace) = world.with(|state| trace_in(state)) else { return Ok(()) };
        // The other engine may also drop the record of a file of the job's, which is then named.
        let erased = erase_row(scenario, world.link(), &deadline).await.unwrap();
        match erased.tables.iter().flat_map(|it| &it.out_of_reach).any(|it| it.contains("/part-")) {
            true => Ok(()),
            false => Err(format!("{trace} has the erased row")),
        }
    }

    /// Checks a job that has come to rest.
    pub(super) async fn check(
        &self,
        world: &World,
        scenario: &Scenario,
        job: &Job,
    ) -> Result<(), String> {
        let Some(done_at) = self.done_at.get() else { return Ok(()) };
        let columns = async || {
            let columns = job.schema().await.unwrap().columns.into_iter();
            // The ledger may know of a column that no row has brought to the table.
            columns.map(|it| it.name).filter(|name| !name.starts_with("extra")).collect::<Vec<_>>()
        };
        let names = columns().await;
        let has = |name: &str| names.iter().any(|it| it == name);
        let is_sound = match self.operation {
            Operation::Alter => {
                has("price") && !has("cost") && has("key") == (scenario.mode == Mode::Upsert)
            }
            Operation::Erase => world.with(|state| {
                state.table.history[done_at..].iter().all(|it| !it.contains(&ERASED))
            }),
            Operation::Repartition => world.with(|state| {
                let mut files = state.table.live.values();
                files.all(|file| file.rows.iter().all(|row| row % 100 == file.rows[0] % 100))
            }),
            Operation::Recover | Operation::Reload => true,
        };
        if !is_sound {
            return Err(format!("{:?} has not lasted; the columns are {names:?}", self.operation));
        }

        // Whatever the job has been through, a ledger that is rebuilt now says the same of it.
        let deadline = Deadline::new(None);
        let standing = async || {
            let mut states = Vec::new();
            for path in
                scenario.data_paths().into_iter().filter(|_| scenario.mode != Mode::Database)
            {
                states.push(job.explain(path).await.unwrap().state);
            }
            (states, columns().await, world.with(|state| state.table.rows()))
        };
        let before = standing().await;
        world.with(|state| state.items.retain(|key, _| !is_of_job(&key.partition)));
        let again = async {
            job.recover(false, false, &deadline).await?;
            job.run(Request::default(), &deadline).await
        };
        let run = again.await.map_err(|error| format!("the last recovery: {error}"))?;
        let after = standing().await;
        if before != after || run.error.is_some() || run.tally.rows.written > 0 {
            return Err(format!("a recovery made {after:?} of {before:?}, and then {run:?}"));
        }
        Ok(())
    }
}

/// A file outside the source, or an item of the ledger, that has the erased row's id.
fn trace_in(state: &State) -> Option<String> {
    let has = |bytes: &[u8]| {
        let spellings = [ERASED.to_string().into_bytes(), ERASED.to_le_bytes().into()];
        spellings.iter().any(|it| bytes.windows(it.len()).any(|window| window == it))
    };
    // The other engine may drop the only record that a file of its own is dead.
    let is_reachable =
        |location: &str| !location.starts_with(SOURCE) && !location.contains(FOREIGN_FILES);
    let mut files = state.files.iter().filter(|(location, _)| is_reachable(location));
    let file = files.find(|(location, (_, bytes))| {
        let Ok(mut file) = ParquetFile::open(Arc::new(bytes.clone()), None) else {
            return has(bytes);
        };
        std::iter::from_fn(|| file.next_batch().unwrap()).any(|rows| {
            let ids = rows.column_by_name("id").and_then(|ids| ids.as_primitive_opt::<Int64Type>());
            let is_in_checkpoint =
                location.contains("checkpoint") && has(format!("{rows:?}").as_bytes());
            is_in_checkpoint || ids.is_some_and(|ids| ids.values().contains(&ERASED))
        })
    });
    let item = state.items.iter().find(|(_, item)| has(item.body.as_bytes()));
    file.map(|(location, _)| location.clone()).or(item.map(|(key, _)| format!("{key:?}")))
}
