//! The webhook's certificate. The leader makes and renews it, and every replica serves it from the
//! Secret.
//!
//! It is self-signed. The API server is told to trust a new one, beside the old, before any replica
//! has it.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::select;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::Client;
use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::info;

use super::{
    retry::Retry,
    secret::{Contents, Secret},
};
use crate::{
    model::Name,
    source::kubernetes::{Failure, Reflector, Resource, Versioned},
};

const SECRET: &str = "penstock-webhook";
const CONFIGURATION: &str = "penstock";
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
/// Seconds since 1970.
const RENEW_AT: &str = "renew-at";
/// The host names that the certificate is for, with commas between.
const HOSTS: &str = "hosts";
/// For an API server whose clock is behind ours.
const SKEW: Duration = Duration::from_hours(1);
/// A timer does not count the time that a machine is suspended.
const LONGEST_SLEEP: Duration = Duration::from_hours(1);

#[derive(Clone)]
pub struct Certificate {
    secret: Secret,
    configurations: Reflector<Value>,
    lifetime: Duration,
}

impl Certificate {
    pub fn start(client: &Client, namespace: &str, lifetime: Duration) -> Self {
        let configurations =
            Resource::of::<MutatingWebhookConfiguration>(client).named(&configuration());
        let secret = Secret::start(client, namespace, SECRET);
        Self { secret, configurations: Reflector::start(configurations), lifetime }
    }

    pub fn server(&self) -> Option<ServerConfig> {
        server(&self.secret.read())
    }

    pub async fn maintain(mut self) {
        let mut retry = Retry::default();
        loop {
            let result = self.pass().await;
            let remaining = *result.as_ref().unwrap_or(&LONGEST_SLEEP);
            retry.by(Instant::now() + remaining.min(LONGEST_SLEEP));
            retry.after(result.err());
            let secret = pin!(self.secret.reflector.changed());
            retry.or(select(secret, pin!(self.configurations.changed()))).await;
        }
    }

    /// Returns how long it is until the next renewal.
    async fn pass(&self) -> Result<Duration, Failure> {
        if !(self.secret.reflector.check()? && self.configurations.check()?) {
            return Ok(Duration::MAX);
        }
        let Some(configuration) = self.configurations.get(&configuration()) else {
            return Err(Failure::Refused(format!(
                "there is no MutatingWebhookConfiguration {CONFIGURATION}, so no pod gets a gate"
            )));
        };
        let hosts: Vec<_> = webhooks(&configuration).iter().filter_map(host).collect();

        let contents = self.secret.read();
        let text =
            |key| String::from_utf8(contents.get(key).unwrap_or_default()).unwrap_or_default();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let remaining =
            Duration::from_secs(text(RENEW_AT).parse().unwrap_or(0)).saturating_sub(now);
        let current = text(CERTIFICATE);
        if !remaining.is_zero() && text(HOSTS) == hosts.join(",") && server(&contents).is_some() {
            self.trust(&configuration, &current, "").await?;
            return Ok(remaining);
        }

        let (certificate, key) = make(&hosts, now.saturating_sub(SKEW), now + self.lifetime)
            .map_err(|error| Failure::Refused(format!("cannot make a certificate: {error}")))?;
        self.trust(&configuration, &certificate, &current).await?;
        let renew_at = (now + self.lifetime / 2).as_secs().to_string();
        let hosts = hosts.join(",");
        let entries =
            [(CERTIFICATE, certificate), (KEY, key), (RENEW_AT, renew_at), (HOSTS, hosts)];
        contents.write(&entries).await?;
        info!("made the webhook's certificate, in Secret {SECRET}");
        Ok(self.lifetime / 2)
    }

    /// Has the API server trust the `new` certificate and, if that takes a write, the `old`.
    async fn trust(&self, current: &Versioned<Value>, new: &str, old: &str) -> Result<(), Failure> {
        let trusts = |webhook: &Value| {
            let bundle = webhook["clientConfig"]["caBundle"].as_str();
            let bundle = bundle.and_then(|bundle| BASE64_STANDARD.decode(bundle).ok());
            bundle.is_some_and(|bundle| String::from_utf8_lossy(&bundle).contains(new))
        };
        let mut webhooks = webhooks(current).to_vec();
        if webhooks.iter().all(trusts) {
            return Ok(());
        }
        for webhook in &mut webhooks {
            webhook["clientConfig"]["caBundle"] =
                BASE64_STANDARD.encode([new, old].concat()).into();
        }
        let changes = json!({"webhooks": webhooks});
        self.configurations.patch(&configuration(), &current.version, changes).await.map(drop)
    }
}

fn configuration() -> Name {
    Name::new("", CONFIGURATION)
}

fn webhooks(configuration: &Versioned<Value>) -> &[Value] {
    configuration.value["webhooks"].as_array().map_or(&[], Vec::as_slice)
}

/// The name by which the API server calls a webhook.
fn host(webhook: &Value) -> Option<String> {
    if let Some(url) = webhook["clientConfig"]["url"].as_str() {
        return Some(url.parse::<hyper::Uri>().ok()?.host()?.trim_matches(['[', ']']).into());
    }
    let service = &webhook["clientConfig"]["service"];
    Some(format!("{}.{}.svc", service["name"].as_str()?, service["namespace"].as_str()?))
}

/// The times count from 1970. Returns the certificate and its key, in PEM.
fn make(hosts: &[String], from: Duration, to: Duration) -> Result<(String, String), rcgen::Error> {
    let (mut params, key) = (CertificateParams::new(hosts)?, KeyPair::generate()?);
    [params.not_before, params.not_after] = [from, to].map(|time| date_time_ymd(1970, 1, 1) + time);
    Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
}

fn server(contents: &Contents) -> Option<ServerConfig> {
    let certificate = CertificateDer::from_pem_slice(&contents.get(CERTIFICATE)?).ok()?;
    let key = PrivateKeyDer::from_pem_slice(&contents.get(KEY)?).ok()?;
    #[expect(deprecated, reason = "the other provider is not built")]
    let builder =
        ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().ok()?;
    builder.with_no_client_auth().with_single_cert(vec![certificate], key).ok()
}
