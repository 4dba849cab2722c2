//! MySQL and MariaDB. They cannot share a snapshot, so parallel readers each start theirs just
//! after the first.

mod values;

use std::{net::IpAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{future::try_join_all, stream::BoxStream};
use lakemark_core::{
    Error, ReadOptions, Result,
    config::{DatabaseSource, Rows, Tls},
    ports::{Bound, Moment, RowRange, Session, SortKey, SourceColumn, TableName, TableShape, Time},
    same_name,
};
use mysql_async::{Conn, Opts, OptsBuilder, Row, SslOpts, prelude::Queryable};
use tokio::sync::Mutex;
use values::{describe, print_row};

use super::{
    Trouble, ciphers, connect_first, failed, in_time, is_about_tls,
    pieces::{Pieces, merged},
    positions,
    sql::{Sql, quoted, relation, table_name},
    unreadable_tls_ca,
};
use crate::with_causes;

const NEEDS_PRIVILEGE: u16 = 1227;
/// A table, or one of its columns, may not be read.
const FORBIDDEN: [u16; 2] = [1142, 1143];
const READABLE: &str = "SELECT column_name FROM information_schema.columns \
    WHERE table_schema = coalesce(?, database()) AND table_name = ? AND privileges LIKE '%select%' \
    ORDER BY ordinal_position";
const BEGIN: [&str; 4] = [
    "SET NAMES utf8mb4",
    "SET time_zone = '+00:00', net_write_timeout = 900, lock_wait_timeout = 30",
    "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",
    "START TRANSACTION READ ONLY, WITH CONSISTENT SNAPSHOT",
];
const NOW: &str = "SELECT CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS SIGNED)";
const OLDEST_AGE: &str = "SELECT TIMESTAMPDIFF(SECOND, MIN(trx_started), NOW()) \
    FROM information_schema.innodb_trx WHERE trx_is_read_only = 0";
const PRIMARY_KEY: &str = "SELECT column_name FROM information_schema.statistics \
    WHERE table_schema = coalesce(?, database()) AND table_name = ? AND index_name = 'PRIMARY' \
    ORDER BY seq_in_index";
const TABLES: &str = "SELECT table_schema, table_name FROM information_schema.tables \
    WHERE table_type IN ('BASE TABLE', 'SYSTEM VERSIONED') \
    AND table_schema NOT IN ('mysql', 'sys', 'performance_schema')";
/// The server gives a transaction's start in whole seconds, from a list that may be a moment old.
const MARGIN: Duration = Duration::from_secs(2);

/// A connection, and the condition for its share of the rows.
struct Reader {
    connection: Arc<Mutex<Conn>>,
    share: String,
}

/// A read-only transaction on each of one or more connections.
pub(super) struct Snapshot {
    source: DatabaseSource,
    /// The first also answers the queries about keys.
    readers: Vec<Reader>,
    shape: TableShape,
    moment: Moment,
    sql: Sql,
    /// Of each column: what stands for a value, such that it is compared exactly.
    placeholders: Vec<&'static str>,
}

/// Sorts the driver's error by the server's code for it.
fn explain(source: &DatabaseSource, error: &mysql_async::Error) -> Error {
    let mysql_async::Error::Server(refusal) = error else {
        let cause = with_causes(error);
        let trouble = if is_about_tls(&cause) { Trouble::Tls } else { Trouble::Unreachable };
        return failed(source, trouble, cause);
    };
    let trouble = match refusal.code {
        1045 | 1698 => Trouble::Login,
        1049 | 1054 | 1146 => Trouble::Missing,
        1044 | 1142 | 1143 => Trouble::Forbidden,
        // Too many connections, a shutdown, a lock, a kill, a changed table or a time limit.
        1040 | 1053 | 1205 | 1213 | 1317 | 1412 | 1927 | 1969 | 3024 => Trouble::Busy,
        _ => Trouble::Other,
    };
    failed(source, trouble, &refusal.message)
}

fn tls(source: &DatabaseSource) -> Result<Option<SslOpts>> {
    let certificates: Vec<Vec<u8>> = match (&source.tls_ca, source.tls) {
        (_, Tls::Disable) => return Ok(None),
        (Some(path), _) => {
            vec![std::fs::read(path).map_err(|cause| unreadable_tls_ca(path, cause))?]
        }
        (None, _) => {
            let native = rustls_native_certs::load_native_certs().certs;
            native.into_iter().map(|root| root.to_vec()).collect()
        }
    };
    let roots = certificates.into_iter().map(Into::into).collect();
    Ok(Some(SslOpts::default().with_root_certs(roots).with_disable_built_in_roots(true)))
}

fn parse_url(source: &DatabaseSource) -> Result<Opts> {
    Opts::from_url(&source.url.replacen("mariadb://", "mysql://", 1))
        .map_err(|cause| Error::config(format!("{} is not a MySQL URL: {cause}", source.url)))
}

/// `address` takes the place of resolving the host's name, which TLS still checks.
async fn connect(
    source: &DatabaseSource,
    password: Option<&str>,
    address: Option<IpAddr>,
) -> Result<Conn> {
    let options = OptsBuilder::from_opts(parse_url(source)?)
        .pass(password)
        .prefer_socket(false)
        .resolved_ips(address.map(|address| [address]))
        .ssl_opts(tls(source)?);

    // The driver asks for the process's default, which may be set already.
    ciphers().install_default().ok();
    in_time(source, Conn::new(options)).await?.map_err(|error| explain(source, &error))
}

async fn begin(mut connection: Conn) -> mysql_async::Result<Conn> {
    for statement in BEGIN {
        connection.query_drop(statement).await?;
    }
    Ok(connection)
}

/// The server's time.
async fn now(connection: &mut Conn) -> mysql_async::Result<Time> {
    let micros: Option<i64> = connection.query_first(NOW).await?;
    Ok(micros.and_then(Time::from_timestamp_micros).unwrap_or_default())
}

/// A time at or before which the oldest open transaction that may write began.
async fn oldest_start(connection: &mut Conn) -> mysql_async::Result<Option<Time>> {
    // Transactions are listed in the system's zone, whatever the session's is.
    connection.query_drop("SET time_zone = 'SYSTEM'").await?;
    let before = now(connection).await?;

    let age = match connection.query_first::<Option<i64>, _>(OLDEST_AGE).await {
        // Without PROCESS, the overlap alone guards against late commits.
        Err(mysql_async::Error::Server(refusal)) if refusal.code == NEEDS_PRIVILEGE => None,
        other => other?.flatten(),
    };
    Ok(age.map(|seconds| before - Duration::from_secs(seconds.max(0).cast_unsigned()) - MARGIN))
}

/// The columns that `list` selects, each with its placeholder.
async fn columns_of(
    connection: &mut Conn,
    list: &str,
    rows: &Rows,
) -> mysql_async::Result<Vec<(SourceColumn, &'static str)>> {
    let query = format!("SELECT {list} FROM {} s LIMIT 0", relation(rows, '`'));
    let no_rows = connection.exec_iter(query, ()).await?;
    let columns = no_rows.columns_ref().iter().map(describe).collect();
    no_rows.drop_result().await?;
    Ok(columns)
}

/// All columns, or else those that the user may read. The server does not tell which others there
/// are, so only `select` can show that none of them is wanted.
async fn readable_columns(
    connection: &mut Conn,
    rows: &Rows,
    options: &ReadOptions,
) -> mysql_async::Result<Vec<(SourceColumn, &'static str)>> {
    let all = columns_of(connection, "*", rows).await;
    let (Err(mysql_async::Error::Server(refusal)), Rows::Table(table)) = (&all, rows) else {
        return all;
    };
    if !FORBIDDEN.contains(&refusal.code) || options.select.is_empty() {
        return all;
    }
    let readable: Vec<String> = connection.exec(READABLE, table_name(table)).await?;
    let is_readable = |wanted: &String| {
        readable
            .iter()
            .any(|name| same_name(name, wanted) || same_name(options.renamed(name), wanted))
    };
    let declared =
        options.columns.iter().filter(|column| !column.implied).map(|column| &column.name);
    if !options.select.iter().chain(declared).all(is_readable) {
        return all;
    }
    let list: Vec<_> = readable.iter().map(|name| quoted(name, '`')).collect();
    columns_of(connection, &list.join(", "), rows).await
}

/// The shape of `rows`, and the placeholder of each column.
async fn probe(
    connection: &mut Conn,
    rows: &Rows,
    options: &ReadOptions,
) -> mysql_async::Result<(TableShape, Vec<&'static str>)> {
    let (columns, placeholders) =
        readable_columns(connection, rows, options).await?.into_iter().unzip();

    let mut shape = TableShape { columns, primary_key: Vec::new() };
    if let Rows::Table(table) = rows {
        let names: Vec<String> = connection.exec(PRIMARY_KEY, table_name(table)).await?;
        // A part of a key is no key.
        shape.primary_key = Some(positions(&shape, &names))
            .filter(|key| key.len() == names.len())
            .unwrap_or_default();
    }
    Ok((shape, placeholders))
}

/// The server lists only those on which the user has some privilege.
pub(super) async fn tables(
    source: &DatabaseSource,
    password: Option<&str>,
) -> Result<Vec<TableName>> {
    let list = async |mut connection: Conn| {
        connection.query_drop(BEGIN[0]).await?;
        let named = |(schema, name)| TableName { schema: Some(schema), name };
        let tables = connection.query_map(TABLES, named).await?;
        connection.disconnect().await.map(|()| tables)
    };
    list(connect(source, password, None).await?).await.map_err(|error| explain(source, &error))
}

impl Snapshot {
    pub(super) async fn open(
        source: &DatabaseSource,
        password: Option<String>,
        read: &ReadOptions,
    ) -> Result<Self> {
        let password = password.as_deref();
        let explain = |error| explain(source, &error);

        let options = parse_url(source)?;
        let host = Some(options.ip_or_hostname());
        let (mut leader, address) =
            connect_first(source, host, |address| connect(source, password, address)).await?;
        // Before the snapshot: a transaction that it misses must still be open, or not yet begun,
        // when this is asked.
        let oldest_start = oldest_start(&mut leader).await.map_err(explain)?;
        let mut leader = begin(leader).await.map_err(explain)?;
        let now = now(&mut leader).await.map_err(explain)?;
        let moment = Moment { now, oldest_start, next_id: 0, oldest_id: 0 };
        let (shape, placeholders) =
            probe(&mut leader, &source.rows, read).await.map_err(explain)?;

        let sql = Sql::new(&source.rows, &shape, '`');
        let shares = sql.shares(source, &shape, |column| format!("CRC32({column})"))?;
        let others = try_join_all((1..shares.len()).map(|_| async move {
            begin(connect(source, password, address).await?).await.map_err(explain)
        }))
        .await?;
        let readers = [leader]
            .into_iter()
            .chain(others)
            .zip(shares)
            .map(|(connection, share)| Reader {
                connection: Arc::new(Mutex::new(connection)),
                share,
            })
            .collect();

        Ok(Self { source: source.clone(), readers, shape, moment, sql, placeholders })
    }

    fn leader(&self) -> &Mutex<Conn> {
        &self.readers[0].connection
    }

    /// The condition for `range`, and the values of its placeholders.
    fn condition(&self, range: &RowRange) -> (String, Vec<String>) {
        let mut values = Vec::new();
        let condition = self.sql.condition(range, "NOW(6)", |column, value| {
            values.push(value.to_owned());
            self.placeholders[column].to_owned()
        });
        (condition, values)
    }
}

#[async_trait]
impl Session for Snapshot {
    fn shape(&self) -> &TableShape {
        &self.shape
    }

    fn moment(&self) -> Moment {
        self.moment
    }

    async fn key_at(&self, range: &RowRange, offset: u64, from_end: bool) -> Result<Option<Bound>> {
        let (condition, values) = self.condition(range);
        let query = self.sql.key_at(&range.keys, &condition, offset, from_end, |column| {
            format!("CAST({column} AS CHAR)")
        });

        let row: Option<Row> = self
            .leader()
            .lock()
            .await
            .exec_first(query, values)
            .await
            .map_err(|error| explain(&self.source, &error))?;
        row.map(|row| {
            row.unwrap()
                .into_iter()
                .map(|value| mysql_async::from_value_opt(value).map_err(Error::bug))
                .collect()
        })
        .transpose()
    }

    async fn count_null_keys(&self, keys: &[SortKey]) -> Result<u64> {
        let count = self.leader().lock().await.query_first(self.sql.count_null_keys(keys)).await;
        count.map(Option::unwrap_or_default).map_err(|error| explain(&self.source, &error))
    }

    async fn read(&self, range: &RowRange) -> Result<BoxStream<'_, Result<Bytes>>> {
        let (condition, values) = self.condition(range);
        let read = |Reader { connection, share }: &Reader| {
            let query = format!(
                "SELECT {} FROM {} WHERE {condition} AND {share}",
                self.sql.columns.join(", "),
                self.sql.from
            );
            let connection = connection.clone();
            let source = self.source.clone();
            let values = values.clone();
            let shape = self.shape.clone();

            move |mut pieces: Pieces| async move {
                let mut connection = connection.lock().await;
                let mut rows = connection
                    .exec_iter(query, values)
                    .await
                    .map_err(|error| explain(&source, &error))?;
                while let Some(row) = rows.next().await.map_err(|error| explain(&source, &error))? {
                    print_row(&row, &shape.columns, &mut pieces.lines).map_err(Error::bug)?;
                    pieces.send_if_full().await?;
                }
                pieces.finish().await
            }
        };
        Ok(merged(self.readers.iter().map(read)))
    }
}
