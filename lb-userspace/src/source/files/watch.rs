//! Follows edits to the manifests.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    mem::take,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, WatchDescriptor},
};
use tokio::sync::watch;
use tracing::warn;

use super::{FileCache, list};
use crate::{model::Snapshot, shutdown};

/// Lets an editor finish a save that takes several steps, and related files arrive together.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// In milliseconds. It catches what inotify cannot see, such as an edit over NFS.
const RESCAN: u16 = 5000;
/// The interval between scans without inotify.
const POLL: Duration = Duration::from_millis(500);
/// Our own reading must not wake us.
const EDITS: Mask = Mask::IN_ALL_EVENTS
    .difference(Mask::IN_ACCESS.union(Mask::IN_OPEN).union(Mask::IN_CLOSE_NOWRITE));

/// Reads the manifests now, and again on a thread of its own whenever they change.
pub fn watch(roots: Vec<PathBuf>, mut cache: FileCache) -> watch::Receiver<Arc<Snapshot>> {
    let mut watcher = Watcher::new();
    let (publisher, snapshots) = watch::channel(Arc::new(watcher.scan(&roots, &mut cache)));
    thread::spawn(move || {
        let _critical = shutdown::critical("the reader of manifests");
        while !publisher.is_closed() {
            watcher.wait();
            let new = watcher.scan(&roots, &mut cache);
            publisher.send_if_modified(|old| new.replace(old));
        }
    });
    snapshots
}

/// It reads inotify on the thread that reads the files. The kernel queues an event within the writer's
/// own call, so after a file has been read, it knows whether anyone was writing to it.
#[derive(Default)]
struct Watcher {
    inotify: Option<Inotify>,
    directories: BTreeSet<PathBuf>,
    watches: BTreeMap<WatchDescriptor, PathBuf>,
    /// Written to and not yet closed.
    open: BTreeSet<PathBuf>,
    /// The paths that have had an event since the last scan began, each with whether it was written to.
    touched: BTreeMap<PathBuf, bool>,
}

impl Watcher {
    fn new() -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)
            .inspect_err(|error| warn!("cannot watch files ({error}); polling instead"));
        Self { inotify: inotify.ok(), ..Self::default() }
    }

    /// Returns when a scan is due.
    fn wait(&self) {
        let Some(inotify) = &self.inotify else { return thread::sleep(POLL) };
        let mut readable = [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)];
        if !self.touched.is_empty() || poll(&mut readable, RESCAN) != Ok(0) {
            thread::sleep(DEBOUNCE);
        }
    }

    fn scan(&mut self, roots: &[PathBuf], cache: &mut FileCache) -> Snapshot {
        self.take_events();
        for path in take(&mut self.touched).into_keys() {
            cache.invalidate(path.file_name().unwrap_or_default());
        }
        let mut listing = list(roots);
        if self.follow(&listing.directories) {
            // A file may have appeared before its directory was watched.
            listing = list(roots);
        }
        cache.refresh(&listing, |path| self.is_being_written(path))
    }

    /// Returns whether the watches have changed. A directory that was replaced gets a new one.
    fn follow(&mut self, directories: &BTreeSet<PathBuf>) -> bool {
        let Some(inotify) = &self.inotify else { return false };
        let before = take(&mut self.watches);
        for directory in directories {
            match inotify.add_watch(directory, EDITS) {
                Ok(watch) => drop(self.watches.insert(watch, directory.clone())),
                Err(_) if self.directories.contains(directory) => {}
                Err(error) => {
                    let (directory, seconds) = (directory.display(), RESCAN / 1000);
                    warn!("cannot watch {directory} ({error}); edits there take up to {seconds}s");
                }
            }
        }
        for &gone in before.keys().filter(|watch| !self.watches.contains_key(watch)) {
            let _ = inotify.rm_watch(gone);
        }
        self.directories.clone_from(directories);
        self.watches != before
    }

    /// Whether a writer has the file open, or has had since this scan began.
    fn is_being_written(&mut self, path: &Path) -> bool {
        self.take_events();
        let is_written = |real| self.open.contains(&real) || self.touched.get(&real) == Some(&true);
        !(self.open.is_empty() && self.touched.is_empty())
            && fs::canonicalize(path).is_ok_and(is_written)
    }

    fn take_events(&mut self) {
        while let Some(Ok(events)) = self.inotify.as_ref().map(Inotify::read_events) {
            for event in events {
                if event.mask.contains(Mask::IN_Q_OVERFLOW) {
                    // Events were lost, a close perhaps among them.
                    self.open.clear();
                }
                let Some(directory) = self.watches.get(&event.wd) else { continue };
                let path = directory.join(event.name.unwrap_or_default());
                let is_written = event.mask.contains(Mask::IN_MODIFY);
                if is_written {
                    self.open.insert(path.clone());
                } else if !event.mask.contains(Mask::IN_ATTRIB) {
                    self.open.remove(&path);
                }
                *self.touched.entry(path).or_default() |= is_written;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_write_is_known_as_soon_as_it_is_made_and_until_the_scan_after_its_close() {
        let (directory, mut watcher) = (tempfile::tempdir().unwrap(), Watcher::new());
        let (roots, path) = ([directory.path().into()], directory.path().join("web.yaml"));
        let scan = |watcher: &mut Watcher| watcher.scan(&roots, &mut FileCache::default()).problems;
        scan(&mut watcher);

        let mut file = fs::File::create(&path).unwrap();
        file.write_all(b"# A start.\n").unwrap();
        assert!(watcher.is_being_written(&path));
        assert!(scan(&mut watcher)[0].contains("is being written"));

        drop(file);
        // The close counts only once no other test's child process has a copy of the file.
        let is_over = |_| {
            watcher.wait();
            scan(&mut watcher).is_empty()
        };
        assert!((0..3).any(is_over));
    }
}
