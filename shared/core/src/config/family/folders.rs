//! A source whose folders are tables, such as `landing/{schema}/{table}/`.

use super::names::{SCHEMA, TABLE};
use crate::{
    config::{Fault, Surroundings, is_hidden_folder, require},
    model::{CatalogName, TableName},
};

#[derive(Clone)]
pub(crate) struct FolderPattern {
    /// The folder above the first placeholder.
    pub(crate) root: String,
    /// The names of the folders below it, each with one placeholder at most.
    steps: Vec<String>,
}

/// The part of `written` before the first folder that has a placeholder, and the rest.
pub(super) fn split(written: &str) -> (&str, &str) {
    let first = [TABLE, SCHEMA].iter().filter_map(|mark| written.find(mark)).min();
    written.split_at(written[..first.unwrap_or(0)].rfind('/').map_or(0, |slash| slash + 1))
}

/// The folder that holds everything that `written` may stand for.
pub(super) fn root_of(written: &str, around: &Surroundings) -> Result<String, String> {
    match split(written).0 {
        "" => around.folder("."),
        root if CatalogName::is_of_table_bucket(root) => Ok(root.to_owned()),
        root => around.folder(root),
    }
}

impl FolderPattern {
    pub(super) fn parse(written: &str, around: &Surroundings) -> Result<Self, Fault> {
        let steps: Vec<_> = split(written).1.split_terminator('/').map(str::to_owned).collect();
        let is_sound = [TABLE, SCHEMA].iter().all(|mark| written.matches(mark).count() <= 1)
            && !steps.iter().any(|step| step.contains(TABLE) && step.contains(SCHEMA));
        require(
            is_sound,
            "source",
            "`{table}` and `{schema}` may each stand once in `source`, in folders of their own",
        )?;
        Ok(Self { root: root_of(written, around).map_err(|message| ("source", message))?, steps })
    }

    pub(crate) fn depth(&self) -> usize {
        self.steps.len()
    }

    /// Whether any folder directly in `root` is taken for a table.
    pub(super) fn takes_every_folder(&self) -> bool {
        self.steps.iter().all(|step| [TABLE, SCHEMA].contains(&step.as_str()))
    }

    /// What the folders of `location` say of its table, as far down as it goes, with how many of
    /// them count. `None` if one does not fit.
    pub(crate) fn read(&self, location: &str) -> Option<(TableName, usize)> {
        let folders = location.strip_prefix(&self.root)?.rsplit_once('/')?.0.split('/');
        let (mut table, mut depth) = (TableName::default(), 0);
        for (step, folder) in self.steps.iter().zip(folders) {
            let within = |(before, after): (&str, &str)| {
                let name = folder.strip_prefix(before)?.strip_suffix(after)?;
                (!name.is_empty() && !is_hidden_folder(folder)).then(|| name.to_owned())
            };
            match (step.split_once(TABLE), step.split_once(SCHEMA)) {
                (Some(around), _) => table.name = within(around)?,
                (_, Some(around)) => table.schema = Some(within(around)?),
                _ if step == folder => {}
                _ => return None,
            }
            depth += 1;
        }
        Some((table, depth))
    }

    /// The table whose folder has `location`.
    pub(crate) fn table_of(&self, location: &str) -> Option<TableName> {
        self.read(location).filter(|(_, depth)| *depth == self.depth()).map(|(table, _)| table)
    }
}
