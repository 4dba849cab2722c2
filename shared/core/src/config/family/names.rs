//! Names from folders and catalogs as parts of paths and of other names. They may hold any text.

use std::str::FromStr;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{config::Glob, model::TableName};

pub(crate) const TABLE: &str = "{table}";
pub(super) const SCHEMA: &str = "{schema}";

/// A glob for tables: `table`, or `schema.table`.
#[derive(Clone, Debug)]
pub(crate) struct TablePattern(Glob);

impl FromStr for TablePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self)
    }
}

impl TablePattern {
    pub(crate) fn as_str(&self) -> &str {
        self.0.as_str()
    }

    /// Whether it matches the table's name together with its schema's.
    pub(super) fn matches_in_full(&self, table: &TableName) -> bool {
        self.as_str().contains('.') && self.matches_text(&table.to_string())
    }

    pub(super) fn matches_text(&self, text: &str) -> bool {
        // To a glob, a slash would divide folders.
        self.as_str() == text || self.0.matches(&text.replace('/', "_"))
    }
}

/// `template` with a table's names for its placeholders, each as `spell` has it.
pub(super) fn filled(template: &str, table: &TableName, spell: fn(&str) -> String) -> String {
    let schema = spell(table.schema.as_deref().unwrap_or_default());
    let around: Vec<_> = template.split(TABLE).map(|text| text.replace(SCHEMA, &schema)).collect();
    around.join(&spell(&table.name))
}

fn escaped(name: &str, is_escaped: impl Fn(usize, char) -> bool) -> String {
    let spell = |(at, c): (usize, char)| match is_escaped(at, c) || c.is_control() {
        true => utf8_percent_encode(&c.to_string(), NON_ALPHANUMERIC).to_string(),
        false => c.to_string(),
    };
    name.char_indices().map(spell).collect()
}

/// One folder's name, which leads nowhere else and is no table's work folder.
pub(super) fn in_path(name: &str) -> String {
    escaped(name, |at, c| {
        matches!(c, '/' | '\\') || (c == '.' && (at == 0 || name[at..] == *".lakemark"))
    })
}

/// `#` and `@` divide the ledger's keys, `/` marks a location, and `"` would end a name in SQL.
pub(super) fn in_job_name(name: &str) -> String {
    escaped(name, |_, c| matches!(c, '#' | '@' | '/' | '"'))
}

/// Athena reads only lower-case ASCII letters, digits and `_`.
pub(super) fn in_glue(name: &str) -> String {
    let spell = |c: char| match c {
        c if c.is_ascii_alphanumeric() => c.to_ascii_lowercase().to_string(),
        c if c.is_ascii() => "_".to_owned(),
        c => format!("_{:x}", u32::from(c)),
    };
    name.chars().map(spell).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_folder_and_is_not_filled_again() {
        for (name, folder) in [
            ("my table", "my table"),
            ("../up", "%2E.%2Fup"),
            ("a.lakemark", "a%2Elakemark"),
            ("{schema}", "{schema}"),
            ("注文\n", "注文%0A"),
        ] {
            let table = TableName { schema: Some("{table}".into()), name: name.into() };
            assert_eq!(filled("{schema}/{table}", &table, in_path), format!("{{table}}/{folder}"));
        }
    }
}
