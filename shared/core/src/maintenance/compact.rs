//! Packing each partition's small files into large ones.

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::FieldRef;
use futures::{StreamExt, TryStreamExt};
use lakemark_formats::same_name;
use serde::Serialize;

use super::{Maintenance, mend::CalendarCheck};
use crate::{
    Deadline, Error, ErrorKind, Result,
    commit::{Begin, OpenBatch},
    config::WriteMode,
    ledger::{BatchKind, Head, Manifest},
    maintenance::cleanup::Cleaned,
    model::{DataFile, Reached, RunId, Time, bins},
    rewrite::{KeyRange, Lineage, Rewriter, file_bytes},
    table::{Snapshot, TableReader, partition},
    write::{Order, Sorter, Writer},
};

/// With the target size, these bound the time that a step takes and the size of its commit.
const FILES_PER_STEP: usize = 10_000;
const FILES_PER_STEP_UNDER_DEADLINE: usize = 2_000;
const BINS_PER_STEP: usize = 200;

/// What compaction and clean-up did, or would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Compacted {
    pub job: String,
    pub files_removed: usize,
    pub files_added: usize,
    pub bytes_rewritten: u64,
    /// Whether the deadline left nothing undone.
    pub finished: bool,
    pub cleaned: Cleaned,
    /// Clean-up has run to its end.
    #[serde(skip)]
    pub(crate) has_cleaned: bool,
}

impl Compacted {
    pub(crate) fn add(&mut self, other: Self) {
        self.files_removed += other.files_removed;
        self.files_added += other.files_added;
        self.bytes_rewritten += other.bytes_rewritten;
        self.finished &= other.finished;
        self.cleaned.data_files += other.cleaned.data_files;
        self.cleaned.work_files += other.cleaned.work_files;
        self.cleaned.log_entries += other.cleaned.log_entries;
        self.cleaned.runs += other.cleaned.runs;
    }
}

/// The files that one compaction may take. Newer ones are left, or on a busy table it would never
/// end.
struct Ripe {
    before: Time,
    /// The files that it has made itself, and whether that gained anything, so that they may be
    /// packed further.
    made: BTreeMap<String, bool>,
    /// The paths of files to rewrite whatever their age and size.
    faulty: BTreeSet<String>,
    /// The key of an upserted table, whose rows stay in that order.
    key: Vec<String>,
}

impl Ripe {
    fn includes(&self, file: &DataFile) -> bool {
        match self.made.get(&file.path) {
            Some(&gained) => gained,
            None => file.modification_time <= self.before.timestamp_millis(),
        }
    }

    fn record(&mut self, step: &Manifest) {
        let gained = step.adds.len() < step.removes.len();
        self.made.extend(step.adds.iter().map(|file| (file.path.clone(), gained)));
    }
}

impl Maintenance {
    /// Compacts and then cleans up, in steps that each commit.
    pub(crate) async fn compact(&self, dry_run: bool, deadline: &Deadline) -> Result<Compacted> {
        let mut done =
            Compacted { job: self.settings.name.clone(), finished: true, ..Compacted::default() };
        let head = if self.settings.has_table() { self.ledger.find_head().await? } else { None };
        let Some(head) = head else { return Ok(done) };
        let key = match self.settings.write_mode {
            WriteMode::Upsert => self.manifests.source_checkpoint(&head.value).await?.key,
            _ => Vec::new(),
        };

        let CalendarCheck { faulty, checked } = self.check_calendars(deadline).await?;
        let before = self.runtime.now() - self.settings.compaction.min_age;
        let ripe = Ripe { before, made: BTreeMap::new(), faulty, key };
        if !dry_run {
            if self.must_purge(&head.value).await? {
                self.purge(deadline).await?.iter().for_each(|left| tracing::warn!("{left}"));
            }
            self.compact_in_steps(ripe, &mut done, deadline).await?;
            if done.finished {
                self.ledger
                    .change_upkeep(|upkeep| upkeep.calendars_checked = checked.clone())
                    .await?;
            }
        } else if let Some(table) = self.table.latest().await? {
            let bins = self.bins(&table, &ripe, FILES_PER_STEP)?;
            done.files_removed = bins.iter().map(Vec::len).sum();
            let size = file_bytes(&self.settings, table.files());
            done.files_added =
                bins.iter().map(|bin| (total_size(bin) / size).max(1) as usize).sum();
            done.bytes_rewritten = bins.iter().flatten().map(|file| file.size).sum();
        }

        done.has_cleaned = match self.clean_up(dry_run, deadline, &mut done.cleaned).await {
            Err(error) if is_deadline(&error, deadline) => false,
            reached => reached? == Reached::End,
        };
        done.finished &= done.has_cleaned;
        Ok(done)
    }

    /// Goes on until nothing is left to pack or the deadline comes, counting in `done`.
    async fn compact_in_steps(
        &self,
        mut ripe: Ripe,
        done: &mut Compacted,
        deadline: &Deadline,
    ) -> Result<()> {
        let run = self.runtime.new_id();
        loop {
            let attempt = async || self.compact_step(&run, &ripe, deadline).await;
            let step = match self.committer.until_committed(deadline, attempt).await {
                Ok(Some(step)) => step,
                Ok(None) => return Ok(()),
                Err(error) if is_deadline(&error, deadline) => {
                    done.finished = false;
                    return Ok(());
                }
                Err(error) => return Err(error),
            };
            done.files_removed += step.removes.len();
            done.files_added += step.adds.len();
            done.bytes_rewritten += total_size(&step.removes);
            ripe.record(&step);
        }
    }

    /// Groups of files that are each to be rewritten together.
    fn bins(&self, table: &Snapshot, ripe: &Ripe, max_files: usize) -> Result<Vec<Vec<DataFile>>> {
        if self.settings.is_managed() {
            return Ok(Vec::new());
        }
        let target = self.settings.target_file_size;
        let small = file_bytes(&self.settings, table.files()) / 2;
        let key = TableReader::of(&self.io, "", table)?.only(&ripe.key).schema.fields().clone();
        let mut bins = Vec::new();
        for (partition, mut files) in partition::group(table, table.files())? {
            let mut faulty = self.misplaced(table, &partition, &files);
            faulty.retain(|file| {
                !ripe.made.contains_key(&file.path) && !ripe.faulty.contains(&file.path)
            });
            faulty.extend(files.iter().filter(|file| ripe.faulty.contains(&file.path)));
            let taken: BTreeSet<_> = faulty.iter().map(|file| &file.path).collect();
            files.retain(|file| {
                file.size < small && ripe.includes(file) && !taken.contains(&file.path)
            });
            bins.extend(fill_bins(faulty, &key, target, max_files));

            let is_begun = files.iter().any(|file| ripe.made.contains_key(&file.path));
            if files.len() >= self.settings.compaction.min_files || is_begun {
                let packed = fill_bins(files, &key, target, max_files).into_iter();
                bins.extend(packed.filter(|bin| bin.len() > 1));
            }
        }
        Ok(bins)
    }

    /// `None` if there is nothing to do. It does not hold the head: a swap whose inputs are gone is
    /// refused.
    async fn compact_step(
        &self,
        run: &RunId,
        ripe: &Ripe,
        deadline: &Deadline,
    ) -> Result<Option<Manifest>> {
        deadline.check(&self.runtime)?;
        let head = self.committer.finished_head(&run.as_worker(), deadline).await?.value;
        let max_files =
            if deadline.is_set() { FILES_PER_STEP_UNDER_DEADLINE } else { FILES_PER_STEP };
        let Some(table) = self.committer.checked_table(&head).await? else { return Ok(None) };
        if self.bins(&table, ripe, max_files)?.is_empty() {
            return Ok(None);
        }

        let prepare = async |batch: &OpenBatch<'_>| {
            let packed = self.pack_bins(batch, &head, ripe, max_files).await;
            let manifest = Lineage::of(&self.committer).unless_moved_on(&head, packed).await?;
            Ok((manifest.clone().into(), Some(manifest)))
        };
        let begin = Begin::New { head: &head, kind: BatchKind::Compact, run };
        self.committer.transact(begin, deadline, prepare).await
    }

    /// Rewrites as many bins as suit one commit.
    async fn pack_bins(
        &self,
        batch: &OpenBatch<'_>,
        head: &Head,
        ripe: &Ripe,
        max_files: usize,
    ) -> Result<Manifest> {
        let rewriter = Rewriter::new(batch, head)
            .await?
            .ok_or_else(|| Error::conflict("the table changed"))?;
        let mut manifest = Manifest::default();
        let bins = self.bins(&rewriter.table, ripe, max_files)?;
        for bin in bins.into_iter().take(BINS_PER_STEP) {
            let bytes = total_size(&manifest.removes);
            let is_full =
                bytes >= self.settings.target_file_size || manifest.removes.len() >= max_files;
            if bytes > 0 && (batch.deadline.is_reached(&self.runtime) || is_full) {
                break;
            }
            let packed = rewriter
                .writer()
                .collect(async |writer| self.pack(&rewriter, bin.clone(), &ripe.key, writer).await)
                .await?;
            manifest.adds.extend(packed);
            manifest.removes.extend(bin);
        }
        Ok(manifest)
    }

    /// Writes the rows of `files` to `writer`, sorted as the job asks, or else by `key`.
    async fn pack(
        &self,
        rewriter: &Rewriter<'_>,
        files: Vec<DataFile>,
        key: &[String],
        writer: &mut Writer<'_>,
    ) -> Result<()> {
        let schema = &rewriter.reader.schema;
        let batch = rewriter.batch;
        let column = |name: &String| {
            let index = schema
                .fields()
                .iter()
                .position(|field| same_name(field.name(), name) && !field.data_type().is_nested());
            index.ok_or_else(|| {
                Error::config(format!(
                    "`compaction.sort_by` names {name:?}, which is not a column of single values"
                ))
            })
        };
        let mut sort_by =
            self.settings.compaction.sort_by.iter().map(column).collect::<Result<Vec<_>>>()?;
        if sort_by.is_empty() {
            sort_by.extend(key.iter().map_while(|name| schema.index_of(name).ok()));
        }

        let mut rows = rewriter.reader.rows(files).map_ok(|(_, rows)| rows).boxed();
        if !sort_by.is_empty() {
            let mut sorter = Sorter::new(&self.io, Order::by(sort_by));
            while let Some(some) = rows.try_next().await? {
                batch.check().and(batch.deadline.check(&self.runtime))?;
                sorter.push(some).await?;
            }
            rows = sorter.finish().await?.scan(None).map_ok(|sorted| sorted.rows).boxed();
        }
        while let Some(some) = rows.try_next().await? {
            batch.check().and(batch.deadline.check(&self.runtime))?;
            writer.write(some).await?;
        }
        Ok(())
    }
}

/// Divides one partition's files, by `key` and then oldest first, into bins of up to `max_bytes`
/// and `max_files`.
fn fill_bins(
    mut files: Vec<&DataFile>,
    key: &[FieldRef],
    max_bytes: u64,
    max_files: usize,
) -> Vec<Vec<DataFile>> {
    files.sort_by_cached_key(|file| (KeyRange::of_file(key, file), file.modification_time));
    bins(files.into_iter().cloned(), max_bytes, max_files, |file| file.size)
}

fn total_size(files: &[DataFile]) -> u64 {
    files.iter().map(|file| file.size).sum()
}

/// Whether the work ran out of time, which is no failure: the next compaction goes on with it.
fn is_deadline(error: &Error, deadline: &Deadline) -> bool {
    error.is(ErrorKind::Stopped) && !deadline.is_cancelled()
}
