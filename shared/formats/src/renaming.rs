//! Bringing rows that were stored before some columns were renamed or dropped up to date.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, StructArray},
    datatypes::{DataType, Field as ArrowField, Fields},
    error::ArrowError,
};
use serde_json::Value;

use crate::{
    BadContent, Field, RESCUED, Schema, Type,
    leaves::with_elements,
    retype::{Rescued, parse_rescued},
    schema::path::elements,
};

impl Schema {
    /// Whether any of its columns or nested fields was renamed or dropped.
    pub fn is_altered(&self) -> bool {
        self.any_field(&|field| field.is_dropped() || !field.former_names.is_empty())
    }

    /// Whether it knows anything that its table's schema does not show.
    pub fn has_own_names(&self) -> bool {
        self.is_altered() || self.any_field(&|field| field.name != field.source)
    }

    fn any_field(&self, test: &dyn Fn(&Field) -> bool) -> bool {
        fn within(ty: &Type, test: &dyn Fn(&Field) -> bool) -> bool {
            match ty {
                Type::Struct(fields) => fields.iter().any(|it| test(it) || within(&it.ty, test)),
                Type::List(inner) | Type::Map(_, inner) => within(inner, test),
                _ => false,
            }
        }
        self.columns.iter().any(|column| test(column) || within(&column.ty, test))
    }
}

/// `rows` with the names that `schema` has for its columns and nested fields, in the keys of
/// `_rescued` too, and without those that it has dropped.
pub fn under_current_names(rows: &RecordBatch, schema: &Schema) -> Result<RecordBatch, BadContent> {
    if !schema.is_altered() {
        return Ok(rows.clone());
    }
    let (fields, mut columns) =
        members(rows.schema_ref().fields(), rows.columns(), &schema.columns)?;
    if let Some((index, _)) = fields.find(RESCUED) {
        columns[index] = rescued(&columns[index], &schema.columns)?;
    }
    Ok(StructArray::try_new_with_length(fields, columns, None, rows.num_rows())?.into())
}

/// The one of `fields` that the table has, or had, under `name`.
fn stored_as<'a>(fields: &'a [Field], name: &str) -> Option<&'a Field> {
    let had_it = |field: &&Field| field.former_names.iter().any(|former| former == name);
    fields.iter().find(|field| field.name == name).or_else(|| fields.iter().find(had_it))
}

fn members(
    stored: &Fields,
    arrays: &[ArrayRef],
    fields: &[Field],
) -> Result<(Fields, Vec<ArrayRef>), ArrowError> {
    let mut kept = (Vec::new(), Vec::new());
    for (stored, array) in stored.iter().zip(arrays) {
        let (name, array) = match stored_as(fields, stored.name()) {
            Some(field) if field.is_dropped() => continue,
            Some(field) => (&field.name, renamed(array, &field.ty)?),
            None => (stored.name(), array.clone()),
        };
        kept.0.push(ArrowField::new(name, array.data_type().clone(), true));
        kept.1.push(array);
    }
    Ok((kept.0.into(), kept.1))
}

fn renamed(array: &ArrayRef, ty: &Type) -> Result<ArrayRef, ArrowError> {
    match (array.data_type(), ty, elements(array)) {
        (DataType::Struct(stored), Type::Struct(fields), _) => {
            let (fields, children) = members(stored, array.as_struct().columns(), fields)?;
            let nulls = array.nulls().cloned();
            Ok(Arc::new(StructArray::try_new_with_length(fields, children, nulls, array.len())?))
        }
        (_, Type::List(inner) | Type::Map(_, inner), Some((_, values))) => {
            with_elements(array, renamed(values, inner)?)
        }
        _ => Ok(array.clone()),
    }
}

fn rescued(column: &ArrayRef, fields: &[Field]) -> Result<ArrayRef, BadContent> {
    let of_row = |text: Option<&str>| {
        let values = parse_rescued(text)?.into_iter();
        let kept: Rescued =
            values.filter_map(|(key, it)| Some((key_among(fields, &key)?, it))).collect();
        Ok((!kept.is_empty()).then(|| Value::Object(kept).to_string()))
    };
    let texts = column.as_string_opt::<i32>().into_iter().flatten();
    Ok(Arc::new(texts.map(of_row).collect::<Result<StringArray, BadContent>>()?))
}

/// A key of `_rescued`, such as `items[2].price`, under today's names. `None` if it is dropped.
fn key_among(fields: &[Field], key: &str) -> Option<String> {
    let cuts = key.match_indices(['.', '[', '#']).map(|(at, _)| at);
    let mut cuts = [key.len()].into_iter().chain(cuts);
    match cuts.find_map(|at| Some((stored_as(fields, &key[..at])?, &key[at..]))) {
        Some((field, rest)) => Some(field.name.clone() + &key_within(&field.ty, rest)?),
        None => Some(key.to_owned()),
    }
}

fn key_within(ty: &Type, rest: &str) -> Option<String> {
    Some(match (ty, rest.strip_prefix('.'), rest.split_once(']')) {
        (Type::Dropped, ..) => return None,
        (Type::Struct(fields), Some(key), _) => format!(".{}", key_among(fields, key)?),
        (Type::List(inner) | Type::Map(_, inner), None, Some((place, rest))) => {
            format!("{place}]{}", key_within(inner, rest)?)
        }
        _ => rest.to_owned(),
    })
}
