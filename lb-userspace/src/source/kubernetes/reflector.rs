//! A cache of one kind's objects, kept current by a watch and by our own writes. Unlike `kube`'s
//! reflector, it lets a writer read its own writes, and says when it is stale.
//!
//! It changes only as a whole list or by single events, so it never shows half a list.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::StreamExt;
use imbl::OrdMap;
use kube::runtime::watcher::{self, Event};
use serde_json::Value;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use super::resource::{Failure, Resource, Result, explain};
use crate::{backoff::Backoff, model::Name, shutdown};

const MIN_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// What is kept of an object. Only a change to this wakes the readers.
pub trait Reflected: Clone + PartialEq + Send + Sync + 'static {
    /// `None` for an object of no interest.
    fn read(document: Value) -> Option<Self>;
}

impl Reflected for Value {
    fn read(document: Value) -> Option<Self> {
        Some(document)
    }
}

#[derive(Clone, PartialEq)]
pub struct Versioned<T> {
    pub version: String,
    pub value: T,
}

/// The watch ends with the last clone.
#[derive(Clone)]
pub struct Reflector<T> {
    pub resource: Resource,
    writer: Writer<T>,
    reader: watch::Receiver<State<T>>,
    relist: Arc<Notify>,
}

type Writer<T> = watch::Sender<State<T>>;

struct State<T> {
    objects: OrdMap<Name, Versioned<T>>,
    /// The latest version that the watch has brought.
    watched_to: u64,
    is_listed: bool,
    staleness: Option<Staleness>,
}

/// Why a copy may be out of date.
struct Staleness {
    problem: String,
    /// When it was last known to be current.
    since: SystemTime,
}

impl<T: Reflected> Reflector<T> {
    pub fn start(resource: Resource) -> Self {
        let state =
            State { objects: OrdMap::new(), watched_to: 0, is_listed: false, staleness: None };
        let (writer, reader) = watch::channel(state);
        let relist = Arc::new(Notify::new());
        let work = run(resource.clone(), writer.clone(), relist.clone());
        let readers = writer.clone();
        let unread = async move { readers.closed().await };
        shutdown::spawn_critical_until("a watch of the API server", work, unread);
        Self { resource, writer, reader, relist }
    }

    /// Whether its first list is complete.
    pub fn is_listed(&self) -> bool {
        self.reader.borrow().is_listed
    }

    /// Why it may be out of date.
    pub fn problem(&self) -> Option<String> {
        self.reader.borrow().staleness.as_ref().map(|staleness| staleness.problem.clone())
    }

    /// When it was last known to be current, unless it is now.
    pub fn stale_since(&self) -> Option<SystemTime> {
        self.reader.borrow().staleness.as_ref().map(|staleness| staleness.since)
    }

    /// Gives up a watch that seems well, because the server has said nothing `since` then. Its
    /// connection would stay open and dead after the server's return.
    pub fn mark_stale(&self, since: SystemTime) {
        if self.check() == Ok(true) {
            let cause = "the API server does not answer";
            self.writer.send_if_modified(|state| state.fail(&self.resource, cause, since));
            self.relist.notify_waiters();
        }
    }

    /// Whether it is listed, unless there is a problem.
    pub fn check(&self) -> Result<bool> {
        self.problem().map_or(Ok(self.is_listed()), |problem| Err(Failure::Unanswered(problem)))
    }

    pub fn get(&self, name: &Name) -> Option<Versioned<T>> {
        self.reader.borrow().objects.get(name).cloned()
    }

    pub fn all(&self) -> OrdMap<Name, Versioned<T>> {
        self.reader.borrow().objects.clone()
    }

    /// Waits for a change since this last returned.
    pub async fn changed(&mut self) {
        // It cannot fail: the sender is right here.
        let _ = self.reader.changed().await;
    }

    pub async fn listed(&mut self) {
        let _ = self.reader.wait_for(|state| state.is_listed).await;
    }

    /// Asks the API server itself, where acting on an old copy would do harm.
    pub async fn refresh(&self, name: &Name) -> Result<()> {
        let known = self.get(name);
        match self.resource.get(name).await? {
            Some(document) => self.apply_response(document),
            None => known.iter().for_each(|known| self.forget(name, &known.version)),
        }
        Ok(())
    }

    /// Patches an object that is at `version`, or creates one that has none.
    pub async fn upsert(&self, name: &Name, version: Option<&str>, fields: Value) -> Result<()> {
        let written = match version {
            Some(version) => self.resource.patch(name, version, fields).await,
            None => self.resource.create(name, fields).await,
        };
        self.apply_write(name, written).await.map(drop)
    }

    /// Returns the new version.
    pub async fn patch(&self, name: &Name, version: &str, changes: Value) -> Result<String> {
        let written = self.resource.patch(name, version, changes).await;
        self.apply_write(name, written).await
    }

    pub async fn delete(&self, name: &Name, version: &str) -> Result<()> {
        if let Err(failure) = self.resource.delete(name, version).await {
            return self.apply_write(name, Err(failure)).await.map(drop);
        }
        self.forget(name, version);
        Ok(())
    }

    /// The next decision must see a write's result or, after a conflict, the latest version.
    async fn apply_write(&self, name: &Name, written: Result<Value>) -> Result<String> {
        if let Err(Failure::Stale(_)) = written {
            self.refresh(name).await?;
        }
        let document = written?;
        let (_, version) = identify(&document);
        self.apply_response(document);
        Ok(version)
    }

    /// Takes in an answer, unless the watch has passed it and may have seen the object deleted.
    fn apply_response(&self, document: Value) {
        let (name, version) = identify(&document);
        let value = T::read(document);
        self.writer.send_if_modified(|state| {
            parse_version(&version) > state.watched_to && state.set(name, version, value)
        });
    }

    fn forget(&self, name: &Name, version: &str) {
        self.writer.send_if_modified(|state| state.set(name.clone(), version.into(), None));
    }
}

impl<T: Reflected> State<T> {
    /// Returns whether that changes anything.
    fn fail(&mut self, resource: &Resource, cause: &str, since: SystemTime) -> bool {
        let problem = format!("cannot watch {}: {cause}", resource.kind.plural);
        let staleness = self.staleness.get_or_insert(Staleness { problem: String::new(), since });
        std::mem::replace(&mut staleness.problem, problem) != staleness.problem
    }

    /// Returns whether that changes anything.
    fn set(&mut self, name: Name, version: String, value: Option<T>) -> bool {
        let old = self.objects.get(&name);
        if old.is_some_and(|old| parse_version(&old.version) > parse_version(&version)) {
            return false;
        }
        let has_changed = old.map(|old| &old.value) != value.as_ref();
        match value {
            Some(value) => self.objects.insert(name, Versioned { version, value }),
            None => self.objects.remove(&name),
        };
        has_changed
    }
}

async fn run<T: Reflected>(resource: Resource, state: Writer<T>, relist: Arc<Notify>) {
    let mut backoff = Backoff::jittered(MIN_BACKOFF, MAX_BACKOFF);
    loop {
        let began = tokio::time::Instant::now();
        let error = tokio::select! {
            error = list_and_watch(&resource, &state) => error,
            () = relist.notified() => continue,
        };
        if began.elapsed() > 2 * MAX_BACKOFF {
            backoff.reset();
        }
        // A server forgets old changes as a matter of course.
        if !matches!(&error, watcher::Error::WatchError(status) if status.code == 410) {
            let cause = explain(&error);
            state.send_if_modified(|state| state.fail(&resource, &cause, SystemTime::now()));
        }
        sleep(backoff.next_delay()).await;
    }
}

/// Any error but a broken connection takes a new list: that is right after a restore from backup
/// too, and its end shows that the copy is current again.
async fn list_and_watch<T: Reflected>(resource: &Resource, state: &Writer<T>) -> watcher::Error {
    let (mut list, mut latest) = (OrdMap::new(), 0);
    let mut events = pin!(resource.events());
    let watched = |object: Value, read: fn(Value) -> Option<T>| {
        let (name, version) = identify(&object);
        let value = read(resource.typed(object));
        state.send_if_modified(|state| {
            state.watched_to = parse_version(&version);
            state.set(name, version, value)
        });
    };
    loop {
        match events.next().await.unwrap_or(Err(watcher::Error::NoResourceVersion)) {
            Ok(Event::Init) => (list, latest) = (OrdMap::new(), 0),
            Ok(Event::InitApply(object)) => {
                let document = resource.typed(object.json);
                let (name, version) = identify(&document);
                latest = latest.max(parse_version(&version));
                list.extend(T::read(document).map(|value| (name, Versioned { version, value })));
            }
            Ok(Event::InitDone) => {
                let objects = std::mem::take(&mut list);
                let new = State { objects, watched_to: latest, is_listed: true, staleness: None };
                state.send_replace(new);
            }
            Ok(Event::Apply(object)) => watched(object.json, T::read),
            Ok(Event::Delete(object)) => watched(object.json, |_| None),
            Err(watcher::Error::WatchFailed(kube::Error::ReadEvents(_))) => {
                sleep(MIN_BACKOFF).await
            }
            Err(error) => return error,
        }
    }
}

/// An object's name and version.
pub fn identify(document: &Value) -> (Name, String) {
    let text = |field: &str| document["metadata"][field].as_str().unwrap_or_default();
    (Name::new(text("namespace"), text("name")), text("resourceVersion").into())
}

/// Versions of one kind are numbers that grow (KEP-5504).
fn parse_version(version: &str) -> u64 {
    version.parse().unwrap_or(0)
}
