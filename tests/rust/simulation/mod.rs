//! The real protocol code, with workers that race, stall, die and disagree on the time, over calls
//! that fail in every way. Some seeds add another engine, a job downstream, or damage to the log.
//! Others add an operator.
//!
//! `LAKEMARK_TEST_SEEDS=1000..50000` runs other seeds, and `LAKEMARK_TEST_SEEDS=7..8` repeats one.

mod damage;
mod engine;
mod iceberg_engine;
mod operator;
mod scenario;
mod worker;

use std::{collections::BTreeSet, ops::Range, time::Duration};

use futures::future::{OptionFuture, try_join_all};
use lakemark_core::{Alteration, ColumnChange, Deadline, Job, Outcome, Request};
use operator::Operation;
use scenario::{Home, Scenario};
use tokio::time::sleep;
use worker::Role;
pub(crate) use worker::{drive, is_retryable};

use crate::world::{DOWNSTREAM, FOREIGN_FILES, Guard, State, Table, World, name, simulate};

const SEEDS: Range<u64> = 0..1000;
/// Longer than any lease, turn or late write.
const CALM: Duration = Duration::from_secs(120);

/// Every file in the world and every item in its ledger afterwards, and what kinds of commit there
/// were.
pub(crate) struct Trace {
    end: String,
    operations: BTreeSet<String>,
}

/// What a test decides, and not its seed.
#[derive(Clone, Copy, Default)]
struct Variant {
    iceberg: Option<Home>,
    operation: Option<Operation>,
}

async fn play(seed: u64, lacks: Option<Guard>, variant: Variant) -> Result<Trace, String> {
    let world = World::new(seed);
    world.with(|state| state.lacks = lacks);
    play_as(&world, variant).await
}

pub(crate) async fn play_in(world: &World) -> Result<Trace, String> {
    play_as(world, Variant::default()).await
}

async fn play_as(world: &World, Variant { iceberg, operation }: Variant) -> Result<Trace, String> {
    let scenario = Scenario::new(world, iceberg, operation);
    let operator = scenario.operator.as_ref();
    world.with(|state| {
        state.is_erasing = operator.is_some_and(|it| it.operation == Operation::Erase)
    });
    let followers = scenario.follower.iter().flat_map(|config| [Role::Follower(config); 2]);
    let roles = std::iter::repeat_n(Role::Loader, scenario.workers).chain(followers);
    let ((), lived, foreign, _, operated) = futures::join!(
        scenario.fill_source(world),
        try_join_all(roles.map(|role| worker::live(world, &scenario, role))),
        OptionFuture::from(scenario.has_other_engine.then(|| engine::live(world, iceberg))),
        OptionFuture::from(scenario.has_damage.then(|| damage::live(world))),
        OptionFuture::from(operator.map(|operator| operator::live(world, &scenario, operator))),
    );
    lived.and(operated.transpose())?;
    if let Some(operator) = operator {
        operator.finish(world, &scenario).await?;
    }

    let start = |config: &str| world.link().job_of(config, scenario.tuning, false);
    let job = start(&scenario.current_config());
    come_to_rest(&job).await?;
    if let Some(operator) = operator {
        operator.check(world, &scenario, &job).await?;
        come_to_rest(&job).await?;
    }
    if let Some(config) = &scenario.follower {
        rest_following(&start(config)).await.map_err(|fault| format!("downstream: {fault}"))?;
    }

    let mut unloaded = Vec::new();
    for path in scenario.data_paths().into_iter().filter(|_| scenario.may_unload()) {
        let explanation = job.explain(path).await.map_err(|error| error.to_string())?;
        unloaded.extend((explanation.state == "unloaded").then_some(path));
    }
    world.with(|state| check_end(state, &scenario, &unloaded, &foreign.unwrap_or_default()))
}

/// A follower stops if its upstream table has lost a column, until someone does as it advises.
async fn rest_following(job: &Job) -> Result<(), String> {
    loop {
        let Err(fault) = come_to_rest(job).await else { return Ok(()) };
        let advised = fault.split_once(" --drop ").and_then(|(_, rest)| rest.split_once('`'));
        let Some((column, _)) = advised else { return Err(fault) };
        let change = ColumnChange { path: column.to_owned(), alteration: Alteration::Drop };
        job.alter(&[change], false, &Deadline::new(None)).await.map_err(|it| it.to_string())?;
    }
}

/// Has a worker that meets no faults finish what the others left, and verify the result.
async fn come_to_rest(job: &Job) -> Result<(), String> {
    let deadline = Deadline::new(None);
    let settle = async {
        sleep(CALM).await;
        worker::drive(job, job.tick(&deadline).await?.next, &deadline).await?;
        let run = job.run(Request::default(), &deadline).await?;
        // Each deletes the files that the one before it removed.
        for round in 0.. {
            sleep(CALM).await;
            if job.compact(false, &deadline).await?.files_removed == 0 && round > 0 {
                break;
            }
        }
        Ok::<_, lakemark_core::Error>((run, job.verify(false, &deadline).await?))
    };
    let (run, verification) = tokio::time::timeout(CALM * 10, settle)
        .await
        .map_err(|_| "it never came to rest")?
        .map_err(|error| format!("at rest: {error}"))?;

    if run.error.is_some() || !matches!(run.outcome, Outcome::Succeeded | Outcome::Failed) {
        return Err(format!("the last run: {run:?}"));
    }
    if let Some(difference) =
        verification.differences.iter().find(|one| one.kind != "held" && !worker::is_foreign(one))
    {
        return Err(format!("verify found {difference:?}"));
    }
    Ok(())
}

/// Holds the tables' histories against the scenario, and their targets' files against their logs.
fn check_end(
    state: &State,
    scenario: &Scenario,
    unloaded: &[&str],
    foreign: &engine::Record,
) -> Result<Trace, String> {
    let State { table, downstream, .. } = state;
    table.violations.iter().chain(&downstream.violations).next().cloned().map_or(Ok(()), Err)?;
    scenario.check(&table.history, unloaded)?;
    check_foreign_rows(table, foreign)?;
    check_files(state, &scenario.target(), table, foreign.has_dropped_removals)?;
    if scenario.follower.is_some() {
        check_follower(table, downstream)?;
        check_files(state, DOWNSTREAM, downstream, false)?;
    }
    Ok(Trace {
        end: format!("{:?}{:?}", state.files.keys(), state.items),
        operations: table.operations.clone(),
    })
}

/// No commit of the job's loses a row of another engine's, or brings back one that it deleted.
fn check_foreign_rows(table: &Table, foreign: &engine::Record) -> Result<(), String> {
    for (version, rows) in table.history.iter().enumerate() {
        let last = foreign.rows.iter().rfind(|(own, _)| *own <= version);
        let expected = last.map_or(&[][..], |(_, rows)| rows);
        if !rows.iter().filter(|row| **row < 0).eq(expected) {
            return Err(format!(
                "commit {version} has {rows:?}, and the engine's are {expected:?}"
            ));
        }
    }
    Ok(())
}

/// After each of its commits, the table downstream has the rows of some version upstream.
fn check_follower(table: &Table, downstream: &Table) -> Result<(), String> {
    let stray = downstream.history.iter().find(|rows| !table.history.contains(rows));
    if stray.is_some() || downstream.rows() != table.rows() {
        return Err(format!(
            "downstream had {:?}, and upstream {:?}",
            downstream.history, table.history
        ));
    }
    Ok(())
}

/// The target has every live file, and no dead one of the job's.
fn check_files(
    state: &State,
    target: &str,
    table: &Table,
    lacks_removals: bool,
) -> Result<(), String> {
    let in_target = state.files.keys().filter(|location| location.starts_with(target));
    let stored: BTreeSet<_> = in_target
        .filter(|location| !location.contains("_delta_log") && !location.contains("/metadata/"))
        .map(|one| name(one))
        .collect();
    let live: BTreeSet<_> = table.live.keys().map(String::as_str).collect();
    // Once a checkpoint has dropped another engine's removal, nothing proves that the file is dead.
    let is_unprovable = |file: &str| {
        let removal = table.removed.get(file).map(|action| &action["remove"]);
        lacks_removals && removal.is_some_and(|removal| removal["extendedFileMetadata"].is_null())
    };
    let mut dead = stored.difference(&live);
    if !live.is_subset(&stored)
        || dead.any(|file| !file.starts_with(FOREIGN_FILES) && !is_unprovable(file))
    {
        return Err(format!("{target} holds {stored:?}, and the log says {live:?}"));
    }
    Ok(())
}

fn outcome(seed: u64, lacks: Option<Guard>) -> Result<Trace, String> {
    outcome_as(seed, lacks, Variant::default())
}

fn outcome_as(seed: u64, lacks: Option<Guard>, variant: Variant) -> Result<Trace, String> {
    // A world that lacks a guard may also never end.
    let played = std::panic::catch_unwind(|| {
        simulate(async || {
            tokio::time::timeout(CALM * 30, play(seed, lacks, variant))
                .await
                .unwrap_or_else(|_| Err("it hung".to_owned()))
        })
    });
    played.unwrap_or_else(|_| Err("it panicked".to_owned()))
}

/// Plays one seed in ten, each in a world of its own, and fails with every fault that was found.
pub(crate) fn play_some_seeds(play_in: impl AsyncFn(&World) -> Result<(), String> + Sync) {
    let play = |seed| {
        simulate(async || {
            play_in(&World::new(seed)).await.map_err(|fault| format!("seed {seed}: {fault}"))
        })
    };
    let faults: Vec<_> = seeds().step_by(10).map(play).filter_map(Result::err).collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

fn seeds() -> Range<u64> {
    let Ok(given) = std::env::var("LAKEMARK_TEST_SEEDS") else { return SEEDS };
    let (first, end) = given.split_once("..").expect("LAKEMARK_TEST_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Plays one seed in `step` on every core, and returns the kinds of commit that there were.
fn play_seeds(step: usize, variant_of: fn(u64) -> Variant) -> BTreeSet<String> {
    let threads = std::thread::available_parallelism().unwrap().get();
    let share = |first| {
        seeds()
            .step_by(step)
            .skip(first)
            .step_by(threads)
            .map(|seed| {
                outcome_as(seed, None, variant_of(seed))
                    .map(|trace| trace.operations)
                    .map_err(|fault| format!("seed {seed}: {fault}"))
            })
            .collect::<Vec<_>>()
    };
    let outcomes = std::thread::scope(|scope| {
        (0..threads)
            .map(|first| scope.spawn(move || share(first)))
            .collect::<Vec<_>>()
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect::<Vec<_>>()
    });
    let failures: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.clone().err()).collect();
    assert!(failures.is_empty(), "{} seeds failed:\n{}", failures.len(), failures.join("\n"));
    outcomes.into_iter().flatten().flatten().collect()
}

fn in_iceberg(home: Home) -> Variant {
    Variant { iceberg: Some(home), operation: None }
}

#[test]
fn the_same_holds_while_an_operator_changes_the_table_or_recovers_its_ledger() {
    use Operation::{Alter, Erase, Recover, Reload, Repartition};
    let variant_of = |seed: u64| Variant {
        iceberg: [None, None, None, Some(Home::Folder), Some(Home::Catalog)][seed as usize % 5],
        operation: Some(
            [Recover, Alter, Erase, Recover, Repartition, Reload, Recover][seed as usize % 7],
        ),
    };
    play_seeds(if seeds() == SEEDS { 3 } else { 1 }, variant_of);
}

#[test]
fn the_same_holds_for_iceberg_in_a_folder_and_in_a_catalog() {
    let home_of =
        |seed: u64| in_iceberg(if seed.is_multiple_of(2) { Home::Folder } else { Home::Catalog });
    let operations = play_seeds(if seeds() == SEEDS { 3 } else { 1 }, home_of);
    if seeds() == SEEDS {
        let kinds = ["append", "delete", "foreign delete", "overwrite", "replace"];
        assert_eq!(operations, kinds.map(|kind| format!("Iceberg {kind}")).into());
    }
    let is_noticed =
        |seed| outcome_as(seed, Some(Guard::CatalogCondition), in_iceberg(Home::Catalog)).is_err();
    assert!(SEEDS.into_iter().any(is_noticed), "no seed fails without the catalog's condition");
}

#[test]
fn every_row_ends_up_once_and_is_never_there_twice() {
    let operations = play_seeds(1, |_| Variant::default());
    if seeds() == SEEDS {
        let own = ["CHANGE COLUMN", "DELETE", "OPTIMIZE", "WRITE"];
        let foreign =
            ["ADD COLUMNS", "DROP COLUMNS", "FOREIGN DELETE", "FOREIGN OPTIMIZE", "FOREIGN WRITE"];
        assert_eq!(operations, own.into_iter().chain(foreign).map(str::to_owned).collect());
    }
}

#[test]
fn a_seed_repeats_exactly() {
    for seed in 0..10 {
        assert_eq!(
            outcome(seed, None).map(|trace| trace.end),
            outcome(seed, None).map(|trace| trace.end),
            "seed {seed}"
        );
    }
}

#[test]
fn it_fails_when_a_guard_is_taken_out() {
    for guard in [
        Guard::StatusCondition,
        Guard::HeadCondition,
        Guard::BookmarkCondition,
        Guard::PinnedRead,
        Guard::CreateIfAbsent,
    ] {
        let noticed =
            SEEDS.into_iter().find_map(|seed| Some((seed, outcome(seed, Some(guard)).err()?)));
        println!("without {guard:?}: {noticed:?}");
        assert!(noticed.is_some(), "no seed fails without {guard:?}");
    }
}
