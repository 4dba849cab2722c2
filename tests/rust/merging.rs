//! Upserts whose merges deadlines cut short, in tables of many files and row groups, under racing
//! workers that fail in every way.
//!
//! `LAKEMARK_TEST_SEEDS` chooses the seeds, of which it runs one in ten.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use futures::future::try_join_all;
use lakemark_core::{Deadline, Job, Outcome, Request, ports::Tuning};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::{
    simulation::{drive, is_retryable, play_some_seeds},
    world::{Faults, Link, SOURCE, UNWATCHED, World, simulate},
};

const FILES: u32 = 6;
const BUSY: Duration = Duration::from_secs(20);
const CALM: Duration = Duration::from_secs(120);
const LAYOUTS: [&str; 4] =
    ["", "table_format = \"parquet\"", "partition_by = [\"shop\"]", "partition_by = [\"colour\"]"];

/// By shop and id: the version.
type Rows = BTreeMap<(String, u64), u64>;

struct Feed {
    world: World,
    options: String,
    tuning: Tuning,
}

impl Feed {
    fn new(world: &World, options: &str, tuning: Tuning) -> Self {
        Self { world: world.clone(), options: options.to_owned(), tuning }
    }

    fn job(&self, link: Link) -> Job {
        let config = format!(
            "[jobs.stock]\nsource = {SOURCE:?}\ntarget = \"{UNWATCHED}stock/\"\nlease = \"3s\"\n\
             write_mode = \"upsert\"\nprimary_key = [\"shop\", \"id\"]\norder_by = \"version\"\n\
             delete_when = \"gone\"\n{}\n\
             compaction = {{ min_files = 2, min_age = \"0s\", retention = \"20s\" }}",
            self.options
        );
        link.job_of(&config, self.tuning, false)
    }

    /// Each change is a shop, an id, a version and whether it deletes.
    fn put(&self, name: &str, changes: impl IntoIterator<Item = (&'static str, u64, u64, bool)>) {
        let line =
            |(shop, id, version, gone)| format!("{shop},{id},{version},{gone},c{}\n", version % 2);
        let lines: String = changes.into_iter().map(line).collect();
        self.world.put(name, &format!("shop,id,version,gone,colour\n{lines}"));
    }

    /// Versions come in any order, and no two changes share one.
    async fn fill_source(&self, mut rng: Rng) -> Rows {
        let mut versions: Vec<u64> = (0..1000).collect();
        if rng.bool() {
            rng.shuffle(&mut versions);
        }
        let (mut versions, mut latest) = (versions.into_iter(), BTreeMap::new());
        for file in 0..FILES {
            let (first, width) = (rng.u64(..20), rng.u64(1..20));
            let change = |version| {
                let shop = if rng.bool() { "north" } else { "south" };
                (shop, first + rng.u64(..width), version, rng.u8(..5) == 0)
            };
            let changes: Vec<_> = versions.by_ref().take(width as usize).map(change).collect();
            for &(shop, id, version, gone) in &changes {
                let known = latest.entry((shop.to_owned(), id)).or_insert((version, gone));
                *known = (version, gone).max(*known);
            }
            self.put(&format!("{file}.csv"), changes);
            sleep(BUSY / 8).await;
        }
        latest
            .into_iter()
            .filter(|(_, (_, gone))| !gone)
            .map(|(key, (version, _))| (key, version))
            .collect()
    }

    async fn work(&self, mut rng: Rng) -> Result<(), String> {
        let end = self.world.now() + BUSY;
        let faults = Faults::rare(&mut rng);
        while self.world.now() < end {
            let slow_read = rng.bool().then_some((".parquet", Duration::from_millis(100)));
            let job = self.job(Link { faults, slow_read, ..self.world.link() });
            let lifetime =
                if rng.u8(..8) == 0 { Duration::from_millis(rng.u64(..900)) } else { BUSY };
            let deadline = Deadline::new(Some(job.now() + Duration::from_millis(rng.u64(..600))));
            let act = async {
                match rng.u8(..8) {
                    0..3 => drive(&job, job.tick(&deadline).await?.next, &deadline).await,
                    3 => job.compact(false, &deadline).await.map(drop),
                    _ => job.run(Request::default(), &deadline).await.map(drop),
                }
            };
            if let Ok(Err(error)) = timeout(lifetime, act).await
                && !is_retryable(&error)
            {
                return Err(error.to_string());
            }
            sleep(Duration::from_millis(rng.u64(..400))).await;
        }
        Ok(())
    }

    /// Loads whatever is left, and returns the table's rows once they are verified.
    async fn settle(&self) -> Vec<((String, u64), u64)> {
        let (job, deadline) = (self.job(self.world.link()), Deadline::new(None));
        drive(&job, job.tick(&deadline).await.unwrap().next, &deadline).await.unwrap();
        let run = job.run(Request::default(), &deadline).await.unwrap();
        assert_eq!(run.outcome, Outcome::Succeeded, "{run:?}");
        let verification = job.verify(false, &deadline).await.unwrap();
        assert!(verification.ok, "{verification:?}");

        let row = |row: Value| {
            let number = |column: &str| row[column].as_u64().unwrap();
            ((row["shop"].as_str().unwrap().to_owned(), number("id")), number("version"))
        };
        let shown = job.show(usize::MAX).await.unwrap().rows;
        let mut rows: Vec<_> =
            shown.iter().map(|json| row(serde_json::from_str(json.get()).unwrap())).collect();
        rows.sort();
        rows
    }

    fn files_in(&self, folder: &str) -> usize {
        self.world.with(|state| state.files.keys().filter(|name| name.contains(folder)).count())
    }
}

/// Row groups of a few rows.
fn small_groups() -> Tuning {
    Tuning { chunk_bytes: 100, small_file_bytes: 40, row_group_bytes: 1, ..Tuning::default() }
}

pub(crate) async fn play_in(world: &World) -> Result<(), String> {
    let mut rng = world.with(|state| state.rng.fork());
    let tuning = if rng.u8(..4) > 0 { small_groups() } else { Tuning::default() };
    let size = rng.choice(["1KB", "3KB", "1MB"]).unwrap();
    let options = format!("target_file_size = {size:?}\n{}", rng.choice(LAYOUTS).unwrap());
    let feed = Feed::new(world, &options, tuning);
    let workers = try_join_all([(); 2].map(|()| feed.work(rng.fork())));
    let (expected, worked) = futures::join!(feed.fill_source(rng), workers);
    worked?;

    sleep(CALM).await;
    let (found, expected) = (feed.settle().await, Vec::from_iter(expected));
    if found == expected {
        Ok(())
    } else {
        Err(format!("{options}: {found:?} is not {expected:?}"))
    }
}

#[test]
fn each_key_ends_with_its_latest_version() {
    play_some_seeds(play_in);
}

#[test]
fn a_merge_that_outlasts_an_invocation_goes_on_in_the_next() {
    simulate(async || merge_over_several_invocations(&World::new(1)).await);
}

pub(crate) async fn merge_over_several_invocations(world: &World) {
    const READ: Duration = Duration::from_secs(10);
    let feed = Feed::new(world, "target_file_size = \"1KB\"", small_groups());
    for first in (0..12).step_by(2) {
        feed.put(&format!("{first:02}.csv"), (first..first + 2).map(|id| ("north", id, 1, false)));
        feed.settle().await;
    }
    feed.put("changes.csv", (0..24).map(|id| ("north", id, 2, id % 2 == 0)));

    let mut invocations = 0;
    let shown = async || feed.job(world.link()).show(100).await.unwrap().rows;
    while shown().await.iter().all(|row| row.get().contains("\"version\":1")) {
        invocations += 1;
        assert!(invocations <= 80, "invocations do not keep what earlier ones merged");
        let job = feed.job(Link { slow_read: Some((".parquet", READ)), ..world.link() });
        let deadline = Deadline::new(Some(world.now() + READ / 2));
        if invocations == 1 {
            job.request(Request::default()).await.unwrap();
        }
        for work in job.tick(&deadline).await.unwrap().next {
            job.work(work, &deadline).await.unwrap();
        }
    }

    assert!(invocations >= 6, "{invocations}");
    assert_eq!(shown().await.len(), 12, "the file is not in one commit");
    let expected = (1..24).step_by(2).map(|id| (("north".to_owned(), id), 2));
    assert_eq!(feed.settle().await, Vec::from_iter(expected));
}

#[test]
fn a_key_that_is_deleted_again_and_again_keeps_one_tombstone() {
    simulate(async || {
        let world = World::new(1);
        let feed = Feed::new(&world, "", Tuning::default());
        for version in 10..27 {
            feed.put(
                &format!("{version}.csv"),
                [("north", 1, version, true), ("north", 2, version, false)],
            );
            feed.settle().await;
        }
        feed.job(world.link()).compact(false, &Deadline::new(None)).await.unwrap();
        assert_eq!(feed.files_in("/tombstones/"), 1);
        let rows = world.with(|state| {
            let (_, (_, bytes)) =
                state.files.iter().find(|(name, _)| name.contains("/tombstones/")).unwrap();
            lakemark_formats::ParquetFile::open(std::sync::Arc::new(bytes.clone()), None)
                .unwrap()
                .rows()
        });
        assert_eq!(rows, 1);

        feed.put("late.csv", [("north", 1, 25, false)]);
        assert_eq!(feed.settle().await, [(("north".to_owned(), 2), 26)]);
    });
}
