//! The modules of `lakemark-core` import only from the layers beneath them. The compiler allows
//! cycles between the modules of one crate, so a test has to forbid them.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use syn::{UseTree, visit::Visit};

/// From the bottom up, as `docs/architecture.md` draws them. Modules of one layer may not import
/// each other.
const LAYERS: &[&[&str]] = &[
    &["model"],
    &["config"],
    &["ports"],
    &["ledger", "table", "shape"],
    &["notify"],
    &["commit"],
    &["write"],
    &["rewrite"],
    &["ingest"],
    &["maintenance"],
    &["scheduler"],
    &["inspect"],
    &["job"],
    &["query", "erase"],
];

/// Every path that a file imports or spells out, by segments.
#[derive(Default)]
struct Paths(Vec<Vec<String>>);

impl Paths {
    fn of(source: &str) -> Self {
        let mut paths = Self::default();
        paths.visit_file(&syn::parse_file(source).unwrap());
        paths
    }

    fn add_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_tree(&with(&path.ident), &path.tree),
            UseTree::Name(name) => self.0.push(with(&name.ident)),
            UseTree::Rename(rename) => self.0.push(with(&rename.ident)),
            UseTree::Glob(_) => self.0.push(prefix.to_vec()),
            UseTree::Group(group) => group.items.iter().for_each(|one| self.add_tree(prefix, one)),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }

    /// A test may build what it needs from any layer.
    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        if module.ident != "tests" {
            syn::visit::visit_item_mod(self, module);
        }
    }
}

struct Core {
    root: PathBuf,
    /// The module behind each name that `lib.rs` exports.
    exports: BTreeMap<String, String>,
}

impl Core {
    fn read() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/core/src");
        let paths = Paths::of(&fs::read_to_string(root.join("lib.rs")).unwrap()).0;
        let exports = paths.into_iter().filter(|path| path.len() > 1);
        let exports = exports.map(|path| (path[path.len() - 1].clone(), path[0].clone())).collect();
        Self { root, exports }
    }

    /// The modules that `source` imports against the layers, if it stands at `file`.
    fn upward_imports(&self, file: &Path, source: &str) -> Vec<String> {
        let place = file.with_extension("");
        let place: Vec<_> = place.iter().map(|name| name.to_str().unwrap()).collect();
        let depth = place.iter().filter(|name| **name != "mod").count();
        let own = layer_of(place[0]).unwrap_or_else(|| panic!("give `{}` a layer", place[0]));

        let from_root = |path: &Vec<String>| {
            let supers = path.iter().take_while(|segment| *segment == "super").count();
            let skipped =
                if path.first()? == "crate" { 1 } else { Some(supers).filter(|n| *n == depth)? };
            let name = path.get(skipped)?;
            Some(self.exports.get(name).unwrap_or(name).clone())
        };
        let is_upward = |module: &String| {
            module != place[0] && layer_of(module).is_some_and(|layer| layer >= own)
        };
        Paths::of(source).0.iter().filter_map(from_root).filter(is_upward).collect()
    }
}

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

#[test]
fn imports_point_down() {
    let core = Core::read();
    let mut faults = Vec::new();
    for path in files_in(&core.root) {
        let file = path.strip_prefix(&core.root).unwrap();
        if !["lib.rs", "testing.rs", "tests.rs"].iter().any(|exempt| file.ends_with(exempt)) {
            let modules = core.upward_imports(file, &fs::read_to_string(&path).unwrap());
            faults.extend(modules.iter().map(|module| format!("{}: {module}", file.display())));
        }
    }
    assert!(faults.is_empty(), "imports that do not point down:\n{}", faults.join("\n"));
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let core = Core::read();
    for (source, module) in [
        ("use crate::{model::Time, commit::{Basis, Claim}};", "commit"),
        ("use crate::table::Log as Other;", "table"),
        ("use crate::Job;", "job"),
        ("use super::super::ingest::Loader;", "ingest"),
        ("fn f() { crate::rewrite::replace() }", "rewrite"),
    ] {
        let found = core.upward_imports(Path::new("ledger/head.rs"), source);
        assert!(!found.is_empty() && found.iter().all(|one| one == module), "{source}: {found:?}");
    }
}
