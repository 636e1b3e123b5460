//! Keeps the last good version of every object, whatever happens to its file.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::{Listing, parse::Contents, read};
use crate::model::{Accepted, Id, Invalid, Manifest, Name, Snapshot, StoreBuilder};

const KEPT: &str = "its last good version is still in use";

#[derive(Default)]
pub struct FileCache {
    files: BTreeMap<PathBuf, File>,
    builder: StoreBuilder,
}

#[derive(Default)]
struct File {
    revision: Option<Revision>,
    good: Accepted,
    problems: Vec<String>,
    invalid: Vec<(Name, Invalid)>,
}

/// A file's inode, size and ctime. One of them changes whenever its contents may have.
type Revision = ((u64, u64), u64, (i64, i64));

fn revision(path: &Path) -> Option<Revision> {
    let file = fs::metadata(path).ok()?;
    Some(((file.dev(), file.ino()), file.len(), (file.ctime(), file.ctime_nsec())))
}

impl FileCache {
    /// Starts from what an earlier agent last had, in case a file has gone bad since.
    pub fn new(saved: BTreeMap<PathBuf, Accepted>) -> Self {
        let file = |good| File { good, ..File::default() };
        let files = saved.into_iter().map(|(path, good)| (path, file(good))).collect();
        Self { files, ..Self::default() }
    }

    /// Reads what has changed, except each file that `is_being_written`.
    pub fn refresh(
        &mut self,
        listing: &Listing,
        mut is_being_written: impl FnMut(&Path) -> bool,
    ) -> Snapshot {
        let listed: BTreeSet<_> = listing.files.iter().collect();
        let unreadable =
            |path: &Path| listing.failures.iter().any(|(failed, _)| path.starts_with(failed));
        self.files.retain(|path, _| listed.contains(path) || unreadable(path));

        let mut problems = Vec::new();
        for (path, failure) in &listing.failures {
            let path = path.display();
            problems.push(format!("{path} {failure}; what was last read from it is still in use"));
        }
        for path in &listing.files {
            let file = self.files.entry(path.clone()).or_default();
            let revision = revision(path);
            let is_stale = revision.is_none() || revision != file.revision;
            let contents = (is_stale && !is_being_written(path)).then(|| read(path));
            // A writer may have begun during the read.
            if is_being_written(path) {
                problems.push(format!("{} is being written; {KEPT}", path.display()));
            } else if let Some(contents) = contents {
                file.revision = revision;
                file.update(path, contents);
            }
        }
        self.snapshot(problems)
    }

    /// Has a file read again. Two writes within one tick of the clock leave the same revision.
    pub fn invalidate(&mut self, name: &std::ffi::OsStr) {
        for (_, file) in self.files.iter_mut().filter(|(path, _)| path.file_name() == Some(name)) {
            file.revision = None;
        }
    }

    fn snapshot(&mut self, mut problems: Vec<String>) -> Snapshot {
        let mut chosen: BTreeMap<&Id, (&Path, &Manifest)> = BTreeMap::new();
        for (path, file) in &self.files {
            problems.extend(file.problems.iter().cloned());
            for manifest in file.good.iter() {
                match chosen.entry(&manifest.id) {
                    Entry::Vacant(entry) => drop(entry.insert((path, manifest))),
                    Entry::Occupied(first) if first.get().1.object == manifest.object => {}
                    Entry::Occupied(first) => problems.push(format!(
                        "{}: {} is already defined in {}, and that one is used; remove or rename one",
                        path.display(),
                        manifest.id,
                        first.get().0.display(),
                    )),
                }
            }
        }
        let chosen = chosen.into_iter().map(|(id, (_, manifest))| (id.clone(), manifest.clone()));
        Snapshot {
            store: self.builder.follow(chosen.collect()),
            files: self.files.iter().map(|(path, it)| (path.clone(), it.good.clone())).collect(),
            problems,
            invalid: self.files.values().flat_map(|file| file.invalid.iter().cloned()).collect(),
            ..Snapshot::default()
        }
    }
}

impl File {
    fn update(&mut self, path: &Path, mut contents: Result<Contents, String>) {
        let path = path.display();
        let kept = |is_kept| if is_kept { format!(" ({KEPT})") } else { String::new() };
        self.invalid.clear();
        let has_objects = !self.good.is_empty();
        // A redirection empties its file even when the command then fails.
        if has_objects && contents.as_ref().is_ok_and(|contents| contents.is_empty) {
            contents = Err("is empty; delete the file to remove its objects".into());
        }
        let contents = match contents {
            Ok(contents) => contents,
            Err(problem) => {
                self.problems = vec![format!("{path} {problem}{}", kept(has_objects))];
                return;
            }
        };

        let mut before: BTreeMap<_, _> = self.good.iter().map(|old| (&old.id, old)).collect();
        // A bad object without a name may be any that is missing.
        let has_nameless = (contents.objects.iter())
            .any(|object| object.as_ref().is_err_and(|bad| bad.id.name.name.is_empty()));
        let mut manifests = Vec::new();
        self.problems =
            contents.warning.iter().map(|warning| format!("{path}: {warning}")).collect();
        for object in contents.objects {
            match object {
                Ok(manifest) => {
                    before.remove(&manifest.id);
                    manifests.push(manifest);
                }
                Err(rejected) => {
                    let old = before.remove(&rejected.id);
                    self.problems.push(format!("{path}: {rejected}{}", kept(old.is_some())));
                    self.invalid.extend(rejected.as_service());
                    manifests.extend(old.cloned());
                }
            }
        }
        if has_nameless && !before.is_empty() {
            self.problems.push(format!(
                "{path} has an object without a name, so one that is missing is not removed ({KEPT})"
            ));
            manifests.extend(before.into_values().cloned());
        }
        self.good = manifests.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Store;

    const SERVICE: &str = "apiVersion: v1\nkind: Service\nmetadata:\n  name: web\nspec:\n  ports:\n  \
                           - port: 8080\n  loadBalancerIP: 192.0.2.200\n  type: LoadBalancer\n";
    const SLICE: &str = "apiVersion: discovery.k8s.io/v1\nkind: EndpointSlice\nmetadata:\n  name: web\n  \
                         labels: {kubernetes.io/service-name: web}\naddressType: IPv4\nendpoints:\n\
                         - addresses: [10.0.0.1]\n- addresses: [10.0.0.2]\n";

    struct Directory(tempfile::TempDir, FileCache);

    impl Directory {
        fn with(text: &str) -> (Self, Store) {
            let mut directory = Self(tempfile::tempdir().unwrap(), FileCache::default());
            let first = directory.write("web.yaml", text);
            assert_eq!(first.problems, [""; 0]);
            (directory, first.store)
        }

        fn write(&mut self, name: &str, text: &str) -> Snapshot {
            fs::write(self.0.path().join(name), text).unwrap();
            self.1.invalidate(name.as_ref());
            self.read()
        }

        fn read(&mut self) -> Snapshot {
            self.1.refresh(&super::super::list(&[self.0.path().into()]), |_| false)
        }
    }

    #[test]
    fn a_file_that_is_empty_or_does_not_parse_keeps_its_objects_across_a_restart() {
        let (mut directory, good) = Directory::with(SERVICE);
        for text in ["", " \n", "spec: [", "\0\0\0"] {
            directory.1 = FileCache::new(directory.read().files);
            let snapshot = directory.write("web.yaml", text);
            assert!(snapshot.store == good && snapshot.problems[0].contains(KEPT), "{text:?}");
        }
    }

    #[test]
    fn a_file_that_parses_is_an_edit_whatever_it_was_before() {
        let whole = format!("{SLICE}---\n{SERVICE}  loadBalancerSourceRanges:\n  - 10.0.0.0/16\n");
        for edited in [
            whole.strip_suffix("6\n").unwrap(),
            SLICE.trim_end(),
            &format!("{SLICE}---\n{}", SERVICE.replace("  type: LoadBalancer\n", "")),
            "# Nothing for now.\n",
        ] {
            let snapshot = Directory::with(&whole).0.write("web.yaml", edited);
            assert_eq!((snapshot.store, snapshot.problems), (Directory::with(edited).1, vec![]));
        }
    }

    #[test]
    fn what_is_read_as_a_writer_begins_is_not_used() {
        let (mut directory, good) = Directory::with(&format!("{SERVICE}---\n{SLICE}"));
        fs::write(directory.0.path().join("web.yaml"), SERVICE).unwrap();
        let (listing, mut answers) =
            (super::super::list(&[directory.0.path().into()]), [false, true].into_iter());
        let snapshot = directory.1.refresh(&listing, |_| answers.next().unwrap());
        assert!(snapshot.store == good && snapshot.problems[0].contains("is being written"));
        assert!(directory.read().store.slices.is_empty());
    }

    #[test]
    fn a_bad_last_object_does_not_keep_a_removed_one() {
        let (mut directory, good) = Directory::with(&format!("{SERVICE}---\n{SLICE}"));
        let store = directory.write("web.yaml", &SERVICE.replace("8080", "eighty")).store;
        assert!(store.services == good.services && store.slices.is_empty());
    }

    #[test]
    fn source_ranges_without_a_value_keep_the_last_good_version_even_one_that_was_saved_so() {
        let valueless = format!("{SERVICE}  loadBalancerSourceRanges:\n");
        let (mut directory, good) = Directory::with(&format!("{valueless}  - 10.0.0.0/8\n"));
        assert_eq!(directory.write("web.yaml", &valueless).store, good);

        // As 0.1.0 accepted it, and `state.json` holds it.
        let saved = Manifest::read(serde_saphyr::from_str(&valueless).unwrap()).unwrap().unwrap();
        let file = Accepted::from([saved]);
        directory.1 = FileCache::new([(directory.0.path().join("web.yaml"), file)].into());
        let snapshot = directory.read();
        assert_eq!(snapshot.store.services.len(), 1);
        assert!(snapshot.problems[0].contains("has no value"), "{:?}", snapshot.problems);
    }

    #[test]
    fn removing_the_last_endpoint_or_object_is_an_edit() {
        let (mut directory, _) = Directory::with(&format!("{SERVICE}---\n{SLICE}"));
        let fewer = format!("{SERVICE}---\n{}", SLICE.replace("- addresses: [10.0.0.2]\n", ""));
        let store = directory.write("web.yaml", &fewer).store;
        assert_eq!(store.slices.values().next().unwrap()[0].endpoints.len(), 1);
        assert!(directory.write("web.yaml", SERVICE).store.slices.is_empty());
    }

    #[test]
    fn one_bad_object_keeps_its_old_version_and_the_others_change() {
        let (mut directory, good) = Directory::with(&format!("{SERVICE}---\n{SLICE}"));
        let edited =
            format!("{}---\n{}", SERVICE.replace("8080", "eighty"), SLICE.replace(".2]", ".3]"));
        let snapshot = directory.write("web.yaml", &edited);
        assert_eq!(snapshot.store.services, good.services);
        assert_ne!(snapshot.store.slices, good.slices);
        for part in
            ["web.yaml", "Service default/web", "spec.ports[0].port", "write a whole number", KEPT]
        {
            assert!(snapshot.problems[0].contains(part), "{part} in {:?}", snapshot.problems);
        }
    }

    #[test]
    fn deleting_a_file_removes_its_objects_but_losing_the_directory_does_not() {
        let (mut directory, good) = Directory::with(SERVICE);
        directory.write("slice.yaml", SLICE);
        fs::remove_file(directory.0.path().join("slice.yaml")).unwrap();
        assert_eq!(directory.read().store, good);
        fs::remove_dir_all(directory.0.path()).unwrap();
        let snapshot = directory.read();
        assert_eq!((snapshot.store, snapshot.problems.len()), (good, 1));
    }

    #[test]
    fn a_typo_in_a_new_version_takes_nothing_down() {
        let whole = format!("{SERVICE}---\n{SLICE}");
        let (mut directory, good) = Directory::with(&whole);
        for text in [
            whole.replace("  type:", "  typ:"),
            whole.replacen("  name:", "  nme:", 1),
            whole.replace("endpoints:", "endpoint:"),
            whole.replace("\n---", "\nloadBalancerSourceRanges: [10.0.0.0/8]\n---"),
            whole.replace("kind: Service", "kind: Servcie"),
        ] {
            let snapshot = directory.write("web.yaml", &text);
            assert!(snapshot.store == good && snapshot.problems.concat().contains(KEPT), "{text}");
        }
    }

    #[test]
    fn a_second_definition_is_reported() {
        let (mut directory, good) = Directory::with(SERVICE);
        let snapshot = directory.write("zzz.yaml", &SERVICE.replace("8080", "81"));
        assert_eq!(snapshot.store, good);
        assert!(snapshot.problems[0].contains("already defined in"));
    }
}
