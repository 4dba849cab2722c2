//! The values whose rows a job has erased, and keeps out. Only keyed hashes of them are known.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use hmac::{Hmac, KeyInit, Mac};
use lakemark_formats::{FieldPath, RESCUED, SURPLUS, Schema, render};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::Sha256;

use crate::{Error, Result, model::Runtime};

/// What takes the place of a text that gave an erased value away.
pub(crate) const REDACTED: &str = "(left out, as it may have named erased data)";
/// What may surround a value in a message, or in a record that could not be parsed.
const DELIMITERS: &str = ",;:|=\"'\\{}[]()<>\t\r\n";

/// The first 128 bits of an HMAC-SHA256.
type Hash = [u64; 2];

/// All of a job's erasures, as its work folder has them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Erasures {
    key: [u64; 4],
    /// By the path of a column or a nested field.
    hashes: BTreeMap<String, BTreeSet<Hash>>,
    /// The primary key of an upsert, and its values in the erased rows. An earlier version of such a
    /// row may lack the erased value, and would come back with its file.
    keys: (Vec<String>, BTreeSet<Hash>),
    /// The ids of the upstream table's erasures that this table has made too.
    pub(crate) followed: BTreeSet<String>,
    /// The id of the last one, and its rows by source file.
    pub(crate) last: (String, BTreeMap<String, u64>),
    /// No earlier version of the table is that of the last one.
    pub(crate) version: u64,
}

/// A value's text, which for a number stays the same under a wider type.
pub(crate) fn erasable_text(values: &ArrayRef, index: usize) -> String {
    let text = render::text(values, index);
    match values.data_type().is_numeric() && text.contains('.') && !text.contains(['e', 'E']) {
        true => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => text,
    }
}

impl Erasures {
    /// None yet, under a new key.
    pub(crate) fn new(runtime: &Runtime) -> Self {
        Self { key: [(); 4].map(|()| runtime.random()), ..Self::default() }
    }

    fn hasher(&self) -> Result<impl Fn(&str) -> Hash + use<>> {
        let key = self.key.map(u64::to_le_bytes).concat();
        let mac = Hmac::<Sha256>::new_from_slice(&key).map_err(Error::bug)?;
        Ok(move |text: &str| {
            let hash = mac.clone().chain_update(text).finalize().into_bytes();
            let words = hash.as_chunks::<8>().0;
            [words[0], words[1]].map(u64::from_le_bytes)
        })
    }

    /// Adds pairs of a path and a value, and returns an id that depends on nothing else.
    pub(crate) fn add(&mut self, values: &BTreeSet<(String, String)>) -> Result<String> {
        let hash = self.hasher()?;
        for (path, value) in values {
            self.hashes.entry(path.clone()).or_default().insert(hash(value));
        }
        Ok(format!("{:016x}", hash(&format!("{values:?}"))[0]))
    }

    /// Keeps the rows with the values of `path` out under the name `alias` too.
    pub(crate) fn add_alias(&mut self, path: &str, alias: &str) {
        if let Some(hashes) = self.hashes.get(path).cloned() {
            self.hashes.entry(alias.to_owned()).or_default().extend(hashes);
        }
    }

    /// With an alias for each name that a column of `schema` has or had.
    pub(crate) fn under_every_name(&self, schema: &Schema) -> Self {
        let mut all = self.clone();
        for path in self.paths() {
            let field = schema.column(path);
            let former =
                field.iter().flat_map(|it| it.former_names.iter().chain([&it.source]).cloned());
            for name in former.chain(schema.find(path).map(|(found, _)| found.to_string())) {
                all.add_alias(path, &name);
            }
        }
        all
    }

    /// Keeps out every later row that has the `primary_key` of one of `rows`.
    pub(crate) fn add_keys(
        &mut self,
        primary_key: &[String],
        rows: &RecordBatch,
        schema: &Schema,
    ) -> Result<()> {
        if self.keys.0 != primary_key {
            self.keys = (primary_key.to_vec(), BTreeSet::new());
        }
        let hashes = self.key_hashes(rows, schema)?;
        self.keys.1.extend(hashes.into_iter().flatten());
        Ok(())
    }

    /// One for each row. `None` if the rows lack a column of the key.
    fn key_hashes(&self, rows: &RecordBatch, schema: &Schema) -> Result<Option<Vec<Hash>>> {
        let column = |name: &String| rows.column_by_name(&schema.column(name)?.name);
        let (columns, hash) =
            (self.keys.0.iter().map(column).collect::<Option<Vec<_>>>(), self.hasher()?);
        let of_row = |columns: &[&ArrayRef], row| {
            let texts = columns.iter().map(|it| it.is_valid(row).then(|| erasable_text(it, row)));
            hash(&Value::from_iter(texts).to_string())
        };
        Ok(columns.map(|columns| (0..rows.num_rows()).map(|row| of_row(&columns, row)).collect()))
    }

    /// Which of `rows`, which are as the table stores them, have the key of an erased row.
    pub(crate) fn find_keys(
        &self,
        rows: &RecordBatch,
        schema: &Schema,
    ) -> Result<Option<BooleanArray>> {
        if self.keys.1.is_empty() {
            return Ok(None);
        }
        let is_erased =
            |hashes: Vec<Hash>| hashes.iter().map(|it| self.keys.1.contains(it)).collect();
        Ok(self.key_hashes(rows, schema)?.map(is_erased))
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &String> {
        self.hashes.keys()
    }

    /// Which of `rows` have an erased value, in its column or in `_rescued`. `None` if none has.
    pub(crate) fn find(&self, rows: &RecordBatch, schema: &Schema) -> Result<Option<BooleanArray>> {
        if self.hashes.is_empty() {
            return Ok(None);
        }
        let hash = self.hasher()?;
        let mut found = vec![false; rows.num_rows()];
        let mut by_path = Vec::new();
        for (written, hashes) in &self.hashes {
            let path = schema.find(written).map(|(path, _)| path);
            let is_erased =
                |values: &ArrayRef, at| hashes.contains(&hash(&erasable_text(values, at)));
            let own = path.iter().flat_map(|path| path.any(rows, &is_erased));
            found.iter_mut().zip(own).for_each(|(found, own)| *found |= own);
            by_path.push((path.as_ref().map_or(written.clone(), FieldPath::to_string), hashes));
        }

        let rescued = rows.column_by_name(RESCUED).and_then(|it| it.as_string_opt::<i32>());
        for (found, text) in found.iter_mut().zip(rescued.into_iter().flatten()) {
            let Some(text) = text else { continue };
            let values: BTreeMap<String, String> = serde_json::from_str(text).unwrap_or_default();
            for (key, value) in values {
                let key = without_positions(&key);
                for (path, hashes) in &by_path {
                    // A parent that did not fit is there as text, and so are cells that have shifted.
                    let is_within = key == SURPLUS || is_below(path, &key);
                    *found |= (*path == key && hashes.contains(&hash(value.trim())))
                        || (is_within && pieces(&value).any(|piece| hashes.contains(&hash(piece))));
                }
            }
        }
        Ok(found.contains(&true).then(|| found.into()))
    }

    /// Fails if a query's `result` lacks a column of `table` by which rows are erased, and its
    /// `source` has none to tell them by.
    pub(crate) fn check_result(
        &self,
        result: &RecordBatch,
        table: &Schema,
        source: &Schema,
    ) -> Result<()> {
        let only_made = self.paths().filter(|path| source.find(path).is_none());
        let mut columns = only_made.filter_map(|path| Some(table.find(path)?.0.column));
        match columns.find(|column| result.column_by_name(column).is_none()) {
            Some(column) => Err(Error::config(format!(
                "rows are erased by {column:?}, and would be loaded again without it. Select it \
                 in `sql`, or give it its new name with `lakemark schema --rename`"
            ))),
            None => Ok(()),
        }
    }

    /// Whether `text` has an erased value between delimiters, or as a word.
    pub(crate) fn is_named_in(&self, text: &str) -> Result<bool> {
        if self.hashes.is_empty() {
            return Ok(false);
        }
        // JSON may spell any character as an escape.
        let escaped = text.split('"').filter(|it| it.contains('\\'));
        let unescaped: Vec<String> =
            escaped.filter_map(|it| serde_json::from_str(&format!("\"{it}\"")).ok()).collect();
        let mut hashes =
            pieces(text).chain(unescaped.iter().map(String::as_str)).map(self.hasher()?);
        Ok(hashes.any(|hash| self.hashes.values().any(|erased| erased.contains(&hash))))
    }

    pub(crate) fn redact(&self, text: &mut String) -> Result<()> {
        if self.is_named_in(text)? {
            REDACTED.clone_into(text);
        }
        Ok(())
    }
}

/// `items[2].price` as `items[].price`.
fn without_positions(key: &str) -> String {
    key.split('[')
        .enumerate()
        .map(|(index, part)| match index {
            0 => part,
            _ => part.trim_start_matches(|c: char| c.is_ascii_digit()),
        })
        .collect::<Vec<_>>()
        .join("[")
}

fn is_below(path: &str, parent: &str) -> bool {
    path.strip_prefix(parent).is_some_and(|rest| rest.starts_with(['.', '[']))
}

/// The parts of `text` that may be values. A number among words is rather a count or a line's.
fn pieces(text: &str) -> impl Iterator<Item = &str> {
    let delimited = text.split(|c| DELIMITERS.contains(c)).map(str::trim);
    let words =
        delimited.clone().flat_map(str::split_whitespace).map(|it| it.trim_end_matches('.'));
    let words = words.filter(|word| word.parse::<f64>().is_err());
    text.split('"')
        .chain(text.split([',', ';', '\t', '|']).map(str::trim))
        .chain(delimited)
        .chain(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_found_where_text_sets_it_apart() {
        let mut erasures = Erasures::default();
        let values =
            ["7", "a@example.com", "Smith, Jo"].map(|it| ("who".to_owned(), it.to_owned()));
        erasures.add(&values.into()).unwrap();

        let named = ["1,7,x", "where id = 7, n = 1", "for a@example.com.", r#"{"who":"Smith, Jo"#];
        for text in named {
            assert!(erasures.is_named_in(text).unwrap(), "{text}");
        }
        for text in ["line 7 is cut short", "1,77", "ba@example.com", "Smith"] {
            assert!(!erasures.is_named_in(text).unwrap(), "{text}");
        }
    }
}
