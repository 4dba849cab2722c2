//! Giving a stored column another type.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, StringBuilder, StructArray, new_null_array},
    datatypes::{DataType, Field as ArrowField},
};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Map, Value};

use crate::{
    BadContent, Field, FieldPath, RESCUED, ReadOptions, Schema, Type,
    decode::Rows,
    json::{self, Flavor},
    leaves::with_elements,
    render,
    schema::{
        names::unqualified,
        path::{Step, elements},
    },
};

/// One row's `_rescued`.
pub(crate) type Rescued = Map<String, Value>;

/// The column `field` and `_rescued`, made from what they were. Rescued values that fit `field`'s
/// type come back, and stored values that do not are rescued.
pub fn retype(
    field: &Field,
    column: Option<&ArrayRef>,
    rescued: &ArrayRef,
    options: &ReadOptions,
) -> Result<[ArrayRef; 2], BadContent> {
    let mut kept =
        rescued.as_string::<i32>().iter().map(parse_rescued).collect::<Result<Vec<_>, _>>()?;
    let mut values = Vec::with_capacity(kept.len());
    for (row, kept) in kept.iter_mut().enumerate() {
        let text = match column.filter(|column| column.is_valid(row)) {
            Some(column) if field.ty != Type::String && *column.data_type() != DataType::Utf8 => {
                values.push(Some(render::to_json(column, row)));
                continue;
            }
            Some(column) => Some(render::text(column, row)),
            None => take_rescued(kept, field),
        };
        values.push(match text {
            Some(text) if options.has_decimal_comma() && is_in_doubt(&text, &field.ty) => {
                kept.insert(field.name.clone(), text.into());
                None
            }
            text => text.map(|text| as_json(&text, &field.ty, options)),
        });
    }

    let schema = Schema { columns: vec![field.clone()] };
    // What was a null marker in its file is null already, so a stored "NA" is a value.
    let options = ReadOptions {
        columns: Vec::new(),
        null_values: Vec::new(),
        order_by: None,
        ..options.clone()
    };
    let mut rows = Rows::new(&schema, &options, None);
    // Of the flavors, only XML reads its strings as cells, to which a decimal comma applies.
    let flavor = if options.has_decimal_comma() { Flavor::Xml } else { Flavor::Typed };
    json::fill_column(&mut rows, 0, flavor, true, values.iter().map(Option::as_deref))?;
    let batch = rows.finish(kept.len(), &[], 0)?.batch;

    let retyped = match batch.column_by_name(&field.name) {
        Some(array) => array.clone(),
        None => new_null_array(&field.ty.to_arrow().unwrap_or(DataType::Null), batch.num_rows()),
    };
    Ok([retyped, merge_rescued(kept, batch.column_by_name(RESCUED))?])
}

/// How many values a retype has brought back from `_rescued`, and how many it has put there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moved {
    /// They are values again.
    pub restored: u64,
    /// The new type cannot hold them.
    pub rescued: u64,
}

impl Moved {
    /// Counts those of an array, from what it was and what it is.
    pub fn count(&mut self, before: Option<&ArrayRef>, after: &ArrayRef) {
        for index in 0..after.len() {
            let was_there = before.is_some_and(|before| before.is_valid(index));
            self.restored += u64::from(after.is_valid(index) && !was_there);
            self.rescued += u64::from(was_there && after.is_null(index));
        }
    }
}

/// As [`retype`], for the nested values of `column` that `path` leads to.
pub fn retype_within(
    (path, ty): (&FieldPath, &Type),
    [column, rescued]: [&ArrayRef; 2],
    options: &ReadOptions,
    moved: &mut Moved,
) -> Result<[ArrayRef; 2], BadContent> {
    let kept = rescued.as_string::<i32>().iter().map(parse_rescued).collect::<Result<_, _>>()?;
    let mut nested = Nested { field: Field::new(STAND_IN, ty.clone()), kept, options, moved };
    let places: Vec<_> = (0..column.len()).map(|row| Some((row, path.column.clone()))).collect();
    let column = nested.retype(Some(column), &path.steps, &places)?;
    Ok([column, merge_rescued(nested.kept, None)?])
}

/// The name under which nested values are retyped as if they were a column.
const STAND_IN: &str = "value";

/// A nested value's row, and its key in that row's `_rescued`. `None` if no row has it.
type Place = Option<(usize, String)>;

struct Nested<'a> {
    field: Field,
    /// Each row's `_rescued`.
    kept: Vec<Rescued>,
    options: &'a ReadOptions,
    moved: &'a mut Moved,
}

impl Nested<'_> {
    /// `array` is `None` for a field that has had no type.
    fn retype(
        &mut self,
        array: Option<&ArrayRef>,
        steps: &[Step],
        places: &[Place],
    ) -> Result<ArrayRef, BadContent> {
        let [step, rest @ ..] = steps else { return self.retype_values(array, places) };
        let Some(array) = array else { return Ok(new_null_array(&DataType::Null, places.len())) };
        let below = |index: usize, step: &str| {
            let (row, key) = places[index].as_ref().filter(|_| array.is_valid(index))?;
            Some((*row, format!("{key}{step}")))
        };
        match (step, array.as_struct_opt(), elements(array)) {
            (Step::Field(name), Some(record), _) => {
                let places: Vec<_> =
                    (0..array.len()).map(|at| below(at, &format!(".{name}"))).collect();
                let child = self.retype(record.column_by_name(name), rest, &places)?;
                let field = Arc::new(ArrowField::new(name, child.data_type().clone(), true));
                let members = record.fields().iter().cloned().zip(record.columns().iter().cloned());
                let members =
                    members.filter(|(other, _)| other.name() != name).chain([(field, child)]);
                let (fields, children): (Vec<_>, _) = members.unzip();
                Ok(Arc::new(StructArray::try_new(fields.into(), children, array.nulls().cloned())?))
            }
            (Step::Elements, _, Some((offsets, values))) => {
                let mut places = vec![None; values.len()];
                for (index, ends) in offsets.windows(2).enumerate() {
                    for (position, at) in (ends[0] as usize..ends[1] as usize).enumerate() {
                        places[at] = below(index, &format!("[{position}]"));
                    }
                }
                Ok(with_elements(array, self.retype(Some(values), rest, &places)?)?)
            }
            _ => Ok(array.clone()),
        }
    }

    fn retype_values(
        &mut self,
        before: Option<&ArrayRef>,
        places: &[Place],
    ) -> Result<ArrayRef, BadContent> {
        let take = |place: &Place| {
            let text = place.as_ref().and_then(|(row, key)| self.kept[*row].shift_remove(key));
            Rescued::from_iter(text.map(|text| (STAND_IN.to_owned(), text)))
        };
        let rescued = merge_rescued(places.iter().map(take).collect(), None)?;
        let [after, rescued] = retype(&self.field, before, &rescued, self.options)?;
        for (place, text) in places.iter().zip(rescued.as_string::<i32>()) {
            let Some((row, key)) = place else { continue };
            for (own, value) in parse_rescued(text)? {
                self.kept[*row].insert(own.replacen(STAND_IN, key, 1), value);
            }
        }
        self.moved.count(before, &after);
        Ok(after)
    }
}

/// `rescued`, which may be absent, with each of `values` that is not null under the key `column`.
pub fn add_rescued(
    rescued: Option<&ArrayRef>,
    column: &str,
    values: &ArrayRef,
) -> Result<ArrayRef, BadContent> {
    let of_row = |row: usize| {
        let value = values.is_valid(row).then(|| render::text(values, row));
        Rescued::from_iter(value.map(|value| (column.to_owned(), value.into())))
    };
    merge_rescued((0..values.len()).map(of_row).collect(), rescued)
}

/// A column `_rescued` with what each row has in either.
pub fn join_rescued(first: &ArrayRef, second: &ArrayRef) -> Result<ArrayRef, BadContent> {
    let kept = first.as_string::<i32>().iter().map(parse_rescued).collect::<Result<_, _>>()?;
    merge_rescued(kept, Some(second))
}

/// Null is an empty object.
pub(crate) fn parse_rescued(text: Option<&str>) -> Result<Rescued, BadContent> {
    let Some(text) = text else { return Ok(Rescued::new()) };
    serde_json::from_str(text).map_err(|cause| BadContent::corrupt(RESCUED, cause))
}

/// Takes the text of `field` out of `rescued`.
fn take_rescued(rescued: &mut Rescued, field: &Field) -> Option<String> {
    let value = rescued
        .shift_remove(&field.name)
        .or_else(|| rescued.shift_remove(unqualified(&field.source)))?;
    value.as_str().map(str::to_owned)
}

/// The digits after the dot, if `text` is a number as JSON and Lakemark write it, and `ty` takes
/// numbers. Such a text has come from there, or else from a file with a decimal comma.
fn digits_after_dot<'a>(text: &'a str, ty: &Type) -> Option<&'a str> {
    let takes_numbers = ty.to_arrow().is_some_and(|ty| ty.is_numeric());
    let (_, digits) = text.split_once('.')?;
    (takes_numbers && serde_json::from_str::<f64>(text).is_ok()).then_some(digits)
}

/// Whether `text` is like `1.234`, whose dot may be a point or may mark thousands.
fn is_in_doubt(text: &str, ty: &Type) -> bool {
    digits_after_dot(text, ty).is_some_and(|digits| digits.len() == 3)
}

/// The JSON from which a column of type `ty` is to read `text`. A nested value was kept as its
/// JSON, so it stands as it is, and so does a number that a decimal comma would refuse.
fn as_json(text: &str, ty: &Type, options: &ReadOptions) -> String {
    let is_nested = ty.is_nested() && serde_json::from_str::<IgnoredAny>(text).is_ok();
    if is_nested || (options.has_decimal_comma() && digits_after_dot(text, ty).is_some()) {
        return text.to_owned();
    }
    let mut json = String::new();
    render::quote(text, &mut json);
    json
}

/// The column `_rescued`, with what each row has `kept` and what is `newly` rescued.
fn merge_rescued(kept: Vec<Rescued>, newly: Option<&ArrayRef>) -> Result<ArrayRef, BadContent> {
    let newly = newly.map(|newly| newly.as_string::<i32>());
    let mut merged = StringBuilder::new();
    for (row, mut object) in kept.into_iter().enumerate() {
        let text = newly.filter(|newly| newly.is_valid(row)).map(|newly| newly.value(row));
        object.extend(parse_rescued(text)?);
        merged.append_option((!object.is_empty()).then(|| Value::Object(object).to_string()));
    }
    Ok(Arc::new(merged.finish()))
}
