//! Modules import only from those below them in the table of `docs/architecture.md`, and no files import each other in a
//! circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The modules in the first column of the table, from the top.
fn documented_order() -> Vec<String> {
    let page = fs::read_to_string(Path::new(ROOT).join("docs/architecture.md")).unwrap();
    let table = page.split_once("| module |").unwrap().1.lines().skip(2).take_while(|row| row.starts_with('|'));
    table.map(|row| row.split('`').nth(1).unwrap().to_owned()).collect()
}

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| sources(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then_some(path)),
    }
}

/// The names that follow `crate::`, alone or in braces.
fn imports(source: &str) -> impl Iterator<Item = &str> {
    let paths = source.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| path.trim_start().split(|it: char| !it.is_alphanumeric() && it != '_').next())
}

#[test]
fn imports_point_down_the_table() {
    let (order, src) = (documented_order(), Path::new(ROOT).join("src"));
    let rank = |module: &str| order.iter().position(|listed| listed == module);
    let (mut modules, mut upward) = (BTreeSet::new(), BTreeSet::new());
    for file in sources(src.clone()) {
        let top = file.strip_prefix(&src).unwrap().iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        if ["lib", "main"].contains(&top) {
            continue;
        }
        modules.insert(top.to_owned());
        let source = fs::read_to_string(&file).unwrap();
        let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let above = imports(product).filter(|imported| rank(imported).is_some() && rank(imported) < rank(top));
        upward.extend(above.map(|imported| format!("{} imports {imported}", file.display())));
    }
    assert_eq!(modules, order.iter().cloned().collect());
    assert!(upward.is_empty(), "{upward:#?}");
}

/// The product's files by their module paths, without their tests, comments and re-exports.
fn modules() -> BTreeMap<Vec<String>, String> {
    let src = Path::new(ROOT).join("src");
    let read = |file: PathBuf| {
        let path = file.strip_prefix(&src).unwrap().with_extension("");
        let path: Vec<_> = path.iter().map(|it| it.to_str().unwrap().to_owned()).filter(|it| it != "mod").collect();
        let source = fs::read_to_string(&file).unwrap();
        let lines = source.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let code = lines
            .filter(|line| !line.trim().starts_with("//"))
            .collect::<Vec<_>>()
            .join("\n")
            .replace("(in crate::", "(in ");
        (path, code.split_inclusive(';').filter(|it| !it.contains("\npub use ") && !it.contains(") use ")).collect())
    };
    let is_product = |path: &[String]| !path.iter().any(|it| ["lib", "tests", "simulation"].contains(&it.as_str()));
    sources(src.clone()).into_iter().map(read).filter(|(path, _)| is_product(path)).collect()
}

/// Each path with `::` in `code`, as its segments. One with braces comes once for each name in them.
fn paths(code: &str) -> Vec<Vec<&str>> {
    let is_path = |it: char| it.is_alphanumeric() || matches!(it, '_' | ':');
    let mut paths: Vec<_> =
        code.split(|it| !is_path(it)).filter(|it| it.contains("::")).map(|it| it.split("::").collect()).collect();
    for (at, _) in code.match_indices("::{") {
        let prefix = code[..at].rsplit(|it| !is_path(it)).next().unwrap().split("::");
        let names = code[at + 3..].split('}').next().unwrap().split(',');
        paths.extend(names.map(|name| prefix.clone().chain([name.trim()]).collect::<Vec<_>>()));
    }
    paths
}

/// The names that `code` defines at its top level.
fn definitions(code: &str) -> BTreeSet<&str> {
    let words =
        code.lines().filter(|line| !line.starts_with(' ')).flat_map(|line| line.split([' ', '(', '<', ':', ';']));
    let kinds = ["struct", "enum", "trait", "type", "fn", "const", "static"];
    words.clone().zip(words.skip(1)).filter(|(kind, _)| kinds.contains(kind)).map(|(_, name)| name).collect()
}

/// The file that defines what `path` names in the file `from`, through any re-exports.
fn definer<'m>(
    modules: &BTreeMap<&'m Vec<String>, BTreeSet<&str>>,
    from: &[String],
    path: &[&str],
) -> Option<&'m Vec<String>> {
    let (mut module, mut name) = (from.to_vec(), None);
    for &segment in path {
        match segment {
            "crate" => module.clear(),
            "super" => _ = module.pop(),
            "self" => {}
            _ if modules.contains_key(&[&module[..], &[segment.to_owned()]].concat()) => {
                module.push(segment.to_owned())
            }
            _ => {
                name = Some(segment);
                break;
            }
        }
    }
    let Some(name) = name else { return modules.get_key_value(&module).map(|(path, _)| *path) };
    if module == from || module.is_empty() {
        return None;
    }
    let mut below = modules.iter().filter(|(path, _)| path.starts_with(&module));
    below.find(|(_, defined)| defined.contains(name)).map(|(path, _)| *path)
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let modules = modules();
    let defined = modules.iter().map(|(path, code)| (path, definitions(code))).collect();
    let imports = |from: &Vec<String>, code: &str| {
        let imported = paths(code).into_iter().filter_map(|path| definer(&defined, from, &path));
        imported.filter(|it| *it != from).collect::<BTreeSet<_>>()
    };
    let mut left: BTreeMap<_, _> = modules.iter().map(|(from, code)| (from, imports(from, code))).collect();
    assert!(left.values().map(BTreeSet::len).sum::<usize>() > 1_000, "the imports were not understood");
    // What imports nothing that is left, or is imported by nothing that is left, is on no circle.
    loop {
        let imported: BTreeSet<_> = left.values().flatten().copied().collect();
        let (known, before) = (left.keys().copied().collect::<BTreeSet<_>>(), left.len());
        left.retain(|file, imports| imported.contains(file) && !imports.is_disjoint(&known));
        if left.len() == before {
            break;
        }
    }
    assert!(left.is_empty(), "{:#?}", left.keys().map(|path| path.join("/")).collect::<Vec<_>>());
}
