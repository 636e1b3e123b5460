//! How the controller or another agent asks an agent: one question and one answer over TCP, at the
//! membership's port number, sealed with the cluster key.
//!
//! Releases share the JSON inside: a field may be added, since unknown ones are passed over.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::OptionFuture;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::warn;

use crate::cluster::{Key, Keys, aead::Cipher};
use crate::{
    api::{Errand, Report},
    listen,
    model::Name,
};

const MAX_MESSAGE: u64 = 1 << 18;
/// So many fit in a message, with the longest names and verdicts.
const BATCH: usize = 128;
const MAX_CALLERS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(2);
/// What an errand may take beyond that.
const ERRAND: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(5);

/// A pod that wants to be a backend of a Service.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GatedPod {
    pub service: Name,
    pub addresses: Vec<IpAddr>,
}

/// Why it would not serve, if it would not.
pub type Verdict = Result<(), String>;

/// Where an agent answers.
#[derive(Clone, PartialEq, Eq)]
pub struct AgentEndpoint {
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    pub keys: Keys,
}

#[derive(Serialize, Deserialize)]
struct Question {
    /// The answer repeats it, so that an old one cannot be played back.
    challenge: u64,
    applicants: Vec<GatedPod>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    errand: Option<Errand>,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    challenge: u64,
    verdicts: Vec<Verdict>,
    /// Of the errand, if there was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    report: Option<Report>,
}

/// Who answers at this node's post.
pub trait Handler: Clone + Send + Sync + 'static {
    /// `None` if the agent is stopping.
    fn judge(&self, applicants: Vec<GatedPod>)
    -> impl Future<Output = Option<Vec<Verdict>>> + Send;

    fn run(&self, errand: Errand) -> impl Future<Output = Report> + Send;
}

impl AgentEndpoint {
    /// Returns a verdict for each.
    pub async fn ask(&self, applicants: &[GatedPod]) -> Result<Vec<Verdict>> {
        let mut verdicts = Vec::new();
        for batch in applicants.chunks(BATCH) {
            verdicts.extend(self.ask_once(batch, None).await?.verdicts);
        }
        Ok(verdicts)
    }

    pub async fn send_on(&self, errand: &Errand) -> Result<Value> {
        let report = self.ask_once(&[], Some(errand)).await?.report;
        report.context("its answer has no report")?.map_err(|problem| anyhow!(problem))
    }

    /// The first address and key that get an answer count.
    async fn ask_once(&self, applicants: &[GatedPod], errand: Option<&Errand>) -> Result<Answer> {
        let mut outcome = None.context("it has no address");
        let mut keys = Vec::from(self.keys.both());
        keys.dedup();
        for &address in &self.addresses {
            let agent = SocketAddr::new(address, self.port);
            for key in &keys {
                let answer = ask(agent, key, applicants, errand).await;
                outcome = answer.with_context(|| format!("{agent}/TCP"));
                if outcome.is_ok() {
                    return outcome;
                }
            }
        }
        outcome
    }
}

async fn ask(
    agent: SocketAddr,
    key: &Key,
    applicants: &[GatedPod],
    errand: Option<&Errand>,
) -> Result<Answer> {
    let silence = |after: Duration| anyhow!("it does not answer within {}s", after.as_secs());
    let (challenge, applicants) = (getrandom::u64()?, applicants.to_vec());
    let question = Question { challenge, applicants, errand: errand.cloned() };
    let mut stream =
        timeout(TIMEOUT, TcpStream::connect(agent)).await.map_err(|_| silence(TIMEOUT))??;
    let talk = async {
        send(&mut stream, key, &question).await?;
        receive::<Answer>(&mut stream, [key; 2]).await
    };
    let patience = errand.map_or(TIMEOUT, |_| TIMEOUT + ERRAND);
    let (answer, _) = timeout(patience, talk).await.map_err(|_| silence(patience))??;
    ensure!(
        answer.challenge == challenge && answer.verdicts.len() == question.applicants.len(),
        "it answers another question"
    );
    Ok(answer)
}

/// Answers with what `clerk` says, wherever `post` has the agent at the time.
pub async fn serve(mut post: watch::Receiver<Option<AgentEndpoint>>, clerk: impl Handler) {
    loop {
        let current = post.borrow_and_update().clone();
        let listeners = current.iter().flat_map(|AgentEndpoint { addresses, port, keys }| {
            addresses
                .iter()
                .map(|&address| answer_at((address, *port).into(), keys.clone(), clerk.clone()))
        });
        let mut listening = JoinSet::from_iter(listeners);
        if post.changed().await.is_err() {
            return;
        }
        listening.shutdown().await;
    }
}

async fn answer_at(address: SocketAddr, keys: Keys, clerk: impl Handler) {
    let mut has_warned = false;
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(_) if std::mem::replace(&mut has_warned, true) => {}
            Err(error) => {
                warn!(
                    "cannot listen on {address}/TCP, so this node cannot be asked anything: {error}"
                )
            }
        }
        sleep(RETRY).await;
    };
    let converse = move |mut stream: TcpStream| {
        let (keys, clerk) = (keys.clone(), clerk.clone());
        async move {
            let (Question { challenge, applicants, errand }, key) =
                timeout(TIMEOUT, receive(&mut stream, keys.both())).await??;
            let answer = async {
                let verdicts = clerk.judge(applicants).await.context("the agent is stopping")?;
                let report = OptionFuture::from(errand.map(|errand| clerk.run(errand))).await;
                send(&mut stream, key, &Answer { challenge, verdicts, report }).await
            };
            timeout(TIMEOUT + ERRAND, answer).await?
        }
    };
    listen::accept(listener, MAX_CALLERS, converse).await;
}

async fn send(stream: &mut TcpStream, key: &Key, message: &impl Serialize) -> Result<()> {
    stream.write_all(&Cipher::new(key.inquiry).close(&serde_json::to_vec(message)?)?).await?;
    Ok(stream.shutdown().await?)
}

/// With the one of the `keys` that opens it.
async fn receive<'a, T: DeserializeOwned>(
    stream: &mut TcpStream,
    keys: [&'a Key; 2],
) -> Result<(T, &'a Key)> {
    let mut sealed = Vec::new();
    stream.take(MAX_MESSAGE).read_to_end(&mut sealed).await?;
    // An agent says nothing to a question that it cannot open, nor once it has run out of time.
    ensure!(
        !sealed.is_empty(),
        "it hung up: it has another cluster key, or is too busy, or is stopping"
    );
    let open = |key: &'a Key| Some((Cipher::new(key.inquiry).open(&sealed)?, key));
    let (message, key) = keys.into_iter().find_map(open).context("it has another cluster key")?;
    Ok((serde_json::from_slice(&message)?, key))
}

#[cfg(test)]
mod fuzz;

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// A later release must still speak this.
    #[test]
    fn golden() {
        let service = json!({"namespace": "shop", "name": "web"});
        let question = json!({"challenge": 7, "applicants": [{"service": service, "addresses": ["10.244.1.2"]}]});
        let answer: Value = json!({"challenge": 7, "verdicts": [{"Ok": null}, {"Err": "no"}]});
        assert_eq!(json!(from_value::<Question>(question.clone()).unwrap()), question);
        assert_eq!(json!(from_value::<Answer>(answer.clone()).unwrap()), answer);

        let frontend = json!({"address": "192.0.2.200", "port": 80, "protocol": "TCP"});
        for errand in [
            json!("introduce"),
            json!({"symptoms": {"after": service}}),
            json!({"explain": {"client": "198.51.100.10:1", "frontend": frontend, "steered": null}}),
            json!({"resolve": ["192.0.2.200"]}),
            json!({"knock": [{"frontend": frontend, "via": {"node": "n2"}, "homes": ["n3"]}]}),
        ] {
            let question = json!({"challenge": 7, "applicants": [], "errand": errand});
            assert_eq!(json!(from_value::<Question>(question.clone()).unwrap()), question);
        }
    }
}
