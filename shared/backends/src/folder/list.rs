//! Listing folders in the order in which S3 lists keys.

use std::{
    collections::VecDeque,
    fs::{self, DirEntry},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    vec,
};

use lakemark_core::{
    Result,
    ports::{Object, Page},
};

use super::{failed, is_absent, object};

const PAGE_FILES: usize = 25_000;
/// A listing that is given up leaves its walk behind, so only the latest few are kept.
const MAX_PAUSED: usize = 4;

/// The walks that are between two pages. Without them, each page would read and sort its folders
/// again, and a large folder would take time by the square of its size.
#[derive(Default)]
pub(super) struct Walks(Mutex<Paused>);

#[derive(Default)]
struct Paused {
    count: u64,
    /// By the token of the next page.
    walks: VecDeque<(String, Walk)>,
}

impl Walks {
    fn paused(&self) -> MutexGuard<'_, Paused> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// As `Store::list`. A token is a number for its walk, a space, and the last location so far.
    pub(super) fn page(&self, prefix: &str, after: &str, token: Option<&str>) -> Result<Page> {
        let kept = {
            let walks = &mut self.paused().walks;
            let place = walks.iter().position(|(own, _)| Some(own.as_str()) == token);
            place.and_then(|place| walks.remove(place))
        };
        let last = token.and_then(|token| token.split_once(' ')).map(|(_, last)| last);
        let mut walk = match kept {
            Some((_, walk)) => walk,
            None => Walk::start(prefix, last.unwrap_or(after))?,
        };

        let mut page = Page::default();
        while page.objects.len() < PAGE_FILES {
            let Some(object) = walk.next()? else { return Ok(page) };
            page.objects.push(object);
        }
        let mut paused = self.paused();
        paused.count += 1;
        let token = format!("{} {}", paused.count, page.objects[PAGE_FILES - 1].location);
        paused.walks.truncate(MAX_PAUSED - 1);
        paused.walks.push_front((token.clone(), walk));
        Ok(Page { next: Some(token), ..page })
    }
}

/// Something in a folder.
struct Child {
    /// A folder's ends with a slash, so that it sorts as the keys within it do.
    location: String,
    entry: DirEntry,
    is_link: bool,
}

/// A folder that a walk is within.
struct Level {
    /// Its path without links. `None` if it is gone or closed.
    real: Option<PathBuf>,
    is_link: bool,
    rest: vec::IntoIter<Child>,
}

/// A depth-first walk over the files whose location starts with `prefix` and sorts after `after`.
struct Walk {
    prefix: String,
    after: String,
    levels: Vec<Level>,
}

impl Walk {
    fn start(prefix: &str, after: &str) -> Result<Self> {
        let folder = &prefix[..prefix.rfind('/').map_or(0, |slash| slash + 1)];
        let mut walk = Self { prefix: prefix.into(), after: after.into(), levels: Vec::new() };
        walk.enter(Path::new(folder), folder, false)?;
        Ok(walk)
    }

    fn next(&mut self) -> Result<Option<Object>> {
        while let Some(level) = self.levels.last_mut() {
            match level.rest.next() {
                None => drop(self.levels.pop()),
                Some(child) if child.location.ends_with('/') => {
                    self.enter(&child.entry.path(), &child.location, child.is_link)?
                }
                Some(child) => {
                    if let Some(file) = file(child, level.real.as_deref())? {
                        return Ok(Some(file));
                    }
                }
            }
        }
        Ok(None)
    }

    /// `folder` is the location of `path`, from which it differs if a name is not UTF-8. A link is
    /// followed unless it leads back to a folder that the walk is within.
    fn enter(&mut self, path: &Path, folder: &str, is_link: bool) -> Result<()> {
        let real = path.canonicalize().ok();
        let leads_back = |target: &PathBuf| {
            let parent = self.levels.last().and_then(|parent| parent.real.as_ref());
            self.levels.iter().any(|level| level.is_link && level.real.as_ref() == Some(target))
                || parent.is_some_and(|parent| parent.starts_with(target))
        };
        if !is_link || !real.as_ref().is_some_and(leads_back) {
            let rest = self.children(path, folder)?.into_iter();
            self.levels.push(Level { real, is_link, rest });
        }
        Ok(())
    }

    /// Those that belong in the listing or may hold files that do, in order.
    fn children(&self, path: &Path, folder: &str) -> Result<Vec<Child>> {
        let entries = match fs::read_dir(path) {
            Err(cause) if is_absent(&cause) => return Ok(Vec::new()),
            other => other.map_err(|cause| failed("list", path, &cause))?,
        };

        let mut children = Vec::new();
        for entry in entries {
            let entry = entry.map_err(|cause| failed("list", path, &cause))?;
            let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
            let is_folder = if is_link {
                entry.path().is_dir()
            } else {
                entry.file_type().is_ok_and(|kind| kind.is_dir())
            };
            let slash = if is_folder { "/" } else { "" };
            let location = [folder, &entry.file_name().to_string_lossy(), slash].concat();

            let is_ahead =
                location > self.after || (is_folder && self.after.starts_with(&location));
            if is_ahead && location.starts_with(&self.prefix) {
                children.push(Child { location, entry, is_link });
            }
        }
        children
            .sort_unstable_by(|a, b| a.location[folder.len()..].cmp(&b.location[folder.len()..]));
        Ok(children)
    }
}

/// As `Store::children`.
pub(super) fn children(folder: &str) -> Result<Vec<String>> {
    let children = Walk::start(folder, "")?.levels.into_iter().flat_map(|level| level.rest);
    Ok(children.map(|child| child.location).collect())
}

/// `None` if `child` is no file. `folder` is the path of its folder without links.
fn file(child: Child, folder: Option<&Path>) -> Result<Option<Object>> {
    let Child { location, entry, is_link } = child;
    let real = if is_link {
        entry.path().canonicalize().ok()
    } else {
        // A name that is not UTF-8 must be spelt as in `location`, or it would seem a link.
        folder.map(|folder| folder.join(entry.file_name()).to_string_lossy().into_owned().into())
    };
    let metadata = if is_link { fs::metadata(entry.path()) } else { entry.metadata() };
    match metadata {
        // Anything else is a socket, a pipe or a device.
        Ok(metadata) => Ok(metadata.is_file().then(|| object(location, real, &metadata))),
        // It has just been renamed, or is a link to nothing.
        Err(cause) if is_absent(&cause) || is_link => Ok(None),
        Err(cause) => Err(failed("look at", &location, &cause)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_page_is_the_same_whether_or_not_its_walk_was_kept() {
        let folder = tempfile::tempdir().unwrap();
        let prefix = format!("{}/", folder.path().display());
        let names: Vec<_> = (0..PAGE_FILES + 2).map(|n| format!("{prefix}a {n:05}")).collect();
        names.iter().for_each(|name| fs::write(name, "").unwrap());

        let walks = Walks::default();
        let token = walks.page(&prefix, "", None).unwrap().next;
        for _ in ["kept", "begun again"] {
            let Page { objects, next } = walks.page(&prefix, "", token.as_deref()).unwrap();
            let locations: Vec<_> = objects.into_iter().map(|object| object.location).collect();
            assert_eq!((&locations[..], next), (&names[PAGE_FILES..], None));
        }
    }
}
