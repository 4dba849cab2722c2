//! PostgreSQL: `COPY` from one snapshot, which parallel readers share.

mod arrays;
mod catalog;
mod log;
mod pgoutput;

use std::{net::IpAddr, pin::pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use catalog::Catalog;
use futures::{TryStreamExt, future::try_join_all, stream::BoxStream};
use lakemark_core::{
    Error, ReadOptions, Result,
    config::{DatabaseSource, Tls},
    ports::{Bound, LoggedTable, Moment, RowRange, Session, SortKey, TableName, TableShape, Time},
};
pub(super) use log::Log;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_postgres::{
    Client, Config, Row,
    config::{Host, SslMode},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{
    Trouble, ciphers, connect_first, failed, in_time, is_about_tls,
    pieces::{Pieces, merged},
    sql::{Sql, quoted},
    unreadable_tls_ca,
};
use crate::with_causes;

/// Whatever the server's or the role's defaults are, values are printed one way.
const SETTINGS: &str = "SET TimeZone = 'UTC'; SET DateStyle = 'ISO, YMD'; \
    SET IntervalStyle = 'iso_8601'; SET bytea_output = 'hex'; SET extra_float_digits = 3; \
    SET lock_timeout = '30s'; SET statement_timeout = 0; SET default_transaction_read_only = on";
const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
const OLDEST_START: &str = "SELECT (extract(epoch FROM min(xact_start)) * 1e6)::int8 \
    FROM pg_stat_activity \
    WHERE pid <> pg_backend_pid() AND datname = current_database() \
    AND backend_type = 'client backend' AND application_name <> 'lakemark'";
/// A snapshot's `xmax` follows the last transaction that ended; `age` adds those that have begun
/// since.
const MOMENT: &str = "SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::int8, \
    txid_snapshot_xmin(s), \
    txid_snapshot_xmax(s) + greatest(age((txid_snapshot_xmax(s) % 4294967296)::text::xid), 0) \
    FROM txid_current_snapshot() s";
const BIND_VALUES: &str = "SELECT set_config('lakemark.value' || place, value, true) \
    FROM unnest($1::text[]) WITH ORDINALITY v(value, place)";

const TABLES: &str = "SELECT n.nspname::text, c.relname::text \
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
    WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition \
    AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'";
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);

type DriverResult<T> = Result<T, tokio_postgres::Error>;

/// A connection, and the condition for its share of the rows.
struct Reader {
    client: Arc<Client>,
    share: String,
}

/// A read-only transaction on each of one or more connections, which all see the same rows.
pub(super) struct Snapshot {
    source: DatabaseSource,
    /// The first also answers the queries about keys.
    readers: Vec<Reader>,
    catalog: Catalog,
    moment: Moment,
    sql: Sql,
}

/// Sorts the driver's error by its SQLSTATE.
fn explain(source: &DatabaseSource, error: &tokio_postgres::Error) -> Error {
    let cause = error
        .as_db_error()
        .map_or_else(|| with_causes(error), |refusal| refusal.message().to_owned());
    // The message is in the server's language, but the name of the routine that raised it is not.
    let is_about_row_security =
        error.as_db_error().is_some_and(|refusal| refusal.routine() == Some("check_enable_rls"));
    let trouble = match error.code().map(|state| state.code()) {
        Some("28000" | "28P01") => Trouble::Login,
        Some("3D000" | "3F000" | "42P01" | "42703") => Trouble::Missing,
        Some("42501") if is_about_row_security => Trouble::Filtered,
        Some("42501") => Trouble::Forbidden,
        Some("22021") => Trouble::BadText,
        Some(state) if state.starts_with("08") => Trouble::Unreachable,
        // A lock, and the classes of rollbacks, resources and shutdowns.
        Some(state) if ["55P03", "40", "53", "57"].iter().any(|class| state.starts_with(class)) => {
            Trouble::Busy
        }
        Some(_) => Trouble::Other,
        None if cause.contains("password") => Trouble::Login,
        None if is_about_tls(&cause) => Trouble::Tls,
        None => Trouble::Unreachable,
    };
    failed(source, trouble, cause)
}

fn tls(source: &DatabaseSource) -> Result<MakeRustlsConnect> {
    let certificates: Vec<CertificateDer> = match (&source.tls_ca, source.tls) {
        (_, Tls::Disable) => Vec::new(),
        (Some(path), _) => CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|cause| unreadable_tls_ca(path, cause))?,
        (None, _) => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(certificates);

    let config = rustls::ClientConfig::builder_with_provider(Arc::new(ciphers()))
        .with_safe_default_protocol_versions()
        .map_err(Error::bug)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(MakeRustlsConnect::new(config))
}

fn parse_url(source: &DatabaseSource) -> Result<Config> {
    source.url.parse().map_err(|cause| {
        Error::config(format!("{} is not a PostgreSQL URL: {}", source.url, with_causes(&cause)))
    })
}

/// `address` takes the place of resolving the host's name, which TLS still checks.
async fn connect(
    source: &DatabaseSource,
    password: Option<&str>,
    address: Option<IpAddr>,
) -> Result<Client> {
    let mut config = parse_url(source)?;
    if let Some(address) = address {
        config.hostaddr(address);
    }
    config
        .application_name("lakemark")
        .keepalives_idle(KEEPALIVE_AFTER)
        .ssl_mode(if source.tls == Tls::Verify { SslMode::Require } else { SslMode::Disable });
    if let Some(password) = password {
        config.password(password);
    }

    let connected = in_time(source, config.connect(tls(source)?)).await?;
    let (client, connection) = connected.map_err(|error| explain(source, &error))?;
    // Its failure reaches whoever uses the client next.
    tokio::spawn(connection);

    // When it is off, a query that a policy would filter fails instead.
    let row_security = if source.allow_row_security { "on" } else { "off" };
    let settings = format!("{SETTINGS}; SET row_security = {row_security}");
    client.batch_execute(&settings).await.map_err(|error| explain(source, &error))?;
    Ok(client)
}

/// Starts the transaction, and notes which others are open.
async fn begin(client: &Client, logged: Option<&LoggedTable>) -> DriverResult<Moment> {
    let time = |micros: i64| Time::from_timestamp_micros(micros).unwrap_or_default();

    // Before the snapshot: a transaction that it misses must still be open, or not yet begun, when
    // this is asked.
    let oldest_start: Option<i64> = client.query_one(OLDEST_START, &[]).await?.try_get(0)?;
    client.batch_execute(BEGIN).await?;
    if let Some(table) = logged {
        // To a snapshot from before a rewrite, the table is empty. This keeps out only such
        // commands, as reading it would.
        client
            .batch_execute(&format!("LOCK TABLE {} IN ACCESS SHARE MODE", table.sql_name))
            .await?;
    }
    let row = client.query_one(MOMENT, &[]).await?;

    Ok(Moment {
        now: time(row.try_get(0)?),
        oldest_start: oldest_start.map(time),
        oldest_id: row.try_get::<_, i64>(1)?.cast_unsigned(),
        next_id: row.try_get::<_, i64>(2)?.cast_unsigned(),
    })
}

/// Opens `count` more connections, which see what `leader` sees.
async fn followers(
    source: &DatabaseSource,
    password: Option<&str>,
    address: Option<IpAddr>,
    leader: &Client,
    count: usize,
) -> Result<Vec<Client>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let explain = |error| explain(source, &error);
    let name: String = leader
        .query_one("SELECT pg_export_snapshot()", &[])
        .await
        .and_then(|row| row.try_get(0))
        .map_err(explain)?;

    let join = &format!("{BEGIN}; SET TRANSACTION SNAPSHOT {}", quoted(&name, '\''));
    try_join_all((0..count).map(|_| async move {
        let client = connect(source, password, address).await?;
        client.batch_execute(join).await.map(|()| client).map_err(explain)
    }))
    .await
}

/// Runs `query`, a `COPY`, and sends its rows on.
async fn copy(
    source: &DatabaseSource,
    client: &Client,
    query: &str,
    mut pieces: Pieces,
) -> Result<()> {
    let explain = |error| explain(source, &error);
    let mut rows = pin!(client.copy_out(query).await.map_err(explain)?);
    while let Some(row) = rows.try_next().await.map_err(explain)? {
        pieces.lines.extend_from_slice(&row);
        pieces.send_if_full().await?;
    }
    pieces.finish().await
}

pub(super) async fn tables(
    source: &DatabaseSource,
    password: Option<&str>,
) -> Result<Vec<TableName>> {
    let rows = connect(source, password, None).await?.query(TABLES, &[]).await;
    let named = |row: &Row| Ok(TableName { schema: row.try_get(0)?, name: row.try_get(1)? });
    rows.and_then(|rows| rows.iter().map(named).collect()).map_err(|error| explain(source, &error))
}

impl Snapshot {
    /// Of a `logged` table, it has only the rows and columns that the log is about.
    pub(super) async fn open(
        source: &DatabaseSource,
        password: Option<String>,
        options: &ReadOptions,
        logged: Option<&LoggedTable>,
    ) -> Result<Self> {
        let password = password.as_deref();
        let explain = |error| explain(source, &error);

        let config = parse_url(source)?;
        let host = match config.get_hosts() {
            [Host::Tcp(name)] => Some(name.as_str()),
            _ => None,
        };
        let (leader, address) =
            connect_first(source, host, |address| connect(source, password, address)).await?;
        let moment = begin(&leader, logged).await.map_err(explain)?;
        let catalog =
            Catalog::read(&leader, &source.rows, options, logged).await.map_err(explain)?;

        let mut sql = Sql::new(&source.rows, &catalog.shape, '"');
        if logged.is_some_and(|table| !table.is_partitioned) {
            // The log has the rows of a table that inherits from it under that table's name.
            sql.from.insert_str(0, "ONLY ");
        }
        let shares = sql.shares(source, &catalog.shape, |column| {
            format!("hashtext({column}::text) & 2147483647")
        })?;
        let others =
            followers(source, password, address, &leader, shares.len().saturating_sub(1)).await?;
        let readers = [leader]
            .into_iter()
            .chain(others)
            .zip(shares)
            .map(|(client, share)| Reader { client: Arc::new(client), share })
            .collect();

        Ok(Self { source: source.clone(), readers, catalog, moment, sql })
    }

    fn leader(&self) -> &Client {
        &self.readers[0].client
    }

    /// `COPY` takes no parameters, so values are bound to settings of the transaction, which the
    /// condition reads.
    async fn condition(&self, client: &Client, range: &RowRange) -> Result<String> {
        let mut values = Vec::new();
        let condition = self.sql.condition(range, "now()", |column, value| {
            values.push(value.to_owned());
            format!(
                "current_setting('lakemark.value{}')::{}",
                values.len(),
                self.catalog.type_names[column]
            )
        });

        if !values.is_empty() {
            client
                .execute(BIND_VALUES, &[&values])
                .await
                .map_err(|error| explain(&self.source, &error))?;
        }
        Ok(condition)
    }
}

#[async_trait]
impl Session for Snapshot {
    fn shape(&self) -> &TableShape {
        &self.catalog.shape
    }

    fn moment(&self) -> Moment {
        self.moment
    }

    async fn key_at(&self, range: &RowRange, offset: u64, from_end: bool) -> Result<Option<Bound>> {
        let condition = self.condition(self.leader(), range).await?;
        let query = self
            .sql
            .key_at(&range.keys, &condition, offset, from_end, |column| format!("{column}::text"));

        let row = self.leader().query_opt(&query, &[]).await;
        row.and_then(|row| {
            row.map(|row| (0..row.len()).map(|index| row.try_get(index)).collect()).transpose()
        })
        .map_err(|error| explain(&self.source, &error))
    }

    async fn count_null_keys(&self, keys: &[SortKey]) -> Result<u64> {
        let row = self.leader().query_one(&self.sql.count_null_keys(keys), &[]).await;
        row.and_then(|row| row.try_get(0))
            .map(i64::cast_unsigned)
            .map_err(|error| explain(&self.source, &error))
    }

    async fn read(&self, range: &RowRange) -> Result<BoxStream<'_, Result<Bytes>>> {
        let list = self.catalog.selections.join(", ");
        let mut reads = Vec::new();
        for Reader { client, share } in &self.readers {
            let condition = self.condition(client, range).await?;
            let query = format!(
                "COPY (SELECT {list} FROM {} WHERE {condition} AND {share}) TO STDOUT",
                self.sql.from
            );
            let client = client.clone();
            let source = self.source.clone();
            reads.push(move |pieces: Pieces| async move {
                copy(&source, &client, &query, pieces).await
            });
        }
        Ok(merged(reads))
    }
}
