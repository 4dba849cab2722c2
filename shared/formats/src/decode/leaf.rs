//! Building an array of single values from their text.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryBuilder, BooleanBuilder, Date32Builder, Decimal128Builder, Float32Builder,
    Float64Builder, Int8Builder, Int16Builder, Int32Builder, Int64Builder, StringBuilder,
    TimestampMicrosecondBuilder,
};

use crate::{
    ReadOptions, Type, ValueFormat, render,
    schema::types::UTC,
    value::{self, Origin, number, time},
};

enum Builder {
    Boolean(BooleanBuilder),
    Byte(Int8Builder),
    Short(Int16Builder),
    Integer(Int32Builder),
    Long(Int64Builder),
    Float(Float32Builder),
    Double(Float64Builder),
    /// With the precision and the scale.
    Decimal(Decimal128Builder, u8, u8),
    String(StringBuilder),
    Binary(BinaryBuilder),
    Date(Date32Builder),
    Timestamp(TimestampMicrosecondBuilder),
}

macro_rules! each_builder {
    ($builder:expr, $name:ident => $action:expr) => {
        match $builder {
            Builder::Boolean($name) => $action,
            Builder::Byte($name) => $action,
            Builder::Short($name) => $action,
            Builder::Integer($name) => $action,
            Builder::Long($name) => $action,
            Builder::Float($name) => $action,
            Builder::Double($name) => $action,
            Builder::Decimal($name, ..) => $action,
            Builder::String($name) => $action,
            Builder::Binary($name) => $action,
            Builder::Date($name) => $action,
            Builder::Timestamp($name) => $action,
        }
    };
}

/// Builds an array of single values, and takes only those that its type holds unchanged.
pub(crate) struct Leaf<'a> {
    builder: Builder,
    options: &'a ReadOptions,
    /// The config gave the type, so spellings that inference would leave as text are read too.
    declared: bool,
    pub(crate) format: Option<&'a ValueFormat>,
    pub(crate) truncated_times: u64,
}

impl<'a> Leaf<'a> {
    /// `None` for a type that holds no single values.
    pub(crate) fn new(
        ty: &Type,
        rows: usize,
        declared: bool,
        options: &'a ReadOptions,
    ) -> Option<Self> {
        let builder = match ty {
            Type::Boolean => Builder::Boolean(BooleanBuilder::with_capacity(rows)),
            Type::Byte => Builder::Byte(Int8Builder::with_capacity(rows)),
            Type::Short => Builder::Short(Int16Builder::with_capacity(rows)),
            Type::Integer => Builder::Integer(Int32Builder::with_capacity(rows)),
            Type::Long => Builder::Long(Int64Builder::with_capacity(rows)),
            Type::Float => Builder::Float(Float32Builder::with_capacity(rows)),
            Type::Double => Builder::Double(Float64Builder::with_capacity(rows)),
            Type::Decimal(precision, scale) => Builder::Decimal(
                Decimal128Builder::with_capacity(rows).with_data_type(ty.to_arrow()?),
                *precision,
                *scale,
            ),
            Type::String => Builder::String(StringBuilder::with_capacity(rows, rows * 4)),
            Type::Binary => Builder::Binary(BinaryBuilder::with_capacity(rows, rows * 4)),
            Type::Date => Builder::Date(Date32Builder::with_capacity(rows)),
            Type::Timestamp => Builder::Timestamp(
                TimestampMicrosecondBuilder::with_capacity(rows).with_timezone(UTC),
            ),
            Type::Unknown | Type::Dropped | Type::Struct(_) | Type::List(_) | Type::Map(..) => {
                return None;
            }
        };
        Some(Self { builder, options, declared, format: None, truncated_times: 0 })
    }

    pub(crate) fn holds_text(&self) -> bool {
        matches!(self.builder, Builder::String(_))
    }

    /// Appends the value, or appends null and returns `false` if the type cannot hold it unchanged.
    #[inline(always)]
    #[must_use]
    pub(crate) fn append(&mut self, text: &str, origin: Origin) -> bool {
        // The commonest cases, which need no option.
        match &mut self.builder {
            Builder::String(builder) if self.format.is_none() => builder.append_value(text),
            Builder::Long(builder)
                if origin == Origin::Literal
                    && let Some(value) = number::plain_integer(text) =>
            {
                builder.append_value(value)
            }
            _ => return self.append_any(text, origin),
        }
        true
    }

    fn append_any(&mut self, text: &str, origin: Origin) -> bool {
        let fits = self.try_append(text, origin).is_some();
        if !fits {
            self.append_nulls(1);
        }
        // Files that quote every cell write a missing number as `""`.
        fits || (origin == Origin::Cell && text.trim_ascii().is_empty())
    }

    #[inline]
    fn try_append(&mut self, raw: &str, origin: Origin) -> Option<()> {
        let text = raw.trim_ascii();
        let options = self.options;
        let notation = origin.notation(self.declared, options);
        match &mut self.builder {
            Builder::String(builder) if self.format.is_some() && origin == Origin::Quoted => {
                let mut json = String::new();
                render::quote(raw, &mut json);
                builder.append_value(json)
            }
            Builder::String(builder) => builder.append_value(raw),
            Builder::Binary(builder)
                if origin == Origin::Exact
                    && let Some(bytes) = value::unhex(raw) =>
            {
                builder.append_value(bytes)
            }
            Builder::Binary(builder) => builder.append_value(raw),
            Builder::Boolean(builder) if self.declared => {
                builder.append_value(value::declared_boolean(text)?)
            }
            Builder::Boolean(builder) => builder.append_value(notation.and(value::boolean(text))?),
            Builder::Byte(builder) => {
                builder.append_value(number::integer(text, notation?)?.try_into().ok()?)
            }
            Builder::Short(builder) => {
                builder.append_value(number::integer(text, notation?)?.try_into().ok()?)
            }
            Builder::Integer(builder) => {
                builder.append_value(number::integer(text, notation?)?.try_into().ok()?)
            }
            Builder::Long(builder) => builder.append_value(number::integer(text, notation?)?),
            Builder::Float(builder) if origin == Origin::Double => {
                builder.append_value(number::exact_float(number::double(text, notation?)?)?)
            }
            Builder::Float(builder) => builder.append_value(number::float(text, notation?)?),
            Builder::Double(builder) => builder.append_value(number::double(text, notation?)?),
            Builder::Decimal(builder, precision, scale) => builder
                .append_value(number::Number::parse(text, notation?)?.scaled(*precision, *scale)?),
            Builder::Date(builder) => builder.append_value(match self.format {
                Some(format) => time::date_in(format, text)?,
                None => time::date(text, options)?,
            }),
            Builder::Timestamp(builder)
                if options.timestamp_format.is_none()
                    && self.format.is_none()
                    && let Some(micros) = time::iso_instant(text.as_bytes()) =>
            {
                builder.append_value(micros)
            }
            Builder::Timestamp(builder) => {
                let written = match self.format {
                    Some(format) => time::Written::in_format(format, text)?,
                    None => time::Written::parse(text, options)?,
                };
                builder.append_value(written.micros(options.time_zone)?);
                self.truncated_times += u64::from(written.truncated);
            }
        }
        Some(())
    }

    #[inline]
    pub(crate) fn append_nulls(&mut self, count: usize) {
        each_builder!(&mut self.builder, builder => builder.append_nulls(count));
    }

    pub(crate) fn finish(&mut self) -> ArrayRef {
        each_builder!(&mut self.builder, builder => Arc::new(builder.finish()))
    }
}
