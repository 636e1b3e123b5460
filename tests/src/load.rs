//! Traffic that goes on while a test breaks things: long streams whose contents are checked, a
//! steady run of new connections, and a UDP flow from a fixed port to each VIP.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream, UdpSocket},
    sync::oneshot,
    time::{MissedTickBehavior, interval, sleep, timeout},
};

use crate::{Netns, PORT, scaled, traffic::Greeting, wait_until};

/// TCP repeats a SYN after this long.
const SECOND_SYN: Duration = Duration::from_secs(1);
const GIVE_UP: Duration = Duration::from_secs(5);
/// More than two full segments.
const LONGEST_CHUNK: usize = 3_000;

#[derive(Clone, Copy)]
pub struct Shape {
    pub streams: usize,
    /// Between two chunks of a stream.
    pub pause: Duration,
    /// New connections a second.
    pub rate: u32,
}

impl Default for Shape {
    fn default() -> Self {
        Self { streams: 200, pause: Duration::from_millis(200), rate: 50 }
    }
}

/// A new connection.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub began: Instant,
    pub client: IpAddr,
    pub vip: IpAddr,
    /// `None` while it is under way.
    pub fate: Option<Fate>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    Served(Greeting),
    /// Only after a packet was sent again.
    Late,
    Failed(io::ErrorKind),
}

impl Attempt {
    pub fn is_served(&self) -> bool {
        matches!(self.fate, Some(Fate::Served(_)))
    }
}

/// A stream that ended although its pod lived.
#[derive(Clone, Debug)]
pub struct Break {
    pub at: Instant,
    pub client: SocketAddr,
    pub vip: IpAddr,
    pub pod: String,
    pub error: String,
}

#[derive(Default)]
struct Results {
    /// For each stream, when it sent the last chunk that came back.
    streams: Vec<Option<Instant>>,
    attempts: Vec<Attempt>,
    broken: Vec<Break>,
    /// When each pod last died, if it has.
    deaths: BTreeMap<String, Instant>,
    /// The longest that a chunk has taken to come back.
    longest_wait: Duration,
    /// For each UDP flow, the pods that have answered it, and the last answer's time.
    datagrams: Vec<(BTreeSet<String>, Option<Instant>)>,
}

/// A client's address, and a VIP of the same family.
type Pair = (IpAddr, IpAddr);

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Results>>);

impl Shared {
    fn get(&self) -> MutexGuard<'_, Results> {
        self.0.lock().unwrap()
    }
}

/// Dropping it ends the traffic.
pub struct Load {
    results: Shared,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Load {
    /// Returns once every stream is open.
    pub fn start(client: &Netns, vips: &[IpAddr]) -> Self {
        Self::shaped(client, vips, Shape::default())
    }

    pub fn shaped(client: &Netns, vips: &[IpAddr], shape: Shape) -> Self {
        Self::among(client, &client.addresses, vips, shape)
    }

    /// TCP comes from each of these `addresses` of the client in turn.
    pub fn among(client: &Netns, addresses: &[IpAddr], vips: &[IpAddr], shape: Shape) -> Self {
        let pairs = addresses.iter().flat_map(|&from| vips.iter().map(move |&vip| (from, vip)));
        let pairs: Vec<Pair> =
            pairs.filter(|(from, vip)| from.is_ipv4() == vip.is_ipv4()).collect();
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        let results = Shared::default();
        results.get().streams = vec![None; shape.streams];
        results.get().datagrams = vec![Default::default(); vips.len()];

        let ((stop, stopped), (entered, is_inside)) = (oneshot::channel(), mpsc::channel());
        let (client, vips, shared) = (client.clone(), vips.to_vec(), results.clone());
        let thread = thread::spawn(move || {
            client.enter(|| {
                entered.send(()).unwrap();
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                runtime.unwrap().block_on(async {
                    for (index, &pair) in (0..shape.streams).zip(pairs.iter().cycle()) {
                        tokio::spawn(keep_a_stream(index, pair, shape, shared.clone()));
                    }
                    for (index, &vip) in vips.iter().enumerate() {
                        tokio::spawn(send_datagrams(index, vip, shared.clone()));
                    }
                    tokio::spawn(keep_connecting(pairs, shape.rate, shared));
                    let _ = stopped.await;
                });
            })
        });
        is_inside.recv().unwrap();
        let load = Self { results, running: Some((stop, thread)) };
        load.check();
        load
    }

    /// Says that a pod is about to die. Its streams are replaced, and do not count as broken.
    pub fn excuse(&self, pod: &str) {
        self.results.get().deaths.insert(pod.into(), Instant::now());
    }

    /// Waits until every stream and UDP flow has had an answer, and fails if a stream ever broke.
    #[track_caller]
    pub fn check(&self) {
        let now = Instant::now();
        wait_until("every stream to move", || !self.broken().is_empty() || self.stalled(now) == 0);
        let broken = self.broken();
        assert!(broken.is_empty(), "{} streams broke, first {:?}", broken.len(), broken[0]);
    }

    /// How many streams and UDP flows have had no answer to anything sent since `then`.
    pub fn stalled(&self, then: Instant) -> usize {
        let results = self.results.get();
        let moves = results.streams.iter().chain(results.datagrams.iter().map(|(_, last)| last));
        moves.filter(|&&last| last < Some(then)).count()
    }

    pub fn broken(&self) -> Vec<Break> {
        self.results.get().broken.clone()
    }

    /// The longest that a stream has stood still, and then gone on.
    pub fn longest_wait(&self) -> Duration {
        self.results.get().longest_wait
    }

    /// Whether any UDP flow has been answered by two pods.
    pub fn has_moved_a_udp_flow(&self) -> bool {
        self.results.get().datagrams.iter().any(|(pods, _)| pods.len() > 1)
    }

    /// The new connections of a span of time, once that is over and their fates are known.
    pub fn attempts(&self, from: Instant, span: Duration) -> Vec<Attempt> {
        thread::sleep((from + span).saturating_duration_since(Instant::now()));
        let within = || {
            let is_within = |attempt: &&Attempt| (from..from + span).contains(&attempt.began);
            self.results.get().attempts.iter().filter(is_within).cloned().collect::<Vec<_>>()
        };
        wait_until("the last connections' fates", || within().iter().all(|it| it.fate.is_some()));
        let attempts = within();
        assert!(!attempts.is_empty(), "no connection was tried");
        attempts
    }

    /// How long after `from` the last connection began that was not served at once.
    pub fn outage(&self, from: Instant, span: Duration) -> Duration {
        let last = self.attempts(from, span).into_iter().rfind(|attempt| !attempt.is_served());
        last.map_or(Duration::ZERO, |attempt| attempt.began - from)
    }

    /// Fails if a stream has broken, or a new connection since `from` has failed.
    #[track_caller]
    pub fn assert_unharmed(&self, from: Instant) {
        self.check();
        for attempt in self.attempts(from, from.elapsed()) {
            assert!(!matches!(attempt.fate, Some(Fate::Failed(_))), "{attempt:?}");
        }
    }

    /// The same, and also if one has had to repeat its SYN.
    #[track_caller]
    pub fn assert_undisturbed(&self, from: Instant) {
        self.check();
        for attempt in self.attempts(from, from.elapsed()) {
            assert!(attempt.is_served(), "{attempt:?}, {:?} in", attempt.began - from);
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn connect((client, vip): Pair) -> io::Result<(TcpStream, Greeting)> {
    let greeted = async {
        let socket = if vip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind((client, 0).into())?;
        let mut stream = socket.connect((vip, PORT).into()).await?;
        stream.set_nodelay(true)?;
        stream.write_all(b"\n").await?;
        let mut line = String::new();
        BufReader::new(&mut stream).read_line(&mut line).await?;
        Ok((stream, Greeting::parse(&line)?))
    };
    timeout(scaled(GIVE_UP), greeted).await?
}

async fn keep_connecting(pairs: Vec<Pair>, rate: u32, results: Shared) {
    let mut ticks = interval(Duration::from_secs(1) / rate);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    for (index, &(client, vip)) in pairs.iter().cycle().enumerate() {
        ticks.tick().await;
        let (began, results) = (Instant::now(), results.clone());
        results.get().attempts.push(Attempt { began, client, vip, fate: None });
        tokio::spawn(async move {
            let fate = match connect((client, vip)).await {
                Ok((_, greeting)) if began.elapsed() < scaled(SECOND_SYN) => Fate::Served(greeting),
                Ok(_) => Fate::Late,
                Err(error) => Fate::Failed(error.kind()),
            };
            results.get().attempts[index].fate = Some(fate);
        });
    }
}

/// Opens another whenever one ends.
async fn keep_a_stream(index: usize, pair @ (_, vip): Pair, shape: Shape, results: Shared) {
    sleep(shape.pause.mul_f64(index as f64 / shape.streams as f64)).await;
    loop {
        let opened = Instant::now();
        let Ok((mut stream, Greeting { pod, .. })) = connect(pair).await else {
            sleep(shape.pause).await;
            continue;
        };
        let client = stream.local_addr().unwrap();
        // A pod that was excused just before may still have answered.
        let has_died = || results.get().deaths.get(&pod).is_some_and(|&at| at + GIVE_UP > opened);
        let death = async {
            while !has_died() {
                sleep(shape.pause).await;
            }
        };
        tokio::select! {
            () = death => sleep(shape.pause).await,
            error = converse(&mut stream, index, shape.pause, &results) => if !has_died() {
                let (at, error) = (Instant::now(), error.to_string());
                results.get().broken.push(Break { at, client, vip, pod, error });
            },
        }
    }
}

/// Sends chunks that no other stream or round has, until one does not come back as it was.
async fn converse(
    stream: &mut TcpStream,
    index: usize,
    pause: Duration,
    results: &Shared,
) -> io::Error {
    let mut round = 0;
    loop {
        round += 1;
        let len = 1 + (index * 7_919 + round * 1_009) % LONGEST_CHUNK;
        let stamp = format!("{index}:{round};");
        let chunk = stamp.repeat(len.div_ceil(stamp.len()));
        let (sent, mut echo) = (Instant::now(), vec![0; chunk.len()]);
        let exchange = async {
            stream.write_all(chunk.as_bytes()).await?;
            stream.read_exact(&mut echo).await
        };
        match exchange.await {
            Err(error) => return error,
            Ok(_) if echo != chunk.as_bytes() => return io::Error::other("it was corrupted"),
            Ok(_) => {
                let mut results = results.get();
                results.streams[index] = Some(sent);
                results.longest_wait = results.longest_wait.max(sent.elapsed());
            }
        }
        sleep(pause).await;
    }
}

async fn send_datagrams(index: usize, vip: IpAddr, results: Shared) {
    const PAUSE: Duration = Duration::from_millis(100);
    let socket = UdpSocket::bind(crate::traffic::any(vip, 0)).await.unwrap();
    let mut buffer = [0; 256];
    loop {
        let sent = Instant::now();
        let _ = socket.send_to(b"?", (vip, PORT)).await;
        if let Ok(Ok((len, from))) = timeout(scaled(PAUSE), socket.recv_from(&mut buffer)).await
            && from.ip() == vip
            && let Ok(Greeting { pod, .. }) =
                Greeting::parse(&String::from_utf8_lossy(&buffer[..len]))
        {
            let (pods, last) = &mut results.get().datagrams[index];
            pods.insert(pod);
            *last = Some(sent);
        }
        sleep(PAUSE).await;
    }
}
