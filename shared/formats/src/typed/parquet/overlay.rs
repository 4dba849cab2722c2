//! What an Iceberg table says of a data file that the file does not say itself: the names that its
//! fields have now, and the rows that have been deleted.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use arrow::{array::BooleanArray, buffer::MutableBuffer, util::bit_util::unset_bit};
use parquet::{
    errors::Result,
    schema::types::{ColumnDescriptor, SchemaDescriptor, Type, TypePtr},
};

/// What the name of a dropped field starts with. No column's name can have it.
const DROPPED: char = '\0';

/// A table's fields by id. The name is empty for an element, a key or a value, which keep theirs.
pub type FieldNames = BTreeMap<i32, String>;

/// The default leaves a file as it is.
#[derive(Clone, Default)]
pub struct Overlay {
    /// A field with any other id has been dropped. One without an id keeps its name.
    pub names: Option<Arc<FieldNames>>,
    /// The numbers of the deleted rows, in order and each once.
    pub deleted: Arc<[u64]>,
}

impl Overlay {
    /// `schema` under the table's names.
    pub(super) fn rename(&self, schema: &SchemaDescriptor) -> Result<SchemaDescriptor> {
        let root = schema.root_schema_ptr();
        let Some(names) = &self.names else { return Ok(SchemaDescriptor::new(root)) };
        let fields = root.get_fields().iter().map(|field| renamed(field, names));
        let root =
            Type::group_type_builder(root.name()).with_fields(fields.collect::<Result<_>>()?);
        Ok(SchemaDescriptor::new(Arc::new(root.build()?)))
    }

    pub(super) fn deleted_among(&self, rows: Range<u64>) -> &[u64] {
        let place = |row| self.deleted.partition_point(|deleted| *deleted < row);
        &self.deleted[place(rows.start)..place(rows.end)]
    }

    /// Which of `rows` are left, or `None` if all are.
    pub(super) fn survivors(&self, rows: Range<u64>) -> Option<BooleanArray> {
        let deleted = Some(self.deleted_among(rows.clone())).filter(|some| !some.is_empty())?;
        let length = (rows.end - rows.start) as usize;
        let mut bits = MutableBuffer::collect_bool(length, |_| true);
        deleted.iter().for_each(|row| unset_bit(&mut bits, (row - rows.start) as usize));
        Some(BooleanArray::new_from_packed(bits, 0, length))
    }
}

pub(super) fn is_dropped(leaf: &ColumnDescriptor) -> bool {
    leaf.path().parts().iter().any(|name| name.starts_with(DROPPED))
}

/// The result has no ids, so it equals the schema of a file that was written without.
fn renamed(node: &TypePtr, names: &FieldNames) -> Result<TypePtr> {
    let info = node.get_basic_info();
    let name = match info.has_id().then(|| names.get(&info.id())) {
        Some(None) => format!("{DROPPED}{}", info.id()),
        Some(Some(name)) if !name.is_empty() => name.clone(),
        _ => info.name().to_owned(),
    };
    let renamed = match &**node {
        Type::GroupType { fields, .. } => Type::group_type_builder(&name)
            .with_repetition(info.repetition())
            .with_converted_type(info.converted_type())
            .with_logical_type(info.logical_type_ref().cloned())
            .with_fields(fields.iter().map(|field| renamed(field, names)).collect::<Result<_>>()?)
            .build(),
        Type::PrimitiveType { physical_type, type_length, scale, precision, .. } => {
            Type::primitive_type_builder(&name, *physical_type)
                .with_repetition(info.repetition())
                .with_converted_type(info.converted_type())
                .with_logical_type(info.logical_type_ref().cloned())
                .with_length(*type_length)
                .with_precision(*precision)
                .with_scale(*scale)
                .build()
        }
    };
    renamed.map(Arc::new)
}
