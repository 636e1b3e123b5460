//! Follows edits to the manifests.

use std::{
    collections::BTreeSet,
    iter,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use notify::{
    Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher,
    event::{AccessKind, AccessMode, ModifyKind},
};
use tokio::sync::watch;
use tracing::warn;

use super::{FileCache, list};
use crate::{model::Snapshot, shutdown};

/// Lets an editor finish a save that takes several steps, and related files arrive together.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// Catches what inotify cannot see, such as an edit over NFS.
const RESCAN: Duration = Duration::from_secs(5);
/// The interval between scans without inotify.
const POLL: Duration = Duration::from_millis(500);
const WRITTEN: EventKind = EventKind::Access(AccessKind::Close(AccessMode::Write));

/// Reads the manifests now, and again on a thread of its own whenever they change.
pub fn watch(roots: Vec<PathBuf>, cache: FileCache) -> watch::Receiver<Arc<Snapshot>> {
    let (sender, events) = mpsc::channel();
    let keep_open = sender.clone();
    let watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
        // Our own reading must not wake us.
        if !matches!(&event, Ok(event) if event.kind.is_access() && event.kind != WRITTEN) {
            let _ = sender.send(event.ok());
        }
    });
    let watcher =
        watcher.inspect_err(|error| warn!("cannot watch files ({error}); polling instead")).ok();
    let mut scanner =
        Scanner { roots, cache, watcher, watched: BTreeSet::new(), open: BTreeSet::new() };
    let (publisher, snapshots) = watch::channel(Arc::new(scanner.scan()));

    thread::spawn(move || {
        let (_keep_open, _critical) = (keep_open, shutdown::critical("the reader of manifests"));
        while !publisher.is_closed() {
            let pause = if scanner.watcher.is_some() { RESCAN } else { POLL };
            if let Ok(first) = events.recv_timeout(pause) {
                let deadline = Instant::now() + DEBOUNCE;
                let more =
                    || events.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok();
                iter::once(first).chain(iter::from_fn(more)).for_each(|it| scanner.handle(it));
            }
            let new = scanner.scan();
            publisher.send_if_modified(|old| new.replace(old));
        }
    });
    snapshots
}

struct Scanner {
    roots: Vec<PathBuf>,
    cache: FileCache,
    watcher: Option<RecommendedWatcher>,
    watched: BTreeSet<PathBuf>,
    /// Written to and not yet closed.
    open: BTreeSet<PathBuf>,
}

impl Scanner {
    fn handle(&mut self, event: Option<Event>) {
        let Some(event) = event.filter(|event| !event.need_rescan()) else {
            // Events were lost, a close perhaps among them.
            return self.open.clear();
        };
        for path in &event.paths {
            match event.kind {
                EventKind::Modify(ModifyKind::Data(_)) => drop(self.open.insert(path.clone())),
                EventKind::Modify(ModifyKind::Metadata(_)) => {}
                _ => drop(self.open.remove(path)),
            }
            // A directory that was replaced has lost its watch.
            self.watched.remove(path);
            self.cache.invalidate(path.file_name().unwrap_or_default());
        }
    }

    fn scan(&mut self) -> Snapshot {
        let mut listing = list(&self.roots);
        if let Some(watcher) = &mut self.watcher
            && listing.directories != self.watched
        {
            for gone in self.watched.difference(&listing.directories) {
                let _ = watcher.unwatch(gone);
            }
            for directory in listing.directories.difference(&self.watched) {
                if let Err(error) = watcher.watch(directory, RecursiveMode::NonRecursive) {
                    let directory = directory.display();
                    warn!("cannot watch {directory} ({error}); edits there take up to {RESCAN:?}");
                }
            }
            self.watched = listing.directories;
            // A file may have appeared before its directory was watched.
            listing = list(&self.roots);
        }
        self.cache.refresh(&listing, &self.open)
    }
}
