//! Holding the source, the ledger and the table against each other.

use std::{cmp::Ordering, collections::BTreeSet};

use serde::Serialize;

use super::{Inspector, totals::Totals};
use crate::{
    Deadline, Error, ErrorKind, Request, Result,
    config::{BookmarkMode, Source},
    ingest::{Comparison, DifferingRange, Load},
    ledger::{Counts, flat_counts},
    model::{DataFile, error::shell_word},
    table::{Inventory, Snapshot, TableReader},
};

/// Data files are read this many at a time, which bounds memory.
const GROUP_LENGTH: usize = 64;

/// The outcome of `verify`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Verification {
    pub ok: bool,
    pub data_files: usize,
    pub rows: u64,
    /// The rows that the ledger says the table has.
    pub expected_rows: u64,
    pub differences: Vec<Difference>,
    /// Why `ok` says nothing of the source, if it does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_not_compared: Option<&'static str>,
    /// How the table's rows compare with its database's, if they were compared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub database: Option<Comparison>,
}

/// One thing on which the source, the ledger and the table disagree.
#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    /// `missing_rows`, `duplicated_rows`, `unexpected_rows`, `missing_data_file`,
    /// `damaged_data_file`, `unexpected_data_file`, `not_loaded`, `held`, `differs_from_database`
    /// or `unfinished_erasure`.
    pub kind: &'static str,
    pub file: String,
    pub reason: String,
}

impl Inspector {
    /// Reads the lineage of every row. It may run beside loads. A table that is meant to equal its
    /// database is held against that, and if `compares` any other of a database too.
    pub(crate) async fn verify(&self, compares: bool, deadline: &Deadline) -> Result<Verification> {
        let mut found = self
            .committer
            .until_committed(deadline, async || self.verify_table(deadline).await)
            .await?;
        if self.maintenance.must_purge(&self.ledger.head().await?.value).await? {
            let reason = format!(
                "the rows have left the table, and their traces have not. Repeat the erasure, or \
                 run `lakemark compact {}`",
                shell_word(&self.settings.name)
            );
            found.differences.push(Difference {
                kind: "unfinished_erasure",
                file: "the table".to_owned(),
                reason,
            });
        }
        if self.settings.files().is_some() {
            found.differences.extend(self.verify_source(deadline).await?);
        }
        if found.differences.is_empty() && (compares || self.settings.is_mirror()) {
            found.database = self.compare(compares, deadline).await?;
            let ranges = found.database.iter().flat_map(|database| &database.ranges);
            found.differences.extend(ranges.map(|range| self.difference(range)));
        }
        let source_not_compared = match self.settings.source {
            _ if found.database.is_some() => None,
            Source::Database(_) => Some("the database was not read"),
            Source::Table(..) => Some("the upstream table was not read"),
            Source::Query => Some("the query was not run"),
            _ if self.settings.bookmark != BookmarkMode::Enable => {
                Some("the source was not listed, as the job keeps no bookmarks")
            }
            _ => None,
        };
        Ok(Verification { ok: found.differences.is_empty(), source_not_compared, ..found })
    }

    /// In the first release `verify` needed no way to the database, so a job of that time that has
    /// none is not failed for it unless the comparison `is_asked_for`.
    async fn compare(&self, is_asked_for: bool, deadline: &Deadline) -> Result<Option<Comparison>> {
        let is_optional =
            !is_asked_for && self.settings.family.is_none() && self.settings.log().is_none();
        if is_optional && let Err(error) = self.check_database().await {
            tracing::warn!("the rows are not compared with the database: {error}");
            return Ok(None);
        }
        let run = self.runtime.new_id();
        Box::pin(Load::new(&self.loader, &run, deadline).compare()).await.map(Some)
    }

    fn difference(&self, range: &DifferingRange) -> Difference {
        let DifferingRange { first, last, missing, unexpected, changed } = range;
        let file = match first {
            _ if first.is_empty() && last.is_empty() => "the table".to_owned(),
            _ if first == last => format!("key {first}"),
            _ => format!("keys {first} to {last}"),
        };
        let reason = format!(
            "{missing} row(s) only in the database, {unexpected} only in the table, {changed} with \
             other values; `lakemark verify {} --mend` makes the table agree",
            shell_word(&self.settings.name)
        );
        Difference { kind: "differs_from_database", file, reason }
    }

    /// The files that are in the source and not in the table.
    async fn verify_source(&self, deadline: &Deadline) -> Result<Vec<Difference>> {
        let held = self.ledger.held_files().await?;
        let mut differences = Vec::new();
        if self.settings.bookmark == BookmarkMode::Enable {
            let request = Request { everything: true, ..Request::unbounded() };
            let keys: BTreeSet<_> = held.iter().map(|held| &held.file).collect();
            for (file, _) in self.scheduler.plan(&request, deadline).await? {
                if !keys.contains(&file) {
                    let reason = "it is in the source, and the next run loads it".to_owned();
                    differences.push(Difference { kind: "not_loaded", file, reason });
                }
            }
        }
        for held in held {
            differences.push(Difference { kind: "held", file: held.file, reason: held.reason });
        }
        Ok(differences)
    }

    async fn verify_table(&self, deadline: &Deadline) -> Result<Verification> {
        let head = self.committer.finished_head(&self.runtime.new_id(), deadline).await?.value;
        let table = self.committer.checked_table(&head).await?.unwrap_or_default();
        let changed = || Error::conflict("the table keeps changing; verify it at a quieter time");
        if table.txn(&head.app_id()) != head.txn {
            return Err(changed());
        }

        let mut differences = Vec::new();
        let present = self.present_data_files(&table, &mut differences).await?;
        let mut actual = Totals::new();
        let add = |origin, count| actual.add(&origin, count);
        differences.extend(self.count_rows(&table, &present, add).await?);
        // A commit that was applied meanwhile would look like lost or stray files.
        if !differences.is_empty() && self.ledger.head().await?.value.sequence != head.sequence {
            return Err(changed());
        }

        let mut expected = Totals::new();
        self.manifests.each_row_change(&head, |origin, count| expected.add(&origin, count)).await?;
        let mut expected_rows = expected.rows;
        if expected != actual {
            // Only the origins that the totals point to are counted one by one.
            let is_suspect = |origin: &_| expected.may_differ(&actual, origin);
            let wanted = self.manifests.expected_rows(&head, is_suspect).await?;
            let mut there = Counts::new();
            let add = |origin, count| {
                if is_suspect(&origin) {
                    *there.entry(origin).or_default() += count;
                }
            };
            self.count_rows(&table, &present, add).await?;
            expected_rows =
                actual.rows - there.values().sum::<i64>() + wanted.values().sum::<i64>();
            differences.extend(compare(&wanted, &there));
        }
        Ok(Verification {
            ok: differences.is_empty(),
            data_files: table.files().count(),
            rows: actual.rows.unsigned_abs(),
            expected_rows: expected_rows.unsigned_abs(),
            differences,
            ..Verification::default()
        })
    }

    /// The data files that are there and of the right size. The others go to `differences`.
    async fn present_data_files(
        &self,
        table: &Snapshot,
        differences: &mut Vec<Difference>,
    ) -> Result<Vec<DataFile>> {
        let target = &self.settings.target;
        let Inventory { present, lost, unlisted } =
            Inventory::take(self.io.store.as_ref(), target, table).await?;
        let mut differ =
            |kind, file, reason: String| differences.push(Difference { kind, file, reason });

        for (file, size) in lost {
            let (kind, state) = match size {
                None => ("missing_data_file", "the table lists it, and it is gone".to_owned()),
                Some(size) => (
                    "damaged_data_file",
                    format!("it has {size} bytes, and the table says {}", file.size),
                ),
            };
            let remedy = format!(
                "restore it from a backup, or run `lakemark repair {}`",
                self.settings.name
            );
            differ(kind, file.location(target), format!("{state}; {remedy}"));
        }
        if self.settings.is_plain_parquet() {
            for stray in unlisted.into_iter().filter(|location| location.ends_with(".parquet")) {
                let reason = "readers of the folder see it, and the table does not list it";
                differ("unexpected_data_file", stray, reason.to_owned());
            }
        }
        Ok(present)
    }

    /// Calls `visit` with the rows of `files` by origin. Returns the files that cannot be read.
    async fn count_rows(
        &self,
        table: &Snapshot,
        files: &[DataFile],
        mut visit: impl FnMut((String, String), i64),
    ) -> Result<Vec<Difference>> {
        let mut differences = Vec::new();
        if files.is_empty() {
            return Ok(differences);
        }

        let target = &self.settings.target;
        let reader = TableReader::of(&self.io, target, table)?;
        let mut groups: Vec<_> = files.chunks(GROUP_LENGTH).collect();
        while let Some(group) = groups.pop() {
            match reader.lineage(group).await {
                Ok(counts) => {
                    for (origin, count) in counts.iter().flat_map(flat_counts) {
                        visit(origin, count);
                    }
                }
                Err(error) if !matches!(error.kind(), ErrorKind::Blocked | ErrorKind::Missing) => {
                    return Err(error);
                }
                // Read one by one, they show which is at fault.
                Err(_) if group.len() > 1 => groups.extend(group.chunks(1)),
                Err(error) => differences.push(Difference {
                    kind: "damaged_data_file",
                    file: group[0].location(target),
                    reason: error.to_string(),
                }),
            }
        }
        Ok(differences)
    }
}

/// A difference for each origin of which the table has more or fewer rows than the ledger says.
fn compare(expected: &Counts, actual: &Counts) -> Vec<Difference> {
    let mut differences = Vec::new();
    for origin in expected.keys().chain(actual.keys()).collect::<BTreeSet<_>>() {
        let wanted = expected.get(origin).copied().unwrap_or(0);
        let there = actual.get(origin).copied().unwrap_or(0);
        let kind = match there.cmp(&wanted) {
            Ordering::Equal => continue,
            Ordering::Less => "missing_rows",
            Ordering::Greater if wanted > 0 => "duplicated_rows",
            Ordering::Greater => "unexpected_rows",
        };

        let (id, key) = origin;
        let (batch, file) = if id.is_empty() {
            ("no batch".to_owned(), "(no source file)")
        } else {
            (format!("batch {id}"), key.as_str())
        };
        let reason =
            format!("the table has {there} row(s) of {batch}, and the ledger says {wanted}");
        differences.push(Difference { kind, file: file.to_owned(), reason });
    }
    differences
}
