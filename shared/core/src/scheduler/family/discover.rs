//! Finding a family's tables in its source, and entering the new ones on its roster.

use std::collections::{BTreeMap, BTreeSet};

use super::{Members, Scheduler};
use crate::{
    Error, Result,
    config::{FolderPattern, Settings, Tables},
    ingest::is_hidden_file,
    ledger::Enrolment,
    model::{Race, TableName, error::some_of},
};

/// With this many, the positions of a log's tables still fit one item of the ledger.
const MAX_MEMBERS: usize = 2000;

/// What is in a family's source now.
#[derive(Default)]
pub(crate) struct Survey {
    /// Each with whether it is yet to be enrolled.
    pub(super) members: Vec<(TableName, bool)>,
    /// Why each of these has no job.
    pub(crate) refused: Vec<(TableName, Error)>,
    pub(crate) warnings: Vec<String>,
    /// Members whose tables have left the database, or have come back.
    changed: Vec<(TableName, bool)>,
}

/// What no two members may share. Case does not count, since it does not in SQL or on some disks.
fn claims(settings: &Settings) -> impl Iterator<Item = String> + use<> {
    let glue = settings.glue_table.as_ref().map(|(base, name)| format!("Glue table {base}.{name}"));
    let own = [format!("job name {}", settings.name), format!("target {}", settings.target)];
    own.into_iter().chain(glue)
}

impl Members {
    /// The tables that the family takes, and warnings of what it leaves.
    pub(super) async fn list_source(&self) -> Result<(Vec<TableName>, Vec<String>)> {
        let (mut tables, mut warnings) = match &self.family.tables {
            Tables::Folders(pattern) => self.list_folders(pattern).await?,
            Tables::Database(source) => {
                let password = self.loader.password(source).await?;
                (self.loader.database.tables(source, password).await?, Vec::new())
            }
        };
        warnings.extend(self.family.unmatched(&tables));
        tables.retain(|table| self.family.admits(table));
        tables.sort();
        if tables.len() > MAX_MEMBERS {
            return Err(self.too_many());
        }
        Ok((tables, warnings))
    }

    fn too_many(&self) -> Error {
        Error::config(format!(
            "the family {:?} has more than {MAX_MEMBERS} tables. Divide them among several jobs \
             with `tables`",
            self.family.name
        ))
    }

    async fn list_folders(&self, pattern: &FolderPattern) -> Result<(Vec<TableName>, Vec<String>)> {
        self.loader.check_source().await?;
        let (mut folders, mut strays) = (vec![pattern.root.clone()], Vec::new());
        for depth in 1..=pattern.depth() {
            for parent in std::mem::take(&mut folders) {
                for child in self.loader.io.store.children(&parent).await? {
                    if pattern.read(&child).is_some_and(|(_, fitting)| fitting == depth) {
                        folders.push(child);
                    } else if !child.ends_with('/') && !is_hidden_file(&child[parent.len()..]) {
                        strays.push(child);
                    }
                }
            }
        }
        let warning = (!strays.is_empty())
            .then(|| format!("files in no table's folder are not loaded: {}", some_of(strays)));
        let tables = folders.iter().filter_map(|folder| pattern.table_of(folder));
        Ok((tables.collect(), warning.into_iter().collect()))
    }

    /// Changes nothing.
    pub(crate) async fn survey(&self) -> Result<Survey> {
        let (tables, warnings) = self.list_source().await?;
        if tables.is_empty() && self.family.database().is_some() {
            return Err(Error::blocked(
                "no table of the database matches `tables`. Check that, and what the user may read",
            ));
        }
        let mut survey = self.classify(&tables).await?;
        survey.warnings.extend(warnings);
        Ok(survey)
    }

    /// A table that is enrolled keeps its names. New ones that would share one are all refused.
    async fn classify(&self, tables: &[TableName]) -> Result<Survey> {
        let mut survey = Survey::default();
        let roster = self.loader.ledger.roster().await?;
        let mut enrolled = BTreeSet::new();
        for (key, entry) in &roster {
            let Enrolment { table, is_gone, .. } = &entry.value;
            if self.is_current(key, &entry.value) {
                enrolled.insert(table);
                let is_absent = self.family.database().is_some() && !tables.contains(table);
                survey.changed.extend((is_absent != *is_gone).then(|| (table.clone(), is_absent)));
                survey.warnings.extend(is_absent.then(|| {
                    format!(
                        "the database no longer shows the table {table}, so its copy stays as it \
                         is. If that is meant, add it to `exclude_tables`"
                    )
                }));
            }
        }

        let new: Vec<_> = tables.iter().filter(|table| !enrolled.contains(table)).collect();
        let mut claimants = BTreeMap::<_, Vec<_>>::new();
        for table in enrolled.iter().chain(&new).filter(|_| !new.is_empty()) {
            for claim in self.family.member(table).iter().flat_map(claims) {
                claimants.entry(claim.to_lowercase()).or_default().push(*table);
            }
        }
        let check = |table: &TableName| {
            let settings = self.family.member(table)?;
            let holder = roster.iter().find(|(key, _)| *key == self.key_of(table));
            for claim in claims(&settings) {
                let others = claimants[&claim.to_lowercase()].iter().copied();
                let mut others = others.chain(holder.map(|(_, entry)| &entry.value.table));
                if let Some(other) = others.find(|other| *other != table) {
                    return Err(self.collision(table, other, &claim));
                }
            }
            if roster.len() < MAX_MEMBERS { Ok(()) } else { Err(self.too_many()) }
        };
        for table in tables {
            let is_new = !enrolled.contains(table);
            match if is_new { check(table) } else { self.member(table).map(drop) } {
                Ok(()) => survey.members.push((table.clone(), is_new)),
                Err(error) => survey.refused.push((table.clone(), error)),
            }
        }
        Ok(survey)
    }

    fn collision(&self, table: &TableName, other: &TableName, claim: &str) -> Error {
        let table = table.to_string();
        Error::blocked(format!(
            "it would share the {claim} with the table {:?}. Leave it out with `exclude_tables`, or \
             give it a `table_alias` under [jobs.{}.overrides.{table:?}]",
            other.to_string(),
            self.family.name
        ))
    }

    async fn enrol(&self, table: &TableName) -> Result<Scheduler> {
        let (ledger, key) = (&self.loader.ledger, self.key_of(table));
        let entry = Enrolment { table: table.clone(), ..Enrolment::default() };
        if ledger.swap(key.clone(), None, &entry).await? == Race::Lost
            && let Some(first) = ledger.get::<Enrolment>(key).await?
            && first.value.table != *table
        {
            let claim = format!("job name {}", self.family.member_name(table));
            return Err(self.collision(table, &first.value.table, &claim));
        }
        self.member(table)
    }

    /// The member for `table`, which is enrolled unless it collides with a member or with one of
    /// its `neighbours` in the source.
    pub(super) async fn admit(
        &self,
        table: &TableName,
        neighbours: &[TableName],
    ) -> Result<Scheduler> {
        if self.known(table).is_none() {
            self.enrolled(&self.family.member_name(table)).await?;
        }
        if let Some(member) = self.known(table) {
            return Ok(member);
        }
        let alone = [table.clone()];
        let survey = self.classify(if neighbours.is_empty() { &alone } else { neighbours }).await?;
        match survey.refused.into_iter().find(|(refused, _)| refused == table) {
            Some((_, error)) => Err(error),
            None => self.enrol(table).await,
        }
    }

    /// The members of `survey`, whether or not they are enrolled.
    pub(crate) fn surveyed(&self, survey: &Survey) -> Result<Vec<Scheduler>> {
        let member = |(table, is_new): &(_, bool)| match is_new {
            true => self.build(table),
            false => self.member(table),
        };
        survey.members.iter().map(member).collect()
    }

    /// Brings the roster up to date. Returns the members, each with whether it is new.
    pub(super) async fn record(&self, survey: &mut Survey) -> Result<Vec<(Scheduler, bool)>> {
        for (table, is_gone) in &survey.changed {
            let name = self.family.member_name(table);
            self.loader.ledger.change_enrolment(&name, |entry| entry.is_gone = *is_gone).await?;
        }
        let mut members = Vec::new();
        for (table, is_new) in &survey.members {
            match if *is_new { self.enrol(table).await } else { self.member(table) } {
                Ok(member) => members.push((member, *is_new)),
                Err(error) => survey.refused.push((table.clone(), error)),
            }
        }
        Ok(members)
    }
}
