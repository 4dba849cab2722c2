//! The protocol of a replication slot: racing workers that fail in every way capture a database
//! whose tables come, are published late, and are rewritten.
//!
//! `LAKEMARK_TEST_SEEDS` chooses the seeds, of which it runs one in ten.

use std::{collections::BTreeSet, time::Duration};

use fastrand::Rng;
use futures::future::{join_all, try_join_all};
use lakemark_core::{Deadline, Job, Outcome, Request, ports::Tuning};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::{
    simulation::{drive, is_retryable, play_some_seeds},
    world::{Content, Edit, Faults, Link, UNWATCHED, World},
};

const BUSY: Duration = Duration::from_secs(12);
const CALM: Duration = Duration::from_secs(120);
const TABLES: u32 = 3;
const KEYS: u64 = 12;

struct Game {
    world: World,
    /// It keeps each table's rows, and not the log of their changes.
    is_mirror: bool,
    tuning: Tuning,
}

async fn pause(rng: &mut Rng, longest_millis: u64) {
    sleep(Duration::from_millis(rng.u64(..longest_millis))).await;
}

impl Game {
    fn family(&self, link: Link) -> Job {
        let config = format!(
            "[jobs.shop]\nsource = \"postgres://reader@db/shop\"\ntables = [\"public.*\"]\n\
             capture = \"log\"\ntarget = \"{UNWATCHED}{{table}}/\"\nlease = \"3s\"\nwrite_mode = {:?}\n\
             compaction = {{ min_files = 2, min_age = \"0s\", retention = \"20s\" }}",
            if self.is_mirror { "upsert" } else { "append" }
        );
        link.job_of(&config, self.tuning, false)
    }

    /// One of the database's own users. No two values of `n` are the same.
    async fn write(&self, mut rng: Rng) {
        let (world, end) = (&self.world, self.world.now() + BUSY);
        while world.now() < end {
            let id = world.with(|state| {
                let database = &mut state.logged;
                let mut tables = Vec::from_iter(0..database.tables.len() as u32);
                tables.retain(|table| !database.is_locked(*table) && rng.bool());
                let id = database.begin();
                for table in tables {
                    for _ in 0..rng.u8(1..5) {
                        let (key, n) = (rng.u64(..KEYS), database.end * 100);
                        let edit = match rng.u8(..40) {
                            0 => Edit::Update(key, rng.u64(..KEYS), n),
                            1..18 => Edit::Insert(key, n),
                            18..32 => Edit::Update(key, key, n),
                            _ => Edit::Delete(key),
                        };
                        database.edit(id, table, edit);
                    }
                }
                id
            });
            pause(&mut rng, 700).await;
            world.with(|state| state.logged.write_commit(id));
            pause(&mut rng, 700).await;
            world.with(|state| state.logged.make_visible(id));
            pause(&mut rng, 700).await;
        }
    }

    async fn administer(&self, mut rng: Rng) {
        for table in 1..TABLES {
            pause(&mut rng, 3000).await;
            self.world.with(|state| state.logged.create_table(false));
            pause(&mut rng, 2000).await;
            self.world.with(|state| state.logged.tables[table as usize].is_published = true);
            pause(&mut rng, 3000).await;
            self.world.with(|state| {
                if self.is_mirror && !state.logged.is_locked(0) {
                    state.logged.rewrite(0);
                }
            });
        }
    }

    async fn work(&self, mut rng: Rng) -> Result<(), String> {
        let end = self.world.now() + BUSY;
        let faults = Faults::rare(&mut rng);
        while self.world.now() < end {
            let family = self.family(Link { faults, ..self.world.link() });
            let lifetime =
                if rng.u8(..5) == 0 { Duration::from_millis(rng.u64(..900)) } else { BUSY };
            let wrap_up = rng.bool().then(|| family.now() + Duration::from_millis(rng.u64(..900)));
            let (deadline, name) = (Deadline::new(wrap_up), format!("shop.t{}", rng.u32(..TABLES)));
            let act = async {
                match rng.u8(..10) {
                    0..2 => drive(&family, family.tick(&deadline).await?.next, &deadline).await,
                    2 => family.compact(false, &deadline).await.map(drop),
                    3..6 => family
                        .member(&name)
                        .await?
                        .run(Request::default(), &deadline)
                        .await
                        .map(drop),
                    6 if self.is_mirror => self.check_member(&family.member(&name).await?).await,
                    _ => family.run(Request::default(), &deadline).await.map(drop),
                }
            };
            let is_early = |error: &str| {
                ["has no \"shop.", "loaded nothing", "not in the publication", "due to be copied"]
                    .iter()
                    .any(|words| error.contains(words))
            };
            if let Ok(Err(error)) = timeout(lifetime, act).await
                && !is_retryable(&error)
                && !is_early(&error.to_string())
            {
                return Err(error.to_string());
            }
            pause(&mut rng, 600).await;
        }
        Ok(())
    }

    /// Beside loads and the database's users, a mirror differs in nothing.
    async fn check_member(&self, member: &Job) -> lakemark_core::Result<()> {
        let rewrites = || self.world.with(|state| state.logged.tables[0].file);
        let before = rewrites();
        let found = member.mend(false, &Deadline::new(None)).await?;
        assert!(found.ranges.is_empty() || rewrites() != before, "{found:?}");
        Ok(())
    }

    /// `None` while there is no table. A log of changes is replayed.
    async fn content(&self, table: u32) -> Result<Option<Content>, String> {
        let family = self.family(self.world.link());
        let members = family.members().await.unwrap();
        let member = members.iter().find(|member| member.name() == format!("shop.t{table}"));
        let Some(member) = member else { return Ok(None) };
        let Ok(shown) = member.show(usize::MAX).await else { return Ok(None) };
        let rows = shown.rows.iter().map(|row| serde_json::from_str::<Value>(row.get()).unwrap());
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| row["_sequence"].to_string());

        let (mut content, mut deleted) = (Content::new(), None);
        let mut seen = BTreeSet::new();
        for row in rows {
            let id = row["id"].as_u64().unwrap();
            let before = content.remove(&id);
            let expects_row = matches!(row["_op"].as_str(), Some("update" | "delete"));
            if before.is_some() != expects_row || !seen.insert((id, row["_sequence"].to_string())) {
                return Err(format!("table {table} has {row} after {before:?}"));
            }
            if row["_op"] == "delete" {
                deleted = before;
                continue;
            }
            let doc = match row["doc"].as_str() {
                None if !self.is_mirror => before.or(deleted.take()).unwrap().1,
                doc => doc.unwrap_or("null").to_owned(),
            };
            content.insert(id, (row["n"].as_u64().unwrap(), doc));
        }
        Ok(Some(content))
    }

    /// A reader sees only what the database has had after some commit.
    async fn read(&self) -> Result<(), String> {
        let end = self.world.now() + BUSY;
        while self.world.now() < end {
            for table in 0..TABLES {
                let Some(content) = self.content(table).await? else { continue };
                // A transaction may be loaded before it is visible.
                sleep(Duration::from_millis(700)).await;
                let history =
                    self.world.with(|state| state.logged.tables[table as usize].history.clone());
                let unrewritten = |rows: &Content| {
                    Vec::from_iter(rows.iter().map(|(id, (n, doc))| (*id, n / 100, doc.clone())))
                };
                if !history.iter().any(|rows| unrewritten(rows) == unrewritten(&content)) {
                    return Err(format!(
                        "table {table} has {content:?}, which its source never had"
                    ));
                }
            }
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }
}

pub(crate) async fn play_in(world: &World) -> Result<(), String> {
    let mut rng = world.with(|state| state.rng.fork());
    let small = Tuning { chunk_bytes: 40, row_group_bytes: 1, log_bytes: 16, ..Tuning::default() };
    let tuning = if rng.bool() { small } else { Tuning::default() };
    let game = Game { world: world.clone(), is_mirror: rng.u8(..3) > 0, tuning };
    world.with(|state| state.logged.create_table(true));

    let users = join_all([(); 2].map(|()| game.write(rng.fork())));
    let workers = try_join_all([(); 2].map(|()| game.work(rng.fork())));
    let (_, (), worked, read) = futures::join!(users, game.administer(rng), workers, game.read());
    worked.and(read)?;
    sleep(CALM).await;

    let (family, deadline) = (game.family(world.link()), Deadline::new(None));
    drive(&family, family.tick(&deadline).await.unwrap().next, &deadline).await.unwrap();
    // Other databases write to the same log.
    world.with(|state| state.logged.end += 100);
    let run = family.run(Request::default(), &deadline).await.unwrap();
    assert_eq!(run.outcome, Outcome::Succeeded, "{run:?}");
    for table in 0..TABLES {
        let (found, expected) =
            (game.content(table).await?, world.with(|it| it.logged.rows(table).clone()));
        if found.as_ref() != Some(&expected) {
            return Err(format!("table {table} has {found:?}, and not {expected:?}"));
        }
    }
    for member in family.members().await.unwrap() {
        let verification = member.verify(false, &deadline).await.unwrap();
        assert!(verification.ok, "{verification:?}");
    }
    world.with(|state| assert_eq!(state.logged.slot, Some(state.logged.end), "the slot holds log"));
    Ok(())
}

#[test]
fn each_table_ends_as_its_source_and_shows_only_whole_transactions() {
    play_some_seeds(play_in);
}
