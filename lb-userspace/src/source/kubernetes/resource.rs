//! One kind of object at the API server, read and written as JSON.

use std::{error::Error, iter, time::Duration};

use futures_util::Stream;
use kube::{
    Api, Client,
    api::{
        ApiResource, DeleteParams, GroupVersionKind, ListParams, Patch, PatchParams, PostParams,
        Preconditions,
    },
    runtime::watcher::{self, Event},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Reflected, Versioned, document::Document, identify};
use crate::model::{Kind, Name};

/// Penstock's name as a field manager.
pub const MANAGER: &str = "penstock";

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// After this long without an event, the client takes a watch for dead.
pub const WATCH_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Resource {
    client: Client,
    pub(super) kind: ApiResource,
    /// Empty for all.
    namespace: String,
    selection: watcher::Config,
}

pub type Result<T> = std::result::Result<T, Failure>;

/// Why a request did not do what it was meant to.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// The object is not as the writer thought: changed, gone, or there already.
    #[error("{0} has changed meanwhile")]
    Stale(String),
    /// The same request would be refused again.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unanswered(String),
}

impl Resource {
    pub fn of<K: kube::Resource<DynamicType = ()>>(client: &Client) -> Self {
        Self::new(client, ApiResource::erase::<K>(&()))
    }

    pub fn of_kind(client: &Client, kind: Kind) -> Self {
        let (group, version) =
            kind.api_version().split_once('/').unwrap_or(("", kind.api_version()));
        let kind = GroupVersionKind::gvk(group, version, &format!("{kind:?}"));
        Self::new(client, ApiResource::from_gvk(&kind))
    }

    fn new(client: &Client, kind: ApiResource) -> Self {
        Self { client: client.clone(), kind, namespace: String::new(), selection: <_>::default() }
    }

    /// Lists and watches only this one, which takes permission for no other.
    pub fn named(self, name: &Name) -> Self {
        Self { namespace: name.namespace.to_string(), ..self }
            .with_fields(&format!("metadata.name={}", name.name))
    }

    pub fn with_fields(self, selector: &str) -> Self {
        Self { selection: self.selection.fields(selector), ..self }
    }

    pub fn with_labels(self, selector: &str) -> Self {
        Self { selection: self.selection.labels(selector), ..self }
    }

    /// A list and then its changes. The server ends each watch after a while, and it is resumed.
    pub(super) fn events(&self) -> impl Stream<Item = watcher::Result<Event<Document>>> {
        let selection = self.selection.clone().timeout(WATCH_TIMEOUT.as_secs() as u32);
        watcher::watcher(self.api(&self.namespace), selection)
    }

    /// The objects as they are now, for a job that is done once.
    pub async fn list<T: Reflected>(&self) -> Result<Vec<(Name, Versioned<T>)>> {
        let label_selector = self.selection.label_selector.clone();
        let selection = ListParams { label_selector, ..ListParams::default() };
        let list =
            self.send("list", &Name::default(), self.api(&self.namespace).list(&selection)).await?;
        let read = |object: Document| {
            let (name, version) = identify(&object.json);
            Some((name, Versioned { version, value: T::read(self.typed(object.json))? }))
        };
        Ok(list.items.into_iter().filter_map(read).collect())
    }

    pub async fn get(&self, name: &Name) -> Result<Option<Value>> {
        let object = self.send("get", name, self.api(&name.namespace).get_opt(&name.name)).await?;
        Ok(object.map(|object| self.typed(object.json)))
    }

    /// `fields` are those beside `metadata`.
    pub async fn create(&self, name: &Name, mut fields: Value) -> Result<Value> {
        fields["metadata"] = json!({"name": name.name});
        let object = self.typed(fields).into();
        let options = PostParams { field_manager: Some(MANAGER.into()), ..PostParams::default() };
        let made =
            self.send("create", name, self.api(&name.namespace).create(&options, &object)).await?;
        Ok(self.typed(made.json))
    }

    /// Merges `changes` into an object that is still at `version`. Changes to `status` must come alone.
    pub async fn patch(&self, name: &Name, version: &str, mut changes: Value) -> Result<Value> {
        changes["metadata"]["resourceVersion"] = version.into();
        self.send_patch(name, changes.get("status").is_some(), Patch::Merge(changes)).await
    }

    /// Sets some conditions of a built-in object, and leaves the others to their writers.
    pub async fn set_conditions(&self, name: &Name, uid: &str, conditions: Value) -> Result<Value> {
        let changes = json!({"metadata": {"uid": uid}, "status": {"conditions": conditions}});
        self.send_patch(name, true, Patch::Strategic(changes)).await
    }

    async fn send_patch(&self, name: &Name, of_status: bool, patch: Patch<Value>) -> Result<Value> {
        let options = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        let api = self.api(&name.namespace);
        let changed = if of_status {
            self.send("change", name, api.patch_status(&name.name, &options, &patch)).await?
        } else {
            self.send("change", name, api.patch(&name.name, &options, &patch)).await?
        };
        Ok(self.typed(changed.json))
    }

    pub async fn delete(&self, name: &Name, version: &str) -> Result<()> {
        let unchanged = Preconditions { resource_version: Some(version.into()), uid: None };
        let options = DeleteParams::default().preconditions(unchanged);
        let api = self.api(&name.namespace);
        self.send("delete", name, api.delete(&name.name, &options)).await.map(drop)
    }

    fn api(&self, namespace: &str) -> Api<Document> {
        match namespace {
            "" => Api::all_with(self.client.clone(), &self.kind),
            namespace => Api::namespaced_with(self.client.clone(), namespace, &self.kind),
        }
    }

    /// The items of a list do not say what they are.
    pub(super) fn typed(&self, mut document: Value) -> Value {
        document["apiVersion"] = self.kind.api_version.as_str().into();
        document["kind"] = self.kind.kind.as_str().into();
        document
    }

    async fn send<T>(
        &self,
        verb: &str,
        name: &Name,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        let what = format!("{} {name}", self.kind.kind);
        let cannot = |cause: &str| format!("cannot {verb} {}: {cause}", what.trim_end());
        let error = match timeout(REQUEST_TIMEOUT, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => error,
            Err(_) => return Err(Failure::Unanswered(cannot("the API server does not answer"))),
        };
        let code = if let kube::Error::Api(status) = &error { status.code } else { 0 };
        Err(match code {
            409 => Failure::Stale(what),
            404 if verb != "create" => Failure::Stale(what),
            400 | 403 | 404 | 422 => Failure::Refused(cannot(&describe(&error))),
            _ => Failure::Unanswered(cannot(&describe(&error))),
        })
    }
}

/// What to say of an error in listing or watching.
pub fn explain(error: &watcher::Error) -> String {
    use watcher::Error::{InitialListFailed, WatchStartFailed};

    match error {
        InitialListFailed(kube::Error::Api(status)) if status.code == 404 => {
            "the cluster has no such kind; run `penstock crds | kubectl apply -f -`".into()
        }
        InitialListFailed(cause) | WatchStartFailed(cause) => describe(cause),
        _ => error.to_string(),
    }
}

/// The server's own words, or else the first cause.
fn describe(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return status.message.clone();
    }
    let causes = iter::successors(Some(error as &dyn Error), |&error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
