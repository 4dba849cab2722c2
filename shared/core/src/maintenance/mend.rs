//! Finding data files that some readers cannot use as they are, for compaction to rewrite whatever
//! their size. Only the first release wrote such files.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use lakemark_formats::{Field, Type};

use super::Maintenance;
use crate::{
    Deadline, ErrorKind, Result,
    ledger::Checked,
    maintenance::cleanup::maker,
    model::DataFile,
    table::{Home, Snapshot, open_footer, partition::Partition},
};

const CONCURRENT_READS: usize = 8;
/// Leaves most of an invocation for compaction itself. The next one goes on with the rest.
const FOOTERS_UNDER_DEADLINE: usize = 1000;
/// Statistics spell dates and times so that an earlier one sorts before this.
const FIRST_UNDOUBTED_YEAR: &str = "1900";

/// What one look at data files' footers found.
pub(super) struct CalendarCheck {
    /// The paths of the files on whose old dates Spark 3 fails.
    pub(super) faulty: BTreeSet<String>,
    /// What counts as checked once those are rewritten.
    pub(super) checked: Checked,
}

impl Maintenance {
    /// Those of a partition's `files` that are outside its folder, that the log gives other
    /// partition columns than the table has, or that readers must take deleted rows out of.
    pub(super) fn misplaced<'a>(
        &self,
        table: &Snapshot,
        partition: &Partition,
        files: &[&'a DataFile],
    ) -> Vec<&'a DataFile> {
        let home = self.settings.is_plain_parquet().then(|| Home::of(table, partition, files));
        let is_misplaced = |file: &&DataFile| {
            !table.has_layout_of(file)
                || file.deletes.is_some()
                || home.as_ref().is_some_and(|home| !home.has(file))
        };
        files.iter().copied().filter(is_misplaced).collect()
    }

    /// Reads the footers of the files that are not checked yet, unless their statistics clear them.
    pub(super) async fn check_calendars(&self, deadline: &Deadline) -> Result<CalendarCheck> {
        let checked = self.ledger.upkeep().await?.calendars_checked;
        let table = if checked == Checked::All || self.settings.is_iceberg() {
            None
        } else {
            self.table.latest().await?
        };
        let Some(table) = table else { return Ok(CalendarCheck { faulty: [].into(), checked }) };

        let mut columns = table.user_columns()?;
        columns.retain(|column| has_times(&column.ty));
        let mut files: Vec<_> = table
            .files()
            .filter(|file| maker(&file.path).is_some() && may_have_old_times(file, &columns))
            .filter(|file| Checked::Through(file.path.clone()) > checked)
            .collect();
        files.sort_by_key(|file| &file.path);
        let mut checked = Checked::All;
        if deadline.is_set() && files.len() > FOOTERS_UNDER_DEADLINE {
            files.truncate(FOOTERS_UNDER_DEADLINE);
            checked = Checked::Through(files[FOOTERS_UNDER_DEADLINE - 1].path.clone());
        }

        let faulty = stream::iter(files).map(|file| self.if_faulty(file));
        let faulty: Vec<_> = faulty.buffered(CONCURRENT_READS).try_collect().await?;
        Ok(CalendarCheck { faulty: faulty.into_iter().flatten().collect(), checked })
    }

    /// The file's path, if it must be rewritten.
    async fn if_faulty(&self, file: &DataFile) -> Result<Option<String>> {
        let location = file.location(&self.settings.target);
        match open_footer(&self.io, &location, file.size).await {
            Ok(footer) => Ok(footer.leaves_calendar_open().then(|| file.path.clone())),
            // It has been rewritten meanwhile, or is for `verify` to report.
            Err(error) if matches!(error.kind(), ErrorKind::Missing | ErrorKind::Content) => {
                tracing::debug!("the dates of {location} were not checked: {error}");
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

fn has_times(ty: &Type) -> bool {
    match ty {
        Type::Struct(fields) => fields.iter().any(|field| has_times(&field.ty)),
        Type::List(element) => has_times(element),
        Type::Map(key, value) => has_times(key) || has_times(value),
        scalar => matches!(scalar, Type::Date | Type::Timestamp),
    }
}

fn may_have_old_times(file: &DataFile, columns: &[Field]) -> bool {
    let stats = file.stats();
    let mut stored = columns.iter().filter(|column| file.partition_value(&column.name).is_none());
    stored.any(|column| {
        let least = stats.min_values.get(&column.name).and_then(|least| least.as_str());
        least.is_none_or(|least| least < FIRST_UNDOUBTED_YEAR)
    })
}
