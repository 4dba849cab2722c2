//! The statistics of a data file's fields, as Iceberg keeps them. Engines answer `min` and `max`
//! from the bounds alone, so they are exact or left out.

use std::collections::BTreeSet;

use parquet::{
    basic::{ConvertedType, Type},
    file::metadata::{ColumnChunkMetaData, ParquetMetaData},
    schema::types::ColumnDescriptor,
};

use crate::OWN_COLUMNS;

/// As many as Iceberg measures by default. Lakemark's own columns are measured besides.
const MEASURED_FIELDS: usize = 100;

/// What is known of one field of a data file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metrics {
    /// In the file.
    pub bytes: Option<u64>,
    /// Nulls count too.
    pub values: Option<u64>,
    /// The values that are null.
    pub nulls: Option<u64>,
    /// The values that are NaN.
    pub nans: Option<u64>,
    /// No value is less, in Iceberg's binary form.
    pub least: Option<Vec<u8>>,
    /// No value is greater.
    pub greatest: Option<Vec<u8>>,
}

/// A bound, in a form that orders as its values do.
#[derive(PartialEq, PartialOrd)]
enum Bound<'a> {
    Whole(i128),
    Fraction(f64),
    Bytes(&'a [u8]),
}

/// By id, for the fields that have one and are in no list or map.
pub(super) fn of(footer: &ParquetMetaData, with_nan: &BTreeSet<String>) -> Vec<(i32, Metrics)> {
    let leaves = footer.file_metadata().schema_descr().columns().iter().enumerate();
    let single = leaves.filter(|(_, leaf)| {
        leaf.max_rep_level() == 0 && leaf.self_type().get_basic_info().has_id()
    });
    let measured = single.enumerate().filter(|(count, (_, leaf))| {
        *count < MEASURED_FIELDS || OWN_COLUMNS.contains(&leaf.name())
    });
    let measure = |(_, (index, leaf)): (usize, (usize, &std::sync::Arc<ColumnDescriptor>))| {
        let chunks: Vec<_> = footer.row_groups().iter().map(|group| group.column(index)).collect();
        (leaf.self_type().get_basic_info().id(), of_leaf(leaf, &chunks, with_nan))
    };
    measured.map(measure).collect()
}

fn of_leaf(
    leaf: &ColumnDescriptor,
    chunks: &[&ColumnChunkMetaData],
    with_nan: &BTreeSet<String>,
) -> Metrics {
    let nulls = |chunk: &ColumnChunkMetaData| chunk.statistics()?.null_count_opt();
    let mut metrics = Metrics {
        bytes: Some(chunks.iter().map(|chunk| chunk.compressed_size().unsigned_abs()).sum()),
        values: Some(chunks.iter().map(|chunk| chunk.num_values().unsigned_abs()).sum()),
        nulls: chunks.iter().map(|chunk| nulls(chunk)).sum(),
        ..Metrics::default()
    };
    if matches!(leaf.physical_type(), Type::FLOAT | Type::DOUBLE) {
        // Only whole columns are searched for NaN.
        if leaf.path().parts().len() > 1 || with_nan.contains(leaf.name()) {
            return metrics;
        }
        metrics.nans = Some(0);
    }

    let with_values =
        chunks.iter().filter(|chunk| nulls(chunk) != Some(chunk.num_values().unsigned_abs()));
    let ends = with_values.map(|chunk| {
        let statistics = chunk.statistics()?;
        Some((statistics.min_bytes_opt()?, statistics.max_bytes_opt()?))
    });
    let ends: Vec<_> = ends.collect::<Option<_>>().unwrap_or_default();
    let is_less = |a, b| Bound::of(leaf, a) < Bound::of(leaf, b);
    let least = ends.iter().map(|ends| ends.0).reduce(|a, b| if is_less(b, a) { b } else { a });
    let greatest = ends.iter().map(|ends| ends.1).reduce(|a, b| if is_less(a, b) { b } else { a });
    metrics.least = least.map(|plain| in_iceberg(leaf, plain));
    metrics.greatest = greatest.map(|plain| in_iceberg(leaf, plain));
    metrics
}

impl<'a> Bound<'a> {
    /// `plain` is in Parquet's plain encoding.
    fn of(leaf: &ColumnDescriptor, plain: &'a [u8]) -> Self {
        match leaf.physical_type() {
            Type::INT32 | Type::INT64 => Self::Whole(whole(plain.iter().rev())),
            Type::FIXED_LEN_BYTE_ARRAY => Self::Whole(whole(plain.iter())),
            Type::FLOAT if let Ok(bytes) = plain.try_into() => {
                Self::Fraction(f32::from_le_bytes(bytes).into())
            }
            Type::DOUBLE if let Ok(bytes) = plain.try_into() => {
                Self::Fraction(f64::from_le_bytes(bytes))
            }
            _ => Self::Bytes(plain),
        }
    }
}

/// A signed number from its bytes, the highest first.
fn whole<'a>(mut bytes: impl Iterator<Item = &'a u8>) -> i128 {
    let highest = bytes.next().map_or(0, |byte| i128::from(byte.cast_signed()));
    bytes.fold(highest, |number, byte| number << 8 | i128::from(*byte))
}

/// Iceberg spells a value as Parquet does, but for decimals.
fn in_iceberg(leaf: &ColumnDescriptor, plain: &[u8]) -> Vec<u8> {
    match Bound::of(leaf, plain) {
        Bound::Whole(unscaled) if leaf.converted_type() == ConvertedType::DECIMAL => {
            Metrics::decimal(unscaled)
        }
        _ => plain.to_vec(),
    }
}

impl Metrics {
    /// A decimal as a bound: its unscaled value in the fewest bytes, the highest first.
    pub fn decimal(unscaled: i128) -> Vec<u8> {
        let sign_bits =
            if unscaled < 0 { unscaled.leading_ones() } else { unscaled.leading_zeros() };
        unscaled.to_be_bytes()[(sign_bits as usize - 1) / 8..].to_vec()
    }
}
