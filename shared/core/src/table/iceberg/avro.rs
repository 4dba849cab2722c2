//! The Avro of manifests. It is written here since `arrow-avro` cannot put Iceberg's keys in a
//! file's header, and draws a random marker that a seeded simulation could not repeat.

use arrow::{
    array::{Array, ArrayRef, AsArray, StructArray},
    datatypes::{Int32Type, Int64Type},
};
use bytes::Bytes;
use lakemark_formats::read_avro;
use serde_json::{Value, json};

/// Ends the header and each block. Only a reader that starts in the middle of a file searches for it.
const MARKER: &[u8; 16] = b"\x8flakemark\xa1marker";

/// Values in Avro's binary encoding.
#[derive(Default)]
pub(super) struct Encoder(pub(super) Vec<u8>);

impl Encoder {
    /// For an `int` too.
    pub(super) fn long(&mut self, value: impl Into<i64>) -> &mut Self {
        let value: i64 = value.into();
        let mut zigzag = (value << 1 ^ value >> 63).cast_unsigned();
        while zigzag >= 0x80 {
            self.0.push(zigzag as u8 | 0x80);
            zigzag >>= 7;
        }
        self.fixed(&[zigzag as u8])
    }

    pub(super) fn count(&mut self, value: u64) -> &mut Self {
        self.long(value.cast_signed())
    }

    pub(super) fn fixed(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// For a `string` too.
    pub(super) fn bytes(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.count(bytes.as_ref().len() as u64).fixed(bytes.as_ref())
    }

    /// A union of null and what `write` writes.
    pub(super) fn optional<T>(
        &mut self,
        value: Option<T>,
        write: impl FnOnce(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        match value {
            Some(value) => write(self.long(1), value),
            None => self.long(0),
        }
    }

    /// For a `map` too.
    pub(super) fn array<T>(
        &mut self,
        items: Vec<T>,
        write: impl Fn(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        if !items.is_empty() {
            self.count(items.len() as u64);
        }
        items.into_iter().fold(self, write).long(0)
    }
}

/// A file of `count` records, which are encoded in `body`.
pub(super) fn file(
    schema: &Value,
    mut header: Vec<(&str, String)>,
    count: usize,
    body: &[u8],
) -> Bytes {
    header.extend([("avro.schema", schema.to_string()), ("avro.codec", "null".to_owned())]);
    let mut file = Encoder::default();
    file.fixed(b"Obj\x01").array(header, |file, (key, value)| file.bytes(key).bytes(value));
    file.fixed(MARKER);
    if count > 0 {
        file.count(count as u64).bytes(body).fixed(MARKER);
    }
    file.0.into()
}

pub(super) fn required(id: i32, name: &str, ty: impl Into<Value>) -> Value {
    json!({"name": name, "type": ty.into(), "field-id": id})
}

pub(super) fn optional(id: i32, name: &str, ty: impl Into<Value>) -> Value {
    json!({"name": name, "type": ["null", ty.into()], "default": null, "field-id": id})
}

pub(super) fn record(name: &str, fields: impl IntoIterator<Item = Value>) -> Value {
    json!({"type": "record", "name": name, "fields": Vec::from_iter(fields)})
}

/// One record of a file that has been read.
#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    all: &'a StructArray,
    pub(super) row: usize,
}

/// Each record of the file as `parse` gives it. Fails with the sign of damage.
pub(super) fn read<T>(bytes: Bytes, parse: impl Fn(Record) -> Option<T>) -> Result<Vec<T>, String> {
    let mut parsed = Vec::new();
    for batch in read_avro(bytes).map_err(|bad| bad.cause().to_owned())? {
        let all = &StructArray::from(batch);
        for row in 0..all.len() {
            parsed.push(parse(Record { all, row }).ok_or("a record lacks a field")?);
        }
    }
    Ok(parsed)
}

impl<'a> Record<'a> {
    /// The column of the field, unless this record has null in it.
    fn field(self, name: &str) -> Option<&'a ArrayRef> {
        self.all.column_by_name(name).filter(|column| column.is_valid(self.row))
    }

    pub(super) fn columns(self) -> &'a [ArrayRef] {
        self.all.columns()
    }

    pub(super) fn long(self, name: &str) -> Option<i64> {
        let column = self.field(name)?;
        match column.as_primitive_opt::<Int32Type>() {
            Some(ints) => Some(ints.value(self.row).into()),
            None => Some(column.as_primitive_opt::<Int64Type>()?.value(self.row)),
        }
    }

    pub(super) fn count(self, name: &str) -> Option<u64> {
        self.long(name)?.try_into().ok()
    }

    pub(super) fn text(self, name: &str) -> Option<&'a str> {
        Some(self.field(name)?.as_string_opt::<i32>()?.value(self.row))
    }

    pub(super) fn bytes(self, name: &str) -> Option<&'a [u8]> {
        Some(self.field(name)?.as_binary_opt::<i32>()?.value(self.row))
    }

    pub(super) fn record(self, name: &str) -> Option<Self> {
        Some(Self { all: self.field(name)?.as_struct_opt()?, row: self.row })
    }

    /// The records of an array. There are none if it is null.
    pub(super) fn records(self, name: &str) -> impl Iterator<Item = Self> + use<'a> {
        let records = self.field(name).and_then(|column| {
            let list = column.as_list_opt::<i32>()?;
            let (all, ends) = (list.values().as_struct_opt()?, list.value_offsets());
            Some(
                (ends[self.row]..ends[self.row + 1])
                    .map(move |row| Self { all, row: row as usize }),
            )
        });
        records.into_iter().flatten()
    }
}
