//! Which modules of a crate may use each other.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::Result;
use syn::visit::{self, Visit};

use crate::sources::{Package, packages, rust_files};

/// A path from the crate's root.
type Module = Vec<String>;

/// Collects the paths in a file, leaving out its tests.
#[derive(Default)]
struct Paths(Vec<Vec<String>>);

impl Visit<'_> for Paths {
    /// Only tests are inline modules.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    /// `pub(super)` uses nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&item.tree, &[]);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.0.push(path.segments.iter().map(|it| it.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

impl Paths {
    fn add_tree(&mut self, tree: &syn::UseTree, prefix: &[String]) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            syn::UseTree::Path(path) => self.add_tree(&path.tree, &with(&path.ident)),
            syn::UseTree::Group(group) => {
                group.items.iter().for_each(|it| self.add_tree(it, prefix))
            }
            syn::UseTree::Name(name) => self.0.push(with(&name.ident)),
            syn::UseTree::Rename(rename) => self.0.push(with(&rename.ident)),
            syn::UseTree::Glob(_) => self.0.push(prefix.to_vec()),
        }
    }
}

/// The paths in each module of a package's library, except its test modules.
fn paths_by_module(package: &Package) -> Result<BTreeMap<Module, Paths>> {
    let (src, mut modules) = (package.dir.join("src"), BTreeMap::new());
    for file in rust_files(&src)? {
        let relative = file.strip_prefix(&src)?.with_extension("");
        let mut module = Module::from_iter(relative.iter().map(|it| it.display().to_string()));
        module.pop_if(|name| name == "mod" || name == "lib");
        if !module.iter().any(|name| name == "tests" || name == "bin") {
            let mut paths = Paths::default();
            paths.visit_file(&syn::parse_file(&fs::read_to_string(&file)?)?);
            modules.insert(module, paths);
        }
    }
    Ok(modules)
}

/// Each module with another that it uses.
fn uses(modules: &BTreeMap<Module, Paths>) -> Vec<(Module, Module)> {
    let resolve = |from: &Module, path: &[String]| {
        let is_child = modules.contains_key(&[from, &path[..1]].concat());
        if !is_child && !["crate", "self", "super"].contains(&path[0].as_str()) {
            return None;
        }
        let mut to = from.clone();
        for name in path {
            match name.as_str() {
                "crate" => to.clear(),
                "super" => drop(to.pop()),
                "self" => {}
                _ => to.push(name.clone()),
            }
        }
        (0..=to.len()).rev().map(|length| to[..length].to_vec()).find(|it| modules.contains_key(it))
    };
    let edges = modules.iter().flat_map(|(from, paths)| {
        paths.0.iter().filter_map(|path| Some((from.clone(), resolve(from, path)?)))
    });
    edges.filter(|(from, to)| from != to).collect()
}

/// The uses that are part of a cycle. A folder counts as one module to those outside it.
fn cycles(uses: &[(Module, Module)]) -> BTreeSet<(String, String)> {
    let between_siblings = |(from, to): &(Module, Module)| {
        let depth = from.iter().zip(to).take_while(|(a, b)| a == b).count() + 1;
        [from, to].map(|it| it[..depth.min(it.len())].join("::")).into()
    };
    let mut edges: BTreeSet<(String, String)> = uses.iter().map(between_siblings).collect();
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| {
            before.iter().any(|it| it.0 == *to) && before.iter().any(|it| it.1 == *from)
        });
        if edges.len() == before.len() {
            return edges;
        }
    }
}

fn product() -> Result<impl Iterator<Item = Package>> {
    Ok(packages()?.into_iter().filter(|package| package.metadata["publish"].is_null()))
}

#[test]
fn a_cycle_is_found_between_files_between_folders_and_with_a_parent() {
    let module = |path: &str| Module::from_iter(path.split_terminator('/').map(str::to_owned));
    let has_cycle =
        |uses: [(&str, &str); 2]| !cycles(&uses.map(|(a, b)| (module(a), module(b)))).is_empty();
    assert!(has_cycle([("a", "b"), ("b", "a")]));
    assert!(has_cycle([("a/x", "b/x"), ("b/y", "a/y")]));
    assert!(has_cycle([("a", "a/x"), ("a/x", "a")]));
    assert!(!has_cycle([("a", "a/x"), ("a/x", "b")]));
}

#[test]
fn no_modules_form_a_cycle() -> Result<()> {
    let mut found = Vec::new();
    for package in product()? {
        let uses = uses(&paths_by_module(&package)?);
        assert!(!uses.is_empty() || package.name == "berth-link", "{} was not read", package.name);
        found.extend(
            cycles(&uses).iter().map(|(from, to)| format!("{}: {from} uses {to}", package.name)),
        );
    }
    assert!(found.is_empty(), "{found:#?}");
    Ok(())
}

/// A re-export cannot be deprecated, so the compiler would not warn of one.
#[test]
fn the_product_uses_nothing_of_a_compat_module() -> Result<()> {
    let config_root = [
        "settings",
        "request",
        "names",
        "MAX_SPEC_BYTES",
        "CgroupPath",
        "CgroupPathError",
        "CpuSet",
        "CpuListError",
        "Size",
        "SizeError",
        "Quoted",
        "plain",
        "is_unprintable",
    ];
    for package in product()? {
        for (module, paths) in paths_by_module(&package)? {
            if module.first().is_none_or(|name| name == "compat") {
                continue;
            }
            for path in paths.0 {
                let is_compat = path.iter().any(|name| name == "compat")
                    || path[0] == "berth_hooks"
                    || path[0] == "berth_config" && !config_root.contains(&path[1].as_str());
                assert!(
                    !is_compat,
                    "{}: {} uses {}",
                    package.name,
                    module.join("::"),
                    path.join("::")
                );
            }
        }
    }
    Ok(())
}
