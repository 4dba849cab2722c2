//! Encoding numbers, strings and booleans, alone or in structs and lists, with the encoding chosen
//! from its values.
//!
//! A column with few distinct values gets a dictionary. Otherwise integers are stored as
//! differences, and strings by what they add to the one before. Under
//! [`Encodings::Plain`] both are stored in full. Other types are left to the `parquet` crate.

mod bits;
mod levels;
mod numbers;
mod pages;
mod strings;
mod varied;

use arrow::{
    array::{Array, ArrayRef, ArrowPrimitiveType, AsArray},
    datatypes::{
        DataType, Date32Type, Float64Type, Int32Type, Int64Type, TimestampMicrosecondType,
    },
};
use bytes::Bytes;
use pages::Pages;
use parquet::{
    basic::Encoding, column::writer::ColumnCloseResult, errors::Result,
    file::statistics::Statistics, schema::types::SchemaDescriptor,
};
use zstd::bulk::Compressor;

use super::conform::conform;
use crate::Encodings;

/// A dictionary pays if each of its entries stands for at least this many values.
const VALUES_PER_ENTRY: usize = 4;
/// After this many values, a column that has hardly repeated itself is given up on.
const TRIAL_VALUES: usize = 4096;

/// A table of recently seen values has `1 << RECENT_BITS` slots.
const RECENT_BITS: u32 = 10;

/// The slot of `key` in a table of recently seen values.
#[inline]
fn recent_slot(key: u64) -> usize {
    // Multiplying by 2^64 over the golden ratio mixes every bit of the key into the top ones.
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - RECENT_BITS)) as usize
}

/// Whether `entries` among the first `seen` of `total` values rule a dictionary out.
#[inline]
fn is_too_varied(entries: usize, seen: usize, total: usize) -> bool {
    // More than 19 in 20 are distinct.
    let hardly_repeats = seen >= TRIAL_VALUES && entries * 20 > seen * 19;
    entries > total.div_ceil(VALUES_PER_ENTRY) || hardly_repeats
}

/// The types of the leaves of `ty`, depth first, if this module encodes them all.
pub(super) fn leaves(ty: &DataType) -> Option<Vec<&DataType>> {
    match ty {
        DataType::Struct(fields) => Some(
            fields
                .iter()
                .map(|field| leaves(field.data_type()).filter(|_| field.is_nullable()))
                .collect::<Option<Vec<_>>>()?
                .concat(),
        ),
        DataType::List(element) => leaves(element.data_type()).filter(|_| element.is_nullable()),
        DataType::Boolean
        | DataType::Int32
        | DataType::Int64
        | DataType::Date32
        | DataType::Timestamp(..)
        | DataType::Float64
        | DataType::Utf8 => Some(vec![ty]),
        _ => None,
    }
}

/// The values that are not null.
fn values<T: ArrowPrimitiveType, V>(arrays: &[ArrayRef], widen: impl Fn(T::Native) -> V) -> Vec<V> {
    let mut values = Vec::with_capacity(
        arrays.iter().map(|array| array.len() - array.logical_null_count()).sum(),
    );
    for array in arrays.iter().filter_map(|array| array.as_primitive_opt::<T>()) {
        match array.nulls() {
            None => values.extend(array.values().iter().map(|&value| widen(value))),
            Some(nulls) => values.extend(nulls.valid_indices().map(|row| widen(array.value(row)))),
        }
    }
    values
}

/// Each of `arrays` is of type `ty`, or all null, or for strings a dictionary with one entry and no
/// nulls.
/// Returns a column chunk for each of the `leaves`, which `schema` describes.
pub(super) fn encode(
    schema: &SchemaDescriptor,
    ty: &DataType,
    leaves: &[&DataType],
    arrays: &[ArrayRef],
    encodings: Encodings,
    compressor: &mut Compressor<'static>,
) -> Result<Vec<(Bytes, ColumnCloseResult)>> {
    if !ty.is_nested() {
        return Ok(vec![encode_leaf(
            ty,
            arrays,
            encodings,
            Pages::of_column(schema.column(0), arrays, compressor),
        )?]);
    }
    let arrays = arrays.iter().map(|array| conform(array, ty)).collect::<Result<_, _>>()?;
    let mut chunks = Vec::new();
    levels::each_leaf(ty, arrays, &mut |leaf| {
        let column = schema.column(chunks.len());
        let pages = Pages::of_leaf(column, &leaf.definitions, &leaf.repetitions, compressor);
        chunks.push(encode_leaf(leaves[chunks.len()], &leaf.arrays, encodings, pages)?);
        Ok(())
    })?;
    Ok(chunks)
}

fn booleans(arrays: &[ArrayRef], pages: &mut Pages) -> Result<Statistics> {
    let values: Vec<_> =
        arrays.iter().filter_map(|array| array.as_boolean_opt()).flatten().flatten().collect();
    pages.data(Encoding::PLAIN, values.len() / 8, |range, body| {
        body.extend(
            values[range].chunks(8).map(|eight| {
                eight.iter().rev().fold(0, |bits, &value| bits << 1 | u8::from(value))
            }),
        )
    })?;
    Ok(Statistics::boolean(
        values.iter().copied().min(),
        values.iter().copied().max(),
        None,
        pages.null_count(),
        false,
    ))
}

fn encode_leaf(
    ty: &DataType,
    arrays: &[ArrayRef],
    encodings: Encodings,
    mut pages: Pages,
) -> Result<(Bytes, ColumnCloseResult)> {
    let statistics = match ty {
        DataType::Boolean => booleans(arrays, &mut pages)?,
        DataType::Int32 => numbers::integers::<4>(
            &values::<Int32Type, _>(arrays, i64::from),
            encodings,
            &mut pages,
        )?,
        DataType::Date32 => numbers::integers::<4>(
            &values::<Date32Type, _>(arrays, i64::from),
            encodings,
            &mut pages,
        )?,
        DataType::Int64 => numbers::integers::<8>(
            &values::<Int64Type, _>(arrays, i64::from),
            encodings,
            &mut pages,
        )?,
        DataType::Timestamp(..) => numbers::integers::<8>(
            &values::<TimestampMicrosecondType, _>(arrays, i64::from),
            encodings,
            &mut pages,
        )?,
        DataType::Float64 => {
            numbers::doubles(&values::<Float64Type, _>(arrays, f64::from), &mut pages)?
        }
        _ => {
            let pieces: Vec<_> = arrays.iter().filter_map(strings::Piece::of).collect();
            let total = arrays.iter().map(|array| array.len() - array.logical_null_count()).sum();
            strings::with_dictionary(&pieces, total, &mut pages)
                .unwrap_or_else(|| varied::write_in_full(&pieces, total, encodings, &mut pages))?
        }
    };
    pages.finish(statistics)
}
