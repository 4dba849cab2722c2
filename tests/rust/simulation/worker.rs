//! A worker that does whatever a Lambda function or a person might, and may die at any moment.

use std::time::Duration;

use chrono::TimeDelta;
use lakemark_core::{
    ColumnChange, Deadline, Error, ErrorKind, Job, Request, Result, RewindRequest, RewindTo, Type,
    Work, inspect::Difference,
};
use tokio::time::{sleep, timeout};

use super::scenario::{ARRIVALS, LEASE, Mode, Scenario};
use crate::world::{Faults, Link, SOURCE, TARGET, World};

/// What a job may rightly answer before it has loaded anything.
const TOO_EARLY: [&str; 4] =
    ["has loaded nothing", "has no column", "is not loaded", "was rewound meanwhile"];

/// Which job a worker works for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role<'a> {
    Loader,
    /// With that job's config.
    Follower(&'a str),
}

/// Whether faults, races and deadlines alone can cause `error`.
pub(crate) fn is_retryable(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Transient | ErrorKind::Conflict | ErrorKind::Stopped)
}

/// Whether a job may rightly answer with `error`.
pub(super) fn is_expected(error: &Error, scenario: &Scenario, role: Role) -> bool {
    let says = |words: &str| error.to_string().contains(words);
    is_retryable(error)
        || TOO_EARLY.into_iter().any(says)
        || scenario.operator.as_ref().is_some_and(|it| it.operation.explains(error))
|| (scenario.has_damage && says(" is damaged"))
        // The upstream table keeps its removed files for only a second.
        || (role != Role::Loader && error.is(ErrorKind::Missing) && says(TARGET))
}

pub(super) async fn live(world: &World, scenario: &Scenario, role: Role<'_>) -> Result<(), String> {
    let mut rng = world.with(|state| state.rng.fork());
    let end = world.now() + ARRIVALS + LEASE;
    let faults = Faults {
        chance: rng.choice([0.0, 0.002, 0.01, 0.03]).unwrap(),
        latency: Duration::from_millis(rng.u64(2..60)),
        stall: LEASE * 3,
    };
    let skew = TimeDelta::milliseconds(if rng.u8(..3) == 0 { rng.i64(-3000..3000) } else { 0 });
    let start = |has_queue| {
        let link = Link { faults, skew, ..world.link() };
        match role {
            Role::Loader => link.job_of(&scenario.current_config(), scenario.tuning, has_queue),
            Role::Follower(config) => link.job_of(config, scenario.tuning, false),
        }
    };

    let mut job = start(rng.bool());
    while world.now() < end {
        let lifetime =
            if rng.u8(..5) == 0 { Duration::from_millis(rng.u64(..1500)) } else { ARRIVALS * 2 };
        let deadline = Deadline::new(
            (rng.u8(..3) == 0).then(|| job.now() + Duration::from_millis(rng.u64(..1200))),
        );
        let choices = rng.fork();
        let work = async {
            match role {
                Role::Loader => act(world, scenario, &job, &deadline, choices).await,
                Role::Follower(_) => follow(&job, &deadline, choices).await,
            }
        };
        let restart = async {
            match &scenario.operator {
                Some(operator) => operator.restarts_workers.notified().await,
                None => std::future::pending().await,
            }
        };
        let outcome = tokio::select! {
            biased;
            () = restart => Err(()),
            outcome = timeout(lifetime, work) => outcome.map_err(drop),
        };
        match outcome {
            Err(()) => job = start(rng.bool()),
            Ok(Err(error)) if !is_expected(&error, scenario, role) => {
                return Err(format!("{:?}: {error}", error.kind()));
            }
            Ok(Err(error)) if error.is(ErrorKind::Config) && scenario.operator.is_some() => {
                job = start(rng.bool())
            }
            Ok(_) => {}
        }
        sleep(Duration::from_millis(rng.u64(..2500))).await;
    }
    Ok(())
}

/// Does `work`, and all that follows from it.
pub(crate) async fn drive(job: &Job, mut work: Vec<Work>, deadline: &Deadline) -> Result<()> {
    while let Some(one) = work.pop() {
        work.extend(job.work(one, deadline).await?.next);
    }
    Ok(())
}

async fn follow(job: &Job, deadline: &Deadline, mut rng: fastrand::Rng) -> Result<()> {
    match rng.u8(..5) {
        0..=1 => job.run(Request::default(), deadline).await.map(drop),
        2..=3 => drive(job, job.tick(deadline).await?.next, deadline).await,
        _ => job.compact(false, deadline).await.map(drop),
    }
}

/// Takes a message from the queue, or does one thing at random.
async fn act(
    world: &World,
    scenario: &Scenario,
    job: &Job,
    deadline: &Deadline,
    mut rng: fastrand::Rng,
) -> Result<()> {
    // A message stays in the queue half the time, to be delivered again.
    let message = world.with(|state| {
        let index = (!state.messages.is_empty() && rng.bool())
            .then(|| rng.usize(..state.messages.len()))?;
        Some(if rng.bool() { state.messages.remove(index) } else { state.messages[index].clone() })
    });
    if let Some(message) = message {
        let work = serde_json::from_str::<serde_json::Value>(&message).unwrap()[Work::KEY].take();
        return drive(job, vec![serde_json::from_value(work).unwrap()], deadline).await;
    }

    match rng.u8(..21) {
        0..=7 if scenario.mode == Mode::Database => {
            job.run(Request::default(), deadline).await.map(drop)
        }
        0..=7 => {
            let some = scenario.paths().into_iter().filter(|_| rng.bool());
            let locations = some.map(|path| format!("{SOURCE}{path}")).collect();
            job.arrive(locations, deadline).await.map(drop)
        }
        8..=10 => job.run(Request::default(), deadline).await.map(drop),
        11..=13 => drive(job, job.tick(deadline).await?.next, deadline).await,
        14..=16 => job.compact(false, deadline).await.map(drop),
        17 => {
            let ty = rng.choice([Type::Double, Type::String, Type::Long]).unwrap();
            job.alter(&[ColumnChange::retype("cost", ty)], false, deadline).await.map(drop)
        }
        18 => job.rewind(&draw_rewind(&mut rng, scenario, job), deadline).await.map(drop),
        19 if scenario.may_unload() => {
            job.unload(rng.choice(scenario.data_paths()).unwrap(), false, deadline).await.map(drop)
        }
        _ => verify(job, deadline).await,
    }
}

fn draw_rewind(rng: &mut fastrand::Rng, scenario: &Scenario, job: &Job) -> RewindRequest {
    // A forced rewind across an upsert or an overwrite gives up rows that only a reset
    // brings back.
    let is_whole =
        matches!(scenario.mode, Mode::Upsert | Mode::OverwritePartitions) || rng.u8(..3) == 0;
    let to = if is_whole {
        RewindTo::Start
    } else {
        RewindTo::Time(job.now() - Duration::from_millis(rng.u64(..6000)))
    };
    RewindRequest {
        to,
        keep_output: false,
        force: true,
        include_skipped: false,
        include_adopted: false,
        dry_run: false,
    }
}

/// Whether it only counts the rows that another engine added.
pub(super) fn is_foreign(difference: &Difference) -> bool {
    difference.kind == "unexpected_rows" && difference.reason.contains("of no batch")
}

/// Fails on any difference that work under way does not explain.
async fn verify(job: &Job, deadline: &Deadline) -> Result<()> {
    let found = job.verify(false, deadline).await?;
    // A late copy into a plain folder stays until the next clean-up.
    let wrong = found.differences.iter().find(|difference| {
        !["held", "not_loaded", "unexpected_data_file", "unfinished_erasure"]
            .contains(&difference.kind)
            && !is_foreign(difference)
    });
    wrong.map_or(Ok(()), |difference| Err(Error::bug(format_args!("verify found {difference:?}"))))
}
