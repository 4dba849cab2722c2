//! Keyed hashes: of columns that are stored in place of their values, and of messages.

use std::{collections::BTreeMap, sync::Arc};

use arrow::array::{AsArray, RecordBatch, StringArray};
use hmac::{Hmac, KeyInit, Mac};
use lakemark_formats::{Field, Schema, Type, is_at_or_below, map_leaves, same_name};
use sha2::Sha256;

use crate::{Error, Result, model::rows::with_columns};

/// The lower-case hexadecimal HMAC-SHA256 of `message`.
pub fn sign(key: &str, message: &[u8]) -> Result<String> {
    let mac = Hmac::<Sha256>::new_from_slice(key.as_bytes()).map_err(Error::bug)?;
    Ok(hex(mac.chain_update(message)))
}

fn hex(mac: Hmac<Sha256>) -> String {
    let digits = mac.finalize().into_bytes().into_iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

/// Text that has to do with a secret.
enum Leaf {
    Secret,
    /// A secret's path leads into it.
    Above,
}

/// The columns and nested fields that `hash` names, and its key.
pub(super) struct Hasher {
    secret: Vec<String>,
    mac: Hmac<Sha256>,
}

impl Hasher {
    pub(super) fn new(secret: Vec<String>, key: &str) -> Result<Self> {
        Ok(Self { secret, mac: Hmac::new_from_slice(key.as_bytes()).map_err(Error::bug)? })
    }

    /// A header may have the name twice, and both are secret.
    fn hides(&self, column: &Field) -> bool {
        self.secret.iter().any(|secret| same_name(secret, &column.source) || *secret == column.name)
    }

    /// Whether the column is secret, or may have a field that is.
    pub(super) fn touches(&self, column: &Field) -> bool {
        self.hides(column) || self.reaches(&column.source)
    }

    fn reaches(&self, source: &str) -> bool {
        self.secret.iter().any(|secret| is_at_or_below(secret, source))
    }

    pub(super) fn apply(&self, mut rows: RecordBatch, schema: &Schema) -> Result<RecordBatch> {
        for column in schema.columns.iter().filter(|column| self.touches(column)) {
            let Some(values) = rows.column_by_name(&column.name) else { continue };
            let mut leaves = BTreeMap::new();
            self.find_leaves(
                &column.ty,
                column.name.clone(),
                &column.source,
                self.hides(column),
                &mut leaves,
            )?;

            let mut has_text_record = None;
            let hashed = map_leaves(&column.name, values, &mut |path, values| {
                let texts = values.as_string_opt::<i32>().into_iter().flatten();
                let hash = |text: Option<&str>| Some(hex(self.mac.clone().chain_update(text?)));
                match leaves.get(path) {
                    Some(Leaf::Secret) => {
                        return Ok(Arc::new(texts.map(hash).collect::<StringArray>()));
                    }
                    Some(Leaf::Above)
                        if texts.flatten().any(|text| text.starts_with(['{', '['])) =>
                    {
                        has_text_record = Some(path.to_owned())
                    }
                    _ => {}
                }
                Ok(values.clone())
            })?;
            if let Some(path) = has_text_record {
                return Err(Error::content(format!(
                    "`hash` names a field within {path:?}, which is stored as text, so the field \
                     would stay in the clear. Hash or drop all of {path:?}"
                )));
            }
            rows = with_columns(&rows, [(column.name.as_str(), hashed)])?;
        }
        Ok(rows)
    }

    /// Adds what concerns secrets in a value of type `ty`, which the table has at `path` and the
    /// files at `source`.
    fn find_leaves(
        &self,
        ty: &Type,
        path: String,
        source: &str,
        is_secret: bool,
        found: &mut BTreeMap<String, Leaf>,
    ) -> Result<()> {
        match ty {
            Type::String => {
                found.insert(path, if is_secret { Leaf::Secret } else { Leaf::Above });
            }
            Type::Unknown | Type::Dropped => {}
            _ if is_secret || matches!(ty, Type::Map(..)) => {
                return Err(Error::config(format!(
                    "`hash` names {path:?}, which the table holds as another type than string. \
                     Retype it first"
                )));
            }
            Type::List(element) => self.find_leaves(element, path + "[]", source, false, found)?,
            Type::Struct(fields) => {
                for field in fields {
                    let (path, source) =
                        (format!("{path}.{}", field.name), format!("{source}.{}", field.source));
                    if self.reaches(&source) {
                        let is_secret = self.secret.iter().any(|secret| same_name(secret, &source));
                        self.find_leaves(&field.ty, path, &source, is_secret, found)?;
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }
}
