//! Making room in a schema for the values that a [`Shape`] describes.

use super::{
    Field, OWN_COLUMNS,
    names::{Matcher, Namer, legal_name, unqualified},
};
use crate::{
    BadContent, NewColumns, ReadOptions, Shape, Type, error::excerpt, limits, paths::below,
};

/// Adds fields as far as its policy allows, and gives types to those that have none.
#[derive(Clone, Copy)]
pub(super) struct Growth<'a> {
    pub(super) policy: NewColumns,
    pub(super) options: &'a ReadOptions,
}

impl Growth<'_> {
    /// `parent` is the path of the value that has the fields, or `None` if they are columns.
    pub(super) fn fields(
        self,
        fields: &mut Vec<Field>,
        members: &[(&str, &Shape)],
        parent: Option<&str>,
    ) -> Result<(), BadContent> {
        let pairs = Matcher::of(fields).pairs(members.iter().map(|(source, _)| *source));
        let first_new = fields.len();
        for (&(source, shape), pair) in members.iter().zip(pairs) {
            let path =
                parent.map_or(source.into(), |parent| format!("{}.{source}", unqualified(parent)));
            let declared = self.options.declared(&path);
            let index = match pair {
                Some(index) => index,
                None if let Some(renamed) = Field::called(&fields[..first_new], source)
                    .filter(|it| !it.former_names.is_empty()) =>
                {
                    return Err(named_twice(renamed));
                }
                None if declared.is_some() || self.policy == NewColumns::Add => {
                    fields.push(Field::new(source, Type::Unknown));
                    fields.len() - 1
                }
                None if self.policy == NewColumns::Refuse && !matches!(shape, Shape::Null) => {
                    return Err(refused(source));
                }
                None => continue,
            };

            let ty = &mut fields[index].ty;
            if let Some(declared) = declared.and_then(|declared| declared.ty.as_ref())
                && !ty.contradicts(declared)
            {
                *ty = ty.as_declared(declared);
            }
            self.grow(ty, shape, &path)?;
        }

        let reserved: &[&str] = if parent.is_none() { &OWN_COLUMNS } else { &[] };
        name_new_fields(fields, first_new, reserved);
        if parent.is_none() {
            name_copies(fields, first_new);
        }
        Ok(())
    }

    fn grow(mut self, ty: &mut Type, shape: &Shape, path: &str) -> Result<(), BadContent> {
        if *ty == Type::Unknown {
            // The first value of a known column brings its fields with it.
            self.policy = NewColumns::Add;
            *ty = first_type(shape);
        }
        match (ty, shape) {
            (Type::Struct(_), Shape::TooWide) if self.policy != NewColumns::Rescue => {
                Err(limits::too_many_columns())
            }
            (Type::Struct(fields), Shape::Struct(members)) => {
                self.fields(fields, &members.iter().collect::<Vec<_>>(), Some(path))
            }
            (Type::List(element), Shape::List(elements) | Shape::Repeated(elements))
            | (Type::Map(_, element), Shape::Map(_, elements)) => {
                self.grow(element, elements, path)
            }
            // An XML element that repeated in an earlier file may come once in this one.
            (Type::List(element), Shape::Struct(_)) => self.grow(element, shape, path),
            _ => Ok(()),
        }
    }
}

/// The type for values of `shape`. What is nested in it is left for [`Growth::grow`] to fill in.
fn first_type(shape: &Shape) -> Type {
    match shape {
        Shape::Null => Type::Unknown,
        Shape::Scalar(evidence) => evidence.best_type(),
        Shape::Mixed => Type::String,
        Shape::Typed(ty) => ty.clone(),
        Shape::List(_) | Shape::Repeated(_) => Type::List(Box::new(Type::Unknown)),
        Shape::Map(key, _) => Type::Map(Box::new(key.clone()), Box::new(Type::Unknown)),
        Shape::Struct(_) | Shape::TooWide => Type::Struct(Vec::new()),
    }
}

fn named_twice(renamed: &Field) -> BadContent {
    BadContent::new(
        format!(
            "it has the renamed column {:?} twice, as under its former name {:?}",
            renamed.name,
            unqualified(&renamed.source)
        ),
        "Have the file sent with only one of the names, or `drop` the other",
    )
}

fn refused(source: &str) -> BadContent {
    BadContent::new(
        format!(
            "it brings the new column {}, and `new_columns` is \"refuse\"",
            excerpt(unqualified(source))
        ),
        "Declare the column under `columns`, `drop` it, or change `new_columns`",
    )
}

/// Gives the column for the nested field `user.id` the name `user_id`, which needs no quotes in SQL.
fn name_copies(columns: &mut [Field], first_new: usize) {
    for index in first_new..columns.len() {
        let name = &columns[index].name;
        let is_parent =
            |it: &Field| matches!(it.ty, Type::Struct(_)) && below(name, &it.name).is_some();
        if name.contains('.') && columns.iter().any(is_parent) {
            let taken = columns.iter().map(|column| column.name.as_str()).chain(OWN_COLUMNS);
            columns[index].name = Namer::new(taken).name(&name.replace('.', "_"));
        }
    }
}

/// Names the fields from `first_new` on, unlike each other, the older ones and the `reserved`.
pub(super) fn name_new_fields(fields: &mut [Field], first_new: usize, reserved: &[&str]) {
    let (old, new) = fields.split_at_mut(first_new);
    let mut namer =
        Namer::new(old.iter().map(|field| field.name.as_str()).chain(reserved.iter().copied()));
    // Names that are legal as they stand choose first, so that `a b` does not take `a_b` from its
    // owner.
    let mut new: Vec<_> = new.iter_mut().collect();
    new.sort_by_key(|field| legal_name(&field.source) != unqualified(&field.source));
    for field in new {
        field.name = namer.name(&field.source);
    }
}
