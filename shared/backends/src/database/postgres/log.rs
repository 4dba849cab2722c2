//! PostgreSQL's logical decoding over plain SQL, which needs no connection that stays open.

use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use lakemark_core::{
    Error, ReadOptions, Result,
    config::{DatabaseSource, Rows},
    ports::{
        Change, ChangeLog, LogSetup, LoggedTable, Lsn, Session, Slot, TableName, TableShape,
        Visibility,
    },
};
use tokio_postgres::{
    Client, Row,
    error::SqlState,
    types::{PgLsn, ToSql},
};

use super::{Catalog, DriverResult, Snapshot, connect, explain, pgoutput::Decoder};
use crate::database::sql::quoted;

const OLDEST_VERSION: i32 = 130_000;
/// The first in which a publication can have a whole schema.
const VERSION_WITH_SCHEMAS: i32 = 150_000;
/// Otherwise the server would go on decoding for a worker that has died, and keep its slot busy.
const SERVER: &str = "SELECT current_setting('server_version_num')::int4, pg_is_in_recovery(), \
    (SELECT set_config(name, '1s', false) FROM pg_settings \
     WHERE name = 'client_connection_check_interval' AND version() LIKE '%linux%')";
const SETUP: &str = "SELECT json_build_object( \
    'is_logical', current_setting('wal_level') = 'logical', \
    'may_replicate', EXISTS (SELECT FROM pg_roles WHERE \
        rolname = current_user AND (rolsuper OR rolreplication) \
        OR rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE')), \
    'has_free_slot', (SELECT count(*) FROM pg_replication_slots) \
        < current_setting('max_replication_slots')::int, \
    'limits_slots', current_setting('max_slot_wal_keep_size') <> '-1', \
    'publishes_all', (SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate \
        FROM pg_publication WHERE pubname = $1::text), \
    'user', quote_ident(current_user), 'publication', quote_ident($1::text))::text";
const SCHEMA_MEMBERSHIP: &str = "SELECT oid FROM pg_publication_namespace \
    WHERE pnnspid = a.schema_id AND pnpubid = (SELECT oid FROM publication)";
/// A lock is released only once its transaction is visible. A prepared transaction has no process.
const WRITERS: &str = "SELECT DISTINCT \
        concat('transaction ', virtualtransaction, ' of process ' || pid) FROM pg_locks \
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
    AND relation = ANY($1) AND granted AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock')";
/// The log's end is read after the snapshot, so it is past every commit that the snapshot sees.
const VISIBILITY: &str = "SELECT txid_snapshot_xmax(s), \
    ARRAY(SELECT txid_snapshot_xip(s)), pg_current_wal_insert_lsn() FROM txid_current_snapshot() s";
const SLOT: &str = "SELECT confirmed_flush_lsn, \
    coalesce(pg_current_wal_lsn() - restart_lsn, 0)::int8, coalesce(wal_status = 'lost', false), \
    (plugin, database) IS DISTINCT FROM ('pgoutput'::name, current_database()) \
    FROM pg_replication_slots WHERE slot_name = $1";
const PEEK: &str = "SELECT data FROM pg_logical_slot_peek_binary_changes($1, $2, NULL, \
    'proto_version', '1', 'publication_names', $3::text)";
const ADVANCE: &str = "SELECT pg_replication_slot_advance(slot_name, $2) IS NULL \
    FROM pg_replication_slots WHERE slot_name = $1 AND confirmed_flush_lsn < $2";
const CREATE: &str = "SELECT pg_create_logical_replication_slot($1, 'pgoutput') IS NULL";
const DROP: &str = "SELECT pg_drop_replication_slot($1) IS NULL";
/// Only one connection at a time can use a slot. Another waits for it this often, for this long.
const BUSY_WAITS: u32 = 150;
const BUSY_PAUSE: Duration = Duration::from_millis(200);

pub(in crate::database) struct Log {
    source: DatabaseSource,
    password: Option<String>,
    publication: String,
    client: Client,
    version: i32,
}

impl Log {
    pub(in crate::database) async fn connect(
        source: &DatabaseSource,
        password: Option<String>,
    ) -> Result<Self> {
        let client = connect(source, password.as_deref(), None).await?;
        let server = client.query_one(SERVER, &[]).await;
        let server = server.and_then(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
        let (version, is_standby) = server.map_err(|error| explain(source, &error))?;
        let fault = match source.log.as_ref() {
            _ if version < OLDEST_VERSION => {
                "is older than PostgreSQL 13. Use `capture = \"cursor\"`"
            }
            _ if is_standby => "is a standby. Name the primary in `source`",
            Some(log) => {
                let (source, publication) = (source.clone(), log.publication.clone());
                return Ok(Self { source, password, publication, client, version });
            }
            None => return Err(Error::bug("a source has no log")),
        };
        Err(Error::blocked(format!("the log cannot be read, as {} {fault}", source.url)))
    }

    /// The advice for a cursor, which is about `table` and `query`, would mislead here.
    fn explain(&self, error: &tokio_postgres::Error) -> Error {
        let url = &self.source.url;
        match error.as_db_error().map(|refusal| (refusal.code().code(), refusal.message())) {
            Some(("55006", cause)) => Error::transient(format!(
                "{url}: {cause}. If that is no other run of this job, stop it"
            )),
            Some((state, cause))
                if ["42", "55000", "58", "22", "XX"].iter().any(|it| state.starts_with(it)) =>
            {
                Error::blocked(format!("{url}: {cause}. Check its set-up with `lakemark doctor`"))
            }
            _ => explain(&self.source, error),
        }
    }

    /// Does `attempt` once the slot is free.
    async fn in_turn<T, F>(&self, attempt: impl Fn() -> F) -> DriverResult<T>
    where
        F: Future<Output = DriverResult<T>>,
    {
        for _ in 0..BUSY_WAITS {
            match attempt().await {
                Err(error) if error.code() == Some(&SqlState::OBJECT_IN_USE) => {
                    tokio::time::sleep(BUSY_PAUSE).await
                }
                outcome => return outcome,
            }
        }
        attempt().await
    }

    async fn rows<T>(
        &self,
        query: &str,
        values: &[&(dyn ToSql + Sync)],
        read: impl Fn(&Row) -> DriverResult<T>,
    ) -> Result<Vec<T>> {
        let rows = self.client.query(query, values).await;
        rows.and_then(|rows| rows.iter().map(read).collect()).map_err(|error| self.explain(&error))
    }
}

fn only<T>(rows: Vec<T>) -> Result<T> {
    rows.into_iter().next().ok_or_else(|| Error::bug("the database gave no row"))
}

#[async_trait]
impl ChangeLog for Log {
    async fn setup(&self) -> Result<LogSetup> {
        let json =
            self.rows(SETUP, &[&self.publication], |row| row.try_get::<_, String>(0)).await?;
        serde_json::from_str(&only(json)?).map_err(Error::bug)
    }

    async fn tables(&self, names: &[TableName]) -> Result<Vec<Option<LoggedTable>>> {
        let membership =
            if self.version >= VERSION_WITH_SCHEMAS { SCHEMA_MEMBERSHIP } else { "NULL" };
        let query = include_str!("logged_tables.sql").replace("SCHEMA_MEMBERSHIP", membership);
        let (schemas, own): (Vec<_>, Vec<_>) =
            names.iter().map(|it| (&it.schema, &it.name)).unzip();
        let read = |row: &Row| Ok((row.try_get::<_, i64>(0)?, row.try_get::<_, String>(1)?));
        let mut tables = vec![None; names.len()];
        for (place, json) in self.rows(&query, &[&self.publication, &schemas, &own], read).await? {
            tables[place as usize - 1] = Some(serde_json::from_str(&json).map_err(Error::bug)?);
        }
        Ok(tables)
    }

    async fn shape(&self, table: &LoggedTable, options: &ReadOptions) -> Result<TableShape> {
        let rows = Rows::Table(table.name.clone());
        let catalog = Catalog::read(&self.client, &rows, options, Some(table)).await;
        Ok(catalog.map_err(|error| self.explain(&error))?.shape)
    }

    async fn writers(&self, table: &LoggedTable) -> Result<Vec<String>> {
        let relations: Vec<_> = table.layout.storage.iter().map(|part| part.relation).collect();
        self.rows(WRITERS, &[&relations], |row| row.try_get(0)).await
    }

    async fn snapshot(
        &self,
        table: &LoggedTable,
        source: &DatabaseSource,
        options: &ReadOptions,
    ) -> Result<(Box<dyn Session>, Visibility)> {
        let snapshot = Snapshot::open(source, self.password.clone(), options, Some(table)).await?;
        // The log has only the lower half of a transaction's id.
        let read = |row: Row| {
            Ok(Visibility {
                next: row.try_get::<_, i64>(0)? as u32,
                running: row.try_get::<_, Vec<i64>>(1)?.into_iter().map(|id| id as u32).collect(),
                end: row.try_get::<_, PgLsn>(2)?.into(),
            })
        };
        let visibility = snapshot.leader().query_one(VISIBILITY, &[]).await.and_then(read);
        Ok((Box::new(snapshot), visibility.map_err(|error| self.explain(&error))?))
    }

    async fn end(&self) -> Result<Lsn> {
        let read = |row: &Row| row.try_get::<_, PgLsn>(0).map(Lsn::from);
        only(self.rows("SELECT pg_current_wal_flush_lsn()", &[], read).await?)
    }

    async fn slot(&self, name: &str) -> Result<Option<Slot>> {
        let read = |row: &Row| {
            let confirmed = row.try_get::<_, Option<PgLsn>>(0)?.map(Lsn::from);
            let slot = Slot {
                confirmed: confirmed.unwrap_or_default(),
                held_bytes: row.try_get::<_, i64>(1)?.max(0).cast_unsigned(),
                is_lost: row.try_get(2)?,
                is_foreign: row.try_get(3)?,
            };
            Ok((confirmed.is_some() || slot.is_lost || slot.is_foreign).then_some(slot))
        };
        // One that has no position yet is being made.
        for _ in 0..BUSY_WAITS {
            match self.rows(SLOT, &[&name], read).await?.pop() {
                Some(None) => tokio::time::sleep(BUSY_PAUSE).await,
                slot => return Ok(slot.flatten()),
            }
        }
        Err(Error::transient(format!("the replication slot {name} is still being made")))
    }

    async fn create_slot(&self, name: &str) -> Result<()> {
        match self.client.query(CREATE, &[&name]).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                Err(Error::transient(format!(
                    "{} has a transaction that has been writing for over 30 seconds, and a new slot \
                     must wait for it. Run again once it has ended",
                    self.source.url
                )))
            }
            Err(error) if error.code() != Some(&SqlState::DUPLICATE_OBJECT) => {
                Err(self.explain(&error))
            }
            _ => Ok(()),
        }
    }

    async fn peek(&self, slot: &str, upto: Lsn) -> Result<BoxStream<'_, Result<Change>>> {
        let mut decoder = Decoder::new(&self.client).await.map_err(|error| self.explain(&error))?;
        let (upto, publication) = (PgLsn::from(upto), quoted(&self.publication, '"'));
        // The server decodes all before it sends any, so the first row tells whether it could.
        let start = || async {
            let values: [&(dyn ToSql + Sync); 3] = [&slot, &upto, &publication];
            let mut rows = Box::pin(self.client.query_raw(PEEK, values).await?.fuse());
            Ok((rows.try_next().await?, rows))
        };
        let (first, rest) = self.in_turn(start).await.map_err(|error| self.explain(&error))?;
        let changes = futures::stream::iter(first.map(Ok)).chain(rest).filter_map(move |row| {
            let row = row.map_err(|error| self.explain(&error));
            let change = row.and_then(|row| decoder.decode(row.try_get(0).map_err(Error::bug)?));
            std::future::ready(change.transpose())
        });
        Ok(changes.boxed())
    }

    async fn advance(&self, slot: &str, to: Lsn) -> Result<()> {
        let to = PgLsn::from(to);
        let advance = || async { self.client.query(ADVANCE, &[&slot, &to]).await };
        let outcome = match self.in_turn(advance).await {
            // Another connection may have moved it further since the condition was tested.
            Err(error) if error.code() == Some(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE) => {
                self.in_turn(advance).await
            }
            outcome => outcome,
        };
        outcome.map(drop).map_err(|error| self.explain(&error))
    }

    async fn drop_slot(&self, name: &str) -> Result<()> {
        let outcome = self.in_turn(|| async { self.client.query(DROP, &[&name]).await }).await;
        outcome.map(drop).map_err(|error| self.explain(&error))
    }
}
