//! Integers, dates, times and doubles.

use std::collections::HashMap;

use parquet::{basic::Encoding, errors::Result, file::statistics::Statistics};

use super::{RECENT_BITS, VALUES_PER_ENTRY, bits, is_too_varied, pages::Pages, recent_slot};
use crate::Encodings;

/// Integers that lie closer together than this find their entries in a table, with no hashing.
const TABLE_RANGE: u64 = 1 << 16;

/// The distinct values in the order of their first use, and each value's index among them.
type Dictionary = (Vec<u64>, Vec<u32>);

/// A dictionary of values from `least` to `least + range`, if it pays.
fn by_table(values: &[i64], least: i64, range: usize) -> Option<Dictionary> {
    let mut table = vec![u32::MAX; range + 1];
    let mut entries = Vec::new();
    let index = |&value: &i64| {
        let slot = &mut table[value.wrapping_sub(least) as usize];
        if *slot == u32::MAX {
            *slot = entries.len() as u32;
            entries.push(value.cast_unsigned());
        }
        *slot
    };
    let indices = values.iter().map(index).collect();
    (entries.len() <= values.len().div_ceil(VALUES_PER_ENTRY)).then_some((entries, indices))
}

/// A dictionary of any values, if it pays.
fn by_hash(values: impl ExactSizeIterator<Item = u64>) -> Option<Dictionary> {
    let total = values.len();
    let mut known = HashMap::with_hasher(ahash::RandomState::new());
    let mut entries = Vec::new();
    let mut indices = Vec::with_capacity(total);
    // Most columns that get a dictionary have so few values that this small table answers for
    // nearly all.
    let mut recent = [u32::MAX; 1 << RECENT_BITS];
    for value in values {
        let slot = &mut recent[recent_slot(value)];
        if entries.get(*slot as usize) != Some(&value) {
            *slot = *known.entry(value).or_insert_with(|| {
                entries.push(value);
                entries.len() as u32 - 1
            });
            if is_too_varied(entries.len(), indices.len() + 1, total) {
                return None;
            }
        }
        indices.push(*slot);
    }
    Some((entries, indices))
}

fn write<const BYTES: usize>((entries, indices): &Dictionary, pages: &mut Pages) -> Result<()> {
    pages.dictionary(
        &entries
            .iter()
            .flat_map(|entry| entry.to_le_bytes().into_iter().take(BYTES))
            .collect::<Vec<_>>(),
        entries.len(),
        indices,
    )
}

/// Writes integers that Parquet stores in `BYTES` bytes each.
pub(super) fn integers<const BYTES: usize>(
    values: &[i64],
    encodings: Encodings,
    pages: &mut Pages,
) -> Result<Statistics> {
    let bounds = values.first().map(|&first| {
        values.iter().fold((first, first), |(least, greatest), &value| {
            (least.min(value), greatest.max(value))
        })
    });
    let dictionary = bounds.and_then(|(least, greatest)| match greatest.abs_diff(least) {
        0 => Some((vec![least.cast_unsigned()], vec![0; values.len()])),
        // Values that rise in small steps take fewer bits as differences than as indices.
        range if range > 64 && range < 16 * values.len() as u64 && values.is_sorted() => None,
        range if range < TABLE_RANGE.min(64 * values.len() as u64) => {
            by_table(values, least, range as usize)
        }
        _ => by_hash(values.iter().map(|value| value.cast_unsigned())),
    });
    match dictionary {
        Some(dictionary) => write::<BYTES>(&dictionary, pages)?,
        None if encodings == Encodings::Plain => {
            pages.data(Encoding::PLAIN, values.len() * BYTES, |range, body| {
                body.reserve(range.len() * BYTES);
                values[range]
                    .iter()
                    .for_each(|value| body.extend_from_slice(&value.to_le_bytes()[..BYTES]));
            })?
        }
        None => {
            pages.data(Encoding::DELTA_BINARY_PACKED, values.len() * BYTES / 2, |range, body| {
                bits::deltas::<BYTES>(&values[range], body)
            })?
        }
    }
    let (least, greatest) = bounds.unzip();
    let narrow = |bound: Option<i64>| bound.map(|bound| bound as i32);
    Ok(if BYTES == 4 {
        Statistics::int32(narrow(least), narrow(greatest), None, pages.null_count(), false)
    } else {
        Statistics::int64(least, greatest, None, pages.null_count(), false)
    })
}

pub(super) fn doubles(values: &[f64], pages: &mut Pages) -> Result<Statistics> {
    let dictionary =
        if values.is_empty() { None } else { by_hash(values.iter().map(|value| value.to_bits())) };
    let bounds = match dictionary {
        Some(dictionary) => {
            write::<8>(&dictionary, pages)?;
            bounds(dictionary.0.into_iter().map(f64::from_bits))
        }
        None => {
            pages.data(Encoding::PLAIN, values.len() * 8, |range, body| {
                body.extend(values[range].iter().flat_map(|value| value.to_le_bytes()))
            })?;
            bounds(values.iter().copied())
        }
    };
    let (least, greatest) = bounds.unzip();
    Ok(Statistics::double(least, greatest, None, pages.null_count(), false))
}

/// `None` if there is a NaN, on whose place readers disagree. A bound of zero covers both zeros.
fn bounds(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    let widen = |(least, greatest, has_nan): (f64, f64, bool), value: f64| {
        (
            if value < least { value } else { least },
            if value > greatest { value } else { greatest },
            has_nan | value.is_nan(),
        )
    };
    let (least, greatest, has_nan) = values.fold((f64::INFINITY, f64::NEG_INFINITY, false), widen);
    // Adding zero turns -0.0 into 0.0.
    (!has_nan && least <= greatest)
        .then_some((if least == 0.0 { -0.0 } else { least }, greatest + 0.0))
}
