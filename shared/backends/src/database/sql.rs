//! The SQL that both kinds of server share. Names are quoted, and values are never part of the
//! text.

use lakemark_core::{
    Error, Result,
    config::{DatabaseSource, Rows, suggest},
    ports::{RowRange, SortKey, TableName, TableShape},
};

const EVERY_ROW: &str = "1 = 1";

/// Which end of a range a bound is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Edge {
    /// The first key that is in the range.
    From,
    /// The first key that is past it.
    Before,
}

/// How one source is spelt.
pub(super) struct Sql {
    /// What follows `FROM`. It is called `s`.
    pub(super) from: String,
    /// Each as `s."name"`.
    pub(super) columns: Vec<String>,
}

/// `name` between two of `quote`, with each that it contains doubled.
pub(super) fn quoted(name: &str, quote: char) -> String {
    format!("{quote}{}{quote}", name.replace(quote, &String::from_iter([quote, quote])))
}

/// A table's schema, if it is given, and its name.
pub(super) fn table_name(table: &TableName) -> (Option<&str>, &str) {
    (table.schema.as_deref(), &table.name)
}

/// The table or the query, as `FROM` takes it.
pub(super) fn relation(rows: &Rows, quote: char) -> String {
    match rows {
        Rows::Table(table) => match table_name(table) {
            (Some(schema), name) => format!("{}.{}", quoted(schema, quote), quoted(name, quote)),
            (None, name) => quoted(name, quote),
        },
        // The line break ends a comment that the query may end with.
        Rows::Query(query) => format!("({query}\n)"),
    }
}

impl Sql {
    pub(super) fn new(rows: &Rows, shape: &TableShape, quote: char) -> Self {
        Self {
            from: format!("{} s", relation(rows, quote)),
            columns: shape
                .columns
                .iter()
                .map(|column| format!("s.{}", quoted(&column.name, quote)))
                .collect(),
        }
    }

    /// The condition for `range`. `bind` takes a column and a value for it, and returns what stands
    /// for that value.
    pub(super) fn condition(
        &self,
        range: &RowRange,
        now: &str,
        mut bind: impl FnMut(usize, &str) -> String,
    ) -> String {
        let mut terms: Vec<_> = range
            .keys
            .iter()
            .map(|key| format!("{} IS NOT NULL", self.columns[key.column]))
            .collect();
        if let Some(from) = &range.from {
            terms.push(self.within(&range.keys, from, Edge::From, &mut bind));
        }
        if let Some(before) = &range.before {
            terms.push(self.within(&range.keys, before, Edge::Before, &mut bind));
        }
        if range.until_now
            && let Some(key) = range.keys.first()
        {
            terms.push(format!("{} <= {now}", self.columns[key.column]));
        }

        if terms.is_empty() { EVERY_ROW.to_owned() } else { terms.join(" AND ") }
    }

    /// The condition that a key is on the range's side of `bound`. For a compound key, the first
    /// term lets an index be used.
    fn within(
        &self,
        keys: &[SortKey],
        bound: &[String],
        edge: Edge,
        bind: &mut impl FnMut(usize, &str) -> String,
    ) -> String {
        let key = keys[0];
        let column = &self.columns[key.column];
        let sign = match (edge, key.descending) {
            (Edge::From, false) | (Edge::Before, true) => '>',
            (Edge::From, true) | (Edge::Before, false) => '<',
        };
        let value = bind(key.column, &bound[0]);
        if keys.len() == 1 {
            let or_equal = if edge == Edge::From { "=" } else { "" };
            return format!("{column} {sign}{or_equal} {value}");
        }

        // MySQL's placeholders are positional, so a value that appears twice is bound twice.
        let again = bind(key.column, &bound[0]);
        let rest = self.within(&keys[1..], &bound[1..], edge, bind);
        format!("({column} {sign}= {value} AND ({column} {sign} {again} OR {rest}))")
    }

    /// Selects the key at `offset`, with each of its columns as `print` spells it.
    pub(super) fn key_at(
        &self,
        keys: &[SortKey],
        condition: &str,
        offset: u64,
        from_end: bool,
        print: impl Fn(&str) -> String,
    ) -> String {
        let mut printed = Vec::new();
        let mut order = Vec::new();
        for key in keys {
            let column = self.columns[key.column].as_str();
            let direction = if key.descending == from_end { "ASC" } else { "DESC" };
            printed.push(print(column));
            order.push(format!("{column} {direction}"));
        }

        format!(
            "SELECT {} FROM {} WHERE {condition} ORDER BY {} LIMIT 1 OFFSET {offset}",
            printed.join(", "),
            self.from,
            order.join(", ")
        )
    }

    pub(super) fn count_null_keys(&self, keys: &[SortKey]) -> String {
        let terms: Vec<_> =
            keys.iter().map(|key| format!("{} IS NULL", self.columns[key.column])).collect();
        format!("SELECT count(*) FROM {} WHERE {}", self.from, terms.join(" OR "))
    }

    /// One condition for each parallel read. `hash` gives a column's hash as a number that is not
    /// negative.
    pub(super) fn shares(
        &self,
        source: &DatabaseSource,
        shape: &TableShape,
        hash: impl Fn(&str) -> String,
    ) -> Result<Vec<String>> {
        let Some((field, count)) = &source.parallel else { return Ok(vec![EVERY_ROW.to_owned()]) };
        let names = || shape.columns.iter().map(|column| column.name.as_str());
        let index = names().position(|name| name == field).ok_or_else(|| {
            Error::config(format!(
                "`hash_field` names {field:?}, which the source does not have{}",
                suggest(field, names())
            ))
        })?;

        let hash = hash(&self.columns[index]);
        Ok((0..*count).map(|share| format!("coalesce({hash}, 0) % {count} = {share}")).collect())
    }
}
