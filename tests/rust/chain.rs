//! A chain of three tables under racing workers that fail in every way: files, a follower with a
//! query, and a derived table. Rules quarantine rows in the first two, and are mended meanwhile.
//!
//! `LAKEMARK_TEST_SEEDS` chooses the seeds, of which it runs one in ten.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use futures::future::try_join_all;
use lakemark_core::{
    Deadline, Job, Outcome, Request, Result, RewindRequest, RewindTo, ports::Tuning,
};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::{
    simulation::{drive, is_retryable, play_some_seeds},
    world::{Faults, Link, SOURCE, UNWATCHED, World},
};

const FILES: [&str; 4] = ["a.csv", "b.csv", "c.csv", "d.csv"];
const JOBS: [&str; 3] = ["bronze", "silver", "gold"];
const BUSY: Duration = Duration::from_secs(40);
const CALM: Duration = Duration::from_secs(120);
const TOO_EARLY: [&str; 3] = ["has loaded nothing", "is not loaded", "was rewound meanwhile"];

/// The columns `id`, `version`, `shop` and `qty`. No two rows have the same version.
type Row = [i64; 4];

struct Chain {
    world: World,
    /// Silver keeps the latest version of each id, and deletes those with a `qty` of 0.
    upserts: bool,
    tuning: Tuning,
}

impl Chain {
    fn job(&self, link: Link, name: &str, is_mended: bool) -> Job {
        let rule = |least: i64| {
            let least = if is_mended { 0 } else { least };
            format!("expect.few = {{ check = \"qty >= {least}\", action = \"quarantine\" }}")
        };
        let upsert = "write_mode = \"upsert\"\nprimary_key = [\"id\"]\norder_by = \"version\"\n\
            delete_when = \"qty = 0\"";
        let own = [
            format!("source = {SOURCE:?}\non_overwrite = \"replace\"\n{}", rule(2)),
            format!(
                "source = \"table:bronze\"\non_upstream_removal = \"follow\"\n{}\n{}\n\
                 sql = \"select id, version, shop, qty * 2 as qty from source where qty <> 5\"\n\
                 partition_by = [\"shop\"]",
                rule(7),
                if self.upserts { upsert } else { "" }
            ),
            "sql = \"select shop, count(*) as id, sum(qty) as qty from silver group by shop\"\n\
             partition_by = [\"shop\"]"
                .to_owned(),
        ];
        let section = |(name, own): (&&str, String)| {
            format!(
                "[jobs.{name}]\ntarget = \"{UNWATCHED}{name}/\"\nlease = \"3s\"\n\
                 compaction = {{ min_files = 2, min_age = \"0s\", retention = \"20s\" }}\n{own}\n"
            )
        };
        link.job_among(
            &JOBS.iter().zip(own).map(section).collect::<String>(),
            name,
            self.tuning,
            false,
        )
    }

    /// Writes and corrects the files, and returns what each has in the end.
    async fn fill_source(&self, mut rng: Rng) -> BTreeMap<&'static str, Vec<Row>> {
        let mut files = BTreeMap::new();
        let mut versions: Vec<_> = (0..60).collect();
        rng.shuffle(&mut versions);
        for some in versions.chunks(6) {
            let row = |&version| [rng.i64(0..8), version, rng.i64(0..3), rng.i64(0..9)];
            let rows: Vec<_> = some.iter().map(row).collect();
            let lines = rows.iter().map(|row| row.map(|value| value.to_string()).join(",") + "\n");
            let file = FILES[rng.usize(..FILES.len())];
            self.world.put(file, &format!("id,version,shop,qty\n{}", lines.collect::<String>()));
            files.insert(file, rows);
            sleep(BUSY / 12).await;
        }
        files
    }

    async fn work(&self, mut rng: Rng) -> Result<(), String> {
        let end = self.world.now() + BUSY;
        let faults = Faults {
            chance: rng.choice([0.0, 0.002, 0.01]).unwrap(),
            latency: Duration::from_millis(rng.u64(2..20)),
            stall: Duration::from_secs(9),
        };
        while self.world.now() < end {
            let name = rng.choice(JOBS).unwrap();
            let job = self.job(Link { faults, ..self.world.link() }, name, rng.u8(..4) == 0);
            let lifetime =
                if rng.u8(..6) == 0 { Duration::from_millis(rng.u64(..900)) } else { BUSY };
            let deadline = Deadline::new(
                (rng.u8(..4) == 0).then(|| job.now() + Duration::from_millis(rng.u64(..600))),
            );
            if let Ok(Err(error)) = timeout(lifetime, act(&job, &deadline, rng.fork())).await {
                let may_be = is_retryable(&error);
                if !may_be && !TOO_EARLY.iter().any(|words| error.to_string().contains(words)) {
                    return Err(format!("{name}: {error}"));
                }
            }
            sleep(Duration::from_millis(rng.u64(..700))).await;
        }
        Ok(())
    }

    /// Brings the job up to date under its mended rules, and returns its rows.
    async fn settle(&self, name: &str) -> Result<Vec<Row>, String> {
        let (job, deadline) = (self.job(self.world.link(), name, true), Deadline::new(None));
        let settle = async {
            drive(&job, job.tick(&deadline).await?.next, &deadline).await?;
            let mut runs = vec![job.run(Request::default(), &deadline).await?];
            if name != "gold" {
                runs.push(job.run(replay(), &deadline).await?);
            }
            Ok::<_, lakemark_core::Error>((runs, job.verify(false, &deadline).await?))
        };
        let (runs, verification) = settle.await.map_err(|error| format!("{name}: {error}"))?;
        if runs.iter().any(|run| run.outcome != Outcome::Succeeded) || !verification.ok {
            return Err(format!("{name}: {runs:?} {verification:?}"));
        }
        let rows = if verification.rows == 0 {
            Vec::new()
        } else {
            job.show(usize::MAX).await.unwrap().rows
        };
        let row = |json: &str| {
            let row: Value = serde_json::from_str(json).unwrap();
            ["id", "version", "shop", "qty"].map(|column| row[column].as_i64().unwrap_or(0))
        };
        Ok(sorted(rows.iter().map(|json| row(json.get()))))
    }
}

fn replay() -> Request {
    Request { replays_quarantine: true, ..Request::default() }
}

async fn act(job: &Job, deadline: &Deadline, mut rng: Rng) -> Result<()> {
    match rng.u8(..20) {
        0..=1 => drive(job, job.tick(deadline).await?.next, deadline).await,
        2..=4 => job.compact(false, deadline).await.map(drop),
        5..=7 if job.name() != "gold" => job.run(replay(), deadline).await.map(drop),
        8 if job.name() == "bronze" => {
            job.unload(rng.choice(FILES).unwrap(), false, deadline).await.map(drop)
        }
        9 => {
            let request = RewindRequest {
                to: RewindTo::Time(job.now() - Duration::from_millis(rng.u64(..9000))),
                keep_output: false,
                force: job.name() == "bronze",
                include_skipped: false,
                include_adopted: false,
                dry_run: false,
            };
            job.rewind(&request, deadline).await.map(drop)
        }
        _ => job.run(Request::default(), deadline).await.map(drop),
    }
}

fn sorted(rows: impl IntoIterator<Item = Row>) -> Vec<Row> {
    let mut rows: Vec<_> = rows.into_iter().collect();
    rows.sort_unstable();
    rows
}

fn silver_of(bronze: &[Row], upserts: bool) -> Vec<Row> {
    let rows = bronze
        .iter()
        .filter(|row| row[3] != 5)
        .map(|&[id, version, shop, qty]| [id, version, shop, qty * 2]);
    if !upserts {
        return sorted(rows);
    }
    let latest: BTreeMap<_, _> = sorted(rows).into_iter().map(|row| (row[0], row)).collect();
    sorted(latest.into_values().filter(|row| row[3] != 0))
}

fn gold_of(silver: &[Row]) -> Vec<Row> {
    let mut shops = BTreeMap::new();
    for &[_, _, shop, qty] in silver {
        let sums = shops.entry(shop).or_insert([0, 0, shop, 0]);
        sums[0] += 1;
        sums[3] += qty;
    }
    sorted(shops.into_values())
}

pub(crate) async fn play_in(world: &World) -> Result<(), String> {
    let mut rng = world.with(|state| state.rng.fork());
    let tuning = match rng.bool() {
        true => {
            Tuning { chunk_bytes: 30, small_file_bytes: 40, staged_bytes: 0, ..Tuning::default() }
        }
        false => Tuning::default(),
    };
    let chain = Chain { world: world.clone(), upserts: rng.bool(), tuning };
    let workers = try_join_all([(); 3].map(|()| chain.work(rng.fork())));
    let (mut files, worked) = futures::join!(chain.fill_source(rng), workers);
    worked?;

    sleep(CALM).await;
    let found = chain.settle("bronze").await?;
    let bronze = chain.job(world.link(), "bronze", true);
    for file in FILES.into_iter().filter(|file| files.contains_key(file)).collect::<Vec<_>>() {
        if bronze.explain(file).await.unwrap().state == "unloaded" {
            files.remove(file);
        }
    }
    let bronze = sorted(files.into_values().flatten());
    let silver = silver_of(&bronze, chain.upserts);
    let expected = [bronze, silver.clone(), gold_of(&silver)];
    let found = [found, chain.settle("silver").await?, chain.settle("gold").await?];
    match (0..JOBS.len()).find(|&job| found[job] != expected[job]) {
        Some(job) => {
            Err(format!("{} has {:?}, and should have {:?}", JOBS[job], found[job], expected[job]))
        }
        None => Ok(()),
    }
}

#[test]
fn each_table_ends_as_its_inputs_make_it() {
    play_some_seeds(play_in);
}
