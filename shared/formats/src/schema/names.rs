//! How the names in a file find their columns, and what new columns are called.

use std::{borrow::Cow, collections::HashMap, iter};

use serde::{Deserialize, Serialize};

use super::Field;

/// Parts a name in a file from a qualifier, which tells it from its namesakes: an XML attribute
/// from an element, and one namespace from another. Namesakes pair by their qualifiers, and a name
/// that has no namesake finds its column without. No text has this character, which Unicode keeps
/// for such uses.
pub(crate) const QUALIFIER: char = '\u{ffff}';

/// `name` without its qualifier.
pub(crate) fn unqualified(name: &str) -> &str {
    if name.is_ascii() { name } else { name.split(QUALIFIER).next().unwrap_or(name) }
}

/// `name`, which the config gives to `source`, with the qualifier that `source` has.
pub(crate) fn qualified_like<'a>(name: &'a str, source: &str) -> Cow<'a, str> {
    match &source[unqualified(source).len()..] {
        qualifier if name.ends_with(qualifier) => name.into(),
        qualifier => format!("{name}{qualifier}").into(),
    }
}

/// `json` without the qualifiers of its keys.
pub(crate) fn unqualified_keys(json: &str) -> Cow<'_, str> {
    let Some((first, rest)) = json.split_once(QUALIFIER) else { return json.into() };
    let rests = rest.split(QUALIFIER).map(|part| part.trim_start_matches(|c| c != '"'));
    iter::once(first).chain(rests).collect()
}

/// The form in which two spellings of one name are equal.
pub fn folded(name: &str) -> String {
    legal_name(name).to_lowercase()
}

/// Whether two spellings name the same column: case, padding and forbidden characters do not count.
pub fn same_name(a: &str, b: &str) -> bool {
    // Options are looked up for every key of a record, so the usual names are not copied.
    let is_plain = |name: &str| {
        !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./".contains(&byte))
    };
    if is_plain(a) && is_plain(b) { a.eq_ignore_ascii_case(b) } else { folded(a) == folded(b) }
}

/// `a == b`, without the call that costs more than a short key does.
#[inline(always)]
pub(crate) fn is_same_bytes(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len()
        && match a.len() {
            0 => true,
            1..4 => a[0] == b[0] && a[a.len() / 2] == b[a.len() / 2] && a.last() == b.last(),
            4..=8 => {
                a.first_chunk::<4>() == b.first_chunk() && a.last_chunk::<4>() == b.last_chunk()
            }
            9..=16 => {
                a.first_chunk::<8>() == b.first_chunk() && a.last_chunk::<8>() == b.last_chunk()
            }
            _ => a == b,
        }
}

/// Replaces the characters that Delta forbids in a name.
pub(crate) fn legal_name(source: &str) -> String {
    let forbidden = |c: char| c.is_whitespace() || c.is_control() || ",;{}()=".contains(c);
    match unqualified(source).trim() {
        "" => "column".to_owned(),
        name => name.replace(forbidden, "_"),
    }
}

/// The second column to want a name gets `name_2`.
const FIRST_SUFFIX: usize = 2;

/// Hands out legal names that collide with none before them.
pub(crate) struct Namer {
    /// Each name taken, with the next suffix to try for it.
    taken: HashMap<String, usize>,
}

impl Namer {
    pub(crate) fn new<'a>(taken: impl Iterator<Item = &'a str>) -> Self {
        Self { taken: taken.map(|name| (folded(name), FIRST_SUFFIX)).collect() }
    }

    pub(crate) fn name(&mut self, source: &str) -> String {
        let base = legal_name(source);
        let mut name = base.clone();
        while self.taken.contains_key(&folded(&name)) {
            let suffix = self.taken.entry(folded(&base)).or_insert(FIRST_SUFFIX);
            name = format!("{base}_{suffix}");
            *suffix += 1;
        }
        self.taken.insert(folded(&name), FIRST_SUFFIX);
        name
    }
}

/// Pairs the names of one header or object with known names, one to one.
///
/// Exact spellings pair first, so `ID` and `id` stay apart when a file has both, in either
/// order, and fall together when it has only one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<String>", into = "Vec<String>")]
pub(crate) struct Matcher {
    known: Vec<String>,
    /// The indices in `known` of each spelling.
    exact: HashMap<String, Vec<usize>>,
    /// The same, by [`folded`] name.
    loose: HashMap<String, Vec<usize>>,
    /// The round in which each known name was last paired; cheaper than clearing flags per record.
    paired_in: Vec<u64>,
    round: u64,
}

impl Matcher {
    /// Knows `fields` by their names in the files.
    pub(crate) fn of(fields: &[Field]) -> Self {
        let mut matcher = Self::named(fields.iter().map(|field| field.source.as_str()));
        for (index, field) in fields.iter().enumerate() {
            for alias in field.aliases() {
                matcher.loose.entry(folded(alias)).or_default().push(index);
            }
        }
        matcher
    }

    pub(crate) fn named<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut matcher = Self::default();
        for name in names {
            matcher.learn(name);
        }
        matcher
    }

    pub(crate) fn known(&self) -> &[String] {
        &self.known
    }

    /// Adds a known name, and returns its index.
    pub(crate) fn learn(&mut self, name: &str) -> usize {
        let index = self.known.len();
        self.known.push(name.to_owned());
        self.exact.entry(name.to_owned()).or_default().push(index);
        self.loose.entry(folded(name)).or_default().push(index);
        self.paired_in.push(0);
        index
    }

    /// Fills `pairs` with, for each name, the index of the known name that it pairs with.
    pub(crate) fn pair<'a>(
        &mut self,
        names: impl Iterator<Item = &'a str> + Clone,
        pairs: &mut Vec<Option<usize>>,
    ) {
        pairs.clear();
        // Most records repeat the known order, which needs no hashing.
        for (position, name) in names.clone().enumerate() {
            if !self
                .known
                .get(position)
                .is_some_and(|known| is_same_bytes(known.as_bytes(), name.as_bytes()))
            {
                return self.pair_in_any_order(names, pairs);
            }
            pairs.push(Some(position));
        }
    }

    fn pair_in_any_order<'a>(
        &mut self,
        names: impl Iterator<Item = &'a str> + Clone,
        pairs: &mut Vec<Option<usize>>,
    ) {
        self.round += 1;
        let round = self.round;
        let paired_in = &mut self.paired_in;
        let mut take = |candidates: &[usize]| {
            let index = *candidates.iter().find(|&&index| paired_in[index] != round)?;
            paired_in[index] = round;
            Some(index)
        };

        pairs.clear();
        let mut in_order = true;
        for (position, name) in names.clone().enumerate() {
            in_order &= self.known.get(position).is_some_and(|known| known == name);
            pairs.push(if in_order {
                take(&[position])
            } else {
                self.exact.get(name).and_then(|found| take(found))
            });
        }

        if pairs.contains(&None) {
            for (pair, name) in pairs.iter_mut().zip(names).filter(|(pair, _)| pair.is_none()) {
                *pair = self.loose.get(&folded(name)).and_then(|found| take(found));
            }
        }
    }

    /// As [`Self::pair`], into a new vector.
    pub(crate) fn pairs<'a>(
        &mut self,
        names: impl Iterator<Item = &'a str> + Clone,
    ) -> Vec<Option<usize>> {
        let mut pairs = Vec::new();
        self.pair(names, &mut pairs);
        pairs
    }
}

impl From<Vec<String>> for Matcher {
    fn from(names: Vec<String>) -> Self {
        Self::named(names.iter().map(String::as_str))
    }
}

impl From<Matcher> for Vec<String> {
    fn from(matcher: Matcher) -> Self {
        matcher.known
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(known: &[&str], names: &[&str]) -> Vec<Option<usize>> {
        let mut matcher = Matcher::default();
        for name in known {
            matcher.learn(name);
        }
        matcher.pairs(names.iter().copied())
    }

    #[test]
    fn exact_spellings_pair_before_loose_ones() {
        assert_eq!(pairs(&["ID", "id"], &["id", "ID"]), [Some(1), Some(0)]);
        assert_eq!(pairs(&["id"], &["ID", "id"]), [None, Some(0)]);
        assert_eq!(pairs(&["sku", "qty"], &["QTY", " sku "]), [Some(1), Some(0)]);
    }

    #[test]
    fn repeated_names_pair_in_order() {
        assert_eq!(pairs(&["x", "a", "a"], &["a", "y", "a", "a"]), [Some(1), None, Some(2), None]);
    }

    #[test]
    fn new_names_are_legal_and_distinct() {
        let mut namer = Namer::new(["_batch", "a_b_2"].into_iter());
        let names = ["a b", "A=B", "_BATCH", "", "氏名 (姓)"].map(|source| namer.name(source));
        assert_eq!(names, ["a_b", "A_B_3", "_BATCH_2", "column", "氏名__姓_"]);
    }
}
