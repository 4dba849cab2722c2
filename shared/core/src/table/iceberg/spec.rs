//! Iceberg's partitions as Lakemark's partition columns.
//!
//! A part of a date in UTC is one of Iceberg's transforms, so other engines see no column for it,
//! and prune by the date itself. Within Lakemark it is a column, whose values the manifests supply.

use std::collections::BTreeMap;

use arrow::{
    array::{Array, ArrayRef, AsArray},
    datatypes::{
        DataType, Date32Type, Decimal128Type, DecimalType, Float32Type, Float64Type, Int32Type,
        Int64Type, TimestampMicrosecondType,
    },
};
use chrono::{DateTime, Datelike, NaiveDate};
use lakemark_formats::{Field, Metrics, Type, conform, render};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    avro::{self, Encoder},
    schema::Node,
};
use crate::{
    Error, Result,
    model::{DataFile, DatePart},
    table::partition,
};

const IDENTITY: &str = "identity";
const HOURS_PER_DAY: i32 = 24;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Spec {
    pub(super) spec_id: i32,
    pub(super) fields: Vec<PartitionField>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct PartitionField {
    pub(super) name: String,
    pub(super) transform: String,
    pub(super) source_id: i32,
    pub(super) field_id: i32,
}

/// One value of a partition, as Avro has it.
#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub(super) enum Datum {
    Boolean(bool),
    /// Dates and times too.
    Whole(i64),
    Fraction(f64),
    /// Unscaled.
    Decimal(i128),
    Text(String),
}

/// A file's values for the fields of its spec.
pub(super) type Tuple = Vec<Option<Datum>>;

impl PartitionField {
    /// The field for the partition column `name`, which is one of the `hidden` or of the `nodes`.
    /// It has no id yet.
    pub(super) fn of(name: &str, hidden: &[(DatePart, String)], nodes: &[Node]) -> Result<Self> {
        let part = hidden.iter().find(|(part, _)| part.column() == name);
        let (transform, source) =
            part.map_or((IDENTITY, name), |(part, source)| (part.unit(), source));
        let source = nodes.iter().find(|node| node.name == source);
        let source = source
            .ok_or_else(|| Error::bug(format!("the table lacks the partition column {name:?}")))?;
        Ok(Self {
            name: name.to_owned(),
            transform: transform.to_owned(),
            source_id: source.id,
            field_id: 0,
        })
    }

    pub(super) fn is_hidden(&self) -> bool {
        self.transform != IDENTITY
    }

    pub(super) fn source<'a>(&self, nodes: &'a [Node]) -> Option<&'a Node> {
        nodes.iter().find(|node| node.id == self.source_id)
    }

    /// The type of its values, or `None` if Lakemark cannot write those.
    pub(super) fn stored_type(&self, nodes: &[Node]) -> Option<Type> {
        let source =
            self.source(nodes).filter(|source| !["uuid", "time"].contains(&&*source.kind))?;
        let ty = source.ty().ok().filter(|ty| !ty.is_nested() && *ty != Type::Binary)?;
        match self.transform.as_str() {
            IDENTITY => Some(ty),
            "day" => Some(Type::Date),
            "year" | "month" | "hour" => Some(Type::Integer),
            _ => None,
        }
    }

    /// The partition column that it stands for, if Lakemark has such.
    pub(super) fn column(&self, nodes: &[Node]) -> Option<Field> {
        let (source, ty) = self.source(nodes).zip(self.stored_type(nodes))?;
        let (name, ty) = match self.is_hidden() {
            true => (
                DatePart::column_for(&source.name, &self.transform),
                if ty == Type::Date { ty } else { Type::String },
            ),
            false => (source.name.clone(), ty),
        };
        Some(Field::new(&name, ty))
    }

    /// `datum` as its `column` spells it.
    fn spell(&self, datum: &Datum, column: &Field) -> Option<String> {
        let year = |since: i64| since.checked_add(1970);
        Some(match (datum, self.transform.as_str(), &column.ty) {
            (&Datum::Whole(years), "year", _) => format!("{:04}", year(years)?),
            (&Datum::Whole(months), "month", _) => {
                format!("{:04}-{:02}", year(months.div_euclid(12))?, months.rem_euclid(12) + 1)
            }
            (&Datum::Whole(hours), "hour", _) => {
                DateTime::from_timestamp(hours.checked_mul(3600)?, 0)?
                    .format("%Y-%m-%d-%H")
                    .to_string()
            }
            (&Datum::Whole(days), _, Type::Date) => {
                NaiveDate::from_epoch_days(days.try_into().ok()?)?.to_string()
            }
            (&Datum::Whole(micros), _, Type::Timestamp) => {
                DateTime::from_timestamp_micros(micros)?.format("%Y-%m-%d %H:%M:%S%.f").to_string()
            }
            (&Datum::Decimal(unscaled), _, &Type::Decimal(precision, scale)) => {
                Decimal128Type::format_decimal(unscaled, precision, scale.cast_signed())
            }
            (&Datum::Fraction(value), _, Type::Float) => (value as f32).to_string(),
            (Datum::Fraction(value), ..) => value.to_string(),
            (Datum::Whole(value), ..) => value.to_string(),
            (Datum::Boolean(value), ..) => value.to_string(),
            (Datum::Text(text), ..) => text.clone(),
            (Datum::Decimal(_), ..) => return None,
        })
    }

    /// The reverse of [`Self::spell`].
    fn parse(&self, text: &str, column: &Field) -> Option<Datum> {
        let day = |text: &str| text.parse::<NaiveDate>().ok();
        let ordinal = match self.transform.as_str() {
            "year" => text.parse::<i32>().ok()? - 1970,
            "month" => day(&format!("{text}-01"))
                .map(|day| (day.year() - 1970) * 12 + day.month0().cast_signed())?,
            "hour" => {
                let (date, hour) = text.rsplit_once('-')?;
                day(date)?
                    .to_epoch_days()
                    .checked_mul(HOURS_PER_DAY)?
                    .checked_add(hour.parse().ok()?)?
            }
            _ if column.ty == Type::String => return Some(Datum::Text(text.to_owned())),
            _ => {
                return Datum::of(
                    &partition::column(Some(text), &column.ty.to_arrow()?, 1).ok()?,
                    0,
                );
            }
        };
        Some(Datum::Whole(ordinal.into()))
    }

    /// Its field in a manifest's schema.
    pub(super) fn avro(&self, ty: &Type) -> Value {
        let ty = match *ty {
            Type::Byte | Type::Short | Type::Integer => json!("int"),
            Type::Date => json!({"type": "int", "logicalType": "date"}),
            Type::Timestamp => {
                json!({"type": "long", "logicalType": "timestamp-micros", "adjust-to-utc": true})
            }
            Type::Decimal(precision, scale) => json!({
                "type": "fixed", "name": format!("decimal_{}", self.field_id), "size": decimal_bytes(precision),
                "logicalType": "decimal", "precision": precision, "scale": scale,
            }),
            _ => ty.to_string().into(),
        };
        // Avro's names are ASCII identifiers, and this is how Iceberg escapes others.
        let escape = |(place, c): (usize, char)| match c {
            'a'..='z' | 'A'..='Z' | '_' => c.to_string(),
            '0'..='9' if place > 0 => c.to_string(),
            '0'..='9' => format!("_{c}"),
            _ => format!("_x{:X}", u32::from(c)),
        };
        avro::optional(
            self.field_id,
            &self.name.chars().enumerate().map(escape).collect::<String>(),
            ty,
        )
    }
}

impl Spec {
    /// A file's values in the partition columns, which are hidden ones too `with_hidden`.
    pub(super) fn values(
        &self,
        tuple: &Tuple,
        nodes: &[Node],
        with_hidden: bool,
    ) -> BTreeMap<String, Option<String>> {
        let value = |(field, datum): (&PartitionField, &Option<Datum>)| {
            let column = field.column(nodes).filter(|_| with_hidden || !field.is_hidden())?;
            let text = match datum {
                Some(datum) => Some(field.spell(datum, &column)?),
                None => None,
            };
            Some((column.name, text))
        };
        self.fields.iter().zip(tuple).filter_map(value).collect()
    }

    /// The reverse of [`Self::values`].
    pub(super) fn tuple(&self, file: &DataFile, nodes: &[Node]) -> Result<Tuple> {
        let datum = |field: &PartitionField| {
            let column = field.column(nodes)?;
            file.partition_value(&column.name)?
                .map_or(Some(None), |text| field.parse(text, &column).map(Some))
        };
        let tuple = self.fields.iter().map(datum).collect::<Option<_>>();
        tuple.ok_or_else(|| {
            Error::bug(format!("{:?} is no partition of the table", file.partition_values))
        })
    }
}

impl Datum {
    /// `None` for null.
    pub(super) fn of(array: &ArrayRef, row: usize) -> Option<Self> {
        if array.logical_nulls().is_some_and(|nulls| nulls.is_null(row)) {
            return None;
        }
        Some(match array.data_type() {
            DataType::Boolean => Self::Boolean(array.as_boolean().value(row)),
            DataType::Int8 | DataType::Int16 => {
                Self::of(&conform(array, &DataType::Int32).ok()?, row)?
            }
            DataType::Int32 => Self::Whole(array.as_primitive::<Int32Type>().value(row).into()),
            DataType::Date32 => Self::Whole(array.as_primitive::<Date32Type>().value(row).into()),
            DataType::Int64 => Self::Whole(array.as_primitive::<Int64Type>().value(row)),
            DataType::Timestamp(..) => {
                Self::Whole(array.as_primitive::<TimestampMicrosecondType>().value(row))
            }
            DataType::Float32 => {
                Self::Fraction(array.as_primitive::<Float32Type>().value(row).into())
            }
            DataType::Float64 => Self::Fraction(array.as_primitive::<Float64Type>().value(row)),
            DataType::Decimal128(..) => {
                Self::Decimal(array.as_primitive::<Decimal128Type>().value(row))
            }
            _ => Self::Text(render::text(array, row)),
        })
    }

    pub(super) fn is_nan(&self) -> bool {
        matches!(self, Self::Fraction(value) if value.is_nan())
    }

    /// In the binary form of a bound of type `ty`.
    pub(super) fn bound(&self, ty: &Type) -> Vec<u8> {
        match (self, ty) {
            (&Self::Boolean(value), _) => vec![value.into()],
            (Self::Whole(value), Type::Long | Type::Timestamp) => value.to_le_bytes().into(),
            (&Self::Whole(value), _) => (value as i32).to_le_bytes().into(),
            (&Self::Fraction(value), Type::Float) => (value as f32).to_le_bytes().into(),
            (Self::Fraction(value), _) => value.to_le_bytes().into(),
            (&Self::Decimal(unscaled), _) => Metrics::decimal(unscaled),
            (Self::Text(text), _) => text.clone().into(),
        }
    }

    pub(super) fn encode<'a>(&self, ty: &Type, out: &'a mut Encoder) -> &'a mut Encoder {
        match (self, ty) {
            (&Self::Whole(value), _) => out.long(value),
            (Self::Text(text), _) => out.bytes(text),
            (Self::Decimal(unscaled), &Type::Decimal(precision, _)) => {
                out.fixed(&unscaled.to_be_bytes()[size_of::<i128>() - decimal_bytes(precision)..])
            }
            _ => out.fixed(&self.bound(ty)),
        }
    }
}

/// The fewest bytes that hold every decimal of this precision.
fn decimal_bytes(precision: u8) -> usize {
    Metrics::decimal(10i128.pow(precision.into()) - 1).len()
}
