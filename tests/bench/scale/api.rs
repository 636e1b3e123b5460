//! Plays an API server's lists and watches from memory.
//!
//! A real one would share the two CPUs with the agent, and could not say when it sent what.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Instant,
};

use lab::Node;
use serde_json::{Value, json};

#[derive(Clone, Default)]
pub struct Api(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// By the plural of their kind, in the order of their first writing.
    objects: BTreeMap<String, Vec<String>>,
    watches: Vec<(String, TcpStream)>,
    version: u64,
    last_list: Option<Instant>,
}

impl State {
    /// Returns its list, and its text with a new version.
    fn stamp(&mut self, mut object: Value) -> (String, String) {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        (object["kind"].as_str().unwrap().to_lowercase() + "s", object.to_string())
    }
}

impl Api {
    /// Becomes the source of this node's agent.
    pub fn start(node: &Node, objects: impl Iterator<Item = Value>) -> Self {
        let (api, listener) =
            (Self::default(), node.enter(|| TcpListener::bind("127.0.0.1:0")).unwrap());
        for object in objects {
            let mut state = api.0.lock().unwrap();
            let (list, text) = state.stamp(object);
            state.objects.entry(list).or_default().push(text);
        }
        let (file, server) = (node.agent.path("kubeconfig"), listener.local_addr().unwrap());
        let kubeconfig = json!({
            "current-context": "it", "contexts": [{"name": "it", "context": {"cluster": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": format!("http://{server}")}}],
        });
        fs::write(&file, kubeconfig.to_string()).unwrap();
        node.agent.set_kubeconfig(&file);

        let shared = api.clone();
        thread::spawn(move || {
            for (stream, api) in listener.incoming().flatten().zip(std::iter::repeat(shared)) {
                thread::spawn(move || api.answer(stream));
            }
        });
        api
    }

    /// When the last page of a list was sent.
    pub fn last_list(&self) -> Instant {
        self.0.lock().unwrap().last_list.unwrap()
    }

    /// Tells the watches of an object, and returns when. Later lists do not have it.
    pub fn send(&self, object: Value) -> Instant {
        let mut state = self.0.lock().unwrap();
        let (list, text) = state.stamp(object);
        let (event, sent) =
            (format!("{{\"type\":\"MODIFIED\",\"object\":{text}}}\n"), Instant::now());
        state
            .watches
            .retain_mut(|(it, stream)| *it != list || stream.write_all(event.as_bytes()).is_ok());
        sent
    }

    fn answer(&self, mut stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut lines = BufReader::new(stream.try_clone()?).lines().map_while(Result::ok);
        while let Some(request) = lines.next() {
            lines.find(String::is_empty);
            let target = request.split(' ').nth(1).unwrap_or_default();
            let (path, query) = target.split_once('?').unwrap_or((target, ""));
            let list = path.rsplit('/').next().unwrap_or_default();
            let query =
                BTreeMap::from_iter(query.split('&').filter_map(|pair| pair.split_once('=')));
            if query.contains_key("watch") {
                stream.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")?;
                self.0.lock().unwrap().watches.push((list.into(), stream));
                break;
            }
            let number = |name| query.get(name).map(|number| number.parse().unwrap());
            let body = self.page(
                list,
                number("continue").unwrap_or(0),
                number("limit").unwrap_or(usize::MAX),
            );
            let response =
                format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
            stream.write_all(response.as_bytes())?;
            if list != "livez" {
                self.0.lock().unwrap().last_list = Some(Instant::now());
            }
        }
        Ok(())
    }

    fn page(&self, list: &str, from: usize, limit: usize) -> String {
        let state = self.0.lock().unwrap();
        let rest = state.objects.get(list).map_or(&[][..], |all| &all[from..]);
        let next = (limit < rest.len()).then(|| (from + limit).to_string());
        let metadata = json!({"resourceVersion": state.version.to_string(), "continue": next});
        format!(
            r#"{{"metadata":{metadata},"items":[{}]}}"#,
            rest[..limit.min(rest.len())].join(",")
        )
    }
}
