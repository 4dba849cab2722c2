//! What everyday work costs must not depend on how much a job has done before.
//!
//! `LAKEMARK_TEST_COMMITS=100000` gives the older job another age.

use std::{collections::BTreeMap, time::Duration};

use lakemark_core::{
    Deadline, Job, Outcome, Request, SkipRequest, inspect::HeldList, ports::Tuning,
};
use tokio::time::sleep;

use crate::world::{SOURCE, UNWATCHED, World, simulate};

const YOUNG_COMMITS: usize = 120;
const OLD_COMMITS: usize = 1500;
const BOOKMARKS_PER_COMMIT: usize = 10;
const COMMITS_PER_COMPACTION: usize = 60;
/// The log is read from its last checkpoint, and a listing may need a page more to pass it over.
const ALLOWANCE: usize = 6;

fn job(world: &World) -> Job {
    let config = format!(
        "[jobs.t]\nsource = {SOURCE:?}\ntarget = \"{UNWATCHED}t/\"\n\
         compaction = {{ min_age = \"0s\", retention = \"1h\", run_retention = \"3650d\", \
         log_retention = \"3650d\" }}"
    );
    world.link().job_of(&config, Tuning::default(), false)
}

async fn arrive(world: &World, job: &Job, name: &str, id: usize) {
    world.put(name, &format!("id\n{id}\n"));
    job.arrive(vec![format!("{SOURCE}{name}")], &Deadline::new(None)).await.unwrap();
}

fn expire_source(world: &World, folder: &str) {
    let folder = format!("{SOURCE}{folder}");
    world.with(|state| state.files.retain(|location, _| !location.starts_with(&folder)));
}

/// Gives the job so many commits and held files, and ten times as many bookmarks. Only the held
/// files are still in its source.
async fn age(world: &World, commits: usize) {
    let (job, deadline) = (job(world), Deadline::new(None));
    (0..commits * BOOKMARKS_PER_COMMIT).for_each(|n| world.put(&format!("old/{n}.csv"), ""));
    job.skip(&SkipRequest::default(), &deadline).await.unwrap();
    for number in 0..commits {
        arrive(world, &job, &format!("old/{number:06}-rows.csv"), number).await;
        if (number + 1) % COMMITS_PER_COMPACTION == 0 {
            expire_source(world, "old/");
            sleep(Duration::from_secs(3600)).await;
            job.compact(false, &deadline).await.unwrap();
        }
    }
    expire_source(world, "old/");
    (0..commits).for_each(|n| world.put(&format!("held/{n}.csv"), "id\n\"1\n"));
    assert_eq!(
        job.run(Request::default(), &deadline).await.unwrap().tally.files.failed,
        commits as u64
    );
    sleep(Duration::from_secs(7200)).await;
    job.compact(false, &deadline).await.unwrap();
}

/// The requests of each kind of work, each by a new process.
async fn costs(world: &World, held: usize) -> BTreeMap<&'static str, usize> {
    let deadline = Deadline::new(None);
    let mut costs = BTreeMap::new();
    let mut count = async |name, work: &dyn AsyncWork| {
        world.with(|state| (state.ledger_requests, state.store_requests) = (0, 0));
        work.on(job(world)).await;
        costs.insert(name, world.with(|state| state.ledger_requests + state.store_requests));
    };

    count("event", &async |job: Job| arrive(world, &job, "new/a.csv", 0).await).await;
    count("idle run", &async |job: Job| {
        // To list the held files too would take a request for each thousand.
        let request = Request { prefix: "new/".to_owned(), ..Request::default() };
        assert_eq!(job.run(request, &deadline).await.unwrap().outcome, Outcome::Succeeded);
    })
    .await;
    count("tick", &async |job: Job| {
        job.tick(&deadline).await.unwrap();
        assert_eq!(job.count_held().await.unwrap(), held);
    })
    .await;
    count("status", &async |job: Job| {
        assert_eq!(job.status(HeldList::First).await.unwrap().held_count, held)
    })
    .await;
    count("explain", &async |job: Job| {
        assert_eq!(job.explain("held/7.csv").await.unwrap().state, "held")
    })
    .await;
    count("unload", &async |job: Job| {
        assert_eq!(job.unload("new/a.csv", false, &deadline).await.unwrap().rows, 1)
    })
    .await;
    count("clean-up", &async |job: Job| {
        assert!(job.compact(false, &deadline).await.unwrap().finished)
    })
    .await;
    costs
}

/// An async closure behind a reference.
trait AsyncWork {
    fn on(&self, job: Job) -> futures::future::LocalBoxFuture<'_, ()>;
}

impl<F: AsyncFn(Job)> AsyncWork for F {
    fn on(&self, job: Job) -> futures::future::LocalBoxFuture<'_, ()> {
        Box::pin(self(job))
    }
}

#[test]
fn an_old_job_makes_about_as_many_requests_as_a_young_one() {
    let commits =
        std::env::var("LAKEMARK_TEST_COMMITS").map_or(OLD_COMMITS, |n| n.parse().unwrap());
    let [young, old] = [YOUNG_COMMITS, commits].map(|commits| {
        simulate(async || {
            let world = World::new(1);
            age(&world, commits).await;
            costs(&world, commits).await
        })
    });

    println!("young: {young:?}\nold: {old:?}");
    assert!(old.iter().all(|(work, requests)| *requests <= young[work] + ALLOWANCE));
}

#[test]
fn an_old_iceberg_table_commits_as_cheaply_as_a_young_one() {
    let commits = std::env::var("LAKEMARK_TEST_COMMITS").map_or(600, |n| n.parse().unwrap());
    simulate(async || {
        let (world, deadline) = (World::new(1), Deadline::new(None));
        let config = format!(
            "[jobs.t]\nsource = {SOURCE:?}\ntarget = \"{UNWATCHED}t/\"\ntable_format = \"iceberg\"\n\
             compaction = {{ min_age = \"0s\", retention = \"1d\", log_retention = \"1d\" }}"
        );
        let job = world.link().job_of(&config, Tuning::default(), false);
        // For each period between compactions: its requests, and the largest metadata file.
        let mut costs = Vec::new();
        for period in 0..commits / COMMITS_PER_COMPACTION {
            world.with(|state| state.store_requests = 0);
            for number in (0..COMMITS_PER_COMPACTION).map(|n| period * COMMITS_PER_COMPACTION + n) {
                arrive(&world, &job, &format!("{number}.csv"), number).await;
                sleep(Duration::from_secs(60)).await;
            }
            costs.push(world.with(|state| {
                let files = state.files.iter().filter(|(name, _)| name.contains("/metadata/"));
                (state.store_requests, files.map(|(_, (file, _))| file.size).max().unwrap())
            }));
            job.compact(false, &deadline).await.unwrap();
        }
        let (young, old) = (costs[2], costs[costs.len() - 1]);
        println!("young: {young:?}\nold: {old:?}");
        assert!(old.0 <= young.0 + ALLOWANCE && old.1 <= young.1 * 11 / 10);
    });
}

#[test]
fn deleting_some_of_many_held_files_releases_them_at_the_next_scan() {
    simulate(async || {
        let (world, deadline) = (World::new(1), Deadline::new(None));
        (100..500).for_each(|n| world.put(&format!("held/{n}.csv"), "id\n\"1\n"));
        job(&world).run(Request::default(), &deadline).await.unwrap();
        ["held/1", "held/47"].iter().for_each(|folder| expire_source(&world, folder));

        job(&world).run(Request::default(), &deadline).await.unwrap();

        let job = job(&world);
        let status = job.status(HeldList::First).await.unwrap();
        assert_eq!((status.held.len(), status.held_count), (100, 290));
        assert_eq!(job.held_files().await.unwrap().len(), 290);
    });
}

#[test]
fn a_clean_up_that_meets_its_deadline_goes_on_in_the_next() {
    simulate(async || {
        let world = World::new(1);
        let job = job(&world);
        for number in 0..10 {
            arrive(&world, &job, &format!("{number}.csv"), number).await;
        }
        job.compact(false, &Deadline::new(None)).await.unwrap();
        // Other files take up the first pages of the listing.
        for location in (0..2500).map(|number| format!("{UNWATCHED}t/a{number}")) {
            world.with(|state| state.put(&location, "".into(), world.now()));
        }
        sleep(Duration::from_secs(7200)).await;

        let mut deleted = Vec::new();
        for _ in 0..3 {
            let done = job.compact(false, &Deadline::new(Some(world.now()))).await.unwrap();
            deleted.push(done.cleaned.data_files);
        }
        assert_eq!(deleted, [0, 0, 10]);
    });
}
