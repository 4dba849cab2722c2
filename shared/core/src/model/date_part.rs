//! Partition columns that are part of a date, such as `day(ordered_at)`.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, Date32Array, RecordBatch, StringArray},
    compute::{is_not_null, kernels::cmp::not_distinct, nullif},
    datatypes::{DataType, Date32Type, Fields, TimestampMicrosecondType},
};
use chrono::{DateTime, NaiveDate, NaiveDateTime, Offset, TimeZone};
use lakemark_formats::{FOLDER_DAYS, Field, Schema, Type, Tz, same_name};

use super::rows::{rescue, with_columns};
use crate::{Error, Result};

/// Each part with the pattern of its values. Days are dates.
const PARTS: [(&str, Option<&str>); 4] =
    [("year", Some("%Y")), ("month", Some("%Y-%m")), ("day", None), ("hour", Some("%Y-%m-%d-%H"))];

/// One part of a date or timestamp column, as seen in a time zone.
#[derive(Clone, Debug)]
pub(crate) struct DatePart {
    of: String,
    name: &'static str,
    pattern: Option<&'static str>,
    zone: Tz,
    /// Its table can work it out from the date, and so need not store it.
    may_hide: bool,
}

impl DatePart {
    /// `None` if `written` is a plain column's name.
    pub(crate) fn parse(written: &str, zone: Tz, is_iceberg: bool) -> Result<Option<Self>, String> {
        let Some((name, of)) = written.strip_suffix(')').and_then(|call| call.split_once('('))
        else {
            return Ok(None);
        };
        let part = PARTS.into_iter().find(|(known, _)| *known == name.trim());
        let (name, pattern) = part.ok_or_else(|| {
            format!("{written:?} is not year(…), month(…), day(…) or hour(…) of a column")
        })?;
        let may_hide = is_iceberg && matches!(zone, Tz::UTC | Tz::Etc__UTC);
        Ok(Some(Self { of: of.trim().to_owned(), name, pattern, zone, may_hide }))
    }

    /// The `unit` of the column `of`, as Iceberg hides it. `None` if that is no part of a date.
    pub(crate) fn hidden(of: &str, unit: &str) -> Option<Self> {
        let (name, pattern) = PARTS.into_iter().find(|(known, _)| *known == unit)?;
        Some(Self { of: of.to_owned(), name, pattern, zone: Tz::UTC, may_hide: true })
    }

    /// Whether `name` is what a part of one of `columns` would be called.
    pub(crate) fn may_be_called(name: &str, columns: &Fields) -> bool {
        let mut dates = columns.iter().filter(|column| column.data_type().is_temporal());
        dates.any(|date| {
            PARTS.iter().any(|(unit, _)| same_name(&Self::column_for(date.name(), unit), name))
        })
    }

    /// Iceberg allows one hidden partition for each column, so the coarser `parts` stay columns.
    pub(crate) fn hide_only_finest(parts: &mut [Self]) {
        let fineness = |part: &Self| PARTS.iter().position(|(name, _)| *name == part.name);
        let all = parts.to_vec();
        for part in parts {
            part.may_hide &=
                !all.iter().any(|it| it.of == part.of && fineness(it) > fineness(part));
        }
    }

    /// Never starts with `_`, since readers skip such folders.
    pub(crate) fn column(&self) -> String {
        Self::column_for(&self.of, self.name)
    }

    pub(crate) fn column_for(source: &str, unit: &str) -> String {
        format!("{}_{unit}", source.trim_start_matches('_'))
    }

    /// Such as `day`, which is Iceberg's name for it too.
    pub(crate) fn unit(&self) -> &'static str {
        self.name
    }

    /// The one of `columns` that it is a part of, if the table can have it as a hidden partition.
    pub(crate) fn hidden_source<'a>(&self, columns: &'a Fields) -> Option<&'a str> {
        let source = columns.iter().find(|column| *column.name() == self.of)?;
        let suits = match source.data_type() {
            DataType::Date32 => self.name != "hour",
            other => matches!(other, DataType::Timestamp(..)),
        };
        (self.may_hide && suits).then_some(source.name())
    }

    /// The names of those of `parts` that a table with these `columns` can hide.
    pub(crate) fn hidden_columns(parts: &[Self], columns: &Fields) -> Vec<String> {
        parts.iter().filter(|it| it.hidden_source(columns).is_some()).map(Self::column).collect()
    }

    pub(crate) fn column_type(&self) -> Type {
        if self.pattern.is_some() { Type::String } else { Type::Date }
    }

    pub(crate) fn is_of(&self, column: &Field, schema: &Schema) -> bool {
        schema.column(&self.of) == Some(column)
    }

    /// `rows` with the partition column, in place of any that they had.
    pub(crate) fn add_to(&self, rows: &RecordBatch, schema: &Schema) -> Result<RecordBatch> {
        let values = self.values(rows, schema)?;
        let fitting = match values.as_primitive_opt::<Date32Type>() {
            Some(days) => {
                nullif(&values, &BooleanArray::from_unary(days, |day| !FOLDER_DAYS.contains(&day)))?
            }
            None => values,
        };
        let times = rows.column_by_name(self.source_in(schema));
        // Readers would take the null partition to have no times at all.
        if self.may_hide
            && times.is_some_and(|times| times.logical_null_count() < fitting.null_count())
        {
            return Err(Error::content(format!(
                "a value of {:?} is too far from the present to have a partition. Correct it, or \
                 leave its row out with `filter`",
                self.of
            )));
        }
        with_columns(rows, [(self.name_in(schema).as_str(), fitting)])
    }

    /// As [`Self::add_to`], for rows on their way in. `_rescued` gets a time that has no part which
    /// could name a folder, and a file's own value for the column if that is another.
    pub(crate) fn add_rescuing(&self, rows: &RecordBatch, schema: &Schema) -> Result<RecordBatch> {
        let name = self.name_in(schema);
        let mut added = self.add_to(rows, schema)?;
        let Some(parts) = added.column_by_name(&name).cloned() else { return Ok(added) };
        if let Some(times) = rows.column_by_name(self.source_in(schema)) {
            added = rescue(&added, &name, &nullif(times, &is_not_null(&parts)?)?)?;
        }
        match rows.column_by_name(&name).filter(|own| own.data_type() == parts.data_type()) {
            Some(own) => rescue(&added, &name, &nullif(own, &not_distinct(own, &parts)?)?),
            None => Ok(added),
        }
    }

    fn name_in(&self, schema: &Schema) -> String {
        let written = self.column();
        schema.column(&written).map_or(written, |column| column.name.clone())
    }

    pub(crate) fn source_in<'a>(&'a self, schema: &'a Schema) -> &'a str {
        schema.column(&self.of).map_or(&self.of, |column| &column.name)
    }

    /// The column that it is a part of.
    pub(crate) fn source(&self) -> &str {
        &self.of
    }

    fn values(&self, rows: &RecordBatch, schema: &Schema) -> Result<ArrayRef> {
        let times = self.local_times(rows, schema)?.into_iter();
        let values: ArrayRef = match self.pattern {
            Some(pattern) => {
                let texts = times.map(|time| Some(time?.format(pattern).to_string()));
                Arc::new(texts.collect::<StringArray>())
            }
            None => {
                let days = times.map(|time| Some(time?.date().to_epoch_days()));
                Arc::new(days.collect::<Date32Array>())
            }
        };
        Ok(values)
    }

    fn local_times(
        &self,
        rows: &RecordBatch,
        schema: &Schema,
    ) -> Result<Vec<Option<NaiveDateTime>>> {
        match rows.column_by_name(self.source_in(schema)).map(|column| (column, column.data_type()))
        {
            Some((column, DataType::Date32)) => {
                let midnight =
                    |day: Option<i32>| NaiveDate::from_epoch_days(day?).map(NaiveDateTime::from);
                Ok(column.as_primitive::<Date32Type>().iter().map(midnight).collect())
            }
            Some((column, DataType::Timestamp(..))) => {
                let local = |micros: Option<i64>| {
                    let utc = DateTime::from_timestamp_micros(micros?)?.naive_utc();
                    utc.checked_add_offset(self.zone.offset_from_utc_datetime(&utc).fix())
                };
                Ok(column.as_primitive::<TimestampMicrosecondType>().iter().map(local).collect())
            }
            None if schema.column(&self.of).is_some() => Ok(vec![None; rows.num_rows()]),
            _ => Err(Error::content(format!(
                "`partition_by` needs the column {:?} as a date or timestamp, and it is not one. \
                 Declare it under `columns`, with a `date_format` if need be",
                self.of
            ))
            .in_column(schema.column(&self.of).map_or(&self.of, |column| &column.name))),
        }
    }
}
