//! A table's columns, and how they grow to hold what new files bring.

pub(crate) mod alter;
mod growth;
pub(crate) mod names;
mod overlay;
pub(crate) mod path;
mod rebase;
pub(crate) mod shape;
pub(crate) mod types;

use std::{borrow::Cow, collections::BTreeSet};

use arrow::datatypes::{Field as ArrowField, Fields};
use serde::{Deserialize, Serialize};

use crate::{
    BadContent, Declared, NewColumns, ReadOptions,
    limits::{self, SchemaSize},
    paths::below,
};
use growth::Growth;
use names::{Matcher, qualified_like, same_name};
use shape::Shape;
use types::Type;

/// The column that names each row's source file.
pub const SOURCE_FILE: &str = "_source_file";
/// The column that names the batch that loaded each row.
pub const BATCH: &str = "_batch";
/// The column that holds the time at which each row was loaded.
pub const INGESTED_AT: &str = "_ingested_at";
/// The column that keeps, as a JSON object, the values that did not fit.
pub const RESCUED: &str = "_rescued";
/// The columns that end every table.
pub const OWN_COLUMNS: [&str; 4] = [SOURCE_FILE, BATCH, INGESTED_AT, RESCUED];

/// A column, or a field of a struct.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    /// The name in the table.
    pub name: String,
    /// The name in the files, as first spelt.
    pub source: String,
    /// What it holds.
    #[serde(rename = "type")]
    pub ty: Type,
    /// The names that it had in the table before it was renamed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_names: Vec<String>,
}

impl Field {
    /// One that files and the table call by the same name.
    pub fn new(name: &str, ty: Type) -> Self {
        Self { name: name.to_owned(), source: name.to_owned(), ty, former_names: Vec::new() }
    }

    /// See [`Type::Dropped`].
    pub fn is_dropped(&self) -> bool {
        self.ty == Type::Dropped
    }

    /// The names by which files find it besides its `source`. It has none until it is renamed.
    pub(crate) fn aliases(&self) -> impl Iterator<Item = &String> {
        self.former_names.iter().chain((!self.former_names.is_empty()).then_some(&self.name))
    }

    /// The one of `fields` that a user or a file means by `name`, even if it is dropped.
    pub fn called<'a>(fields: &'a [Self], name: &str) -> Option<&'a Self> {
        (fields.iter().find(|field| field.name == name))
            .or_else(|| fields.iter().find(|field| same_name(&field.source, name)))
            .or_else(|| fields.iter().find(|field| field.aliases().any(|it| same_name(it, name))))
    }
}

/// The user's columns. Loads only ever add to a schema: columns, nested fields, and types for what
/// had none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    /// In the order in which they first appeared.
    pub columns: Vec<Field>,
}

impl Schema {
    /// The columns that a data file stores: those with a type, then [`OWN_COLUMNS`].
    pub fn stored(&self) -> Fields {
        stored_fields(self.columns.iter().chain(&Self::own_columns()))
    }

    /// In any order, and but for columns that have no type.
    pub fn has_same_columns(&self, other: &Self) -> bool {
        let columns = |schema: &Self| schema.stored().iter().cloned().collect::<BTreeSet<_>>();
        columns(self) == columns(other)
    }

    /// [`OWN_COLUMNS`] with their types.
    pub fn own_columns() -> [Field; 4] {
        OWN_COLUMNS.map(|name| {
            Field::new(name, if name == INGESTED_AT { Type::Timestamp } else { Type::String })
        })
    }

    /// The column that the config calls `name`.
    pub fn column(&self, name: &str) -> Option<&Field> {
        Field::called(&self.columns, name).filter(|column| !column.is_dropped())
    }

    /// The column that has or may get the nested field `path`, and the path within it.
    pub fn parent_of<'p>(&self, path: &'p str) -> Option<(&Field, &'p str)> {
        let mut nested =
            self.columns.iter().filter(|it| it.ty.is_nested() || it.ty == Type::Unknown);
        path.contains('.').then(|| nested.find_map(|it| Some((it, below(path, &it.source)?))))?
    }

    /// The column that `declared` is about, and the type that it makes that.
    pub fn as_declared(&self, declared: &Declared) -> impl Iterator<Item = (&Field, Type)> {
        let of_column = self.column(&declared.name).zip(declared.ty.clone());
        let of_field = self.parent_of(&declared.name).zip(declared.ty.as_ref());
        let of_field =
            of_field.and_then(|((it, path), ty)| Some((it, it.ty.with_field(path, ty)?)));
        of_column.into_iter().chain(of_field)
    }

    /// This schema, with room for the declared columns and for the values that `shape` describes.
    /// Settled types stay as they are.
    pub fn extended(&self, shape: &Shape, options: &ReadOptions) -> Result<Self, BadContent> {
        let seen: Vec<_> = match shape {
            Shape::Struct(members) => members
                .iter()
                .filter_map(|(source, shape)| {
                    let name = match shape {
                        Shape::Null | Shape::Scalar(_) | Shape::Typed(_) => {
                            options.column_for(source)
                        }
                        _ => options.nested_column_for(source),
                    };
                    Some((qualified_like(name?, source), shape))
                })
                .collect(),
            Shape::TooWide => return Err(limits::too_many_columns()),
            _ => Vec::new(),
        };
        let is_absent = |declared: &&Declared| {
            let is_its_parent = |(source, shape): &(Cow<str>, &Shape)| {
                !matches!(shape, Shape::Scalar(_) | Shape::Typed(_))
                    && below(&declared.name, source).is_some()
            };
            let is_nested =
                seen.iter().any(is_its_parent) || self.parent_of(&declared.name).is_some();
            let is_renamed =
                self.column(&declared.name).is_some_and(|it| !it.former_names.is_empty());
            !seen.iter().any(|(source, _)| same_name(source, &declared.name))
                && !is_renamed
                && !declared.if_present
                && (!is_nested || declared.names_folder || declared.never_null)
        };
        let absent = options.columns.iter().filter(is_absent);
        let members: Vec<_> = seen
            .iter()
            .map(|(source, shape)| (source.as_ref(), *shape))
            .chain(absent.map(|declared| (declared.name.as_str(), &Shape::Null)))
            .collect();

        let mut columns = self.columns.clone();
        Growth { policy: self.policy(options), options }.fields(&mut columns, &members, None)?;
        if !seen.is_empty() {
            type_partition_columns(&mut columns, options);
        }
        check_partition_types(&columns, options)?;
        check_limits(&columns)?;
        Ok(Self { columns })
    }

    /// This schema with another type for the column `name`.
    pub fn retyped(&self, name: &str, ty: &Type) -> Self {
        let mut columns = self.columns.clone();
        for column in columns.iter_mut().filter(|column| column.name == name) {
            column.ty = ty.clone();
        }
        Self { columns }
    }

    /// `new_columns` binds once there are columns to depart from: declared ones, or the first
    /// file's.
    pub(crate) fn policy(&self, options: &ReadOptions) -> NewColumns {
        let is_blank =
            self.columns.is_empty() && options.columns.iter().all(|declared| declared.implied);
        if is_blank { NewColumns::Add } else { options.new_columns }
    }

    /// One schema under which rows decoded with either are right, if the two agree wherever both
    /// have decided.
    pub fn joined(&self, other: &Self) -> Option<Self> {
        Some(Self { columns: join_fields(&self.columns, &other.columns)? })
    }
}

/// The fields that have a type, in Arrow.
pub fn stored_fields<'a>(fields: impl IntoIterator<Item = &'a Field>) -> Fields {
    fields
        .into_iter()
        .filter_map(|field| Some(ArrowField::new(&field.name, field.ty.to_arrow()?, true)))
        .collect()
}

/// A table cannot be made until its partition columns have types, so those with none become text.
fn type_partition_columns(columns: &mut [Field], options: &ReadOptions) {
    for column in columns.iter_mut().filter(|column| column.ty == Type::Unknown) {
        if options.declared(&column.source).is_some_and(|declared| declared.names_folder) {
            column.ty = Type::String;
        }
    }
}

/// Refused before the schema has the column, since a partition column cannot be retyped.
fn check_partition_types(columns: &[Field], options: &ReadOptions) -> Result<(), BadContent> {
    let names_folder = |column: &&Field| {
        options.declared(&column.source).is_some_and(|declared| declared.names_folder)
    };
    match columns.iter().filter(|column| column.ty == Type::Binary).find(names_folder) {
        Some(Field { name, .. }) => Err(BadContent::of_options(
            format!("`partition_by` names {name:?}, whose bytes each engine would read otherwise"),
            "Declare it as string under `columns`, or choose another column".to_owned(),
        )),
        None => Ok(()),
    }
}

fn check_limits(columns: &[Field]) -> Result<(), BadContent> {
    if columns.iter().map(|column| column.ty.leaf_count()).sum::<usize>() > limits::COLUMNS {
        return Err(limits::too_many_columns());
    }
    if columns.iter().any(|column| column.ty.depth() > limits::NESTING) {
        return Err(limits::too_deep());
    }
    size_of_fields(columns).map(drop)
}

fn size_of_fields(fields: &[Field]) -> Result<SchemaSize, BadContent> {
    let mut size = SchemaSize::default();
    for field in fields {
        let mut ty = &field.ty;
        while let Type::List(inner) | Type::Map(_, inner) = ty {
            ty = inner;
        }
        let within = if let Type::Struct(inner) = ty { inner.as_slice() } else { &[] };
        size.add(field.name.len(), size_of_fields(within)?)?;
    }
    Ok(size)
}

/// `None` unless the fields pair alike by their names in the table and by those in the files.
fn join_fields(ours: &[Field], theirs: &[Field]) -> Option<Vec<Field>> {
    let mut joined = ours.to_vec();

    let mut by_name = Matcher::named(ours.iter().map(|field| field.name.as_str()));
    let same_names = by_name.pairs(theirs.iter().map(|field| field.name.as_str()));
    let same_sources = Matcher::of(ours).pairs(theirs.iter().map(|field| field.source.as_str()));

    for (field, pairs) in theirs.iter().zip(same_names.into_iter().zip(same_sources)) {
        match pairs {
            (None, None) => joined.push(field.clone()),
            (Some(index), Some(same)) if index == same && ours[index].name == field.name => {
                joined[index].ty = join_types(&ours[index].ty, &field.ty)?;
            }
            _ => return None,
        }
    }
    Some(joined)
}

fn join_types(ours: &Type, theirs: &Type) -> Option<Type> {
    Some(match (ours, theirs) {
        (Type::Unknown, known) | (known, Type::Unknown) => known.clone(),
        (Type::Struct(ours), Type::Struct(theirs)) => Type::Struct(join_fields(ours, theirs)?),
        (Type::List(ours), Type::List(theirs)) => Type::List(Box::new(join_types(ours, theirs)?)),
        (Type::Map(key, ours), Type::Map(same, theirs)) if key == same => {
            Type::Map(key.clone(), Box::new(join_types(ours, theirs)?))
        }
        _ if ours == theirs => ours.clone(),
        _ => return None,
    })
}
