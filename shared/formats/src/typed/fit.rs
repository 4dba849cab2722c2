//! Whole arrays that a column's type holds as they are.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, ListArray, StructArray, new_null_array},
    datatypes::{DataType, Fields},
};

use crate::{
    Field, ReadOptions, Type, Tz, conform,
    schema::{names::Matcher, types::list_element},
    write::conform::{Nulls, map_array},
};

/// `array` in the type `ty`, if that can change no value.
pub(super) fn fit(array: &ArrayRef, ty: &Type, options: &ReadOptions) -> Option<ArrayRef> {
    let target = ty.to_arrow()?;
    if array.logical_null_count() == array.len() {
        return Some(new_null_array(&target, array.len()));
    }
    Some(match (array.data_type(), ty, &target) {
        (DataType::Struct(_), Type::Struct(fields), DataType::Struct(stored)) => {
            Arc::new(fit_struct(array.as_struct(), fields, stored, options)?)
        }
        (DataType::List(_), Type::List(element), _) => {
            let list = array.as_list::<i32>();
            let elements = fit(list.values(), element, options)?;
            let field = list_element(elements.data_type().clone());
            let nulls = list.nulls().cloned();
            Arc::new(ListArray::try_new(field, list.offsets().clone(), elements, nulls).ok()?)
        }
        (DataType::Map(..), Type::Map(key, value), _) => {
            let map = array.as_map();
            let keys = fit(map.keys(), key, options)?;
            let values = fit(map.values(), value, options)?;
            Arc::new(map_array(map.offsets().clone(), keys, values, map.nulls().cloned()).ok()?)
        }
        (DataType::Timestamp(_, None), ..) if options.time_zone != Tz::UTC => return None,
        (actual, ..) if widens(&Type::of_arrow(actual), ty) => conform(array, &target).ok()?,
        _ => return None,
    })
}

/// `array` with these `fields`, of which those that have a type are `stored`.
fn fit_struct(
    array: &StructArray,
    fields: &[Field],
    stored: &Fields,
    options: &ReadOptions,
) -> Option<StructArray> {
    let pairs = Matcher::of(fields).pairs(array.fields().iter().map(|field| field.name().as_str()));
    let mut children: Vec<Option<ArrayRef>> = vec![None; fields.len()];
    for (child, pair) in array.columns().iter().zip(pairs) {
        // A child of nothing but nulls needs no place.
        if child.logical_null_count() < child.len() {
            let index = pair?;
            if !fields[index].is_dropped() {
                children[index] = Some(fit(child, &fields[index].ty, options)?);
            }
        }
    }

    let mut nulls = Nulls::new(array.len());
    let complete = fields
        .iter()
        .zip(children)
        .filter_map(|(field, child)| child.or_else(|| Some(nulls.of(&field.ty.to_arrow()?))));
    StructArray::try_new(stored.clone(), complete.collect(), array.nulls().cloned()).ok()
}

/// Whether a cast either keeps every value or fails.
fn widens(from: &Type, to: &Type) -> bool {
    use Type::{Binary, Byte, Decimal, Double, Float, Integer, Long, Short, String};
    match (from, to) {
        (Byte | Short | Integer | Long, Byte | Short | Integer | Long | Decimal(..))
        | (Byte | Short | Integer | Float, Double)
        | (Binary, String)
        | (String, Binary) => true,
        (Decimal(_, narrow), Decimal(_, wide)) => narrow <= wide,
        _ => from == to && !from.is_nested(),
    }
}
