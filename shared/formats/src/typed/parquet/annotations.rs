//! What a Parquet file's schema and its writer's metadata say of values, beyond their decoded
//! types.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use parquet::{
    arrow::parquet_to_arrow_schema,
    basic::{ConvertedType, Type as PhysicalType},
    errors::Result as ParquetResult,
    file::metadata::ParquetMetaData,
    schema::types::{SchemaDescriptor, Type as Node, TypePtr},
};
use serde_json::Value;

use super::{WHAT, footer_value};
use crate::{
    calendar::SPARK_SCHEMA_KEY,
    guard::guarded,
    typed::{
        meaning::{Meaning, leaves},
        span::Frequency,
    },
};

/// The file's schema with its intervals as plain bytes, since the decoder would drop their months.
pub(super) fn with_raw_intervals(schema: &SchemaDescriptor) -> ParquetResult<SchemaDescriptor> {
    fn rewrite(node: &TypePtr) -> ParquetResult<TypePtr> {
        let info = node.get_basic_info();
        Ok(Arc::new(match &**node {
            Node::GroupType { fields, .. } => Node::GroupType {
                basic_info: info.clone(),
                fields: fields.iter().map(rewrite).collect::<ParquetResult<_>>()?,
            },
            Node::PrimitiveType { type_length, .. }
                if info.converted_type() == ConvertedType::INTERVAL =>
            {
                Node::primitive_type_builder(info.name(), PhysicalType::FIXED_LEN_BYTE_ARRAY)
                    .with_repetition(info.repetition())
                    .with_length(*type_length)
                    .build()?
            }
            Node::PrimitiveType { .. } => return Ok(node.clone()),
        }))
    }
    Ok(SchemaDescriptor::new(rewrite(&schema.root_schema_ptr())?))
}

/// One item for each leaf.
pub(super) fn meanings(footer: &ParquetMetaData) -> Vec<Option<Meaning>> {
    let schema = footer.file_metadata().schema_descr();
    // A writer's own account of the schema is optional, so one that cannot be used is passed over.
    let by_writer = [by_arrow(footer), by_spark(footer)].into_iter().flatten();
    let mut by_writer = by_writer.filter(|meanings| {
        meanings.len() == schema.num_columns() && meanings.iter().any(Option::is_some)
    });
    let mut meanings = by_writer.next().unwrap_or_else(|| vec![None; schema.num_columns()]);
    for (meaning, leaf) in meanings.iter_mut().zip(schema.columns()) {
        if leaf.converted_type() == ConvertedType::INTERVAL {
            *meaning = Some(Meaning::Interval);
        }
    }
    meanings
}

fn by_arrow(footer: &ParquetMetaData) -> Option<Vec<Option<Meaning>>> {
    footer_value(footer, parquet::arrow::ARROW_SCHEMA_META_KEY)?;
    let file = footer.file_metadata();
    let schema =
        guarded(WHAT, || parquet_to_arrow_schema(file.schema_descr(), file.key_value_metadata()))
            .ok()?;
    Some(leaves(schema.fields()).iter().map(|leaf| of_arrow(leaf)).collect())
}

fn of_arrow(leaf: &Field) -> Option<Meaning> {
    if leaf.extension_type_name() == Some("pandas.period") {
        let details: Value = serde_json::from_str(leaf.extension_type_metadata()?).ok()?;
        let name = details["freq"].as_str()?;
        return Some(Meaning::Period(Frequency::parse(name).ok_or_else(|| name.to_owned())));
    }
    let mut ty = leaf.data_type();
    if let DataType::Dictionary(_, values) = ty {
        ty = values;
    }
    match ty {
        DataType::Duration(unit) => Some(Meaning::Duration(*unit)),
        // Parquet has no seconds, so Rust's writer stores such times as bare numbers.
        DataType::Timestamp(..) | DataType::Date64 | DataType::Time32(_) => {
            Some(Meaning::Time(ty.clone()))
        }
        _ => None,
    }
}

fn by_spark(footer: &ParquetMetaData) -> Option<Vec<Option<Meaning>>> {
    fn collect(ty: &Value, meanings: &mut Vec<Option<Meaning>>) {
        if let Value::String(name) = ty {
            return meanings.push(Meaning::of_spark(name));
        }
        let fields = ty["fields"].as_array().into_iter().flatten().map(|field| &field["type"]);
        let parts = ["elementType", "keyType", "valueType", "sqlType"]
            .into_iter()
            .filter_map(|key| ty.get(key));
        fields.chain(parts).for_each(|inner| collect(inner, meanings));
    }
    let mut meanings = Vec::new();
    collect(&serde_json::from_str(footer_value(footer, SPARK_SCHEMA_KEY)?).ok()?, &mut meanings);
    Some(meanings)
}
