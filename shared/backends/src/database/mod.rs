//! PostgreSQL, MySQL and MariaDB as sources.

mod mysql;
mod pieces;
mod postgres;
mod sql;

use std::{fmt::Display, net::IpAddr, time::Duration};

use async_trait::async_trait;
use lakemark_core::{
    Error, ErrorKind, ReadOptions, Result,
    config::DatabaseSource,
    ports::{ChangeLog, Database, Session, TableName, TableShape},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The most digits that a table's decimal can have.
const MAX_DIGITS: u8 = 38;

/// Opens a session with the kind of server that a source's URL names.
pub(crate) struct Servers;

#[async_trait]
impl Database for Servers {
    async fn open(
        &self,
        source: &DatabaseSource,
        password: Option<String>,
        options: &ReadOptions,
    ) -> Result<Box<dyn Session>> {
        Ok(if source.url.starts_with("postgres") {
            Box::new(postgres::Snapshot::open(source, password, options, None).await?)
        } else {
            Box::new(mysql::Snapshot::open(source, password, options).await?)
        })
    }

    async fn tables(
        &self,
        source: &DatabaseSource,
        password: Option<String>,
    ) -> Result<Vec<TableName>> {
        match source.url.starts_with("postgres") {
            true => postgres::tables(source, password.as_deref()).await,
            false => mysql::tables(source, password.as_deref()).await,
        }
    }

    async fn log(
        &self,
        source: &DatabaseSource,
        password: Option<String>,
    ) -> Result<Box<dyn ChangeLog>> {
        Ok(Box::new(postgres::Log::connect(source, password).await?))
    }
}

/// Why a server refused, as far as that decides the remedy.
enum Trouble {
    Login,
    Missing,
    Forbidden,
    /// Row-level security would hide some rows.
    Filtered,
    /// The database stores text without checking it, and some is not UTF-8.
    BadText,
    Tls,
    Unreachable,
    /// A lock, a limit or a conflict, which may pass.
    Busy,
    Other,
}

fn failed(source: &DatabaseSource, trouble: Trouble, cause: impl Display) -> Error {
    let remedy = match trouble {
        Trouble::Login => "Check the user in `source`, and `password`",
        Trouble::Missing => "Check the database in `source`, and `table` or `query`",
        Trouble::Forbidden => {
            "Grant the user SELECT, or name the columns that it may read in `select`"
        }
        Trouble::BadText => {
            "The database has text in another encoding. Correct it, or read through a `query` that \
             selects each such column as convert_from(convert(convert_to(COLUMN, 'SQL_ASCII'), \
             'WIN1252', 'UTF8'), 'UTF8'), with its real encoding for WIN1252"
        }
        Trouble::Filtered => {
            "Rows that it hides would be missing from the table. Read as a user with BYPASSRLS, or \
             set `allow_row_security = true` if the job is meant to see only some rows"
        }
        Trouble::Tls => {
            "Name the server's authority in `tls_ca` and use the host name of its certificate, or \
             set `tls = \"disable\"` for a server without TLS"
        }
        Trouble::Unreachable => {
            return Error::transient(format!(
                "{} cannot be reached: {cause}. Check the host, the port and the network",
                source.url
            ));
        }
        Trouble::Busy => {
            return Error::transient(format!(
                "{}: {cause}. If this lasts, check the server's locks, load and time limits",
                source.url
            ));
        }
        Trouble::Other => "Check `table` or `query`",
    };
    Error::blocked(format!("{}: {cause}. {remedy}", source.url))
}

fn is_about_tls(cause: &str) -> bool {
    ["tls", "ssl", "certificate"].iter().any(|word| cause.to_lowercase().contains(word))
}

fn unreadable_tls_ca(path: &str, cause: impl Display) -> Error {
    Error::config(format!("`tls_ca` names {path}, which cannot be read: {cause}"))
}

/// Waits for a connection, handshake and login included, but not for ever.
async fn in_time<T>(source: &DatabaseSource, connecting: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(CONNECT_TIMEOUT, connecting)
        .await
        .map_err(|_| failed(source, Trouble::Unreachable, "it does not answer"))
}

/// Makes a session's first connection, and returns it with the address for any further ones.
///
/// A name such as Aurora's reader endpoint resolves to another replica each time. Parallel reads on
/// several would not see the same rows, and an exported snapshot exists on only one.
async fn connect_first<T, F: Future<Output = Result<T>>>(
    source: &DatabaseSource,
    host: Option<&str>,
    connect: impl Fn(Option<IpAddr>) -> F,
) -> Result<(T, Option<IpAddr>)> {
    let Some(host) = host.filter(|_| source.parallel.is_some()) else {
        return Ok((connect(None).await?, None));
    };
    let unreachable = |cause: String| failed(source, Trouble::Unreachable, cause);
    let host = host.trim_matches(['[', ']']);
    let addresses = in_time(source, tokio::net::lookup_host((host, 0))).await?;

    let mut failure = unreachable("its name has no address".to_owned());
    for address in addresses.map_err(|cause| unreachable(cause.to_string()))? {
        match connect(Some(address.ip())).await {
            Err(error) if error.is(ErrorKind::Transient) => failure = error,
            other => return Ok((other?, Some(address.ip()))),
        }
    }
    Err(failure)
}

/// The indices of the columns with these names.
fn positions(shape: &TableShape, names: &[String]) -> Vec<usize> {
    names
        .iter()
        .filter_map(|name| shape.columns.iter().position(|column| column.name == *name))
        .collect()
}

#[expect(
    deprecated,
    reason = "the AWS clients use ring already, and a second library of ciphers would double the \
              build's C"
)]
fn ciphers() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
