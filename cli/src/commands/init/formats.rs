//! Suggesting a `format` for the columns that look like times, but are not read as times.

use std::ops::Range;

use chrono::{NaiveDate, NaiveDateTime};
use lakemark_core::inspect::Preview;
use serde_json::Value;

use super::{quoted, values};
use crate::terminal::printable;

/// From 2001 to 2039.
const LIKELY_SECONDS: Range<f64> = 1e9..2.2e9;
const EPOCHS: [(&str, f64); 4] =
    [("epoch_seconds", 1.0), ("epoch_millis", 1e3), ("epoch_micros", 1e6), ("epoch_nanos", 1e9)];
const DAYS: [&str; 5] = ["%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m/%d/%Y", "%m-%d-%Y"];
const TIMES: [&str; 5] = ["", " %H:%M", " %H:%M:%S%.f", " %I:%M %p", " %I:%M:%S %p"];

/// They are comments, since only a person can tell an id from a time, or 03/04 from 04/03.
pub(super) fn suggestions(preview: &Preview) -> String {
    let mut text = String::new();
    for column in &preview.columns {
        let values = values(preview, &column.name);
        let mut formats = formats(&values).into_iter().filter(|_| !values.is_empty());
        let Some(format) = formats.next() else { continue };
        let doubt = formats.next().map(|other| format!("  # or {other:?}")).unwrap_or_default();
        let line = format!("columns.{} = {{ format = {format:?} }}{doubt}", quoted(&column.name));
        text += &format!("# {}\n", printable(&line));
    }
    if text.is_empty() {
        return text;
    }
    format!(
        "\n# These look like dates or times. Turn a line on before the first run to store them \
         so.\n{text}"
    )
}

/// Those that every one of `values` is written in.
fn formats(values: &[Value]) -> Vec<String> {
    let is_epoch = |per_second: f64| {
        let is_likely = |number: f64| LIKELY_SECONDS.contains(&(number / per_second));
        values.iter().all(|value| value.as_f64().is_some_and(is_likely))
    };
    let is_pattern = |pattern: &String| {
        let reads = |text: &str| match pattern.contains("%M") {
            true => NaiveDateTime::parse_from_str(text, pattern).is_ok(),
            false => NaiveDate::parse_from_str(text, pattern).is_ok(),
        };
        // `%Y` would take the 26 of 17/10/26 for a year.
        let has_century = |text: &str| {
            text.split(|c: char| !c.is_ascii_digit()).nth(2).is_some_and(|year| year.len() == 4)
        };
        values
            .iter()
            .all(|value| value.as_str().is_some_and(|text| reads(text) && has_century(text)))
    };
    let epochs = EPOCHS.iter().filter(|(_, per_second)| is_epoch(*per_second));
    let patterns = DAYS.iter().flat_map(|day| TIMES.map(|time| format!("{day}{time}")));
    epochs.map(|(name, _)| (*name).to_owned()).chain(patterns.filter(is_pattern)).collect()
}
