//! Columns that widen again and again under racing workers that fail in every way. Some values are
//! too large for a double, and deadlines cut the rewrites short.
//!
//! `LAKEMARK_TEST_SEEDS` chooses the seeds, of which it runs one in ten.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use futures::future::try_join_all;
use lakemark_core::{Deadline, Job, Outcome, Request, ports::Tuning};
use serde_json::value::RawValue;
use tokio::time::{sleep, timeout};

use crate::{
    simulation::{drive, is_retryable, play_some_seeds},
    world::{Faults, Link, SOURCE, UNWATCHED, World, simulate},
};

const FILES: usize = 12;
const BUSY: Duration = Duration::from_secs(30);
const CALM: Duration = Duration::from_secs(120);
const AMOUNTS: [&str; 6] =
    ["7", "9007199254740993", "-3", "0.1", "2.0625", "1.00000000000000000001"];
/// As a file has them, and as a timestamp.
const TIMES: [(&str, &str); 2] =
    [("2026-10-17", "2026-10-16T15:00:00"), ("2026-10-17 12:00", "2026-10-17T03:00:00")];
const LAYOUTS: [&str; 4] = [
    "",
    "table_format = \"parquet\"",
    "write_mode = \"upsert\"\nprimary_key = [\"id\"]",
    "sql = \"select id, amount, at from source\"",
];

/// By id: the amount and the time.
type Rows = BTreeMap<String, [String; 2]>;

struct Feed {
    world: World,
    layout: &'static str,
    tuning: Tuning,
}

impl Feed {
    fn job(&self, link: Link) -> Job {
        let config = format!(
            "[jobs.orders]\nsource = {SOURCE:?}\ntarget = \"{UNWATCHED}orders/\"\nlease = \"3s\"\n\
             widen = true\ntime_zone = \"Asia/Tokyo\"\ntarget_file_size = \"1KB\"\n{}\n\
             compaction = {{ min_files = 2, min_age = \"0s\", retention = \"20s\" }}",
            self.layout
        );
        link.job_among(&config, "orders", self.tuning, false)
    }

    /// Later files may have the later of [`AMOUNTS`], and the last has a time of day.
    async fn fill_source(&self, mut rng: Rng) -> Rows {
        let mut rows = Rows::new();
        for file in 0..FILES {
            let mut text = "id,amount,at\n".to_owned();
            for id in file * 3..file * 3 + 3 {
                let amount = AMOUNTS[rng.usize(..=file * AMOUNTS.len() / FILES)];
                let (written, time) = TIMES[usize::from(rng.usize(FILES / 2..FILES) <= file)];
                text += &format!("{id},{amount},{written}\n");
                rows.insert(id.to_string(), [amount, time].map(str::to_owned));
            }
            self.world.put(&format!("{file:02}.csv"), &text);
            sleep(BUSY / 15).await;
        }
        rows
    }

    async fn work(&self, mut rng: Rng) -> Result<(), String> {
        let end = self.world.now() + BUSY;
        let faults = Faults {
            chance: rng.choice([0.0, 0.002, 0.01]).unwrap(),
            latency: Duration::from_millis(rng.u64(2..20)),
            stall: Duration::from_secs(9),
        };
        while self.world.now() < end {
            let slow_read = rng.bool().then_some((".parquet", Duration::from_millis(200)));
            let job = self.job(Link { faults, slow_read, ..self.world.link() });
            let lifetime =
                if rng.u8(..6) == 0 { Duration::from_millis(rng.u64(..900)) } else { BUSY };
            let deadline = Deadline::new(
                rng.bool().then(|| job.now() + Duration::from_millis(rng.u64(..900))),
            );
            let act = async {
                match rng.u8(..8) {
                    0 => drive(&job, job.tick(&deadline).await?.next, &deadline).await,
                    1 => job.compact(false, &deadline).await.map(drop),
                    _ => job.run(Request::default(), &deadline).await.map(drop),
                }
            };
            if let Ok(Err(error)) = timeout(lifetime, act).await
                && !is_retryable(&error)
            {
                return Err(error.to_string());
            }
            sleep(Duration::from_millis(rng.u64(..700))).await;
        }
        Ok(())
    }

    async fn settle(&self) -> lakemark_core::Result<Result<Vec<(String, [String; 2])>, String>> {
        let (job, deadline) = (self.job(self.world.link()), Deadline::new(None));
        drive(&job, job.tick(&deadline).await?.next, &deadline).await?;
        let run = job.run(Request::default(), &deadline).await?;
        job.compact(false, &deadline).await?;
        let verification = job.verify(false, &deadline).await?;
        if run.outcome != Outcome::Succeeded || !verification.ok {
            return Ok(Err(format!("{run:?} {verification:?}")));
        }
        let row = |json: &str| {
            let row: BTreeMap<&str, &RawValue> = serde_json::from_str(json).unwrap();
            let text = |column| row[column].get().trim_matches('"');
            let amount = match text("amount") {
                whole if !whole.contains('.') => whole,
                amount => amount.trim_end_matches('0').trim_end_matches('.'),
            };
            let time = text("at").chars().take(TIMES[0].1.len()).collect();
            (text("id").to_owned(), [amount.to_owned(), time])
        };
        let mut rows: Vec<_> =
            job.show(usize::MAX).await?.rows.iter().map(|json| row(json.get())).collect();
        rows.sort();
        Ok(Ok(rows))
    }
}

pub(crate) async fn play_in(world: &World) -> Result<(), String> {
    let mut rng = world.with(|state| state.rng.fork());
    let tuning = match rng.bool() {
        true => {
            Tuning { chunk_bytes: 30, small_file_bytes: 40, staged_bytes: 0, ..Tuning::default() }
        }
        false => Tuning::default(),
    };
    let feed = Feed { world: world.clone(), layout: rng.choice(LAYOUTS).unwrap(), tuning };
    let workers = try_join_all([(); 3].map(|()| feed.work(rng.fork())));
    let (expected, worked) = futures::join!(feed.fill_source(rng), workers);
    worked?;

    sleep(CALM).await;
    let found = feed.settle().await.map_err(|error| error.to_string())??;
    let expected: Vec<_> = expected.into_iter().collect();
    if found == expected {
        Ok(())
    } else {
        Err(format!("{}: {found:?} is not {expected:?}", feed.layout))
    }
}

#[test]
fn every_row_is_there_once_with_its_own_values() {
    play_some_seeds(play_in);
}

#[test]
fn a_rewrite_that_outlasts_an_invocation_goes_on_in_the_next() {
    simulate(async || widen_over_several_invocations(&World::new(1)).await);
}

pub(crate) async fn widen_over_several_invocations(world: &World) {
    const READ: Duration = Duration::from_secs(10);
    let feed = Feed { world: world.clone(), layout: "", tuning: Tuning::default() };
    let no_deadline = Deadline::new(None);
    for id in 0..6 {
        world.put(&format!("{id}.csv"), &format!("id,amount,at\n{id},7,2026-10-17\n"));
        feed.job(world.link()).run(Request::default(), &no_deadline).await.unwrap();
    }
    world.put("6.csv", "id,amount,at\n6,0.5,2026-10-17\n");

    let mut invocations = 0;
    while feed.job(world.link()).show(10).await.unwrap().rows.len() < 7 {
        invocations += 1;
        assert!(invocations <= 5, "invocations do not keep what earlier ones rewrote");
        let job = feed.job(Link { slow_read: Some((".parquet", READ)), ..world.link() });
        let deadline = Deadline::new(Some(world.now() + READ * 3 / 2));
        for work in job.tick(&deadline).await.unwrap().next {
            job.work(work, &deadline).await.unwrap();
        }
    }

    assert!(invocations >= 3);
    let rows = feed.settle().await.unwrap().unwrap();
    let amounts: Vec<_> = rows.iter().map(|(_, [amount, _])| amount.as_str()).collect();
    assert_eq!(amounts, ["7", "7", "7", "7", "7", "7", "0.5"]);
}
