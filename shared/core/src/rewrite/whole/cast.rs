//! One column's values under another type, and whether the job can do with those.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use lakemark_formats::{Field, RESCUED, ReadOptions, Schema, Type, conform, join_rescued, retype};

use crate::{
    Error, Result,
    config::{Settings, WriteMode},
    model::rows::with_columns,
};

/// What the job needs of a column's values under another type.
#[derive(Clone, Copy, PartialEq)]
enum Demand {
    None,
    /// None may go to `_rescued`, as it orders versions or may never be null.
    Whole,
    /// Nor may two become one, as `007` and `7` would: it is a key.
    Distinct,
}

impl Demand {
    fn on(column: &Field, schema: &Schema, settings: &Settings) -> Self {
        let (Settings { changes, write_mode, .. }, read) = (settings, settings.table_options());
        let is_it = |name: &String| schema.column(name) == Some(column);
        // The key is then the database's own, which only the database can name.
        let may_be_key = *write_mode == WriteMode::Upsert && changes.primary_key.is_empty();
        let never_null = read.columns.iter().filter(|declared| declared.never_null);
        if may_be_key || changes.primary_key.iter().any(is_it) {
            Self::Distinct
        } else if never_null.map(|declared| &declared.name).chain(&changes.order_by).any(is_it) {
            Self::Whole
        } else {
            Self::None
        }
    }
}

/// A column as it is, and as it is to be.
#[derive(Clone)]
pub(super) struct ColumnCast {
    old: Field,
    new: Field,
    demand: Demand,
    options: Arc<ReadOptions>,
    /// What was rescued under the column's name is a value of it, and not of a query's input.
    restores: bool,
}

impl ColumnCast {
    pub(super) fn new(old: &Field, new: &Field, schema: &Schema, settings: &Settings) -> Self {
        let demand = Demand::on(old, schema, settings);
        Self {
            old: old.clone(),
            new: new.clone(),
            demand,
            options: settings.table_options().clone(),
            restores: settings.shaping.sql.is_none(),
        }
    }

    pub(super) fn column(&self) -> &str {
        &self.new.name
    }

    /// Whether tombstones can have the column.
    pub(super) fn is_demanding(&self) -> bool {
        self.demand != Demand::None
    }

    /// `rows` with the column converted, and that column by itself.
    pub(super) fn apply(&self, rows: &RecordBatch) -> Result<(RecordBatch, ArrayRef)> {
        let (converted, after) = self.convert(rows, &self.new)?;
        let Some(before) = rows.column_by_name(&self.old.name) else {
            return Ok((converted, after));
        };

        let is_atomic = || (0..after.len()).all(|row| after.is_valid(row) || before.is_null(row));
        // Only text has several spellings of one value.
        let is_distinct = || {
            self.old.ty != Type::String
                || self.convert(&converted, &self.old).is_ok_and(|(_, back)| *before == back)
        };
        let is_met = match self.demand {
            Demand::None => true,
            Demand::Whole => is_atomic(),
            Demand::Distinct => is_atomic() && is_distinct(),
        };
        if is_met { Ok((converted, after)) } else { Err(self.refusal("its values")) }
    }

    /// Tombstones are not rewritten but cast as they are read, which must come to the same.
    pub(super) fn check_tombstones(&self, rows: &RecordBatch) -> Result<()> {
        let Some(before) = rows.column_by_name(&self.old.name) else { return Ok(()) };
        let is_same = |(_, after): (_, ArrayRef)| {
            conform(before, after.data_type()).is_ok_and(|cast| cast == after)
        };
        if self.apply(rows).is_ok_and(is_same) {
            return Ok(());
        }
        Err(self.refusal("the values that are remembered of deleted rows"))
    }

    fn convert(&self, rows: &RecordBatch, to: &Field) -> Result<(RecordBatch, ArrayRef)> {
        let rescued = rows.column_by_name(RESCUED).ok_or_else(|| {
            Error::blocked(format!("the table has lost its {RESCUED} column. Restore the table"))
        })?;
        let before = rows.column_by_name(&to.name);
        let [column, rescued] = if self.restores {
            retype(to, before, rescued, &self.options)?
        } else {
            let none = new_null_array(rescued.data_type(), rescued.len());
            let [column, newly] = retype(to, before, &none, &self.options)?;
            [column, join_rescued(rescued, &newly)?]
        };
        let rows = with_columns(rows, [(to.name.as_str(), column.clone()), (RESCUED, rescued)])?;
        Ok((rows, column))
    }

    fn refusal(&self, values: &str) -> Error {
        Error::blocked(format!(
            "{:?} identifies or orders rows, or may never be null, and not all of {values} stay as \
             they are in {}. Choose a type that holds them all, or run `lakemark reset` first",
            self.new.name, self.new.ty
        ))
    }
}
