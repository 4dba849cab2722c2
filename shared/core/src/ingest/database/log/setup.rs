//! What the database must have before its log can be read, and the SQL that gives it that.

use lakemark_formats::same_name;

use super::Capture;
use crate::{
    Error, Result,
    config::log::CHANGE_COLUMNS,
    ingest::Loader,
    model::{digest::digest, rows::SEQUENCE},
    ports::{LogSetup, LoggedTable},
    shape::sign,
};

/// `ONLY` keeps out the tables that inherit from it, which may have no key.
fn in_publication(table: &LoggedTable) -> String {
    format!("{}{}", if table.is_partitioned { "" } else { "ONLY " }, table.sql_name)
}

/// Once a table without a key is published, the database refuses its own users' updates to it.
fn is_safe_to_publish(table: &LoggedTable) -> bool {
    table.is_logged && table.is_keyed
}

/// Differs once a row would be stored otherwise than before, as a mirror must then be copied anew.
async fn shaping_digest(loader: &Loader) -> Result<String> {
    const KEYS: [&str; 11] = [
        "select",
        "drop",
        "rename",
        "constants",
        "hash",
        "columns",
        "new_columns",
        "time_zone",
        "date_format",
        "timestamp_format",
        "decimal_comma",
    ];
    let settings = &loader.settings;
    let spelt = |key: &&str| Some(format!("{key} = {}\n", settings.keys.get(*key)?));
    let mut shaping: String = KEYS.iter().filter_map(spelt).collect();
    if let Some((_, key)) = &settings.shaping.hash {
        shaping += &sign(&loader.secrets.reveal(key).await?, b"")?;
    }
    Ok(if shaping.is_empty() { shaping } else { format!("/{}", &digest(shaping.as_bytes())[..12]) })
}

impl Capture<'_> {
    /// Fails with all that the server and the publication still need.
    pub(crate) async fn check_setup(&self, tables: &[&Loader]) -> Result<()> {
        let LogSetup { is_logical, may_replicate, publishes_all, user, publication, .. } =
            self.log.setup().await?;
        let mut needs = Vec::new();
        if !is_logical {
            needs.push(
                "ALTER SYSTEM SET wal_level = logical; /* Then restart. On RDS, set \
 rds.logical_replication = 1. */"
                    .to_owned(),
            );
        }
        if !may_replicate {
            needs.push(format!(
                "ALTER ROLE {user} REPLICATION; /* On RDS, grant rds_replication. */"
            ));
        }
        if publishes_all == Some(false) {
            needs.push(format!(
                "ALTER PUBLICATION {publication} SET (publish = 'insert, update, delete, truncate');"
            ));
        }
        if publishes_all.is_none() {
            let logged = self.logged(tables).await?.into_iter().flatten();
            let safe: Vec<_> =
                logged.filter(is_safe_to_publish).map(|it| in_publication(&it)).collect();
            let list = if safe.is_empty() { "" } else { " FOR TABLE " };
            needs.push(format!("CREATE PUBLICATION {publication}{list}{};", safe.join(", ")));
        }

        if needs.is_empty() {
            return Ok(());
        }
        let message = format!("{} is not set up to give its log. Run there", self.source.url);
        Err(Error::blocked(message).with_sql(needs))
    }

    /// Fails unless the log has all changes to the table of `loader`, and its copy can be read.
    pub(super) async fn check_table(
        &self,
        loader: &Loader,
        table: Option<LoggedTable>,
    ) -> Result<LoggedTable> {
        let Some(mut table) = table else {
            return Err(Error::blocked("the database has no such table. Check `table`"));
        };
        let settings = &loader.settings;
        let leave = match settings.family {
            Some(_) => "leave it out with `exclude_tables`",
            None => "use `capture = \"cursor\"`",
        };
        let name = &table.sql_name;
        let own = CHANGE_COLUMNS.map(|(name, _)| name).into_iter();
        let mut own = own.filter(|_| !settings.mirrors_log()).chain([SEQUENCE]);
        let taken = own.find(|own| table.layout.columns.iter().any(|it| same_name(&it.name, own)));
        let dropped = table.layout.key.iter().find(|key| settings.read.column_for(key).is_none());

        let fault = if !table.is_logged {
            format!("{name} is a view or an unlogged table, so the log has nothing of it; {leave}")
        } else if !table.is_published && !is_safe_to_publish(&table) {
            format!(
                "{name} has no key that the log can use, so it must stay out of the publication: \
                 updates to it would fail. Give it a primary key that is not deferrable, and it and \
                 its partitions the default replica identity, or {leave}"
            )
        } else if table.has_row_filter {
            format!("the publication has only some rows of {name}. Take its WHERE out, or {leave}")
        } else if let Some(own) = taken {
            format!("{name} has a column {own:?}, which Lakemark needs for itself; {leave}")
        } else if let Some(key) = dropped.filter(|_| settings.mirrors_log()) {
            format!("{key:?} is part of the key of {name}; let it through `select` and `drop`")
        } else if table.is_published && table.is_readable {
            if table.layout.key.iter().any(|key| table.unlogged_columns.contains(key)) {
                table.layout.key.clear();
            }
            if settings.mirrors_log() {
                table.layout.identity += &shaping_digest(loader).await?;
            }
            return Ok(table);
        } else {
            let LogSetup { user, publication, .. } = self.log.setup().await?;
            let add =
                format!("ALTER PUBLICATION {publication} ADD TABLE {};", in_publication(&table));
            let needs = [
                (!table.is_published).then_some(add),
                table
                    .closed_schema
                    .as_ref()
                    .map(|schema| format!("GRANT USAGE ON SCHEMA {schema} TO {user};")),
                (!table.is_readable).then(|| format!("GRANT SELECT ON {name} TO {user};")),
            ];
            let lack = if table.is_published { "readable" } else { "in the publication" };
            let message = format!("{name} is not {lack}. Either {leave}, or run in the database");
            return Err(Error::blocked(message).with_sql(needs.into_iter().flatten().collect()));
        };
        Err(Error::blocked(fault))
    }

    /// Tries all that a run of `tables` needs, and changes nothing. Each outcome comes with what was
    /// tried, and with the index of its table if it is about one.
    pub(crate) async fn checks(
        &self,
        tables: &[&Loader],
    ) -> Result<Vec<(Option<usize>, &'static str, Result<()>)>> {
        let (setup, report) = (self.log.setup().await?, self.report().await?);
        let slot = match report.problem {
            Some(problem) => Err(Error::blocked(problem)),
            None if report.exists || setup.has_free_slot => Ok(()),
            None => Err(Error::blocked(
                "the server has no room for a slot. Drop one that is unused, or raise \
                 max_replication_slots and restart",
            )),
        };
        if !setup.limits_slots {
            tracing::warn!(
                "the server keeps any amount of log for a slot, so one that nobody reads can fill \
                 its disk. Set max_slot_wal_keep_size to what it can spare"
            );
        }

        let mut checks = vec![(None, "log", self.check_setup(tables).await), (None, "slot", slot)];
        for (index, mut table) in self.logged(tables).await?.into_iter().enumerate() {
            // The advice to make the publication has those tables already.
            if let Some(table) = table.as_mut().filter(|_| setup.publishes_all.is_none()) {
                table.is_published = is_safe_to_publish(table);
            }
            let outcome = self.check_table(tables[index], table).await;
            checks.push((Some(index), "publication", outcome.map(drop)));
        }
        Ok(checks)
    }
}
