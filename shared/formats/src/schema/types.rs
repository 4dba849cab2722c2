//! The types that a Delta table at reader version 1 can hold.

use std::{fmt, str::FromStr, sync::Arc};

use arrow::datatypes::{DataType, Field as ArrowField, FieldRef, TimeUnit};
use serde::{Deserialize, Serialize};

use super::{Field, growth::name_new_fields, stored_fields};

pub(crate) const MAX_PRECISION: u8 = 38;
pub(crate) const UTC: &str = "UTC";

/// The type of a column or a nested field.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Type {
    /// Only nulls have been seen, so the first value will decide.
    Unknown,
    Boolean,
    Byte,
    Short,
    Integer,
    Long,
    Float,
    Double,
    /// Precision and scale.
    Decimal(u8, u8),
    String,
    Binary,
    Date,
    /// Microseconds in UTC.
    Timestamp,
    Struct(Vec<Field>),
    List(Box<Type>),
    Map(Box<Type>, Box<Type>),
    /// It was dropped on purpose, so what files have of it is left out.
    Dropped,
}

/// The types that take no arguments, with their names.
const SCALARS: [(Type, &str); 11] = [
    (Type::Boolean, "boolean"),
    (Type::Byte, "byte"),
    (Type::Short, "short"),
    (Type::Integer, "integer"),
    (Type::Long, "long"),
    (Type::Float, "float"),
    (Type::Double, "double"),
    (Type::String, "string"),
    (Type::Binary, "binary"),
    (Type::Date, "date"),
    (Type::Timestamp, "timestamp"),
];

impl Type {
    /// The type in Arrow, or `None` while there is nothing that Parquet could store.
    pub fn to_arrow(&self) -> Option<DataType> {
        Some(match self {
            Self::Unknown | Self::Dropped => return None,
            Self::Boolean => DataType::Boolean,
            Self::Byte => DataType::Int8,
            Self::Short => DataType::Int16,
            Self::Integer => DataType::Int32,
            Self::Long => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal(precision, scale) => {
                DataType::Decimal128(*precision, scale.cast_signed())
            }
            Self::String => DataType::Utf8,
            Self::Binary => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            Self::Struct(fields) => {
                let stored = stored_fields(fields);
                if stored.is_empty() {
                    return None;
                }
                DataType::Struct(stored)
            }
            Self::List(element) => DataType::List(list_element(element.to_arrow()?)),
            Self::Map(key, value) => {
                DataType::Map(map_entries(key.to_arrow()?, value.to_arrow()?), false)
            }
        })
    }

    /// The type of an array that a table can hold.
    pub fn of_arrow(ty: &DataType) -> Self {
        let field = |field: &FieldRef| Field::new(field.name(), Self::of_arrow(field.data_type()));
        match ty {
            DataType::Decimal128(precision, scale) => {
                Self::Decimal(*precision, scale.unsigned_abs())
            }
            DataType::Timestamp(..) => Self::Timestamp,
            DataType::Struct(fields) => Self::Struct(fields.iter().map(field).collect()),
            DataType::List(element) => Self::List(Box::new(field(element).ty)),
            DataType::Map(entries, _) => match field(entries).ty {
                Self::Struct(pair) if pair.len() == 2 => {
                    Self::Map(Box::new(pair[0].ty.clone()), Box::new(pair[1].ty.clone()))
                }
                _ => Self::Unknown,
            },
            _ => SCALARS
                .into_iter()
                .map(|(scalar, _)| scalar)
                .find(|scalar| scalar.to_arrow().as_ref() == Some(ty))
                .unwrap_or(Self::Unknown),
        }
    }

    /// Whether values of this type hold other values.
    pub fn is_nested(&self) -> bool {
        matches!(self, Self::Struct(_) | Self::List(_) | Self::Map(..))
    }

    /// Whether it is `leaf`, or holds values of that type at any depth.
    pub(crate) fn has(&self, leaf: &Self) -> bool {
        match self {
            Self::Struct(fields) => fields.iter().any(|field| field.ty.has(leaf)),
            Self::List(inner) | Self::Map(_, inner) => inner.has(leaf),
            other => other == leaf,
        }
    }

    /// How many structs, lists and maps enclose its innermost value.
    pub(crate) fn depth(&self) -> usize {
        match self {
            Self::Struct(fields) => {
                1 + fields.iter().map(|field| field.ty.depth()).max().unwrap_or(0)
            }
            Self::List(inner) | Self::Map(_, inner) => 1 + inner.depth(),
            _ => 0,
        }
    }

    /// How many columns it counts for against the limit.
    pub(crate) fn leaf_count(&self) -> usize {
        match self {
            Self::Struct(fields) => {
                fields.iter().map(|field| field.ty.leaf_count()).sum::<usize>().max(1)
            }
            Self::List(element) => element.leaf_count(),
            Self::Map(key, value) => key.leaf_count() + value.leaf_count(),
            _ => 1,
        }
    }
}

pub(crate) fn list_element(element: DataType) -> FieldRef {
    Arc::new(ArrowField::new("element", element, true))
}

pub(crate) fn map_entries(key: DataType, value: DataType) -> FieldRef {
    let pair = vec![ArrowField::new("key", key, false), ArrowField::new("value", value, true)];
    Arc::new(ArrowField::new_struct("key_value", pair, false))
}

/// Spelt as Delta spells it, and as [`FromStr`] reads it.
impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal(precision, scale) => write!(f, "decimal({precision},{scale})"),
            Self::List(element) => write!(f, "array<{element}>"),
            Self::Map(key, value) => write!(f, "map<{key},{value}>"),
            Self::Struct(fields) => {
                let kept = fields.iter().filter(|field| !field.is_dropped());
                let fields: Vec<_> =
                    kept.map(|field| format!("{}:{}", field.name, field.ty)).collect();
                write!(f, "struct<{}>", fields.join(","))
            }
            Self::Dropped => f.write_str("dropped"),
            scalar => f.write_str(
                SCALARS.iter().find(|(ty, _)| ty == scalar).map_or("unknown", |(_, name)| name),
            ),
        }
    }
}

impl FromStr for Type {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text).ok_or_else(|| {
            let scalars = SCALARS.map(|(_, name)| name).join(", ");
            format!(
                "{text:?} is not a type; use {scalars}, decimal(P,S) with P up to 38, array<T>, \
                 map<K,V> or struct<name:T,…>"
            )
        })
    }
}

fn parse(text: &str) -> Option<Type> {
    let text = text.trim();
    let (head, arguments) = match text.find(['<', '(']) {
        Some(open) => (&text[..open], split_arguments(text[open + 1..].strip_suffix(['>', ')'])?)),
        None => (text, Vec::new()),
    };
    Some(match (head.trim().to_ascii_lowercase().as_str(), arguments.as_slice()) {
        ("decimal", [precision, scale]) => {
            let precision = precision.trim().parse().ok()?;
            let scale = scale.trim().parse().ok()?;
            ((1..=MAX_PRECISION).contains(&precision) && scale <= precision)
                .then_some(Type::Decimal(precision, scale))?
        }
        ("array" | "list", [element]) => Type::List(Box::new(parse(element)?)),
        ("map", [key, value]) => {
            Type::Map(Box::new(parse(key).filter(|key| !key.is_nested())?), Box::new(parse(value)?))
        }
        ("struct", [_, ..]) => Type::Struct(parse_fields(&arguments)?),
        ("int", []) => Type::Integer,
        ("bigint", []) => Type::Long,
        ("bool", []) => Type::Boolean,
        ("text", []) => Type::String,
        (name, []) => SCALARS.into_iter().find(|(_, known)| *known == name)?.0,
        _ => return None,
    })
}

/// Each of the `arguments` is `name:type`.
fn parse_fields(arguments: &[&str]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    for argument in arguments {
        let (name, ty) = argument.split_once(':')?;
        fields.push(Field::new(name.trim(), parse(ty)?));
    }
    name_new_fields(&mut fields, 0, &[]);
    Some(fields)
}

/// Splits at the commas that no bracket encloses.
fn split_arguments(text: &str) -> Vec<&str> {
    let mut depth = 0;
    text.split(|c| {
        match c {
            '<' | '(' => depth += 1,
            '>' | ')' => depth -= 1,
            _ => {}
        }
        c == ',' && depth == 0
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_read_back_as_they_are_printed() {
        for text in [
            "long",
            "decimal(12,2)",
            "array<map<string,decimal(5,1)>>",
            "struct<a:date,b:array<long>>",
        ] {
            assert_eq!(text.parse::<Type>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn impossible_types_are_refused() {
        for text in [
            "",
            "number",
            "decimal(39,0)",
            "decimal(2,3)",
            "array<>",
            "map<array<long>,long>",
            "struct<a>",
        ] {
            assert!(text.parse::<Type>().is_err(), "{text}");
        }
    }
}
