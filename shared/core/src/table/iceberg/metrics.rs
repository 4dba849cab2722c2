//! A data file's statistics on their way into a manifest, and out of one.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::{DateTime, Datelike, NaiveDate, SecondsFormat};
use lakemark_formats::{Metrics, Stats};
use serde_json::Value;

use super::schema::Node;
use crate::{Error, Result, model::DataFile};

/// The tag in which a data file has them until its commit.
const TAG: &str = "metrics";

/// A field's id, its counts, and its bounds in base 64.
type Stored = (i32, [Option<u64>; 4], [Option<String>; 2]);

pub(crate) fn metrics_tag(metrics: &[(i32, Metrics)]) -> Result<(String, String)> {
    let store = |(id, it): &(i32, Metrics)| {
        let bounds =
            [&it.least, &it.greatest].map(|bound| Some(BASE64_STANDARD.encode(bound.as_ref()?)));
        (*id, [it.bytes, it.values, it.nulls, it.nans], bounds)
    };
    let stored: Vec<Stored> = metrics.iter().map(store).collect();
    Ok((TAG.to_owned(), serde_json::to_string(&stored).map_err(Error::bug)?))
}

pub(super) fn of_file(file: &DataFile) -> Result<BTreeMap<i32, Metrics>> {
    let stored: Vec<Stored> =
        serde_json::from_str(file.tag(TAG).unwrap_or("[]")).map_err(Error::bug)?;
    let restore = |(id, [bytes, values, nulls, nans], bounds): Stored| {
        let [least, greatest] = bounds.map(|bound| BASE64_STANDARD.decode(bound?).ok());
        (id, Metrics { bytes, values, nulls, nans, least, greatest })
    };
    Ok(stored.into_iter().map(restore).collect())
}

/// The bounds of the `columns`, as the rest of Lakemark reads them.
pub(super) fn bounds(metrics: &BTreeMap<i32, Metrics>, columns: &[Node]) -> Stats {
    let mut stats = Stats::default();
    for column in columns {
        let Some(Metrics { nans, least, greatest, .. }) = metrics.get(&column.id) else { continue };
        // Bounds leave NaN out, which SQL sorts above every number.
        let may_have_nan = ["float", "double"].contains(&&*column.kind) && *nans != Some(0);
        let ends = [least, greatest].map(|bound| to_json(bound.as_ref()?, &column.kind));
        if let ([Some(least), Some(greatest)], false) = (ends, may_have_nan) {
            stats.min_values.insert(column.name.clone(), least);
            stats.max_values.insert(column.name.clone(), greatest);
        }
    }
    stats
}

/// A bound has the length of the type that its column had when the file was written.
fn to_json(bound: &[u8], kind: &str) -> Option<Value> {
    let (four, eight) = (<[u8; 4]>::try_from(bound).ok(), <[u8; 8]>::try_from(bound).ok());
    let whole =
        four.map(|bytes| i32::from_le_bytes(bytes).into()).or(eight.map(i64::from_le_bytes));
    let has_four_digits = |year| (1..=9999).contains(&year);
    Some(match kind {
        "int" | "long" => whole?.into(),
        "float" | "double" => {
            let number = four
                .map(|bytes| f32::from_le_bytes(bytes).into())
                .or(eight.map(f64::from_le_bytes));
            number.filter(|number: &f64| number.is_finite())?.into()
        }
        "string" => str::from_utf8(bound).ok()?.into(),
        "date" => {
            let day = NaiveDate::from_epoch_days(whole?.try_into().ok()?);
            day.filter(|day| has_four_digits(day.year()))?.to_string().into()
        }
        "timestamp" | "timestamptz" => {
            let time =
                DateTime::from_timestamp_micros(whole?).filter(|time| has_four_digits(time.year()));
            time?.to_rfc3339_opts(SecondsFormat::Micros, true).into()
        }
        _ => return None,
    })
}
