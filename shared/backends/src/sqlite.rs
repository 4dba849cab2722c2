//! The embedded ledger. SQLite's locks make its conditional writes safe across processes.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use lakemark_core::{
    Error, Result,
    ports::{Item, Key, Ledger, Span, Write, Written},
};
use rusqlite::{Connection, ErrorCode, OptionalExtension, Row, TransactionBehavior, params};

use crate::{blocking, folder::make_folder};

const FILE: &str = "ledger.sqlite";
const SET_UP: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS items (
        pk TEXT NOT NULL, sk TEXT NOT NULL, \
        revision INTEGER NOT NULL, writer TEXT NOT NULL, \
        format INTEGER NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (pk, sk)
    ) WITHOUT ROWID";
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
const SET_UP_RETRIES: u32 = 500;
const SET_UP_PAUSE: Duration = Duration::from_millis(10);
/// As SQLite's `LIMIT` spells it.
const NO_LIMIT: i64 = -1;

/// A ledger in one file, which any number of processes may share.
pub struct SqliteLedger {
    path: PathBuf,
    /// Opened on first use.
    connection: Arc<Mutex<Option<Connection>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    Write,
}

fn unusable(path: &Path, cause: impl Display) -> Error {
    Error::blocked(format!(
        "the ledger {} cannot be used: {cause}. Check its permissions and the disk, or restore it \
         from a backup",
        path.display()
    ))
}

fn failed(path: &Path, cause: &rusqlite::Error) -> Error {
    if is_busy(cause) {
        Error::transient(format!("the ledger {} is locked by another process", path.display()))
    } else {
        unusable(path, cause)
    }
}

fn is_busy(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked))
}

fn open(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;

    // Turning the log on does not wait for other processes as other statements do.
    for _ in 0..SET_UP_RETRIES {
        match connection.execute_batch(SET_UP) {
            Err(error) if is_busy(&error) => std::thread::sleep(SET_UP_PAUSE),
            other => return other.map(|()| connection),
        }
    }
    connection.execute_batch(SET_UP).map(|()| connection)
}

fn item(row: &Row) -> rusqlite::Result<Item> {
    Ok(Item {
        revision: row.get::<_, i64>(0)?.cast_unsigned(),
        writer: row.get(1)?,
        format: row.get(2)?,
        body: row.get(3)?,
    })
}

fn get(connection: &Connection, key: &Key) -> rusqlite::Result<Option<Item>> {
    connection
        .prepare_cached("SELECT revision, writer, format, body FROM items WHERE pk = ? AND sk = ?")?
        .query_row([&key.partition, &key.sort], item)
        .optional()
}

/// Makes one write, if its condition holds.
fn apply(
    connection: &Connection,
    Write { key, expected, item }: &Write,
) -> rusqlite::Result<Written> {
    let found = get(connection, key)?;
    if found.as_ref().map(|found| found.revision) != *expected {
        return Ok(Written::Refused(found));
    }

    match item {
        Some(item) => connection
            .prepare_cached("INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?, ?, ?)")?
            .execute(params![
                key.partition,
                key.sort,
                item.revision.cast_signed(),
                item.writer,
                item.format,
                item.body
            ])?,
        None => connection
            .prepare_cached("DELETE FROM items WHERE pk = ? AND sk = ?")?
            .execute([&key.partition, &key.sort])?,
    };
    Ok(Written::Done)
}

impl SqliteLedger {
    /// Nothing is made in `folder` before the first write.
    pub fn new(folder: impl AsRef<Path>) -> Self {
        Self { path: folder.as_ref().join(FILE), connection: Arc::default() }
    }

    /// `None` for a read of a ledger that does not exist.
    async fn with<T: Send + 'static>(
        &self,
        access: Access,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let path = self.path.clone();
        let connection = self.connection.clone();
        blocking(move || {
            let is_absent = || path.try_exists().is_ok_and(|exists| !exists);
            let mut slot = connection.lock().unwrap_or_else(PoisonError::into_inner);
            let connection = match &mut *slot {
                Some(connection) => connection,
                None if access == Access::Read && is_absent() => return Ok(None),
                none => {
                    let folder = path.parent().unwrap_or(&path);
                    make_folder(folder).map_err(|cause| unusable(&path, cause))?;
                    none.insert(open(&path).map_err(|cause| failed(&path, &cause))?)
                }
            };
            work(connection).map(Some).map_err(|cause| failed(&path, &cause))
        })
        .await
    }
}

#[async_trait]
impl Ledger for SqliteLedger {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Item>>> {
        let count = keys.len();
        let keys = keys.to_vec();
        let read = move |connection: &mut Connection| {
            let transaction = connection.transaction()?;
            keys.iter().map(|key| get(&transaction, key)).collect()
        };
        Ok(self.with(Access::Read, read).await?.unwrap_or_else(|| vec![None; count]))
    }

    async fn range(&self, span: &Span) -> Result<Vec<(String, Item)>> {
        let Span { partition, between, descending, limit } = span.clone();
        let (first, last) =
            between.unwrap_or_else(|| (String::new(), char::MAX.to_string().repeat(2)));
        let sql = format!(
            "SELECT revision, writer, format, body, sk FROM items WHERE pk = ? AND sk BETWEEN ? \
             AND ? ORDER BY sk {} LIMIT ?",
            if descending { "DESC" } else { "ASC" }
        );
        let limit = limit.and_then(|limit| i64::try_from(limit).ok()).unwrap_or(NO_LIMIT);

        let read = move |connection: &mut Connection| {
            connection
                .prepare_cached(&sql)?
                .query_map(params![partition, first, last, limit], |row| {
                    Ok((row.get(4)?, item(row)?))
                })?
                .collect()
        };
        Ok(self.with(Access::Read, read).await?.unwrap_or_default())
    }

    async fn purge(&self) -> Result<()> {
        let purge = |connection: &mut Connection| {
            connection.execute_batch("VACUUM")?;
            connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0))
        };
        match self.with(Access::Write, purge).await? {
            Some(true) => Err(Error::transient(format!(
                "the ledger {} is being read by another process",
                self.path.display()
            ))),
            _ => Ok(()),
        }
    }

    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>> {
        let writes = writes.to_vec();
        let write = move |connection: &mut Connection| {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let outcomes = writes
                .iter()
                .map(|write| apply(&transaction, write))
                .collect::<rusqlite::Result<_>>()?;
            transaction.commit().map(|()| outcomes)
        };
        Ok(self.with(Access::Write, write).await?.unwrap_or_default())
    }
}
