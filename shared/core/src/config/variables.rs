//! `${name}` in the config's strings.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::suggest;

const SECTION: &str = "vars";

/// The values that come from outside the config, and take the place of those in its `[vars]`.
#[derive(Clone, Default)]
pub struct Variables {
    /// Given for this config, which must know each of them.
    pub given: BTreeMap<String, String>,
    /// By their names in upper case. The environment may serve other configs too.
    pub ambient: BTreeMap<String, String>,
}

/// An offset in the config, and what is wrong there.
type Fault = (Option<usize>, String);

struct Scope<'a> {
    outer: &'a Variables,
    declared: BTreeMap<String, String>,
    used: BTreeSet<String>,
}

impl Variables {
    /// A config that has no `[vars]`, and is given none, is left as it is: in the first release,
    /// `${` was only text.
    pub(super) fn fill(&self, root: &mut DeTable) -> Result<(), Fault> {
        let section = root.iter_mut().find(|(key, _)| key.get_ref() == SECTION);
        if section.is_none() && self.given.is_empty() {
            self.warn_of_unfilled(root);
            return Ok(());
        }

        let mut scope = Scope { outer: self, declared: BTreeMap::new(), used: BTreeSet::new() };
        if let Some(DeValue::Table(section)) = section.map(|(_, section)| section.get_mut()) {
            for (name, value) in section.iter() {
                scope.declare(name.get_ref(), value)?;
            }
            section.clear();
        }
        scope.fill_table(root)?;

        let known = || scope.declared.keys().chain(&scope.used).map(String::as_str);
        match self.given.keys().find(|name| known().all(|known| known != *name)) {
            Some(name) => {
                let hint = suggest(name, known());
                Err((None, format!("it has no variable `{name}`, which was given a value{hint}")))
            }
            None => Ok(()),
        }
    }

    fn warn_of_unfilled(&self, root: &DeTable) {
        let mut scope = Scope { outer: self, declared: BTreeMap::new(), used: BTreeSet::new() };
        if scope.fill_table(&mut root.clone()).is_ok()
            && let Some(name) = scope.used.first()
        {
            tracing::warn!("the config has no [vars], so ${{{name}}} is only text; add that table");
        }
    }
}

impl Scope<'_> {
    /// A value may use the variables above it.
    fn declare(&mut self, name: &str, value: &Spanned<DeValue>) -> Result<(), Fault> {
        let at = |message: String| (Some(value.span().start), message);
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return Err(at(format!(
                "a variable's name has ASCII letters, digits and `_`: {name:?}"
            )));
        }
        let text = value.get_ref().as_str();
        let text = text.ok_or_else(|| at(format!("write the value of `{name}` in quotes")))?;
        let value = self.filled(text).map_err(at)?;
        self.declared.insert(name.to_owned(), value);
        Ok(())
    }

    fn fill_table(&mut self, table: &mut DeTable) -> Result<(), Fault> {
        for (mut key, mut value) in mem::take(table) {
            let offset = Some(key.span().start);
            *key.get_mut() = self.filled(key.get_ref()).map_err(|fault| (offset, fault))?.into();
            self.fill_value(&mut value)?;
            if table.insert(key, value).is_some() {
                return Err((offset, "with its variables filled in, this key repeats".to_owned()));
            }
        }
        Ok(())
    }

    fn fill_value(&mut self, value: &mut Spanned<DeValue>) -> Result<(), Fault> {
        let offset = Some(value.span().start);
        match value.get_mut() {
            DeValue::String(text) => {
                *text = self.filled(text).map_err(|fault| (offset, fault))?.into();
            }
            DeValue::Array(items) => items.iter_mut().try_for_each(|item| self.fill_value(item))?,
            DeValue::Table(table) => self.fill_table(table)?,
            _ => {}
        }
        Ok(())
    }

    /// A value is not searched for further variables.
    fn filled(&mut self, mut text: &str) -> Result<String, String> {
        const ESCAPE: &str = "For the text `${`, write `$${`";
        let mut filled = String::new();
        while let Some((before, rest)) = text.split_once("${") {
            filled.push_str(before);
            if before.ends_with('$') {
                filled.push('{');
                text = rest;
                continue;
            }
            let (name, rest) =
                rest.split_once('}').ok_or_else(|| format!("`${{` has no `}}`. {ESCAPE}"))?;
            let value = (self.outer.given.get(name))
                .or_else(|| self.outer.ambient.get(&name.to_ascii_uppercase()))
                .or_else(|| self.declared.get(name));
            filled.push_str(value.ok_or_else(|| {
                let hint = suggest(name, self.declared.keys().map(String::as_str));
                let stop = if hint.is_empty() { "." } else { "" };
                format!(
                    "unknown variable `{name}`{hint}{stop} Set it under [vars], or with --var \
                     {name}=VALUE. {ESCAPE}"
                )
            })?);
            self.used.insert(name.to_owned());
            text = rest;
        }
        Ok(filled + text)
    }
}
