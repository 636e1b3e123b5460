//! Files and directories of manifests, as a source of objects.

mod cache;
mod parse;
mod watch;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

pub use self::{cache::FileCache, parse::read, watch::watch};

const MAX_DEPTH: usize = 16;
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// What lies at and below some paths.
#[derive(Default)]
pub struct Listing {
    pub files: Vec<PathBuf>,
    /// Paths that could not be looked at, and why.
    pub failures: Vec<(PathBuf, String)>,
    /// The directories in which a change would matter.
    directories: BTreeSet<PathBuf>,
}

/// Lists manifests: any file that is named, and in directories those with a known extension.
///
/// Hidden entries are skipped, which leaves out editors' scratch files and the real directories
/// behind a ConfigMap's links. A file that several paths lead to is listed once.
pub fn list(roots: &[PathBuf]) -> Listing {
    let mut listing = Listing::default();
    let mut seen = BTreeSet::new();
    let visible = |entry: &walkdir::DirEntry| entry.depth() == 0 || !is_hidden(entry.path());
    let is_wanted = |it: &walkdir::DirEntry| it.file_type().is_file() && is_manifest(it.path());
    for root in roots {
        listing.directories.extend(directory_of(root));
        let walk = walkdir::WalkDir::new(root).follow_links(true).max_depth(MAX_DEPTH);
        for entry in walk.sort_by_file_name().into_iter().filter_entry(visible) {
            match entry {
                Ok(entry) if entry.file_type().is_dir() && entry.depth() == MAX_DEPTH => {
                    let problem = format!(
                        "lies deeper than the limit of {MAX_DEPTH} directories; move it up"
                    );
                    listing.failures.push((entry.into_path(), problem));
                }
                Ok(entry) if entry.file_type().is_dir() => {
                    listing.directories.extend(fs::canonicalize(entry.path()));
                }
                Ok(entry) if entry.depth() == 0 || is_wanted(&entry) => {
                    let real = fs::canonicalize(entry.path()).unwrap_or(entry.path().into());
                    listing.directories.extend(directory_of(&real));
                    if seen.insert(real) {
                        listing.files.push(entry.into_path());
                    }
                }
                Ok(_) => {}
                Err(error) => {
                    let path = error.path().unwrap_or(root);
                    let matters = error.depth() == 0
                        || (!is_hidden(path) && (is_manifest(path) || path.is_dir()));
                    // Without a cause, it is a link back to a directory that is being read already.
                    if let Some(cause) = error.io_error().filter(|_| matters) {
                        listing.failures.push((path.into(), format!("cannot be read: {cause}")));
                    }
                }
            }
        }
    }
    listing
}

fn directory_of(path: &Path) -> Option<PathBuf> {
    fs::canonicalize(std::path::absolute(path).ok()?.parent()?).ok()
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn is_manifest(path: &Path) -> bool {
    path.extension()
        .is_some_and(|given| EXTENSIONS.iter().any(|known| given.eq_ignore_ascii_case(known)))
}
