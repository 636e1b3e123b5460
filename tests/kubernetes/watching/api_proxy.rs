//! A relay in front of the API server that can turn requests away, or make them wait.

use std::{
    fs,
    io::{self, Read, Write},
    net::{Shutdown, TcpStream},
    path::PathBuf,
    process::{Child, Stdio},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use lab::{kubernetes::ControlPlane, wait_until};
use serde_json::json;

/// Where `kubectl proxy` takes care of TLS, so that the relay can see requests.
const UPSTREAM: &str = "127.0.0.1:8001";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Behaviour {
    #[default]
    Open,
    /// Every request gets a 429.
    Overloaded,
    Slow(Duration),
}

#[derive(Default)]
struct State {
    behaviour: Behaviour,
    clients: Vec<TcpStream>,
    turned_away: usize,
}

pub struct ApiProxy {
    pub kubeconfig: PathBuf,
    state: Arc<Mutex<State>>,
    proxy: Child,
}

impl ApiProxy {
    pub fn start(plane: &ControlPlane) -> Self {
        let mut kubectl = plane.client("kubectl");
        kubectl.args(["proxy", "--accept-hosts=.*"]).stdout(Stdio::null()).stderr(Stdio::null());
        let (proxy, netns) = (kubectl.spawn().unwrap(), &plane.netns);
        wait_until("kubectl to listen", || netns.enter(|| TcpStream::connect(UPSTREAM)).is_ok());

        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let relay = plane.relay(UPSTREAM, move |_, client, server| {
            shared.lock().unwrap().clients.push(client.try_clone()?);
            pass_requests(client, server, &shared)
        });
        let server = format!("http://{relay}");
        let kubeconfig = plane.kubeconfig().with_file_name("gate.kubeconfig");
        let text = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "gate",
            "clusters": [{"name": "gate", "cluster": {"server": server}}],
            "contexts": [{"name": "gate", "context": {"cluster": "gate"}}],
        });
        fs::write(&kubeconfig, text.to_string()).unwrap();
        Self { kubeconfig, state, proxy }
    }

    /// Also ends every connection, or the watches would not notice.
    pub fn set(&self, behaviour: Behaviour) {
        let mut state = self.state.lock().unwrap();
        state.behaviour = behaviour;
        state.clients.drain(..).for_each(|client| drop(client.shutdown(Shutdown::Both)));
    }

    pub fn turned_away(&self) -> usize {
        self.state.lock().unwrap().turned_away
    }
}

impl Drop for ApiProxy {
    fn drop(&mut self) {
        let _ = self.proxy.kill();
        let _ = self.proxy.wait();
    }
}

fn pass_requests(
    mut client: &TcpStream,
    mut server: &TcpStream,
    state: &Mutex<State>,
) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let len @ 1.. = client.read(&mut buffer)? {
        let is_new = String::from_utf8_lossy(&buffer[..len]).contains(" HTTP/1.1\r\n");
        let behaviour = state.lock().unwrap().behaviour;
        match behaviour {
            Behaviour::Overloaded => {
                state.lock().unwrap().turned_away += 1;
                return client.write_all(too_many_requests().as_bytes());
            }
            Behaviour::Slow(latency) if is_new => thread::sleep(latency),
            _ => {}
        }
        server.write_all(&buffer[..len])?;
    }
    Ok(())
}

/// As the API server's priority and fairness words it.
fn too_many_requests() -> String {
    let body = "Too many requests, please try again later.\n";
    format!(
        "HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nConnection: close\r\n\
         Content-Type: text/plain\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}
