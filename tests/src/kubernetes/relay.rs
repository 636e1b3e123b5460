//! A slow way to the API server.

use std::{
    fs, io,
    net::{Shutdown, TcpListener, TcpStream},
    path::PathBuf,
    thread,
    time::Duration,
};

use super::{
    ControlPlane,
    control_plane::{ADDRESS, API_PORT, file},
};

const PORT: u16 = API_PORT + 1;

impl ControlPlane {
    /// Returns a kubeconfig of `user` by which each connection waits for what `delay` makes of its
    /// number. A client has a connection for each watch, so its lists arrive in another order.
    pub fn slow_kubeconfig(&self, user: &str, delay: fn(u64) -> Duration) -> PathBuf {
        let netns = self.netns.clone();
        let listener = netns.enter(|| TcpListener::bind((ADDRESS, PORT))).unwrap();
        thread::spawn(move || {
            for (number, client) in (0..).zip(listener.incoming().flatten()) {
                let Ok(server) = netns.enter(|| TcpStream::connect((ADDRESS, API_PORT))) else {
                    continue;
                };
                thread::spawn(move || {
                    thread::sleep(delay(number));
                    thread::scope(|scope| {
                        scope.spawn(|| pump(&client, &server));
                        pump(&server, &client);
                    });
                });
            }
        });
        let direct = fs::read_to_string(self.kubeconfig_for(user)).unwrap();
        let path = file("slow.kubeconfig");
        fs::write(&path, direct.replace(&format!(":{API_PORT}"), &format!(":{PORT}"))).unwrap();
        path
    }
}

fn pump(mut from: &TcpStream, mut to: &TcpStream) {
    let _ = to.set_nodelay(true);
    let _ = io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Both);
}
