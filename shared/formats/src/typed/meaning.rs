//! Values that a file stores as plain numbers or bytes, and whose meaning only its metadata gives.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, NullArray, RecordBatch, StringArray},
    compute::cast,
    datatypes::{DataType, FieldRef, Fields, Int64Type, TimeUnit},
    error::ArrowError,
};
use num_bigint::{BigInt, Sign};

use super::{
    normal::{has_no_fields, map_columns},
    span::{Frequency, Span},
};
use crate::{BadContent, ReadOptions, Schema, Type, same_name};

/// Printing a number takes time in the square of its length.
const MAX_DECIMAL_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Meaning {
    /// A count of these units.
    Duration(TimeUnit),
    /// A count of months.
    Months,
    /// Parquet's twelve bytes of months, days and milliseconds.
    Interval,
    /// One of pandas' periods, counted from 1970. `Err` has a frequency that is not supported.
    Period(Result<Frequency, String>),
    /// A date or a time of this type.
    Time(DataType),
    /// The bytes of an integer, with so many of its digits after the point.
    Decimal(u16),
    /// Nothing at all.
    Null,
}

/// The job that a file is read for.
pub(crate) struct Target<'a> {
    pub(crate) table: &'a Schema,
    pub(crate) options: &'a ReadOptions,
    /// What the user should hear of.
    pub(crate) notes: &'a mut Vec<String>,
}

/// One for each of a file's [`leaves`], or none at all if no leaf has any.
#[derive(Default)]
pub(super) struct Meanings(Vec<Option<Meaning>>);

/// The fields that hold single values, depth first.
pub(super) fn leaves(fields: &Fields) -> Vec<FieldRef> {
    let mut found = Vec::new();
    for field in fields {
        visit_leaves(field, None, &mut |leaf, _| found.push(leaf.clone()));
    }
    found
}

/// Visits each leaf of `field` with the type that a column of type `ty` has in its place.
fn visit_leaves(
    field: &FieldRef,
    ty: Option<&Type>,
    visit: &mut dyn FnMut(&FieldRef, Option<&Type>),
) {
    match field.data_type() {
        DataType::Struct(fields) if !has_no_fields(fields) => {
            let known = if let Some(Type::Struct(known)) = ty { known.as_slice() } else { &[] };
            for inner in fields {
                let known = known.iter().find(|known| {
                    same_name(&known.source, inner.name())
                        || known.aliases().any(|it| same_name(it, inner.name()))
                });
                visit_leaves(inner, known.map(|known| &known.ty), visit);
            }
        }
        DataType::List(element)
        | DataType::LargeList(element)
        | DataType::FixedSizeList(element, _) => {
            visit_leaves(
                element,
                if let Some(Type::List(known)) = ty { Some(known) } else { None },
                visit,
            );
        }
        DataType::Map(entries, _) if let DataType::Struct(pair) = entries.data_type() => {
            let known = if let Some(Type::Map(key, value)) = ty {
                [Some(&**key), Some(&**value)]
            } else {
                [None; 2]
            };
            pair.iter().zip(known).for_each(|(inner, known)| visit_leaves(inner, known, visit));
        }
        _ => visit(field, ty),
    }
}

impl Meaning {
    /// The attribute in which Spark notes a type that ORC or Avro lacks.
    pub(super) const SPARK_TYPE: &str = "spark.sql.catalyst.type";

    /// By the name of one of Spark's types.
    pub(super) fn of_spark(name: &str) -> Option<Self> {
        match name.split(' ').take(2).collect::<Vec<_>>()[..] {
            ["timestamp_ntz"] => Some(Self::Time(DataType::Timestamp(TimeUnit::Microsecond, None))),
            ["interval", "year" | "month"] => Some(Self::Months),
            ["interval", _] => Some(Self::Duration(TimeUnit::Microsecond)),
            _ => None,
        }
    }

    /// Whether it can be the meaning of values that are decoded as `ty`.
    fn suits(&self, ty: &DataType) -> bool {
        match self {
            Self::Interval => *ty == DataType::FixedSizeBinary(12),
            Self::Null => true,
            Self::Decimal(_) => {
                matches!(ty, DataType::Binary | DataType::FixedSizeBinary(_))
            }
            _ => matches!(ty, DataType::Int32 | DataType::Int64),
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Duration(unit) => format!("durations, counted in {unit}"),
            Self::Months => "intervals, counted in months".to_owned(),
            Self::Period(Err(frequency)) => format!("periods of {frequency:?}, counted from 1970"),
            Self::Period(Ok(_)) => "periods, counted from 1970".to_owned(),
            _ => "dates or times".to_owned(),
        }
    }

    fn apply(&self, array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
        let of_counts = |print: &dyn Fn(i64) -> String| {
            let counts = cast(array, &DataType::Int64)?;
            Ok(Arc::new(
                counts
                    .as_primitive::<Int64Type>()
                    .iter()
                    .map(|count| count.map(print))
                    .collect::<StringArray>(),
            ) as ArrayRef)
        };
        let of_bytes = |print: &dyn Fn(&[u8]) -> Result<String, BadContent>| {
            let values = cast(array, &DataType::Binary)?;
            let texts = values.as_binary::<i32>().iter().map(|bytes| bytes.map(print).transpose());
            Ok(Arc::new(texts.collect::<Result<StringArray, _>>()?) as ArrayRef)
        };
        match self {
            Self::Duration(unit) => of_counts(&|count| Span::of_units(count, *unit).to_string()),
            Self::Months => of_counts(&|months| Span { months, ..Span::default() }.to_string()),
            Self::Period(Ok(frequency)) => of_counts(&|ordinal| frequency.period(ordinal)),
            Self::Period(Err(_)) => Ok(array.clone()),
            Self::Time(ty) => cast(array, ty),
            Self::Null => Ok(Arc::new(NullArray::new(array.len()))),
            Self::Interval => of_bytes(&|bytes| Ok(Span::of_parquet(bytes).to_string())),
            Self::Decimal(scale) => of_bytes(&|bytes| decimal_text(bytes, (*scale).into())),
        }
    }
}

impl Meanings {
    /// `by_leaf` has an item for each leaf of `fields`, which are the file's columns as decoded.
    ///
    /// A column that is a number in the table stays one, so that its job goes on loading.
    pub(super) fn new(
        fields: &Fields,
        by_leaf: impl IntoIterator<Item = Option<Meaning>>,
        target: &mut Target,
    ) -> Self {
        let by_leaf: Vec<_> = by_leaf.into_iter().collect();
        if by_leaf.iter().all(Option::is_none) || by_leaf.len() != leaves(fields).len() {
            return Self::default();
        }

        let mut by_leaf = by_leaf.into_iter();
        let mut meanings = Vec::new();
        for field in fields {
            let name = target.options.column_for(field.name());
            let declared = name.and_then(|name| target.options.declared(name)?.ty.as_ref());
            let ty = declared.or(name.and_then(|name| Some(&target.table.column(name)?.ty)));
            visit_leaves(field, ty, &mut |leaf, ty| {
                let meaning =
                    by_leaf.next().flatten().filter(|meaning| meaning.suits(leaf.data_type()));
                let is_number = leaf.data_type().is_integer()
                    && ty.and_then(Type::to_arrow).is_some_and(|ty| ty.is_numeric());
                let stays_number = is_number || matches!(meaning, Some(Meaning::Period(Err(_))));
                if let (Some(meaning), Some(name), None) =
                    (meaning.as_ref().filter(|_| stays_number), name, declared)
                {
                    let other_way = if is_number {
                        ", or `rename` it so that a new column has their meaning"
                    } else {
                        ""
                    };
                    target.notes.push(format!(
                        "column {name:?} has {}, which were stored as bare numbers; declare its type \
                         under `columns` to accept that{other_way}",
                        meaning.describe()
                    ));
                }
                meanings.push(meaning.filter(|_| !stays_number));
            });
        }
        Self(meanings)
    }

    /// `batch`, which has all the file's columns, with its values as what they stand for.
    pub(super) fn apply(&self, batch: RecordBatch) -> Result<RecordBatch, ArrowError> {
        if self.0.is_empty() {
            return Ok(batch);
        }
        let mut meanings = self.0.iter();
        map_columns(&batch, &mut |array| match meanings.next() {
            Some(Some(meaning)) => meaning.apply(array),
            _ => Ok(array.clone()),
        })
    }
}

/// `bytes` are a two's complement integer, the highest first.
fn decimal_text(bytes: &[u8], scale: usize) -> Result<String, BadContent> {
    if bytes.len().max(scale) > MAX_DECIMAL_BYTES {
        let feature = format!("a decimal of more than {MAX_DECIMAL_BYTES} bytes or places");
        return Err(BadContent::unsupported(feature, "Write it as a string"));
    }
    let number = BigInt::from_signed_bytes_be(bytes);
    let digits = format!("{:0>1$}", number.magnitude().to_string(), scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    let sign = if number.sign() == Sign::Minus { "-" } else { "" };
    Ok(format!("{sign}{whole}{}{fraction}", if scale > 0 { "." } else { "" }))
}
