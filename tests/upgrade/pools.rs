//! Clients of HTTP pools that keep their backends by cookies.

use std::{
    io::{Read, Write},
    net::IpAddr,
};

use lab::{Lab, Pod, Service, daemons::Server, items};

const SERVER_PORT: u16 = 9000;

/// It answers with its pod's name. `/login` starts a session.
pub fn nginx(pod: &Pod) -> Server {
    let answer = format!("return 200 {};", pod.name);
    let http = format!(
        "access_log off; server {{ listen [::]:{SERVER_PORT} ipv6only=off; location / {{ {answer} }}
           location /login {{ add_header Set-Cookie SID=$request_id; {answer} }} }}"
    );
    Server::nginx(pod, SERVER_PORT, &http)
}

/// Without its cookie, a client meets another pod each time.
pub fn pool(pods: &[Pod], persistence: &str) -> Service {
    let service = Service::web(pods).over("TCP").to_port(SERVER_PORT).ask("protocol", "HTTP");
    service.ask("method", "round-robin").ask("persistence", persistence)
}

/// Waits until every agent knows every other's listener.
pub fn gather(lab: &Lab) {
    for agent in lab.agents() {
        agent.wait_for("all listeners", |status| {
            let frontends = items(&status["services"]).flat_map(|it| items(&it["frontends"]));
            frontends.filter(|it| it["http"].is_object()).all(|it| {
                let healthy = items(&it["http"]["listeners"]).filter(|it| it["state"] == "healthy");
                healthy.count() == lab.nodes.len()
            })
        });
    }
}

pub struct Browser {
    vip: IpAddr,
    cookie: String,
    pod: String,
}

impl Browser {
    pub fn log_in(lab: &Lab, vip: IpAddr, path: &str) -> Self {
        let (cookie, pod) = get(lab, vip, path, "a=b");
        Self { vip, cookie: cookie.expect("no cookie was set"), pod }
    }

    /// It meets its pod each time, and its cookie stays as it is.
    #[track_caller]
    pub fn check(&self, lab: &Lab) {
        for _ in 0..3 {
            assert_eq!(get(lab, self.vip, "/", &self.cookie), (None, self.pod.clone()));
        }
    }
}

/// The cookie that is set, and the body.
#[track_caller]
fn get(lab: &Lab, vip: IpAddr, path: &str, cookie: &str) -> (Option<String>, String) {
    let (mut stream, mut response) = (lab.client.dial(vip).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\nCookie: {cookie}\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    assert_eq!(response.split(' ').nth(1), Some("200"), "{response}");
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    let set = head.lines().find_map(|line| line.strip_prefix("set-cookie: ")?.split(';').next());
    (set.map(Into::into), body.into())
}
