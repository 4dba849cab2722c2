//! Values that the config writes as text, each checked as it is read so that errors carry their
//! line.

use std::{borrow::Cow, fmt, str::FromStr, time::Duration};

use chrono::{
    NaiveDate, NaiveDateTime,
    format::{Fixed, Item, StrftimeItems},
};
use lakemark_formats::{Delimiter, Encoding, Type, Tz, ValueFormat};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de::Error as _};

use crate::model::Time;

// In seconds.
pub(super) const MINUTE: u64 = 60;
pub(super) const HOUR: u64 = 60 * MINUTE;
pub(super) const DAY: u64 = 24 * HOUR;

/// A `T` that is written as a string.
#[derive(Clone, Debug)]
pub(crate) struct Text<T>(pub(crate) T);

impl<'de, T: FromStr<Err: fmt::Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse = |text: &str| text.parse().map(Self).map_err(D::Error::custom);
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => parse(&text),
            toml::Value::Datetime(time) => parse(&time.to_string()),
            toml::Value::Array(_) | toml::Value::Table(_) => {
                Err(D::Error::custom("expected one value, in quotes"))
            }
            // A bare 128 may mean bytes or megabytes. `T` has the better advice, if it has any.
            bare => parse(&bare.to_string()).and(Err(D::Error::custom(
                "expected text in quotes, with its unit if it has one, such as \"128MB\"",
            ))),
        }
    }
}

impl<T> JsonSchema for Text<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "string".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string"})
    }
}

/// Such as `90s` or `1h 30m`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Period(pub(crate) Duration);

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const CENTURY: Duration = Duration::from_secs(100 * 366 * DAY);
        let period = humantime::parse_duration(text).ok().filter(|period| *period <= CENTURY);
        period.map(Self).ok_or_else(|| {
            format!("{text:?} is not a length of time; write it like \"90s\", \"15m\" or \"7d\"")
        })
    }
}

/// The period that is given, or else so many `seconds`.
pub(super) fn period_or(given: &Option<Text<Period>>, seconds: u64) -> Duration {
    given.as_ref().map_or(Duration::from_secs(seconds), |period| period.0.0)
}

/// Such as `128MB` or `1GiB`.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const UNITS: [(&str, u64); 10] = [
            ("", 1),
            ("b", 1),
            ("kb", 1_000),
            ("mb", 1_000_000),
            ("gb", 1_000_000_000),
            ("tb", 1_000_000_000_000),
            ("kib", 1 << 10),
            ("mib", 1 << 20),
            ("gib", 1 << 30),
            ("tib", 1 << 40),
        ];
        let (number, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let scale = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()));
        let bytes = scale.and_then(|(_, scale)| number.parse::<u64>().ok()?.checked_mul(*scale));
        bytes
            .filter(|&bytes| bytes > 0)
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a size; write it like \"128MB\" or \"1GiB\""))
    }
}

/// A time with its offset or `UTC`, or a date, which means its midnight in UTC.
#[derive(Clone, Copy, Debug)]
pub struct Instant(pub Time);

impl FromStr for Instant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let midnight =
            || NaiveDate::from_str(text).map(|day| day.and_time(chrono::NaiveTime::MIN).and_utc());
        let time = Time::from_str(text).or_else(|_| midnight());
        time.map(Self).map_err(|_| {
            format!(
                "{text:?} is not a time; write it like \"2026-10-17\" or \"2026-10-17T09:00:00Z\""
            )
        })
    }
}

/// An IANA time zone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Zone(pub(crate) Tz);

impl FromStr for Zone {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| {
            format!("{text:?} is not an IANA time zone, such as \"Asia/Tokyo\" or \"UTC\"")
        })
    }
}

/// An encoding, by its label on the web or in Python.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Charset(pub(crate) &'static Encoding);

impl FromStr for Charset {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let label =
            text.to_ascii_lowercase().replace("cp932", "shift_jis").replace("utf-8-sig", "utf-8");
        let find = |label: &str| Encoding::for_label_no_replacement(label.as_bytes());
        let encoding = find(&label)
            .or_else(|| find(&label.replace('_', "-")))
            .or_else(|| find(&label.replace('-', "")));
        encoding.map(Self).ok_or_else(|| {
            format!(
                "{text:?} is not an encoding, such as \"utf-8\", \"shift_jis\" or \"windows-1252\""
            )
        })
    }
}

/// What stands between cells.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Between(pub(crate) Delimiter);

impl FromStr for Between {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(Mark(Some(byte))) => Ok(Self(Delimiter::ascii(byte))),
            // `'\x01'` in single quotes is four characters, which no file is divided by.
            _ if text.len() > 1 && text.starts_with('\\') => Err(format!(
                "{text:?} has an escape that was not undone; write it in double quotes, such as \
                 \"\\u0001\""
            )),
            _ if text.len() > 2 && text.bytes().all(|byte| byte.is_ascii_lowercase()) => {
                Err(format!("{text:?} is a word; give the character itself, such as \",\""))
            }
            _ => text.parse().map(Self),
        }
    }
}

/// One ASCII character, or with `""` none.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark(pub(crate) Option<u8>);

impl FromStr for Mark {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.as_bytes() {
            [] => Ok(Self(None)),
            b"tab" | b"\\t" => Ok(Self(Some(b'\t'))),
            [byte] if !matches!(byte, b'\r' | b'\n') => Ok(Self(Some(*byte))),
            _ => Err(format!("{text:?} is not a single ASCII character")),
        }
    }
}

/// A strftime pattern for timestamps.
#[derive(Clone, Debug)]
pub(crate) struct TimeFormat(pub(crate) String);

impl FromStr for TimeFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let items = match StrftimeItems::new(text).parse() {
            Ok(items) if text.contains('%') => items,
            _ => return Err(format!("{text:?} is not a strftime pattern, such as \"%d/%m/%Y\"")),
        };
        if items.contains(&Item::Fixed(Fixed::TimezoneName)) {
            return Err(format!(
                "{text:?} has %Z, but names such as CST stand for several zones, and would be \
                 ignored. Write the name itself in the pattern, and set `time_zone`"
            ));
        }
        Ok(Self(text.to_owned()))
    }
}

/// A strftime pattern that has no time of day.
#[derive(Clone, Debug)]
pub(crate) struct DateFormat(pub(crate) String);

impl FromStr for DateFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let TimeFormat(pattern) = text.parse()?;
        // A date cannot be written under a pattern that asks for more.
        match NaiveDate::default().format(&pattern).write_to(&mut String::new()) {
            Ok(()) => Ok(Self(pattern)),
            Err(fmt::Error) => Err(format!(
                "{text:?} has a time of day, which a date would lose. Give it as `timestamp_format`"
            )),
        }
    }
}

/// A column's `format`.
#[derive(Clone, Debug)]
pub(crate) struct ColumnFormat(pub(crate) ValueFormat);

impl FromStr for ColumnFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(match text {
            "epoch_seconds" => ValueFormat::Epoch(0),
            "epoch_millis" => ValueFormat::Epoch(3),
            "epoch_micros" => ValueFormat::Epoch(6),
            "epoch_nanos" => ValueFormat::Epoch(9),
            _ if text.contains('%') => {
                let TimeFormat(pattern) = text.parse()?;
                if !can_read(&pattern) {
                    return Err(format!(
                        "{text:?} could read no value: a date needs its year, month and day, and a \
                         time its hour and minute. Complete the text with `sql`, and convert it there"
                    ));
                }
                ValueFormat::Pattern(pattern)
            }
            _ => {
                return Err(format!(
                    "{text:?} is not a strftime pattern, such as \"%d/%m/%Y\", nor epoch_seconds, \
                     epoch_millis, epoch_micros or epoch_nanos"
                ));
            }
        }))
    }
}

/// Whether `pattern` reads back what it writes. One that only parses, as `%#z` does, is trusted.
fn can_read(pattern: &str) -> bool {
    let mut text = String::new();
    Time::default().format(pattern).write_to(&mut text).is_err()
        || match pattern.parse::<DateFormat>() {
            Ok(_) => NaiveDate::parse_from_str(&text, pattern).is_ok(),
            Err(_) => NaiveDateTime::parse_from_str(&text, pattern).is_ok(),
        }
}

/// A column's `type`.
#[derive(Clone, Debug)]
pub(crate) enum ColumnType {
    Stored(Type),
    /// Any value, stored as its JSON text.
    Json,
}

impl FromStr for ColumnType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("json") {
            Ok(Self::Json)
        } else {
            text.parse().map(Self::Stored)
        }
    }
}

/// Where a secret is kept. The config never holds one itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SecretRef {
    /// `env:NAME`.
    Environment(String),
    /// `secretsmanager:ID`, or `secretsmanager:ID#KEY` for one key of a JSON secret.
    SecretsManager { id: String, key: Option<String> },
}

impl FromStr for SecretRef {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once(':').filter(|(_, name)| !name.is_empty()) {
            Some(("env", name)) => Ok(Self::Environment(name.to_owned())),
            Some(("secretsmanager", name)) => {
                let (id, key) = name
                    .split_once('#')
                    .map_or((name, None), |(id, key)| (id, Some(key.to_owned())));
                Ok(Self::SecretsManager { id: id.to_owned(), key })
            }
            // The text may be the secret itself, so it is not repeated.
            _ => Err("a secret is not written in the config; name its place, as \"env:NAME\" or \
                 \"secretsmanager:ID\""),
        }
    }
}

/// A declared column: its type alone, or a table.
#[derive(Clone, Debug, JsonSchema)]
#[serde(untagged)]
pub(crate) enum Column {
    Typed(Text<ColumnType>),
    Detailed(ColumnDetails),
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ColumnDetails {
    /// Its type. Default: inferred.
    #[serde(rename = "type")]
    pub(crate) ty: Option<Text<ColumnType>>,
    /// How its dates or times are written: a strftime pattern, `epoch_seconds`, `epoch_millis`,
    /// `epoch_micros` or `epoch_nanos`.
    pub(crate) format: Option<Text<ColumnFormat>>,
    /// Whether the table gains the column only once a file has it.
    #[serde(default)]
    pub(crate) if_present: bool,
    /// Whether a file without the column is held.
    #[serde(default)]
    pub(crate) required: bool,
    /// With `false`, a file with a null in the column is held.
    pub(crate) nullable: Option<bool>,
}

/// Not derived, since an untagged enum hides why it failed.
impl<'de> Deserialize<'de> for Column {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            text @ toml::Value::String(_) => text.try_into().map(Self::Typed),
            table => table.try_into().map(Self::Detailed),
        }
        .map_err(|error| match error.message() {
            unknown if unknown.starts_with("unknown field") => D::Error::custom(format!(
                "{} A nested field's path goes in quotes, as in columns.\"user.id\"",
                super::hints::reworded(unknown)
            )),
            other => D::Error::custom(other),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        let size = |text: &str| text.parse::<Size>().ok().map(|size| size.0);
        assert_eq!(
            ["128MB", "1 GiB", "10"].map(size),
            [Some(128_000_000), Some(1 << 30), Some(10)]
        );
        assert_eq!(["0", "MB", "1.5GB", "99999999999TB"].map(size), [None; 4]);
    }
}
