//! Building a column of any type, nested or not, from parsed values.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, ListArray, NullBufferBuilder, StructArray},
    buffer::OffsetBuffer,
    datatypes::DataType,
    error::ArrowError,
};

use super::{
    Flavor,
    tape::{Kind, Value},
};
use crate::{
    BadContent, Field, ReadOptions, Type,
    decode::{Rows, findings::Reason, leaf::Leaf},
    limits,
    schema::{
        names::{Matcher, unqualified},
        types::list_element,
    },
    value::Origin,
    write::conform::map_array,
    xml::VALUE,
};

/// The row being built, and the way to the value at hand.
pub(super) struct Cursor<'c, 'a> {
    pub(super) rows: &'c mut Rows<'a>,
    pub(super) row: usize,
    pub(super) flavor: Flavor,
    /// The position in each enclosing list or map.
    positions: Vec<usize>,
    /// How many more fields the elements of lists and maps may have, present or not.
    spare_fields: usize,
    /// The path of the elements that had too many.
    too_sparse: Option<String>,
}

impl<'c, 'a> Cursor<'c, 'a> {
    /// `text_bytes` is the length of the JSON that it is to go through.
    pub(super) fn new(rows: &'c mut Rows<'a>, flavor: Flavor, text_bytes: usize) -> Self {
        // A field that is present takes four bytes of text at least.
        let spare_fields = limits::CHUNK_ABSENT_FIELDS + text_bytes / 4;
        Self { rows, row: 0, flavor, positions: Vec::new(), spare_fields, too_sparse: None }
    }

    /// Fails if elements have been left out, as they would take too much memory.
    pub(super) fn check(&self) -> Result<(), BadContent> {
        self.too_sparse.as_deref().map_or(Ok(()), |path| Err(limits::too_sparse(path)))
    }

    /// Rescues `text` under `path`, with each `[]` in it filled in.
    #[cold]
    pub(super) fn rescue(&mut self, path: &str, text: &str, reason: Reason) {
        let key = self
            .positions
            .iter()
            .fold(path.to_owned(), |key, position| key.replacen("[]", &format!("[{position}]"), 1));
        self.rows.rescue_as(self.row, path, key, &self.flavor.stored(text), reason);
    }
}

/// An array of any type in the making.
pub(super) struct Column<'a> {
    ty: &'a Type,
    /// Such as `user.tags[]`.
    path: String,
    /// The nested fields that have a value or a null for each of its own.
    fields: usize,
    len: usize,
    nulls: NullBufferBuilder,
    body: Body<'a>,
}

/// The part of a [`Column`] that depends on its type.
enum Body<'a> {
    Leaf(Leaf<'a>),
    Struct {
        matcher: Matcher,
        /// Kept between objects only to save an allocation.
        pairs: Vec<Option<usize>>,
        fields: Vec<Column<'a>>,
    },
    List {
        lengths: Vec<usize>,
        elements: Box<Column<'a>>,
    },
    Map {
        lengths: Vec<usize>,
        keys: Box<Leaf<'a>>,
        values: Box<Column<'a>>,
    },
    /// The type has nothing that Parquet could store yet.
    Unstored,
}

impl<'a> Column<'a> {
    fn new(ty: &'a Type, path: String, declared: bool, options: &'a ReadOptions) -> Self {
        let own = options.declared(&path.replace("[]", ""));
        let declared = declared || own.is_some_and(|own| own.ty.is_some());
        let child = |ty, step: &str| Self::new(ty, format!("{path}{step}"), declared, options);
        let body = match ty {
            _ if ty.to_arrow().is_none() => None,
            Type::Struct(fields) => {
                let columns = fields
                    .iter()
                    .map(|field| child(&field.ty, &format!(".{}", field.name)))
                    .collect();
                Some(Body::Struct {
                    matcher: Matcher::of(fields),
                    pairs: Vec::new(),
                    fields: columns,
                })
            }
            Type::List(element) => {
                Some(Body::List { lengths: Vec::new(), elements: Box::new(child(element, "[]")) })
            }
            Type::Map(key, value) => Leaf::new(key, 0, true, options).map(|keys| Body::Map {
                lengths: Vec::new(),
                keys: Box::new(keys),
                values: Box::new(child(value, "[]")),
            }),
            _ => Leaf::new(ty, 0, declared, options).map(|mut leaf| {
                leaf.format = own.and_then(|own| own.format.as_ref());
                Body::Leaf(leaf)
            }),
        };
        let fields = match &body {
            Some(Body::Struct { fields, .. }) => fields.iter().map(|field| 1 + field.fields).sum(),
            _ => 0,
        };
        Self {
            ty,
            path,
            fields,
            len: 0,
            nulls: NullBufferBuilder::new(0),
            body: body.unwrap_or(Body::Unstored),
        }
    }

    /// A whole column, whose name in the table may differ from the one that the options use.
    pub(super) fn of(field: &'a Field, declared: bool, options: &'a ReadOptions) -> Self {
        let mut column = Self::new(&field.ty, field.name.clone(), declared, options);
        if let Body::Leaf(leaf) = &mut column.body {
            leaf.format = options.format_of(&field.source);
        }
        column
    }

    /// Puts `value` at `index`. Skipped places become null, so absent fields cost nothing per
    /// record.
    #[inline(always)]
    pub(super) fn put(&mut self, index: usize, value: Value, cursor: &mut Cursor) {
        if cursor.flavor.is_null(value, cursor.rows.options) {
            return;
        }
        self.pad_to(index);
        let (Body::Leaf(leaf), kind @ (Kind::String | Kind::Literal)) =
            (&mut self.body, value.kind())
        else {
            return self.put_nested(index, value, cursor);
        };
        self.len += 1;
        let origin = cursor.flavor.origin(kind);
        if !leaf.append(value.text(), origin) {
            self.rescue_misfit(value.text(), origin, cursor);
        }
    }

    #[cold]
    fn rescue_misfit(&self, text: &str, origin: Origin, cursor: &mut Cursor) {
        cursor.rows.note_need(&self.path, self.ty, text, origin);
        cursor.rescue(&self.path, text, Reason::Misfit(self.ty.to_string()));
    }

    /// [`Self::put`] where the column or the value is nested.
    fn put_nested(&mut self, index: usize, value: Value, cursor: &mut Cursor) {
        let fits = match (&mut self.body, value.kind()) {
            (Body::Leaf(leaf), Kind::Object | Kind::Array) if leaf.holds_text() => {
                leaf.append(&cursor.flavor.stored(value.text()), Origin::Literal)
            }
            // Most objects have the known fields in order, and need no pairing.
            (Body::Struct { matcher, fields, .. }, Kind::Object)
                if value.has_keys(matcher.known()) =>
            {
                for (field, member) in fields.iter_mut().zip(value.member_values()) {
                    field.put(index, member, cursor);
                }
                true
            }
            (Body::Struct { matcher, pairs, fields }, Kind::Object) => {
                matcher.pair(value.keys(), pairs);
                for ((key, member), pair) in value.members().zip(pairs.iter()) {
                    match pair {
                        Some(field) => fields[*field].put(index, member, cursor),
                        None if cursor.flavor.is_null(member, cursor.rows.options) => {}
                        None => cursor.rescue(
                            &format!("{}.{}", self.path, unqualified(key)),
                            member.text(),
                            Reason::NoColumn,
                        ),
                    }
                }
                true
            }
            // An element that has attributes in other rows has only its text in this one.
            (Body::Struct { matcher, fields, .. }, Kind::String)
                if cursor.flavor == Flavor::Xml =>
            {
                let text_field = matcher.known().iter().position(|name| name == VALUE);
                if let Some(field) = text_field {
                    fields[field].put(index, value, cursor);
                }
                text_field.is_some()
            }
            (Body::List { lengths, elements }, Kind::Array) => {
                lengths.push(elements.put_all(value.elements(), cursor));
                true
            }
            // An element that repeats in other rows comes once in this one.
            (Body::List { lengths, elements }, _) if cursor.flavor == Flavor::Xml => {
                lengths.push(elements.put_all([value].into_iter(), cursor));
                true
            }
            (Body::Map { lengths, keys, values }, Kind::Object)
                if keys.holds_text() || are_keys_of(self.ty, value, cursor.rows.options) =>
            {
                let appended =
                    value.keys().all(|key| keys.append(unqualified(key), Origin::Quoted));
                lengths.push(values.put_all(value.members().map(|(_, member)| member), cursor));
                appended
            }
            _ => *self.ty == Type::Dropped,
        };

        if fits {
            self.len += 1;
            self.nulls.append_non_null();
        } else {
            cursor.rescue(&self.path, value.text(), self.reason_against(value));
        }
    }

    /// Appends the elements of one list or map, and returns how many there were.
    fn put_all<'t>(
        &mut self,
        values: impl Iterator<Item = Value<'t>>,
        cursor: &mut Cursor,
    ) -> usize {
        let first = self.len;
        let mut count = 0;
        for value in values {
            let Some(spare) = cursor.spare_fields.checked_sub(self.fields) else {
                cursor.too_sparse.get_or_insert_with(|| self.path.clone());
                break;
            };
            cursor.spare_fields = spare;
            cursor.positions.push(count);
            self.put(first + count, value, cursor);
            cursor.positions.pop();
            count += 1;
        }
        self.pad_to(first + count);
        count
    }

    /// Why `value`, which does not fit, is rescued.
    fn reason_against(&self, value: Value) -> Reason {
        match (&self.body, self.ty, value.kind()) {
            (_, Type::Unknown, _) => Reason::NoType,
            (Body::Unstored, Type::List(_), Kind::Array)
            | (Body::Unstored, Type::Struct(_) | Type::Map(..), Kind::Object) => {
                if value.is_hollow() { Reason::Hollow } else { Reason::NoType }
            }
            _ => Reason::Misfit(self.ty.to_string()),
        }
    }

    #[inline(always)]
    fn pad_to(&mut self, len: usize) {
        if len > self.len {
            self.pad(len);
        }
    }

    fn pad(&mut self, len: usize) {
        match &mut self.body {
            Body::Leaf(leaf) => leaf.append_nulls(len - self.len),
            Body::List { lengths, .. } | Body::Map { lengths, .. } => lengths.resize(len, 0),
            Body::Struct { .. } | Body::Unstored => {}
        }
        self.nulls.append_n_nulls(len - self.len);
        self.len = len;
    }

    /// The array of `len` values, unless the type is not stored.
    pub(super) fn finish(
        mut self,
        len: usize,
        rows: &mut Rows,
    ) -> Result<Option<ArrayRef>, ArrowError> {
        self.pad_to(len);
        let nulls = self.nulls.finish();
        Ok(Some(match (self.body, self.ty.to_arrow()) {
            (Body::Leaf(mut leaf), _) => {
                rows.count_truncated(leaf.truncated_times);
                leaf.finish()
            }
            (Body::Struct { fields, .. }, Some(DataType::Struct(stored))) => {
                let arrays = fields
                    .into_iter()
                    .filter_map(|field| field.finish(len, rows).transpose())
                    .collect::<Result<_, _>>()?;
                Arc::new(StructArray::try_new(stored, arrays, nulls)?)
            }
            (Body::List { lengths, elements }, _) => {
                let Some(elements) = elements.finish(lengths.iter().sum(), rows)? else {
                    return Ok(None);
                };
                let field = list_element(elements.data_type().clone());
                let offsets = OffsetBuffer::from_lengths(lengths);
                Arc::new(ListArray::try_new(field, offsets, elements, nulls)?)
            }
            (Body::Map { lengths, mut keys, values }, _) => {
                let Some(values) = values.finish(lengths.iter().sum(), rows)? else {
                    return Ok(None);
                };
                let offsets = OffsetBuffer::from_lengths(lengths);
                Arc::new(map_array(offsets, keys.finish(), values, nulls)?)
            }
            _ => return Ok(None),
        }))
    }
}

/// Tried on a spare builder, since a map cannot take back a key that failed.
fn are_keys_of(map: &Type, object: Value, options: &ReadOptions) -> bool {
    let Type::Map(key, _) = map else { return false };
    Leaf::new(key, 0, true, options)
        .is_some_and(|mut spare| object.keys().all(|key| spare.append(key, Origin::Quoted)))
}
