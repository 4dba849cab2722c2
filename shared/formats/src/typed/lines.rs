//! Database rows as text: tabs between values, `\N` for null, and backslash escapes.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;

use crate::{
    BadContent, Field, Shape, Type,
    decode::{Binding, Rows},
    json::{self, Flavor},
    value::Origin,
};

/// Whole rows of a database, one to a line.
pub(crate) struct LineChunk {
    pub(crate) columns: Arc<[(String, Type)]>,
    pub(crate) lines: Bytes,
}

impl LineChunk {
    pub(crate) fn observe(&self, shape: &mut Shape) {
        shape.see_struct(self.columns.iter().map(|(name, _)| name.as_str()), |index, shape| {
            shape.see_type(&self.columns[index].1)
        });
    }

    /// Returns the number of rows.
    pub(crate) fn decode(&self, rows: &mut Rows) -> Result<usize, BadContent> {
        let unsound = |cause: &str| {
            BadContent::new(format!("the database sent {cause}"), "Cast the column in a `query`")
        };
        let text = simdutf8::basic::from_utf8(&self.lines)
            .map_err(|_| unsound("text that is not UTF-8"))?;

        // Where each cell starts, row by row, and where one more would.
        let mut starts = vec![0];
        starts.extend(memchr::memchr2_iter(b'\t', b'\n', &self.lines).map(|at| at as u32 + 1));
        let width = self.columns.len();
        let count = memchr::memchr_iter(b'\n', &self.lines).count();
        if starts.len() - 1 != width * count {
            return Err(unsound("rows of uneven length"));
        }

        let bindings = rows.bind(self.columns.iter().map(|(name, _)| name.as_str()));
        for (index, ((name, ty), binding)) in self.columns.iter().zip(bindings).enumerate() {
            let cell = |row: usize| {
                let at = row * width + index;
                unescape(&text[starts[at] as usize..starts[at + 1] as usize - 1])
            };
            let cells: Vec<_> = (0..count).map(cell).collect();
            let cells = cells.iter().map(Option::as_deref);
            let is_inferred_float = |column: &Field| {
                column.ty == Type::Float && !rows.options.declares_type(&column.source)
            };
            let origin = match (ty, binding) {
                (Type::String, _) => Origin::Quoted,
                (Type::Double, Binding::Column(column))
                    if is_inferred_float(&rows.schema.columns[column]) =>
                {
                    Origin::Double
                }
                _ => Origin::Exact,
            };
            match binding {
                Binding::Column(column) if ty.is_nested() => {
                    json::fill_column(rows, column, Flavor::Typed, true, cells)?
                }
                _ => rows.fill(name, binding, origin, cells),
            }
            if let Binding::Column(column) = binding {
                rows.note_source_type(column, ty);
            }
        }
        Ok(count)
    }
}

/// `None` for null.
fn unescape(cell: &str) -> Option<Cow<'_, str>> {
    if !cell.as_bytes().contains(&b'\\') {
        return Some(cell.into());
    }
    let mut text = String::with_capacity(cell.len());
    let mut chars = cell.chars();
    while let Some(c) = chars.next() {
        let escaped = if c == '\\' { chars.next() } else { None };
        text.push(match escaped {
            None => c,
            Some('N') => return None,
            Some('b') => '\x08',
            Some('f') => '\x0c',
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('v') => '\x0b',
            Some(other) => other,
        });
    }
    Some(text.into())
}
