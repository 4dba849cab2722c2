//! What a seed decides: the job, its files, and so the rows that the table must have.

use std::{cell::Cell, collections::BTreeSet, time::Duration};

use fastrand::Rng;
use lakemark_core::ports::Tuning;
use tokio::{sync::Notify, time::sleep};

use super::operator::{Operation, Operator};
use crate::world::{DOWNSTREAM, Row, SOURCE, TARGET, World};

pub(super) const LEASE: Duration = Duration::from_secs(2);
/// Files arrive during this time.
pub(super) const ARRIVALS: Duration = Duration::from_secs(12);

/// The id of a row that every file has if it is to be erased. Its key is no other row's.
pub(super) const ERASED: Row = 7_777_777_777_777_778;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Append,
    Replace,
    Deliveries,
    /// A row's key is its place in its file, so the files overwrite each other's rows.
    Upsert,
    /// Each file is a partition's whole content.
    OverwritePartitions,
    /// The source has a cursor. Each version is a transaction.
    Database,
}

/// Where an Iceberg table's current version is found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Home {
    Folder,
    Catalog,
}

/// One version of one file.
#[derive(Clone)]
struct Version {
    path: String,
    text: String,
    rows: Vec<Row>,
    is_broken: bool,
}

pub(super) struct Scenario {
    pub(super) mode: Mode,
    pub(super) config: String,
    pub(super) iceberg: Option<Home>,
    /// That of a second job, whose source is the first one's table.
    pub(super) follower: Option<String>,
    pub(super) has_other_engine: bool,
    pub(super) has_damage: bool,
    pub(super) operator: Option<Operator>,
    pub(super) tuning: Tuning,
    pub(super) workers: usize,
    /// In the order of their arrival.
    versions: Vec<Version>,
}

fn key(row: Row) -> Row {
    row % 100
}

fn is_deletion(row: Row) -> bool {
    row % 7 == 0
}

fn lease_and_upkeep() -> String {
    format!(
        "lease = \"{}s\"\nmax_rescued = 1.0\n\
         compaction = {{ min_files = 2, min_age = \"0s\", retention = \"1s\", \
         log_retention = \"90s\" }}",
        LEASE.as_secs()
    )
}

/// A row that a follower corrects by itself must end as one that it rebuilds.
fn follower_config(rng: &mut Rng) -> String {
    format!(
        "[jobs.follower]\nsource = \"table:{TARGET}\"\ntarget = {DOWNSTREAM:?}\n\
         on_upstream_removal = {:?}\n{}",
        if rng.bool() { "rebuild" } else { "follow" },
        lease_and_upkeep()
    )
}

fn draw_config(rng: &mut Rng, mode: Mode, is_plain: bool) -> String {
    let is_divided = rng.u8(..4) == 0 && mode != Mode::Database;
    let source = if mode == Mode::Database { "postgres://reader@db/shop" } else { SOURCE };
    let options: [&str; 6] = [
        &format!("[jobs.t]\nsource = {source:?}\ntarget = {TARGET:?}"),
        &format!("max_concurrent_runs = {}", rng.u8(1..4)),
        &lease_and_upkeep(),
        if is_plain { "table_format = \"parquet\"" } else { "" },
        if is_divided || mode == Mode::OverwritePartitions {
            "partition_by = [\"file\"]"
        } else {
            ""
        },
        match mode {
            Mode::Append => "",
            Mode::Replace => "on_overwrite = \"replace\"",
            Mode::Deliveries => "wait_for = \"_SUCCESS\"",
            Mode::Upsert => {
                "write_mode = \"upsert\"\nprimary_key = [\"key\"]\norder_by = \"id\"\n\
                 delete_when = \"deleted = true\""
            }
            Mode::OverwritePartitions => "write_mode = \"overwrite_partitions\"",
            Mode::Database => "table = \"orders\"\noverlap = \"1s\"",
        },
    ];
    options.join("\n")
}

/// Small limits, so that a few rows reach the paths that large loads take.
fn draw_tuning(rng: &mut Rng) -> Tuning {
    let is_tiny = rng.u8(..3) == 0;
    let sizes = if is_tiny {
        Tuning {
            chunk_bytes: 30,
            small_file_bytes: 40,
            row_group_bytes: 1,
            staged_bytes: 0,
            window_files: 2,
            ..Tuning::default()
        }
    } else {
        Tuning::default()
    };
    Tuning {
        batch_files: rng.usize(1..5),
        crowd: rng.usize(0..6),
        checkpoint_interval: rng.u64(3..9),
        single_growths: 0,
        ..sizes
    }
}

fn draw_versions(rng: &mut Rng, mode: Mode) -> Vec<Version> {
    let mut versions: Vec<Version> = Vec::new();
    for number in 1..rng.i64(4..8) {
        let may_overwrite = !matches!(mode, Mode::Deliveries | Mode::Upsert | Mode::Database);
        let file = if may_overwrite { rng.i64(0..3) } else { number };
        let path = format!("d{}/{file}.csv", if may_overwrite { 0 } else { number / 3 });
        let version = match versions.iter().rfind(|earlier| earlier.path == path) {
            // The same content is written again.
            Some(earlier) if rng.u8(..4) == 0 => earlier.clone(),
            _ => draw_version(rng, mode, path, number, file),
        };
        versions.push(version);
    }
    if mode == Mode::Upsert {
        rng.shuffle(&mut versions);
    }
    versions
}

/// New content for `path`. Its rows are numbered from 100 times `number`, so no other has them.
fn draw_version(rng: &mut Rng, mode: Mode, path: String, number: i64, file: i64) -> Version {
    let rows: Vec<_> = (0..rng.i64(1..5)).map(|place| number * 100 + place).collect();
    let extra = if rng.u8(..4) == 0 { format!(",extra{}", rng.u8(..2)) } else { String::new() };
    let is_broken = matches!(mode, Mode::Append | Mode::Replace) && rng.u8(..8) == 0;

    let line = |row: &Row| {
        format!(
            "{row},{},f{file},{},{}{extra}\n",
            key(*row),
            is_deletion(*row),
            if row % 11 == 4 { "1.5" } else { "1" }
        )
    };
    let text = format!(
        "id,key,file,deleted,cost{extra}\n{}{}",
        rows.iter().map(line).collect::<String>(),
        if is_broken { "\"7\n8\n" } else { "" }
    );
    Version { path, text, rows, is_broken }
}

impl Scenario {
    pub(super) fn new(world: &World, iceberg: Option<Home>, operation: Option<Operation>) -> Self {
        let mut rng = world.with(|state| state.rng.fork());
        let mode = rng
            .choice([
                Mode::Append,
                Mode::Append,
                Mode::Append,
                Mode::Replace,
                Mode::Replace,
                Mode::Deliveries,
                Mode::Upsert,
                Mode::OverwritePartitions,
                Mode::Database,
            ])
            .unwrap();
        let mode = if operation.is_none_or(|it| it.suits(mode)) { mode } else { Mode::Upsert };
        let is_plain = rng.u8(..3) == 0 && iceberg.is_none();
        let mut scenario = Self {
            mode,
            iceberg,
            config: draw_config(&mut rng, mode, is_plain),
            follower: (!is_plain && rng.u8(..5) == 0).then(|| follower_config(&mut rng)),
            has_other_engine: !is_plain && rng.u8(..3) == 0,
            has_damage: rng.u8(..4) == 0,
            operator: operation.map(|operation| Operator {
                operation,
                done_at: Cell::default(),
                restarts_workers: Notify::new(),
            }),
            tuning: draw_tuning(&mut rng),
            workers: rng.usize(2..5),
            versions: draw_versions(&mut rng, mode),
        };
        // The other engine knows only the first partitions.
        scenario.has_other_engine &= operation != Some(Operation::Repartition);
        for version in scenario.versions.iter_mut().filter(|_| operation == Some(Operation::Erase))
        {
            let (header, rows) = version.text.split_once('\n').unwrap();
            let first = rows.lines().next().unwrap().splitn(3, ',').last().unwrap();
            version.text = format!("{header}\n{ERASED},78,{first}\n{rows}");
        }
        if iceberg.is_some() {
            scenario.config += "\ntable_format = \"iceberg\"";
        }
        if iceberg == Some(Home::Catalog) {
            scenario.config = scenario.config.replace(TARGET, &scenario.target())
                + "\nglue_table = \"db.t\"\nwork_folder = \"/lake.lakemark/\"";
            scenario.follower = scenario.follower.map(|config| config.replace(TARGET, "glue:db.t"));
        }
        scenario
    }

    /// The config with which the operator makes `operation`.
    pub(super) fn config_after(&self, operation: Operation) -> String {
        match operation {
            Operation::Repartition => {
                self.config.replace("partition_by = [\"file\"]", "") + "\npartition_by = [\"key\"]"
            }
            _ => self.config.clone(),
        }
    }

    /// The config of a worker that starts now.
    pub(super) fn current_config(&self) -> String {
        let done = self.operator.as_ref().filter(|operator| operator.done_at.get().is_some());
        done.map_or(self.config.clone(), |operator| self.config_after(operator.operation))
    }

    pub(super) fn target(&self) -> String {
        format!("{}{TARGET}", if self.iceberg == Some(Home::Catalog) { "s3:/" } else { "" })
    }

    /// Elsewhere, the rows of one file belong with those of others.
    pub(super) fn may_unload(&self) -> bool {
        matches!(self.mode, Mode::Append | Mode::Replace | Mode::OverwritePartitions)
    }

    pub(super) fn data_paths(&self) -> BTreeSet<&str> {
        self.versions.iter().map(|version| version.path.as_str()).collect()
    }

    pub(super) fn paths(&self) -> Vec<String> {
        self.versions
            .iter()
            .map(|version| version.path.clone())
            .chain((0..3).map(|folder| format!("d{folder}/_SUCCESS")))
            .collect()
    }

    pub(super) async fn fill_source(&self, world: &World) {
        if self.mode == Mode::Database {
            self.run_transactions(world).await
        } else {
            self.write_files(world).await
        }
    }

    /// They begin in the order of their keys, and some stay open for longer than the overlap.
    async fn run_transactions(&self, world: &World) {
        let transactions = self.versions.iter().zip(0..).map(async |(version, place)| {
            sleep(ARRIVALS / 2 * place / self.versions.len() as u32).await;
            let id = world.with(|state| state.database.begin(version.rows.clone(), world.now()));
            sleep((ARRIVALS / 2).mul_f64(world.with(|state| state.rng.f64().powi(2)))).await;
            world.with(|state| state.database.commit(id));
        });
        futures::future::join_all(transactions).await;
    }

    async fn write_files(&self, world: &World) {
        let folder = |version: &Version| version.path[..2].to_owned();
        for (index, version) in self.versions.iter().enumerate() {
            world.put(&version.path, &version.text);
            if self.mode == Mode::Deliveries
                && self.versions.get(index + 1).map(folder) != Some(folder(version))
            {
                world.put(&format!("{}/_SUCCESS", folder(version)), "");
            }
            let share = world.with(|state| state.rng.f64()) * 2.0 / self.versions.len() as f64;
            sleep(ARRIVALS.mul_f64(share)).await;
        }
    }

    /// `history` has the table's sorted rows as of each commit, and `unloaded` the paths of the
    /// files that the ledger says are.
    pub(super) fn check(&self, history: &[Vec<Row>], unloaded: &[&str]) -> Result<(), String> {
        let loaded = |rows: &Vec<Row>| {
            rows.iter().copied().filter(|row| (0..ERASED).contains(row)).collect()
        };
        let history: Vec<Vec<_>> = history.iter().map(loaded).collect();
        for (commit, rows) in history.iter().enumerate() {
            self.check_instant(rows)
                .map_err(|fault| format!("commit {commit} has {fault}: {rows:?}"))?;
        }

        let last = history.last().cloned().unwrap_or_default();
        if self.mode == Mode::Upsert {
            self.check_upserted(&last)
        } else {
            self.check_loaded(&last, unloaded)
        }
    }

    /// The table ends with the latest row of each key, unless that is a deletion.
    fn check_upserted(&self, last: &[Row]) -> Result<(), String> {
        let all = || self.versions.iter().flat_map(|version| version.rows.clone());
        let is_latest = |row: Row| all().all(|other| key(other) != key(row) || other <= row);
        let latest: BTreeSet<_> =
            all().filter(|row| !is_deletion(*row) && is_latest(*row)).collect();
        if latest.iter().eq(last) {
            Ok(())
        } else {
            Err(format!("the table has {last:?}, and should have {latest:?}"))
        }
    }

    /// The table ends with the latest version of each file, unless that is broken or unloaded.
    fn check_loaded(&self, last: &[Row], unloaded: &[&str]) -> Result<(), String> {
        let is_unloaded = |version: &Version| unloaded.contains(&version.path.as_str());
        let has_rows = |version: &Version| last.contains(&version.rows[0]);
        if let Some(kept) = self.versions.iter().find(|one| is_unloaded(one) && has_rows(one)) {
            return Err(format!("{} is unloaded, and the table has {last:?}", kept.path));
        }

        let is_latest = |(index, version): &(usize, &Version)| {
            self.versions[index + 1..].iter().all(|later| later.path != version.path)
        };
        match self
            .versions
            .iter()
            .enumerate()
            .filter(is_latest)
            .find(|(_, version)| !version.is_broken && !is_unloaded(version) && !has_rows(version))
        {
            Some((_, missed)) => {
                Err(format!("the table lacks {:?} of {}: {last:?}", missed.rows, missed.path))
            }
            None => Ok(()),
        }
    }

    /// What must hold of the table after every commit.
    fn check_instant(&self, rows: &[Row]) -> Result<(), &'static str> {
        let identity = |row: &Row| if self.mode == Mode::Upsert { key(*row) } else { *row };
        if rows.iter().map(identity).collect::<BTreeSet<_>>().len() < rows.len() {
            return Err("a row twice");
        }
        let present =
            |version: &Version| version.rows.iter().filter(|row| rows.contains(row)).count();
        for version in
            self.versions.iter().filter(|version| present(version) > 0 && self.mode != Mode::Upsert)
        {
            let mut others = self.versions.iter().filter(|other| other.rows != version.rows);
            match self.mode {
                _ if present(version) < version.rows.len() || version.is_broken => {
                    return Err("part of a file");
                }
                Mode::Replace | Mode::OverwritePartitions
                    if others.any(|other| other.path == version.path && present(other) > 0) =>
                {
                    return Err("two versions of a file");
                }
                Mode::Deliveries
                    if others.any(|other| {
                        other.path[..2] == version.path[..2] && present(other) == 0
                    }) =>
                {
                    return Err("part of a delivery");
                }
                _ => {}
            }
        }
        Ok(())
    }
}
