//! What the pods of a real cluster run: the lab's server, with the life of a well-behaved pod.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use clap::{Args, Parser};
use lab::server::{answer, converse};
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream, UdpSocket},
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{sleep, timeout},
};

/// After SIGTERM it serves until it has had no client for this long.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Parser)]
enum Role {
    /// Hold a pod's namespaces
    Sandbox,
    Server(Server),
}

#[derive(Args)]
struct Server {
    /// What to answer with
    #[arg(long)]
    name: String,
    /// The pod's, by which the lab finds this process
    #[arg(long)]
    uid: String,
    #[arg(long, value_delimiter = ',')]
    addresses: Vec<IpAddr>,
    #[arg(long)]
    port: u16,
    /// Listen only after this many seconds, or on SIGUSR1
    #[arg(long, default_value_t = 0)]
    delay: u64,
    /// Demand version 1 of the PROXY protocol, and believe it
    #[arg(long)]
    proxy_protocol: bool,
}

/// Counts open connections. A probe, which sends nothing, is not one.
type Clients = watch::Sender<usize>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    // The first process of a PID namespace gets only the signals that it asks for.
    let mut terminate = signal(SignalKind::terminate())?;
    let clients = Clients::new(0);
    let Role::Server(server) = Role::parse() else {
        terminate.recv().await;
        return Ok(());
    };
    let server = Arc::new(server);
    tokio::select! {
        Err(error) = server.listen(&clients) => return Err(error),
        _ = terminate.recv() => {}
    }
    let mut open = clients.subscribe();
    while timeout(LINGER, open.changed()).await.is_ok() || *open.borrow() > 0 {}
    Ok(())
}

impl Server {
    async fn listen(self: Arc<Self>, clients: &Clients) -> io::Result<()> {
        let mut wake = signal(SignalKind::user_defined1())?;
        tokio::select! {
            () = sleep(Duration::from_secs(self.delay)) => {}
            _ = wake.recv() => {}
        }
        for address in self.addresses.iter().map(|&address| SocketAddr::new(address, self.port)) {
            tokio::spawn(answer(
                UdpSocket::bind(address).await?,
                self.name.clone(),
                Arc::default(),
            ));
            tokio::spawn(self.clone().accept(TcpListener::bind(address).await?, clients.clone()));
        }
        Ok(())
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, clients: Clients) {
        while let Ok((stream, peer)) = listener.accept().await {
            tokio::spawn(self.clone().serve(stream, peer, clients.clone()));
        }
    }

    async fn serve(
        self: Arc<Self>,
        mut stream: TcpStream,
        peer: SocketAddr,
        clients: Clients,
    ) -> io::Result<()> {
        let peer = if self.proxy_protocol { proxied_peer(&mut stream).await? } else { peer };
        if stream.peek(&mut [0]).await? == 0 {
            return Ok(());
        }
        clients.send_modify(|open| *open += 1);
        let result = converse(stream, format!("{} {peer}\n", self.name)).await;
        clients.send_modify(|open| *open -= 1);
        result
    }
}

async fn proxied_peer(stream: &mut TcpStream) -> io::Result<SocketAddr> {
    let mut header = String::new();
    while !header.ends_with('\n') {
        header.push(stream.read_u8().await?.into());
    }
    let peer = match header.split(' ').collect::<Vec<_>>()[..] {
        ["PROXY", _, address, _, port, _] => address.parse::<IpAddr>().ok().zip(port.parse().ok()),
        _ => None,
    };
    peer.map(Into::into).ok_or(io::ErrorKind::InvalidData.into())
}
