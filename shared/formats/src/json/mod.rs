//! JSON records: as lines, back to back, in an array, or under a path.

mod column;
mod reshape;
mod split;
mod tape;

use std::borrow::Cow;

use column::{Column, Cursor};
pub(crate) use split::{JsonReader, Place, RECORD_SEPARATOR};
use tape::{Kind, Tape, Value};

use crate::{
    BadContent, ReadOptions, Shape,
    decode::{Binding, Rows, Unparsable, findings::Reason},
    limits,
    schema::names::{unqualified, unqualified_keys},
    text::Piece,
    value::{Evidence, Origin},
};

/// The format that a chunk's JSON text stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flavor {
    Json,
    /// Every value is a string that may be anything, and a list of one is not marked as a list.
    Xml,
    /// Values that had types, which JSON's strings stand in for.
    Typed,
    /// The same, where every number with a fraction was a double.
    Doubles,
}

impl Flavor {
    #[inline]
    fn origin(self, kind: Kind) -> Origin {
        match self {
            Self::Doubles if kind == Kind::Literal => Origin::Double,
            _ if kind == Kind::Literal => Origin::Literal,
            Self::Json => Origin::Quoted,
            Self::Xml => Origin::Cell,
            Self::Typed | Self::Doubles => Origin::Exact,
        }
    }

    /// The `text` of a value as it is stored, if it has to be stored as text.
    #[inline]
    fn stored(self, text: &str) -> Cow<'_, str> {
        if self == Self::Xml && text.starts_with(['{', '[']) {
            unqualified_keys(text)
        } else {
            text.into()
        }
    }

    #[inline(always)]
    fn is_null(self, value: Value, options: &ReadOptions) -> bool {
        value.kind() == Kind::Null || (self == Self::Xml && options.is_null_marker(value.text()))
    }
}

/// Builds the column at `index` from the JSON of each row's value.
pub(crate) fn fill_column<'t>(
    rows: &mut Rows,
    index: usize,
    flavor: Flavor,
    declared: bool,
    values: impl ExactSizeIterator<Item = Option<&'t str>> + Clone,
) -> Result<(), BadContent> {
    let field = &rows.schema.columns[index];
    let count = values.len();
    let mut column = Column::of(field, declared, rows.options);
    let text_bytes = values.clone().flatten().map(str::len).sum();
    let mut cursor = Cursor::new(rows, flavor, text_bytes);
    for (row, text) in values.enumerate().filter_map(|(row, text)| Some((row, text?))) {
        let mut tape = Tape::new(text);
        cursor.row = row;
        match tape.parse(0) {
            Ok(_) => column.put(row, tape.root(), &mut cursor),
            Err(_) => cursor.rescue(&field.name, text, Reason::Misfit(field.ty.to_string())),
        }
    }
    cursor.check()?;
    if let Some(array) = column.finish(count, rows)? {
        rows.set_column(index, array);
    }
    Ok(())
}

/// Whole records as JSON text.
pub(crate) struct DocumentChunk {
    pub(crate) piece: Piece,
    pub(crate) flavor: Flavor,
    /// Its rows were chosen by a guess, which is refuted if they have none of the table's columns.
    pub(crate) must_share_column: bool,
}

impl DocumentChunk {
    pub(crate) fn observe(
        &self,
        shape: &mut Shape,
        options: &ReadOptions,
    ) -> Result<(), BadContent> {
        self.each_record(|record| {
            if let Ok((_, record)) = record {
                self.see(shape, record, options);
            }
            Ok(())
        })
    }

    fn see(&self, shape: &mut Shape, value: Value, options: &ReadOptions) {
        match value.kind() {
            _ if self.flavor.is_null(value, options) => {}
            Kind::Array if self.flavor == Flavor::Xml => {
                for element in value.elements() {
                    self.see(shape.repeated(), element, options);
                }
            }
            _ if matches!(shape, Shape::Repeated(_)) => self.see(shape.repeated(), value, options),
            Kind::Array => shape.see_list(|elements| {
                for element in value.elements() {
                    self.see(elements, element, options);
                }
            }),
            Kind::Object => self.see_object(shape, value, options),
            _ if shape.is_text() => {}
            kind => shape.see_scalar(Evidence::of(value.text(), self.flavor.origin(kind), options)),
        }
    }

    fn see_object(&self, shape: &mut Shape, object: Value, options: &ReadOptions) {
        if self.flavor == Flavor::Xml {
            shape.see_element();
        }
        let mut members = object.members();
        shape.see_struct(object.keys(), |_, shape| {
            if let Some((_, member)) = members.next() {
                self.see(shape, member, options);
            }
        });
    }

    /// Returns the number of rows.
    pub(crate) fn decode(&self, rows: &mut Rows) -> Result<usize, BadContent> {
        let schema = rows.schema;
        let options = rows.options;
        let mut columns: Vec<Option<Column>> = schema.columns.iter().map(|_| None).collect();
        let mut cursor = Cursor::new(rows, self.flavor, self.piece.bytes.len());
        let mut layouts = Layouts::default();

        self.each_record(|record| {
            let (start, record) = match record {
                Ok(parsed) => parsed,
                Err(fault) => return cursor.rows.reject(fault),
            };
            cursor.rows.starts.push(start);
            let layout = layouts.of(record, cursor.rows);
            for ((value, binding), key) in
                record.member_values().zip(&layout.bindings).zip(&layout.keys)
            {
                match *binding {
                    Binding::Column(index) => {
                        let field = &schema.columns[index];
                        let new = || {
                            let declared = options.declares_type(&field.source);
                            Column::of(field, declared, options)
                        };
                        columns[index].get_or_insert_with(new).put(cursor.row, value, &mut cursor);
                    }
                    Binding::NoColumn if !self.flavor.is_null(value, options) => {
                        cursor.rescue(unqualified(key), value.text(), Reason::NoColumn)
                    }
                    Binding::NoColumn | Binding::Dropped => {}
                }
            }
            cursor.row += 1;
            cursor.check()
        })?;

        let count = cursor.row;
        if self.must_share_column {
            rows.check_kinship(&layouts.all_bindings())?;
        }
        for (index, column) in columns.into_iter().enumerate() {
            if let Some(column) = column
                && let Some(array) = column.finish(count, rows)?
            {
                rows.set_column(index, array);
            }
        }
        Ok(count)
    }

    /// Visits each record with its offset, or what is wrong with it.
    fn each_record(
        &self,
        mut visit: impl FnMut(Result<(usize, Value), Unparsable>) -> Result<(), BadContent>,
    ) -> Result<(), BadContent> {
        let text = self.piece.text()?;
        let mut tape = Tape::new(text);
        let mut end = 0;
        loop {
            let start = split::skip_separators(text.as_bytes(), end);
            if start == text.len() {
                return Ok(());
            }
            let (at, cause) = match tape.parse(start) {
                Ok(after) if tape.root().kind() == Kind::Object => {
                    end = after;
                    visit(Ok((start, tape.root())))?;
                    continue;
                }
                Ok(_) => (start, "a record is not a JSON object"),
                Err((at, tape::TOO_DEEP)) => {
                    return Err(limits::too_deep().at_line(self.piece.lines().at(at)));
                }
                Err(fault) => fault,
            };

            end = broken_record_end(text, start);
            visit(Err(Unparsable {
                start,
                at: at.min(end),
                text: text[start..end].trim_end(),
                cause,
                remedy: "Correct the JSON",
            }))?;
        }
    }
}

/// A broken record ends where its brackets balance, or before the next line that starts a record,
/// whichever is first.
fn broken_record_end(text: &str, start: usize) -> usize {
    let next_record = text[start..].find("\n{").map_or(text.len(), |offset| start + offset);
    if !text[start..].starts_with(['{', '[']) {
        return next_record;
    }
    split::value_end(&text.as_bytes()[..next_record], start).unwrap_or(next_record)
}

/// A sequence of keys, and where the value of each goes.
struct Layout {
    keys: Vec<String>,
    bindings: Vec<Binding>,
}

impl Layout {
    #[inline]
    fn describes(&self, record: Value) -> bool {
        // Keys with escapes, as Python writes all that are not ASCII, take the second way.
        record.has_keys(&self.keys) || record.keys().eq(&self.keys)
    }
}

/// The bindings of the key sequences met last. Records repeat a few of them, and binding anew is
/// slow.
#[derive(Default)]
struct Layouts(Vec<Layout>);

impl Layouts {
    const KEPT: usize = 16;

    fn of(&mut self, record: Value, rows: &mut Rows) -> &Layout {
        if let Some(index) = self.0.iter().rposition(|layout| layout.describes(record)) {
            return &self.0[index];
        }
        if self.0.len() == Self::KEPT {
            self.0.remove(0);
        }
        let keys = record.keys().map(str::to_owned).collect();
        self.0.push_mut(Layout { keys, bindings: rows.bind(record.keys()) })
    }

    fn all_bindings(&self) -> Vec<Binding> {
        self.0.iter().flat_map(|layout| &layout.bindings).copied().collect()
    }
}
