//! What a job reaches outside its ledger, from which a deployment's grants are made.

use std::collections::BTreeSet;

use super::{Destination, SecretRef, Settings};
use crate::{Result, model::CatalogName};

/// Stands for the name of any table or schema of a family. Paths and Glue's names keep it as it is.
pub(super) const ANY: &str = "0any0";

/// A location here stands for all that start with it. In a Glue name, `*` stands for any text.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// Sources, and the tables that it names by their locations. Those of other jobs are among those
    /// jobs' needs.
    pub reads: BTreeSet<String>,
    /// Tables and work folders.
    pub writes: BTreeSet<String>,
    /// The sources whose new files start loads.
    pub watches: BTreeSet<String>,
    /// By database and table.
    pub glue_reads: BTreeSet<(String, String)>,
    pub glue_writes: BTreeSet<(String, String)>,
    /// Glue has an Iceberg table's versions, so that compaction commits there too.
    pub commits_in_glue: bool,
    pub secrets: BTreeSet<SecretRef>,
    pub topics: BTreeSet<String>,
    pub buses: BTreeSet<String>,
    /// The files of certificates that database connections trust.
    pub certificates: BTreeSet<String>,
}

fn prefix(location: &str) -> String {
    location.split_once(ANY).map_or(location, |(start, _)| start).to_owned()
}

/// An Iceberg table may be named by one of its metadata files.
fn table_folder(root: &str) -> &str {
    let folder = root.rfind("/metadata/").filter(|_| root.contains(".metadata.json"));
    folder.map_or(root, |end| &root[..=end])
}

fn glue_name(database: &str, table: &str) -> (String, String) {
    (database.replace(ANY, "*"), table.replace(ANY, "*"))
}

impl Needs {
    /// For a family, the needs of every member that it could come to have.
    pub fn of(job: &Settings) -> Result<Self> {
        let mut needs = Self::default();
        needs.add(job);
        if let Some(family) = job.as_family() {
            family.sample_members()?.iter().for_each(|member| needs.add(member));
        }
        Ok(needs)
    }

    pub fn merge(&mut self, other: Self) {
        self.reads.extend(other.reads);
        self.writes.extend(other.writes);
        self.watches.extend(other.watches);
        self.glue_reads.extend(other.glue_reads);
        self.glue_writes.extend(other.glue_writes);
        self.commits_in_glue |= other.commits_in_glue;
        self.secrets.extend(other.secrets);
        self.topics.extend(other.topics);
        self.buses.extend(other.buses);
        self.certificates.extend(other.certificates);
    }

    fn add(&mut self, job: &Settings) {
        if let Some(files) = job.files() {
            self.reads.insert(prefix(&files.root));
            self.watches.extend(job.loads_on_arrival().then(|| prefix(&files.root)));
        }
        let awaited = job.triggers.on_update.iter().flat_map(|update| &update.tables);
        for table in job.inputs().chain(awaited).filter(|it| it.name.contains(['/', ':'])) {
            let root = &table.log_root;
            match CatalogName::split(root) {
                Some((CatalogName::Glue { database, name }, _)) => {
                    self.glue_reads.insert(glue_name(&database, &name))
                }
                _ => self.reads.insert(prefix(table_folder(root))),
            };
        }

        if let Some(target) = job.target() {
            self.writes.extend([prefix(target), prefix(&job.work_folder)]);
        }
        if let Some((database, table)) = &job.glue_table {
            self.glue_writes.insert(glue_name(database, table));
            self.commits_in_glue |= CatalogName::split(&job.log_root()).is_some();
        }

        self.secrets.extend(job.secrets().cloned());
        if let Some(database) = job.database() {
            self.secrets.extend(database.password.clone());
            self.certificates.extend(database.tls_ca.clone());
        }
        for subscription in &job.notify {
            match &subscription.destination {
                Destination::Sns { topic } => _ = self.topics.insert(topic.clone()),
                Destination::EventBridge { bus } => _ = self.buses.insert(bus.clone()),
                Destination::Slack { .. } | Destination::Webhook { .. } => {}
            }
        }
    }
}
