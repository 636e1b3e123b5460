//! Clients of the lab's servers.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::Duration,
};

use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use socket2::{Domain, Socket, Type};

use crate::{Netns, PORT, frames::ETHERNET_LEN, scaled, uninterrupted};

/// Nothing in the lab loses packets, so this only ends a wait that would never end.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Who answered, and whom it took the client for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub pod: String,
    pub saw: SocketAddr,
}

impl Greeting {
    pub(crate) fn parse(text: &str) -> io::Result<Self> {
        let (pod, saw) = text.trim().split_once(' ').ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(Self { pod: pod.into(), saw: saw.parse().map_err(io::Error::other)? })
    }
}

/// A TCP connection to a pod.
#[derive(Debug)]
pub struct Stream {
    pub socket: TcpStream,
    pub greeting: Greeting,
}

impl Stream {
    /// Connects from the thread's namespace, and from `port` unless that is zero.
    pub fn open(to: SocketAddr, port: u16, timeout: Duration) -> io::Result<Self> {
        Self::open_from((port != 0).then(|| any(to.ip(), port)), to, timeout)
    }

    fn open_from(from: Option<SocketAddr>, to: SocketAddr, timeout: Duration) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        if let Some(from) = from {
            socket.set_reuse_address(true)?;
            socket.bind(&from.into())?;
        }
        socket.connect_timeout(&to.into(), scaled(timeout))?;
        socket.set_read_timeout(Some(scaled(TIMEOUT)))?;
        socket.set_write_timeout(Some(scaled(TIMEOUT)))?;
        socket.set_tcp_nodelay(true)?;
        let mut socket = TcpStream::from(socket);
        socket.write_all(b"\n")?;
        let mut line = String::new();
        BufReader::new(&socket).read_line(&mut line)?;
        Ok(Self { socket, greeting: Greeting::parse(&line)? })
    }

    /// Sends `len` bytes, and checks that the same come back.
    pub fn echo(&self, len: usize) -> io::Result<()> {
        let mut sent = Vec::from_iter(0..251_u8).repeat(len.div_ceil(251));
        sent.truncate(len);
        let mut received = vec![0; len];
        thread::scope(|scope| {
            let writer = scope.spawn(|| (&self.socket).write_all(&sent));
            let read = (&self.socket).read_exact(&mut received);
            writer.join().unwrap().and(read)
        })?;
        assert!(sent == received, "the stream was corrupted");
        Ok(())
    }
}

/// A UDP socket that talks to one address, connected to it or not.
pub struct Datagrams {
    pub socket: UdpSocket,
    to: SocketAddr,
}

impl Datagrams {
    pub fn connected(self) -> Self {
        self.socket.connect(self.to).unwrap();
        self
    }

    pub fn send(&self, datagram: &[u8]) {
        self.socket.send_to(datagram, self.to).unwrap();
    }

    /// Sends one datagram, and checks that the answer comes from where that went.
    pub fn exchange(&self, datagram: &[u8]) -> io::Result<Vec<u8>> {
        self.socket.send_to(datagram, self.to)?;
        let mut buffer = vec![0; 1 << 16];
        let (len, from) = uninterrupted(|| self.socket.recv_from(&mut buffer))?;
        assert_eq!(from, self.to, "the reply's source");
        buffer.truncate(len);
        Ok(buffer)
    }

    pub fn greet(&self) -> io::Result<Greeting> {
        Greeting::parse(&String::from_utf8_lossy(&self.exchange(b"?")?))
    }
}

pub(crate) fn any(like: IpAddr, port: u16) -> SocketAddr {
    if like.is_ipv4() {
        (Ipv4Addr::UNSPECIFIED, port).into()
    } else {
        (Ipv6Addr::UNSPECIFIED, port).into()
    }
}

impl Netns {
    pub fn connect(&self, vip: IpAddr) -> io::Result<Stream> {
        self.connect_from(0, (vip, PORT).into())
    }

    pub fn connect_from(&self, port: u16, to: SocketAddr) -> io::Result<Stream> {
        self.enter(|| Stream::open(to, port, TIMEOUT))
    }

    /// From one of several addresses that it has.
    pub fn connect_as(&self, address: IpAddr, vip: IpAddr) -> io::Result<Stream> {
        self.enter(|| Stream::open_from(Some((address, 0).into()), (vip, PORT).into(), TIMEOUT))
    }

    /// A connection on which nothing has been said.
    pub fn dial(&self, vip: IpAddr) -> io::Result<TcpStream> {
        let stream =
            self.enter(|| TcpStream::connect_timeout(&(vip, PORT).into(), scaled(TIMEOUT)))?;
        stream.set_read_timeout(Some(scaled(TIMEOUT))).map(|()| stream)
    }

    /// Listens on a port in both families.
    pub fn listen(&self, port: u16) -> TcpListener {
        let socket = self.enter(|| Socket::new(Domain::IPV6, Type::STREAM, None)).unwrap();
        socket.set_read_timeout(Some(scaled(TIMEOUT))).unwrap();
        socket
            .bind(&any(Ipv6Addr::UNSPECIFIED.into(), port).into())
            .and_then(|()| socket.listen(4096))
            .unwrap();
        socket.into()
    }

    /// Sends the IP packets in these frames as they are, toward `to`.
    pub fn send_raw(&self, to: IpAddr, frames: impl IntoIterator<Item = Vec<u8>>) {
        let (to, raw) = (SocketAddr::new(to, 0), Some(nix::libc::IPPROTO_RAW.into()));
        let socket = self.enter(|| Socket::new(Domain::for_address(to), Type::RAW, raw)).unwrap();
        for frame in frames {
            socket.send_to(&frame[ETHERNET_LEN..], &to.into()).unwrap();
        }
    }

    /// Whether a connection attempt gets no answer at all.
    pub fn is_ignored_by(&self, vip: IpAddr) -> bool {
        let attempt =
            self.enter(|| Stream::open((vip, PORT).into(), 0, Duration::from_millis(300)));
        attempt.is_err_and(|error| error.kind() == io::ErrorKind::TimedOut)
    }

    /// Makes `count` connections one after the other, and keeps what `keep` makes of each.
    pub fn connect_many<T: Send>(
        &self,
        vip: IpAddr,
        count: usize,
        keep: impl Fn(Stream) -> T + Send + Sync,
    ) -> Vec<T> {
        let connect = |index| {
            Stream::open((vip, PORT).into(), 0, TIMEOUT)
                .unwrap_or_else(|error| panic!("connection {index} to {vip}: {error}"))
        };
        self.enter(|| (0..count).map(connect).map(&keep).collect())
    }

    /// How many of `count` connections each pod gets. Checks that it sees this host's address.
    pub fn spread(&self, vip: IpAddr, count: usize) -> BTreeMap<String, usize> {
        let mut spread = BTreeMap::new();
        for Greeting { pod, saw } in self.connect_many(vip, count, |stream| stream.greeting) {
            assert_eq!(saw.ip(), self.address_like(vip), "the address that {pod} saw");
            *spread.entry(pod).or_default() += 1;
        }
        spread
    }

    /// A new flow. A port of the kernel's choosing might be that of one that the nodes remember.
    pub fn udp(&self, vip: IpAddr) -> Datagrams {
        self.udp_to((vip, PORT).into())
    }

    pub fn udp_to(&self, to: SocketAddr) -> Datagrams {
        static FLOWS: AtomicU32 = AtomicU32::new(0);
        let port = 21_000 + FLOWS.fetch_add(1, Ordering::Relaxed) % 11_000;
        self.udp_from(port as u16, to)
    }

    pub fn udp_from(&self, port: u16, to: SocketAddr) -> Datagrams {
        let socket = self.enter(|| {
            let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None)?;
            if to.is_ipv6() {
                socket.set_only_v6(true)?;
            }
            setsockopt(&socket, RcvBufForce, &(4 << 20))?;
            socket.bind(&any(to.ip(), port).into())?;
            socket.set_read_timeout(Some(scaled(TIMEOUT))).map(|()| socket)
        });
        Datagrams { socket: socket.unwrap().into(), to }
    }

    /// The status code and the body of a request to Penstock's metrics address.
    pub fn http(&self, method: &str, path: &str) -> Option<(u16, String)> {
        let mut stream = self.enter(|| TcpStream::connect("127.0.0.1:7682")).ok()?;
        write!(stream, "{method} {path} HTTP/1.0\r\n\r\n").ok()?;
        let mut response = String::new();
        stream.read_to_string(&mut response).ok()?;
        let (head, body) = response.split_once("\r\n\r\n")?;
        Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
    }

    pub fn can_ping(&self, address: IpAddr) -> bool {
        self.command("ping")
            .args(["-c", "1", "-W", "5", &address.to_string()])
            .output()
            .unwrap()
            .status
            .success()
    }
}
