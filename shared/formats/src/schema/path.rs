//! The way to a column or a nested field, as users write it: `items[].price`.

use std::fmt;

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch},
    buffer::OffsetBuffer,
    datatypes::DataType,
};

use crate::{Field, Schema, Type};

/// A column, and the steps from it to one of its nested values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldPath {
    /// As the table spells it.
    pub column: String,
    pub(crate) steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Field(String),
    /// Those of a list, or the values of a map.
    Elements,
}

/// A name may have dots of its own, so the whole of `written` is tried first.
fn among(fields: &[Field], written: &str) -> Option<(FieldPath, Type)> {
    let cuts = written.match_indices(['.', '[']).map(|(at, _)| at);
    [written.len()].into_iter().chain(cuts).find_map(|at| {
        let field = Field::called(fields, &written[..at])?;
        let (steps, ty) = within(&field.ty, &written[at..])?;
        Some((FieldPath { column: field.name.clone(), steps }, ty))
    })
}

/// The `[]` before a field may be left out, as in the config.
fn within(ty: &Type, rest: &str) -> Option<(Vec<Step>, Type)> {
    let (first, (steps, ty)) = match ty {
        _ if rest.is_empty() => return Some((Vec::new(), ty.clone())),
        Type::List(inner) | Type::Map(_, inner) => {
            (Step::Elements, within(inner, rest.strip_prefix("[]").unwrap_or(rest))?)
        }
        Type::Struct(fields) => {
            let (path, ty) = among(fields, rest.strip_prefix('.')?)?;
            (Step::Field(path.column), (path.steps, ty))
        }
        _ => return None,
    };
    Some(([vec![first], steps].concat(), ty))
}

/// The offsets and the values of a list or a map.
pub(crate) fn elements(array: &ArrayRef) -> Option<(&OffsetBuffer<i32>, &ArrayRef)> {
    match array.data_type() {
        DataType::List(_) => Some((array.as_list().offsets(), array.as_list::<i32>().values())),
        DataType::Map(..) => Some((array.as_map().offsets(), array.as_map().values())),
        _ => None,
    }
}

/// For each of `array`, whether any value that `steps` lead to passes `test`.
fn any(array: &ArrayRef, steps: &[Step], test: &dyn Fn(&ArrayRef, usize) -> bool) -> Vec<bool> {
    let found = match steps {
        [] => Some((0..array.len()).map(|at| array.is_valid(at) && test(array, at)).collect()),
        [Step::Field(name), rest @ ..] => array
            .as_struct_opt()
            .and_then(|it| it.column_by_name(name))
            .map(|it| any(it, rest, test)),
        [Step::Elements, rest @ ..] => elements(array).map(|(offsets, values)| {
            let found = any(values, rest, test);
            let of_one = |ends: &[i32]| found[ends[0] as usize..ends[1] as usize].contains(&true);
            offsets.windows(2).map(of_one).collect()
        }),
    };
    found.unwrap_or_else(|| vec![false; array.len()])
}

impl Schema {
    /// The column or nested field that a user means by `written`, with its type. It may be dropped.
    pub fn find(&self, written: &str) -> Option<(FieldPath, Type)> {
        among(&self.columns, written)
    }
}

impl FieldPath {
    /// Whether it leads below its column.
    pub fn is_nested(&self) -> bool {
        !self.steps.is_empty()
    }

    /// For each of `rows`, whether it has a value here that passes `test`.
    pub fn any(&self, rows: &RecordBatch, test: &dyn Fn(&ArrayRef, usize) -> bool) -> Vec<bool> {
        match rows.column_by_name(&self.column).filter(|it| *it.data_type() != DataType::Null) {
            Some(column) => any(column, &self.steps, test),
            None => vec![false; rows.num_rows()],
        }
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.column)?;
        self.steps.iter().try_for_each(|step| match step {
            Step::Field(name) => write!(f, ".{name}"),
            Step::Elements => f.write_str("[]"),
        })
    }
}
