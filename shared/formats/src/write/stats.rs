//! The statistics by which readers skip a data file. A wrong bound hides rows, so a doubtful one is
//! left out.

use std::collections::BTreeSet;

use arrow::{
    array::{Array, ArrayRef, AsArray},
    compute::{max, max_string, min, min_string},
    datatypes::{
        ArrowNumericType, DataType, Date32Type, Decimal128Type, Field, Float32Type, Float64Type,
        Int8Type, Int16Type, Int32Type, Int64Type, Schema, TimestampMicrosecondType,
    },
};
use chrono::{DateTime, Datelike, NaiveDate, SecondsFormat};
use parquet::{
    arrow::arrow_reader::statistics::StatisticsConverter, errors::Result,
    file::metadata::ParquetMetaData,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Metrics;

/// A data file's statistics, in the form of Delta's `add.stats`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Stats {
    /// The file's rows.
    pub num_records: Option<u64>,
    /// By column: no value is less.
    pub min_values: Map<String, Value>,
    /// By column: no value is greater.
    pub max_values: Map<String, Value>,
    /// By column.
    pub null_count: Map<String, Value>,
    /// For Iceberg. Empty unless the fields have ids.
    #[serde(skip)]
    pub by_id: Vec<(i32, Metrics)>,
}

impl Stats {
    /// Reads the statistics of the `indexed` columns from a file's footer.
    pub(super) fn of<'a>(
        footer: &ParquetMetaData,
        schema: &Schema,
        indexed: impl Iterator<Item = &'a Field>,
        with_nan: &BTreeSet<String>,
    ) -> Result<Self> {
        let mut stats = Self {
            num_records: u64::try_from(footer.file_metadata().num_rows()).ok(),
            ..Self::default()
        };
        for field in indexed.filter(|field| !field.data_type().is_nested()) {
            let name = field.name();
            let groups = footer.row_groups();
            let converter =
                StatisticsConverter::try_new(name, schema, footer.file_metadata().schema_descr())?
                    .with_missing_null_counts_as_zero(false);
            let nulls = converter.row_group_null_counts(groups)?;
            let least = converter.row_group_mins(groups)?;
            let greatest = converter.row_group_maxes(groups)?;
            if nulls.null_count() > 0 {
                continue;
            }
            stats.null_count.insert(name.clone(), nulls.values().iter().sum::<u64>().into());
            let is_bounded = |group: usize| {
                (least.is_valid(group) && greatest.is_valid(group))
                    || nulls.value(group).cast_signed() == groups[group].num_rows()
            };
            // Parquet's bounds ignore NaN, which engines sort above every number.
            if (0..groups.len()).all(is_bounded)
                && !with_nan.contains(name)
                && let (Some(least), Some(greatest)) =
                    (bound(&least, Side::Least), bound(&greatest, Side::Greatest))
            {
                stats.min_values.insert(name.clone(), least);
                stats.max_values.insert(name.clone(), greatest);
            }
        }
        Ok(stats)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Least,
    Greatest,
}

/// The file's bound, from those of its row groups. `None` if Delta cannot state it safely.
fn bound(of_groups: &ArrayRef, side: Side) -> Option<Value> {
    fn pick<T: ArrowNumericType>(array: &ArrayRef, side: Side) -> Option<T::Native> {
        if side == Side::Least {
            min(array.as_primitive::<T>())
        } else {
            max(array.as_primitive::<T>())
        }
    }
    let finite = |number: f64| number.is_finite().then(|| number.into());
    let has_four_digits = |year| (1..=9999).contains(&year);
    match of_groups.data_type() {
        DataType::Int8 => pick::<Int8Type>(of_groups, side).map(Value::from),
        DataType::Int16 => pick::<Int16Type>(of_groups, side).map(Value::from),
        DataType::Int32 => pick::<Int32Type>(of_groups, side).map(Value::from),
        DataType::Int64 => pick::<Int64Type>(of_groups, side).map(Value::from),
        DataType::Float32 => finite(pick::<Float32Type>(of_groups, side)?.into()),
        DataType::Float64 => finite(pick::<Float64Type>(of_groups, side)?),
        DataType::Utf8 => match side {
            Side::Least => min_string(of_groups.as_string::<i32>()).map(Value::from),
            Side::Greatest => max_string(of_groups.as_string::<i32>()).map(Value::from),
        },
        // Readers parse these through a double, so only whole numbers that one holds are safe.
        DataType::Decimal128(_, 0) => i64::try_from(pick::<Decimal128Type>(of_groups, side)?)
            .ok()
            .filter(|whole| whole.unsigned_abs() < 1 << f64::MANTISSA_DIGITS)
            .map(Value::from),
        DataType::Date32 => NaiveDate::from_epoch_days(pick::<Date32Type>(of_groups, side)?)
            .filter(|day| has_four_digits(day.year()))
            .map(|day| day.to_string().into()),
        DataType::Timestamp(..) => {
            // Delta keeps milliseconds, so round outwards.
            let micros = pick::<TimestampMicrosecondType>(of_groups, side)?
                .checked_add(if side == Side::Least { 0 } else { 999 })?;
            let time = DateTime::from_timestamp_millis(micros.div_euclid(1000))
                .filter(|time| has_four_digits(time.year()))?;
            Some(time.to_rfc3339_opts(SecondsFormat::Millis, true).into())
        }
        _ => None,
    }
}
