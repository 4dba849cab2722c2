//! What every table format must do.

use std::{sync::Arc, time::Duration};

use futures::TryStreamExt;
use lakemark_formats::{Field, Schema, Type};

use super::{Edit, Operation, Snapshot, Transaction};
use crate::{
    ErrorKind,
    commit::Committer,
    model::{DataFile, Race},
    testing::{Memory, TARGET},
};

const APP: &str = "app";
const ICEBERG: &str = "table_format = \"iceberg\"";

/// Runs each test once for each format.
macro_rules! contract {
    ($($test:ident),* $(,)?) => {
        contract!(@ delta, "", $($test)*);
        contract!(@ plain_parquet, "table_format = \"parquet\"", $($test)*);
        contract!(@ iceberg, ICEBERG, $($test)*);
    };
    (@ $format:ident, $options:expr, $($test:ident)*) => {
        mod $format {
            use super::*;

            $(
                #[tokio::test(start_paused = true)]
                async fn $test() {
                    super::$test(Subject::new($options)).await;
                }
            )*
        }
    };
}

contract!(
    a_commit_brings_its_files_schema_and_number_together,
    of_two_commits_on_one_version_the_second_changes_nothing,
    changes_tell_new_rows_from_removed_and_compacted_ones,
    exposing_twice_leaves_what_exposing_once_does,
    expired_metadata_is_not_needed_to_read_the_table,
);

struct Subject {
    memory: Memory,
    options: &'static str,
    writer: Committer,
}

impl Subject {
    fn new(options: &'static str) -> Self {
        let memory = Memory::new();
        Self { writer: memory.committer(options), memory, options }
    }

    /// A data file in the place where a batch would write it.
    fn stage(&self, name: &str) -> DataFile {
        let file = DataFile { path: name.to_owned(), size: 4, ..DataFile::default() };
        self.memory.insert(&file.location(&self.writer.settings.staging_root()), "rows".into());
        file
    }

    async fn commit_on(&self, base: Option<Arc<Snapshot>>, edit: Edit<'_>) -> Race {
        let id = Field::new("id", Type::Long);
        let transaction = Transaction {
            job: "t",
            table_id: "table",
            partition_by: &[],
            repartition: None,
            plan_mark: ("plan".to_owned(), 1),
            erasure: None,
            app_id: APP.to_owned(),
            txn: base.as_ref().map_or(0, |base| base.txn(APP)) + 1,
            outcome_id: None,
            is_blind_append: edit.removes.is_empty(),
            now: self.writer.runtime.now(),
            runtime: &self.writer.runtime,
            schema: Some((Schema { columns: vec![id] }, 1)),
            edits: &[edit],
        };
        self.writer.table.commit(base, &transaction).await.unwrap()
    }

    async fn commit(&self, edit: Edit<'_>) {
        let base = self.writer.table.latest().await.unwrap();
        assert_eq!(self.commit_on(base, edit).await, Race::Won);
    }

    /// The table as a process sees it that has cached nothing.
    async fn read(&self) -> Arc<Snapshot> {
        self.memory.committer(self.options).table.latest().await.unwrap().unwrap()
    }
}

fn edit<'a>(operation: Operation, adds: &'a [DataFile], removes: &'a [DataFile]) -> Edit<'a> {
    Edit { operation, run: "run", adds, removes }
}

fn paths<'a>(files: impl IntoIterator<Item = &'a DataFile>) -> Vec<&'a str> {
    files.into_iter().map(|file| file.path.as_str()).collect()
}

async fn a_commit_brings_its_files_schema_and_number_together(subject: Subject) {
    assert!(subject.writer.table.latest().await.unwrap().is_none());
    subject.commit(edit(Operation::Write, &[subject.stage("a")], &[])).await;

    let table = subject.read().await;
    assert_eq!((table.id(), table.job(), table.txn(APP)), ("table", Some("t"), 1));
    assert_eq!(paths(table.files()), ["a"]);
    let columns = table.user_columns().unwrap().into_iter().map(|column| (column.name, column.ty));
    assert_eq!(columns.collect::<Vec<_>>(), [("id".to_owned(), Type::Long)]);
}

async fn of_two_commits_on_one_version_the_second_changes_nothing(subject: Subject) {
    subject.commit(edit(Operation::Write, &[subject.stage("a")], &[])).await;
    let base = subject.read().await;
    subject.commit(edit(Operation::Write, &[subject.stage("b")], &[])).await;

    let late = [subject.stage("c")];
    assert_eq!(subject.commit_on(Some(base), edit(Operation::Write, &late, &[])).await, Race::Lost);
    assert_eq!(paths(subject.read().await.files()), ["a", "b"]);
    assert_eq!(paths(subject.writer.table.latest().await.unwrap().unwrap().files()), ["a", "b"]);
}

async fn changes_tell_new_rows_from_removed_and_compacted_ones(subject: Subject) {
    let (first, packed) = ([subject.stage("a")], [subject.stage("b")]);
    subject.commit(edit(Operation::Write, &first, &[])).await;
    subject.commit(edit(Operation::Optimize, &packed, &first)).await;
    subject.commit(edit(Operation::Delete, &[], &packed)).await;

    let start = subject.read().await.version - 2;
    let changes: Vec<_> =
        subject.writer.table.changes(start, start + 2).try_collect().await.unwrap();
    let seen: Vec<_> = changes
        .iter()
        .map(|one| (one.version - start, paths(&one.added), !one.removed.is_empty()))
        .collect();
    assert_eq!(seen, [(0, vec!["a"], false), (1, vec![], false), (2, vec![], true)]);
    let removed: Vec<_> = subject.read().await.removals(TARGET).into_keys().collect();
    // An Iceberg table says only what its latest commit removed.
    let known = if subject.options == ICEBERG { &["/lake/b"][..] } else { &["/lake/a", "/lake/b"] };
    assert_eq!(removed, known);
}

async fn exposing_twice_leaves_what_exposing_once_does(subject: Subject) {
    let adds = [subject.stage("a")];
    subject.commit(edit(Operation::Write, &adds, &[])).await;

    let edits = [edit(Operation::Write, &adds, &[])];
    for _ in 0..2 {
        subject.writer.table.expose(&edits).await.unwrap();
        subject.writer.table.drop_staged(&edits).await.unwrap();
        let mut copies = subject.memory.locations("/");
        copies.retain(|location| location.ends_with("/a"));
        assert_eq!(copies, ["/lake/a"]);
    }
}

async fn expired_metadata_is_not_needed_to_read_the_table(subject: Subject) {
    let Committer { table, runtime, io, .. } = &subject.writer;
    if subject.options == ICEBERG {
        return iceberg_forgets_what_no_reader_needs(&subject).await;
    }
    for name in ["a", "b", "c"] {
        subject.commit(edit(Operation::Write, &[subject.stage(name)], &[])).await;
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(table.expired(runtime.now()).await.unwrap().is_empty());

    table.checkpoint(subject.read().await, runtime.now(), &io.compute).await.unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    io.store.delete(&table.expired(runtime.now()).await.unwrap()).await.unwrap();

    let after = subject.read().await;
    assert_eq!((paths(after.files()), after.txn(APP)), (vec!["a", "b", "c"], 3));
    let gone = table.changes(0, 0).try_next().await.err().unwrap();
    assert_eq!(gone.kind(), ErrorKind::Missing);
}

/// Iceberg has no checkpoints. Its metadata has the latest commits, and earlier files the others.
async fn iceberg_forgets_what_no_reader_needs(subject: &Subject) {
    const COMMITS: u64 = 250;
    let Committer { table, runtime, io, .. } = &subject.writer;
    let start = runtime.now();
    for number in 0..COMMITS {
        subject
            .commit(edit(Operation::Write, &[subject.stage(&format!("{number:03}"))], &[]))
            .await;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    assert!(table.expired(start).await.unwrap().is_empty());
    let changes: Vec<_> = table.changes(1, COMMITS).try_collect().await.unwrap();
    assert_eq!(paths(changes.iter().flat_map(|it| &it.added)), paths(subject.read().await.files()));

    let expired = table.expired(start + Duration::from_secs(100)).await.unwrap();
    io.store.delete(&expired).await.unwrap();

    let after = subject.read().await;
    assert_eq!((after.files().count() as u64, after.txn(APP)), (COMMITS, COMMITS));
    assert_eq!(table.changes(101, COMMITS).try_collect::<Vec<_>>().await.unwrap().len(), 150);
    assert_eq!(table.changes(1, 1).try_next().await.err().unwrap().kind(), ErrorKind::Missing);
}
