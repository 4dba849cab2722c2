//! Changes to a schema that a user asks for.

use serde::{Deserialize, Serialize};

use super::{
    names::{legal_name, same_name},
    path::Step,
};
use crate::{Field, FieldPath, OWN_COLUMNS, Schema, Type};

/// One change to a column or a nested field.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnChange {
    /// Such as `items[].price`, by any name that it has or had.
    pub path: String,
    /// What becomes of it.
    pub alteration: Alteration,
}

impl ColumnChange {
    /// Gives `path` the type `ty`.
    pub fn retype(path: &str, ty: Type) -> Self {
        Self { path: path.to_owned(), alteration: Alteration::Retype(ty) }
    }
}

/// What becomes of a column or a nested field.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Alteration {
    /// It gets this type. That brings a dropped one back.
    Retype(Type),
    /// It gets this name. A nested field stays where it is.
    Rename(String),
    /// See [`Type::Dropped`].
    Drop,
}

/// A schema after some changes.
#[derive(Clone, Debug)]
pub struct Altered {
    /// After the renames and the drops alone.
    pub renamed: Schema,
    /// After all of them.
    pub schema: Schema,
    /// The paths in `renamed` that get other types, with those types.
    pub retypes: Vec<(FieldPath, Type)>,
}

/// The fields among which `path` takes its last named step, the index of that, and the steps after.
fn last_field<'a, 'p>(
    mut fields: &'a mut Vec<Field>,
    path: &'p FieldPath,
) -> Option<(&'a mut Vec<Field>, usize, &'p [Step])> {
    let (mut name, mut steps) = (&path.column, &path.steps[..]);
    loop {
        let index = fields.iter().position(|field| field.name == *name)?;
        let depth = steps.iter().take_while(|step| **step == Step::Elements).count();
        let Some(Step::Field(next)) = steps.get(depth) else { return Some((fields, index, steps)) };
        let Type::Struct(inner) = below(&mut fields[index].ty, depth)? else { return None };
        (fields, name, steps) = (inner, next, &steps[depth + 1..]);
    }
}

/// The type within this many lists or maps.
fn below(ty: &mut Type, depth: usize) -> Option<&mut Type> {
    match ty {
        _ if depth == 0 => Some(ty),
        Type::List(inner) | Type::Map(_, inner) => below(inner, depth - 1),
        _ => None,
    }
}

/// No name ever passes from one field to another, so the names in old files stay unambiguous.
fn rename(fields: &mut [Field], index: usize, name: &str) -> Result<(), String> {
    if legal_name(name) != name || OWN_COLUMNS.iter().any(|own| same_name(own, name)) {
        return Err(format!(
            "{name:?} cannot be a column's name. Choose one without spaces and `,;{{}}()=`, and none \
             of {}",
            OWN_COLUMNS.join(", ")
        ));
    }
    let has_it = |field: &Field| {
        [&field.name, &field.source]
            .into_iter()
            .chain(&field.former_names)
            .any(|it| same_name(it, name))
    };
    if let Some((_, other)) = fields.iter().enumerate().find(|(at, it)| *at != index && has_it(it))
    {
        return Err(format!(
            "files that have {name:?} already mean the column {:?} by it. Choose another name",
            other.name
        ));
    }
    let field = &mut fields[index];
    if field.name != name {
        field.former_names.push(std::mem::replace(&mut field.name, name.to_owned()));
    }
    Ok(())
}

impl Schema {
    /// Fails with the reason why one of `changes` cannot be made.
    pub fn altered(&self, changes: &[ColumnChange]) -> Result<Altered, String> {
        let is_retype = |change: &&ColumnChange| matches!(change.alteration, Alteration::Retype(_));
        let mut renamed = self.clone();
        for change in changes.iter().filter(|change| !is_retype(change)) {
            renamed.alter(change)?;
        }
        let (mut schema, mut retypes) = (renamed.clone(), Vec::new());
        for change in changes {
            if let Alteration::Retype(ty) = &change.alteration {
                retypes.push((schema.alter(change)?, ty.clone()));
            }
        }
        Ok(Altered { renamed, schema, retypes })
    }

    /// Returns the path that it has found.
    fn alter(&mut self, change: &ColumnChange) -> Result<FieldPath, String> {
        let unknown = || format!("there is no column {:?}", change.path);
        let (path, _) = self.find(&change.path).ok_or_else(unknown)?;
        let (fields, index, rest) = last_field(&mut self.columns, &path).ok_or_else(unknown)?;
        match &change.alteration {
            Alteration::Retype(ty) => {
                *below(&mut fields[index].ty, rest.len()).ok_or_else(unknown)? = ty.clone();
            }
            _ if !rest.is_empty() => {
                return Err(format!(
                    "{path} means the elements of a list. Leave out its last `[]`"
                ));
            }
            Alteration::Rename(_) if fields[index].is_dropped() => {
                return Err(format!("{path} is dropped. Bring it back with --retype first"));
            }
            Alteration::Rename(name) => {
                let written_parent = change.path.rfind('.').map(|dot| &change.path[..=dot]);
                let parent = written_parent.filter(|_| path.is_nested()).unwrap_or_default();
                rename(fields, index, name.strip_prefix(parent).unwrap_or(name))?;
            }
            Alteration::Drop => {
                fields[index].ty = Type::Dropped;
                if fields.iter().all(|field| field.ty.to_arrow().is_none()) {
                    return Err(match path.is_nested() {
                        true => {
                            format!("{path} is the last field of its struct. Drop that instead")
                        }
                        false => format!("{path} is the table's last column, which must stay"),
                    });
                }
            }
        }
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn altered(changes: &[(&str, Alteration)]) -> Result<String, String> {
        let Ok(Type::Struct(columns)) =
            "struct<id:long,items:array<struct<a:long,b:long>>>".parse()
        else {
            unreachable!()
        };
        let change = |(path, alteration): &(&str, Alteration)| ColumnChange {
            path: (*path).to_owned(),
            alteration: alteration.clone(),
        };
        let altered =
            Schema { columns }.altered(&changes.iter().map(change).collect::<Vec<_>>())?;
        Ok(Type::Struct(altered.schema.columns).to_string())
    }

    fn to(name: &str) -> Alteration {
        Alteration::Rename(name.to_owned())
    }

    #[test]
    fn a_field_answers_to_its_old_name_and_its_new() {
        let changes = [
            ("items[].a", Alteration::Retype(Type::Double)),
            ("items", to("lines")),
            ("lines.a", to("lines.price")),
            ("items[].b", Alteration::Drop),
        ];
        assert_eq!(altered(&changes).unwrap(), "struct<id:long,lines:array<struct<price:double>>>");
    }

    #[test]
    fn a_name_never_passes_to_another_field() {
        for first in [to("key"), Alteration::Drop] {
            let refusal = altered(&[("id", first), ("items", to("ID"))]).unwrap_err();
            assert!(refusal.contains("already mean"), "{refusal}");
        }
    }

    #[test]
    fn a_struct_keeps_one_field() {
        let refusal = altered(&[("items.a", Alteration::Drop), ("items.b", Alteration::Drop)]);
        assert!(refusal.unwrap_err().contains("last field"));
    }
}
