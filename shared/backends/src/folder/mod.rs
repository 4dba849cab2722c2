//! Folders as a store. A file appears by rename or link, and only after it and its folder are on
//! disk.

mod list;
mod upload;

use std::{
    collections::BTreeSet,
    fs::{self, File, Metadata},
    io::{self, ErrorKind as Io, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use bytes::Bytes;
use lakemark_core::{
    Error, ErrorKind, Result,
    ports::{Creation, Object, Page, Store, Time, Upload},
};
use tempfile::NamedTempFile;
use upload::FolderUpload;

use crate::{IfExists, blocking};

const QUICK_READ: Duration = Duration::from_micros(100);

/// Locations are absolute paths, and a fingerprint is a file's size and time of change.
#[derive(Default)]
pub struct FolderStore {
    walks: Arc<list::Walks>,
    /// The last read of a whole file took less time than handing it to another thread does, as on a
    /// local disk. Reads from a network's folder must go side by side.
    reads_are_quick: Arc<AtomicBool>,
}

fn failed(verb: &str, path: impl AsRef<Path>, cause: &io::Error) -> Error {
    let remedy = match cause.kind() {
        Io::PermissionDenied => "Give this user permission",
        Io::StorageFull | Io::QuotaExceeded => "Free some space",
        _ => "Check the path and the disk",
    };
    Error::blocked(format!("cannot {verb} {}: {cause}. {remedy}", path.as_ref().display()))
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), Io::NotFound | Io::NotADirectory)
}

fn modified(metadata: &Metadata) -> Time {
    metadata.modified().map_or(Time::UNIX_EPOCH, Time::from)
}

fn fingerprint(metadata: &Metadata) -> String {
    let modified = modified(metadata);
    format!("{}:{}.{}", metadata.len(), modified.timestamp(), modified.timestamp_subsec_nanos())
}

/// `real` is the file's path without links, if that is known.
fn object(location: String, real: Option<PathBuf>, metadata: &Metadata) -> Object {
    let real = real.filter(|real| real != Path::new(&location));
    Object {
        real_location: real.map(|real| real.display().to_string()),
        location,
        size: metadata.len(),
        fingerprint: fingerprint(metadata),
        modified: modified(metadata),
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

/// Makes `folder` and those above it, each such that it survives a power cut.
pub(crate) fn make_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    make_folder(folder_of(folder))?;
    match fs::create_dir(folder) {
        Err(error) if error.kind() != Io::AlreadyExists => Err(error),
        _ => sync_folder(folder_of(folder)),
    }
}

/// Makes `path`'s folder and then acts, again if a clean-up took the empty folder in between.
fn in_folder<T>(path: &Path, act: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let attempt = || make_folder(folder_of(path)).and_then(|()| act());
    match attempt() {
        Err(error) if error.kind() == Io::NotFound => attempt(),
        other => other,
    }
}

/// A hidden file beside `path`. It starts with `path`'s name, by which clean-up knows one that a
/// crash left.
fn beside(path: &Path) -> io::Result<NamedTempFile> {
    let prefix = format!(".{}.", path.file_name().unwrap_or_default().display());
    let open = |path: &Path| File::options().write(true).create_new(true).open(path);
    in_folder(path, || {
        tempfile::Builder::new().prefix(&prefix).suffix(".tmp").make_in(folder_of(path), open)
    })
}

/// Moves `file` to `path`. `Existed` only if the file there was to be kept.
fn settle(file: NamedTempFile, path: &Path, if_exists: IfExists) -> io::Result<Creation> {
    file.as_file().sync_all()?;
    let placed = match if_exists {
        IfExists::Replace => file.persist(path),
        IfExists::Keep => file.persist_noclobber(path),
    };
    let creation = match placed {
        Err(failure) if failure.error.kind() != Io::AlreadyExists => return Err(failure.error),
        Err(_) => Creation::Existed,
        Ok(_) => Creation::Created,
    };

    // Also for another's file, on which the caller is about to rely.
    sync_folder(folder_of(path)).map(|()| creation)
}

async fn write(location: &str, bytes: Bytes, if_exists: IfExists) -> Result<Creation> {
    let path = PathBuf::from(location);
    blocking(move || {
        write_file(&path, &bytes, if_exists).map_err(|cause| failed("write", &path, &cause))
    })
    .await
}

fn write_file(path: &Path, bytes: &[u8], if_exists: IfExists) -> io::Result<Creation> {
    let mut file = beside(path)?;
    file.write_all(bytes)?;
    settle(file, path, if_exists)
}

/// Links if it can, which it cannot across file systems or over a file.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if in_folder(to, || fs::hard_link(from, to)).is_ok() {
        return sync_folder(folder_of(to));
    }

    let mut source = File::open(from)?;
    let mut file = beside(to)?;
    io::copy(&mut source, &mut file)?;
    settle(file, to, IfExists::Replace).map(drop)
}

fn delete(paths: &[PathBuf]) -> Result<()> {
    let mut folders = BTreeSet::new();
    for path in paths {
        match fs::remove_file(path) {
            Ok(()) => {
                folders.insert(folder_of(path));
            }
            Err(cause) if is_absent(&cause) => {}
            Err(cause) => return Err(failed("delete", path, &cause)),
        }
    }

    for folder in folders {
        let remaining = remove_empty_partitions(folder);
        if let Err(cause) = sync_folder(remaining)
            && !is_absent(&cause)
        {
            return Err(failed("sync", remaining, &cause));
        }
    }
    Ok(())
}

/// Removes `folder` and those above it while they are empty partitions. Returns the first to stay.
fn remove_empty_partitions(folder: &Path) -> &Path {
    for ancestor in folder.ancestors() {
        let is_partition =
            ancestor.file_name().is_some_and(|name| name.as_encoded_bytes().contains(&b'='));
        if !is_partition || fs::remove_dir(ancestor).is_err() {
            return ancestor;
        }
    }
    folder
}

/// Sorts a failed read by what it says of the file: missing or unreadable.
fn read_failed(location: &str, cause: &io::Error) -> Error {
    if !is_absent(cause) {
        Error::new(ErrorKind::Unreadable, failed("read", location, cause).to_string())
    } else if location.contains(char::REPLACEMENT_CHARACTER) {
        Error::new(ErrorKind::Unreadable, "its name is not UTF-8. Rename it")
    } else {
        Error::new(ErrorKind::Missing, format!("{location} does not exist"))
    }
}

fn read(location: &str, range: Option<Range<u64>>) -> io::Result<(Vec<u8>, Metadata)> {
    let mut file = File::open(location)?;
    let range = match range {
        Some(range) => range,
        None => 0..file.metadata()?.len(),
    };

    let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
    if range.start > 0 {
        file.seek(SeekFrom::Start(range.start))?;
    }
    (&file).take(range.end - range.start).read_to_end(&mut bytes)?;

    // Afterwards, so that a write during the read shows.
    Ok((bytes, file.metadata()?))
}

#[async_trait]
impl Store for FolderStore {
    async fn list(&self, prefix: &str, after: Option<&str>, page: Option<&str>) -> Result<Page> {
        let prefix = prefix.to_owned();
        let (after, page) = (after.unwrap_or_default().to_owned(), page.map(str::to_owned));
        let walks = self.walks.clone();
        blocking(move || walks.page(&prefix, &after, page.as_deref())).await
    }

    async fn children(&self, folder: &str) -> Result<Vec<String>> {
        let folder = folder.to_owned();
        blocking(move || list::children(&folder)).await
    }

    async fn check(&self, folder: &str) -> Result<()> {
        match fs::metadata(folder.trim_end_matches('/')) {
            Ok(metadata) if metadata.is_dir() => Ok(()),
            Ok(_) => Err(Error::config(format!(
                "{} is a file. Name its folder, and choose files with `include`",
                folder.trim_end_matches('/')
            ))),
            Err(cause) if is_absent(&cause) => Err(Error::blocked(format!(
                "the folder {folder} does not exist. Create it, or correct the path"
            ))),
            Err(cause) => Err(failed("read", folder, &cause)),
        }
    }

    async fn stat(&self, location: &str) -> Result<Option<Object>> {
        let location = location.to_owned();
        blocking(move || match fs::metadata(&location) {
            Ok(metadata) => {
                let real = fs::canonicalize(&location).ok();
                Ok(metadata.is_file().then(|| object(location, real, &metadata)))
            }
            Err(cause) if is_absent(&cause) || cause.kind() == Io::InvalidFilename => Ok(None),
            Err(cause) => Err(failed("look at", &location, &cause)),
        })
        .await
    }

    async fn may_be_same_file(&self, location: &str, earlier: &str) -> Result<bool> {
        let (location, earlier) = (location.to_owned(), earlier.to_owned());
        blocking(move || match same_file::is_same_file(&earlier, &location) {
            Err(cause) if is_absent(&cause) => Ok(true),
            other => other.map_err(|cause| failed("look at", &earlier, &cause)),
        })
        .await
    }

    async fn read(
        &self,
        location: &str,
        pinned: Option<&str>,
        range: Option<Range<u64>>,
    ) -> Result<Bytes> {
        let location = location.to_owned();
        let pinned = pinned.map(str::to_owned);
        let (are_quick, is_whole) = (self.reads_are_quick.clone(), range.is_none());
        let is_done_here = is_whole && are_quick.load(Ordering::Relaxed);
        let work = move || {
            #[expect(clippy::disallowed_methods, reason = "it only chooses a thread")]
            let began = Instant::now();
            let outcome = read(&location, range);
            are_quick.store(is_whole && began.elapsed() < QUICK_READ, Ordering::Relaxed);
            let (bytes, metadata) = outcome.map_err(|cause| read_failed(&location, &cause))?;
            if pinned.is_some_and(|pinned| pinned != fingerprint(&metadata)) {
                let message = format!("{location} changed while it was being read");
                return Err(Error::new(ErrorKind::Changed, message));
            }
            Ok(Bytes::from(bytes))
        };
        if is_done_here { work() } else { blocking(work).await }
    }

    async fn put(&self, location: &str, bytes: Bytes) -> Result<()> {
        write(location, bytes, IfExists::Replace).await.map(drop)
    }

    async fn create(&self, location: &str, bytes: Bytes) -> Result<Creation> {
        write(location, bytes, IfExists::Keep).await
    }

    async fn upload(&self, location: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new(FolderUpload::new(location.into())))
    }

    async fn copy(&self, from: &str, to: &str) -> Result<()> {
        let from = PathBuf::from(from);
        let to = PathBuf::from(to);
        blocking(move || {
            copy(&from, &to).map_err(|cause| {
                if from.exists() {
                    failed("write", &to, &cause)
                } else {
                    Error::new(ErrorKind::Missing, format!("{} does not exist", from.display()))
                }
            })
        })
        .await
    }

    async fn delete(&self, locations: &[String]) -> Result<()> {
        if locations.is_empty() {
            return Ok(());
        }
        let paths: Vec<_> = locations.iter().map(PathBuf::from).collect();
        blocking(move || delete(&paths)).await
    }
}
