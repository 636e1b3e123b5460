//! Checks who answers ARP and NDP for each VIP, and so finds the entry path.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use super::unprobed;
use crate::{
    api::{
        MAX_VIPS, Request, Responders, Via,
        status::{FrontendStatus, Status},
    },
    diag::doctor::{Check, Finding, nodes::Nodes},
};

const ADDRESS: Check = Check("address");
pub const PORT_SECURITY: Check = Check("port-security");

/// How a node that plays the client reaches a VIP.
pub struct EntryPath<'a> {
    pub via: Via,
    /// None if that is up to a router.
    pub entry: Option<&'a str>,
    /// None if the only node that could is the entry node.
    pub prober: Option<&'a str>,
}

/// A VIP that has none is not worth a probe.
pub fn check<'a>(
    nodes: &Nodes<'a>,
    status: &'a Status,
    findings: &mut Vec<(IpAddr, Finding)>,
) -> BTreeMap<IpAddr, EntryPath<'a>> {
    let other_than = |entry: &str| nodes.usable.iter().copied().find(|node| *node != entry);
    let (mut paths, mut owned) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    let vips = BTreeMap::from_iter(status.frontends().map(|(_, it)| (it.frontend.address, it)));
    for (&vip, FrontendStatus { owner, announced, lender, .. }) in &vips {
        match (owner.as_deref(), lender.as_deref()) {
            // An owner that asks hears only other hosts, and that is better than nothing.
            (Some(owner), _) => {
                let neighbour = nodes.on_the_subnet_of(vip).find(|node| *node != owner);
                let sender = neighbour.or(other_than(owner)).unwrap_or(owner);
                owned.entry(sender).or_default().push((vip, owner))
            }
            (_, Some(node)) if !nodes.usable.contains(&node) => {}
            (_, Some(node)) => {
                let (via, entry) = (Via::Node(node.into()), Some(node));
                paths.insert(vip, EntryPath { via, entry, prober: other_than(node) });
            }
            _ if *announced => {
                let fix = "it needs a ready node on its subnet that the Service may use";
                findings.push((vip, ADDRESS.failure(format!("no node answers for {vip}"), fix)));
            }
            _ => {
                let prober = nodes.usable.first().copied().filter(|_| nodes.usable.len() > 1);
                paths.insert(vip, EntryPath { via: Via::Router, entry: None, prober });
            }
        }
    }
    let batches = owned.iter().flat_map(|(by, all)| all.chunks(MAX_VIPS).map(move |it| (by, it)));
    for (&sender, batch) in batches {
        let request = Request::Arping(batch.iter().map(|(vip, _)| *vip).collect());
        let answers: Vec<Responders> = nodes.call(sender, request).unwrap_or_else(|error| {
            let why = format!("{error:#}");
            findings.extend(batch.iter().map(|&(vip, _)| (vip, unprobed(vip, &why))));
            Vec::new()
        });
        for (&(vip, owner), macs) in batch.iter().zip(answers) {
            let prober = Some(sender).filter(|sender| *sender != owner);
            match evaluate(nodes, vip, owner, prober, macs) {
                Ok(via) => drop(paths.insert(vip, EntryPath { via, entry: Some(owner), prober })),
                Err(finding) => findings.extend(finding.map(|it| (vip, it))),
            }
        }
    }
    paths
}

fn evaluate(
    nodes: &Nodes,
    vip: IpAddr,
    owner: &str,
    prober: Option<&str>,
    macs: Responders,
) -> Result<Via, Option<Finding>> {
    let macs: BTreeSet<_> = macs.ok_or_else(|| {
        prober.map(|_| unprobed(vip, "no other node has an address on its subnet"))
    })?;
    // Any MAC address may be that of an owner that could not be asked.
    let may_be_owners = |mac: &&String| match nodes.names.get(*mac) {
        Some(node) => *node == owner,
        None => macs.len() == 1 && !nodes.names.values().any(|node| *node == owner),
    };
    let (own, others): (Vec<_>, Vec<_>) = macs.iter().partition(may_be_owners);
    match (own.first(), others.first().map(|mac| (mac, nodes.names.get(*mac)))) {
        (_, Some((mac, None))) => Err(Some(ADDRESS.failure(
            format!("{vip} is already in use: the host with the MAC address {mac} answers for it"),
            "give that host or the Service another address, or stop another balancer from announcing it",
        ))),
        (_, Some((_, Some(other)))) => Err(Some(ADDRESS.failure(
            format!("node {other} answers for {vip}, which {owner} owns"),
            "if that lasts, the two do not hear each other, or the address is on a device of that node",
        ))),
        (Some(mac), None) => Ok(Via::Neighbour(mac.to_string())),
        (None, None) => Err(prober.map(|prober| {
            PORT_SECURITY.failure(
                format!("{owner} owns {vip}, but its answer does not reach {prober}: anti-spoofing drops it"),
                "allow the address on every node's port, as an allowed address pair, or turn port security off",
            )
        })),
    }
}
