//! Checks conntrack and kube-proxy, through which every delivered packet passes.

use std::{
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, TcpStream},
    time::Duration,
};

use super::{Check, Finding};
use crate::{api::status::Status, model::Host};

const KUBE_PROXY: Check = Check("kube-proxy");
/// Where kube-proxy tells its mode, unless it has been told otherwise.
const KUBE_PROXY_PORT: u16 = 10249;
const IPVS_DEVICE: &str = "kube-ipvs0";

/// One of those below `/proc/sys/net`.
pub fn setting(name: &str) -> Option<u64> {
    fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?.trim().parse().ok()
}

pub fn check(host: &Host, status: Option<&Status>) -> Vec<Finding> {
    let [used, limit] =
        ["count", "max"].map(|name| setting(&format!("netfilter/nf_conntrack_{name}")));
    let ipvs = host.devices.values().find(|device| device.name == IPVS_DEVICE);
    let mode = proxy_mode().or(ipvs.map(|_| "ipvs".into()));
    let mode = mode.map_or("none answers".into(), |mode| format!("its mode is {mode}"));
    let mut findings = vec![conntrack(used.zip(limit)), KUBE_PROXY.ok(mode)];

    for service in status.iter().flat_map(|status| &status.services) {
        let mut vips = service.frontends.iter().map(|it| it.frontend.address);
        if let Some(vip) = vips.find(|vip| ipvs.is_some_and(|it| it.addresses.contains(vip))) {
            let name = &service.name;
            findings.push(KUBE_PROXY.warning(
                format!("{vip} is on {IPVS_DEVICE}, so kube-proxy takes the nodes' own traffic to it"),
                format!("annotate Service {name} with `penstock.dev/ip-mode: Proxy`; strictARP need not be set"),
            ));
        }
    }
    findings
}

fn conntrack(usage: Option<(u64, u64)>) -> Finding {
    const CONNTRACK: Check = Check("conntrack");
    const FIX: &str = "raise net.netfilter.nf_conntrack_max, or kube-proxy's conntrack.maxPerCore";

    let Some((used, limit)) = usage else { return CONNTRACK.ok("it is not in use") };
    let detail = format!("{used} of {limit} entries are used, and each flow takes one");
    match (100 * used).checked_div(limit) {
        Some(99..) => CONNTRACK.failure(detail, FIX),
        Some(75..) => CONNTRACK.warning(detail, FIX),
        _ => CONNTRACK.ok(detail),
    }
}

fn proxy_mode() -> Option<String> {
    const TIMEOUT: Duration = Duration::from_secs(1);

    let address = (Ipv4Addr::LOCALHOST, KUBE_PROXY_PORT).into();
    let (mut stream, mut response) =
        (TcpStream::connect_timeout(&address, TIMEOUT).ok()?, String::new());
    stream.set_read_timeout(Some(TIMEOUT)).ok()?;
    stream.write_all(b"GET /proxyMode HTTP/1.0\r\n\r\n").ok()?;
    stream.take(4096).read_to_string(&mut response).ok()?;
    let (_, mode) = response.split_once("\r\n\r\n")?;
    Some(mode.to_owned()).filter(|mode| mode.chars().all(char::is_alphanumeric))
}

#[cfg(test)]
mod tests {
    use super::{super::Level, *};

    #[test]
    fn conntrack_gets_a_warning_before_it_is_full() {
        let level = |used| conntrack(Some((used, 1000))).level;
        assert_eq!([749, 750, 990].map(level), [Level::Ok, Level::Warning, Level::Failure]);
        assert_eq!(conntrack(Some((5, 0))).level, Level::Ok, "zero is no limit");
    }
}
