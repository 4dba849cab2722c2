//! Replacing the single values within a nested column.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, ListArray, StructArray},
    datatypes::{DataType, Field},
    error::ArrowError,
};

use crate::{
    schema::{path::elements, types::list_element},
    write::conform::map_array,
};

type Mapped = Result<ArrayRef, ArrowError>;

/// `array` with each array of single values in it, but for a map's keys, put through `map`. That is
/// given a path such as `items[].price`, which starts with `path`.
pub fn map_leaves(
    path: &str,
    array: &ArrayRef,
    map: &mut dyn FnMut(&str, &ArrayRef) -> Mapped,
) -> Mapped {
    let nulls = array.nulls().cloned();
    Ok(match array.data_type() {
        DataType::Struct(fields) => {
            let (mut new_fields, mut children) = (Vec::new(), Vec::new());
            for (field, child) in fields.iter().zip(array.as_struct().columns()) {
                let child = map_leaves(&format!("{path}.{}", field.name()), child, map)?;
                new_fields.push(Field::new(field.name(), child.data_type().clone(), true));
                children.push(child);
            }
            Arc::new(StructArray::try_new(new_fields.into(), children, nulls)?)
        }
        _ => match elements(array) {
            Some((_, values)) => {
                with_elements(array, map_leaves(&format!("{path}[]"), values, map)?)?
            }
            None => map(path, array)?,
        },
    })
}

/// The list or map `array`, with other `values`.
pub(crate) fn with_elements(array: &ArrayRef, values: ArrayRef) -> Mapped {
    let nulls = array.nulls().cloned();
    Ok(match array.as_map_opt() {
        Some(map) => Arc::new(map_array(map.offsets().clone(), map.keys().clone(), values, nulls)?),
        None => {
            let (field, list) = (list_element(values.data_type().clone()), array.as_list::<i32>());
            Arc::new(ListArray::try_new(field, list.offsets().clone(), values, nulls)?)
        }
    })
}
