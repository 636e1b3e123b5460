//! The kinds of client that these tests share.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use lab::{
    Netns, PORT, Pod, scaled,
    traffic::{Greeting, Stream},
};

/// How long a client waits where no answer may come.
const GLANCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub fn name(self) -> String {
        format!("{self:?}").to_uppercase()
    }

    /// Who answers a new flow, if anyone does so promptly.
    pub fn ask(self, client: &Netns, to: impl Into<SocketAddr>) -> Option<Greeting> {
        match self {
            Self::Tcp => {
                let to = to.into();
                client.enter(|| Stream::open(to, 0, GLANCE)).ok().map(|stream| stream.greeting)
            }
            Self::Udp => {
                let flow = client.udp_to(to.into());
                flow.socket.set_read_timeout(Some(scaled(GLANCE))).unwrap();
                flow.greet().ok()
            }
        }
    }
}

/// The pods that answer 60 connections. Of three, one is missed once in ten billion times.
pub fn reached(client: &Netns, vip: IpAddr) -> BTreeSet<String> {
    client.spread(vip, 60).into_keys().collect()
}

pub fn names<'a>(pods: impl IntoIterator<Item = &'a Pod>) -> BTreeSet<String> {
    pods.into_iter().map(|pod| pod.name.clone()).collect()
}

/// Makes a request to each VIP, on a new connection, every 10 ms while `work` runs. None may fail.
/// Returns the pods that answered.
pub fn under_load(client: &Netns, vips: &[IpAddr], work: impl FnOnce()) -> BTreeSet<String> {
    let (working, done) = mpsc::channel::<()>();
    let request = |vip: IpAddr| {
        let stream = Stream::open((vip, PORT).into(), 0, Duration::from_secs(5))?;
        stream.echo(3000).map(|()| stream.greeting)
    };
    let load = move || {
        let mut results = Vec::new();
        while done.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
            results.extend(vips.iter().map(|&vip| (vip, request(vip))));
        }
        results
    };
    let results = thread::scope(|scope| {
        let load = scope.spawn(|| client.enter(load));
        // Moved here, it ends the load even if the work panics.
        let working = working;
        work();
        drop(working);
        load.join().unwrap()
    });

    let failed: Vec<_> = results.iter().enumerate().filter(|(_, (_, it))| it.is_err()).collect();
    assert!(failed.is_empty(), "of {} requests, these failed: {failed:?}", results.len());
    assert!(results.len() > 20, "{} requests are no load", results.len());
    let pod = |(vip, greeting): (IpAddr, Result<Greeting, _>)| {
        let Greeting { pod, saw } = greeting.unwrap();
        assert_eq!(saw.ip(), client.address_like(vip), "the address that {pod} saw");
        pod
    };
    results.into_iter().map(pod).collect()
}
