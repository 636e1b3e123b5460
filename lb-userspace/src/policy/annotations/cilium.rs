//! The keys by which Cilium says who can connect.

use std::collections::BTreeSet;

use ipnet::IpNet;

use super::{Annotation, Draft, Handled, backends, honoured, ignored, refusal, values};
use crate::policy::{NodeSelector, limits::SOURCE_RANGES};

/// As in Cilium, a deny list admits a family that it does not mention, and an empty one everyone.
pub fn source_ranges_policy(draft: &mut Draft, given: Annotation) -> Handled {
    let denies = values::one_of(given.value, &[("allow", false), ("deny", true)]);
    // Nobody knows what the field means then, so it must not narrow the last good version.
    if !denies.inspect_err(|_| draft.not_denied = Some(complement(&[]).collect()))? {
        return honoured("spec.loadBalancerSourceRanges lists the clients that may connect");
    }
    let denied = &given.service.source_ranges;
    if denied.is_empty() {
        return ignored(
            "it denies nobody, since spec.loadBalancerSourceRanges is empty; ranges in an annotation always list the clients that may connect",
        );
    }
    let admitted: BTreeSet<_> = complement(denied).take(SOURCE_RANGES + 1).collect();
    // Even if it is refused, the field must not be left to read as an allow list.
    if draft.not_denied.insert(admitted).len() > SOURCE_RANGES {
        return Err(format!(
            "the clients outside the {} ranges of spec.loadBalancerSourceRanges take more CIDRs than the limit of {SOURCE_RANGES}; deny fewer and wider ranges",
            denied.len()
        ));
    }
    honoured("the clients in spec.loadBalancerSourceRanges may not connect")
}

/// The fewest CIDRs, of both families, that hold every address outside `ranges`.
fn complement(ranges: &[IpNet]) -> impl Iterator<Item = IpNet> {
    let ranges: BTreeSet<_> = ranges.iter().copied().collect();
    let mut pending = vec![IpNet::V6(Default::default()), IpNet::V4(Default::default())];
    std::iter::from_fn(move || {
        loop {
            let block = pending.pop()?;
            // CIDRs sort by address and then by length, so those within a block follow it at once.
            match ranges.range(block..).next().filter(|&range| block.contains(range)) {
                None => return Some(block),
                Some(&range) if range == block => {}
                Some(_) => {
                    pending.extend(block.subnets(block.prefix_len() + 1).into_iter().flatten())
                }
            }
        }
    })
}

/// The value is that of the nodes' label of the same name.
pub fn node(draft: &mut Draft, given: Annotation) -> Handled {
    backends::select(draft, given, NodeSelector::label(given.key, given.value)?)
}

pub fn service_type(_: &mut Draft, given: Annotation) -> Handled {
    let types = [("LoadBalancer", true), ("NodePort", false), ("ClusterIP", false)];
    if values::one_of(given.value, &types)? {
        ignored(
            "Penstock serves only the load balancer's address, and the cluster's service proxy decides on the cluster IP and the node ports; to have no node ports, set spec.allocateLoadBalancerNodePorts to false",
        )
    } else {
        Err(refusal(&format!("{given} asks that the load balancer's address not be served")))
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn every_address_is_denied_or_in_one_range_of_the_complement(
            ranges in vec((any::<u8>(), 24..=32u8), 1..8),
        ) {
            let address = |last| IpAddr::from([10, 0, 0, last]);
            let denied = Vec::from_iter(
                ranges.iter().map(|&(last, length)| IpNet::new(address(last), length).unwrap().trunc()),
            );
            let admitted = Vec::from_iter(complement(&denied));
            let far = ["0.0.0.0", "10.0.1.0", "255.255.255.255", "::"].map(|it| it.parse().unwrap());
            for address in (0..=u8::MAX).map(address).chain(far) {
                let is_denied = denied.iter().any(|range| range.contains(&address));
                let holders = admitted.iter().filter(|range| range.contains(&address));
                prop_assert_eq!(holders.count(), usize::from(!is_denied), "{}", address);
            }
        }
    }
}
