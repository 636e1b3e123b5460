//! An AddressPool.

use std::{net::IpAddr, ops::RangeInclusive};

use serde::Deserialize;
use serde_json::Value;

use super::{Invalid, Name, at, manifest::typed, parse_address, parse_each, parse_range};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressPool {
    pub name: String,
    ranges: Vec<RangeInclusive<IpAddr>>,
}

#[derive(Deserialize)]
struct Document {
    spec: Spec,
}

/// A field that this release does not know might limit who gets an address.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Spec {
    addresses: Vec<String>,
}

impl AddressPool {
    pub(super) fn read(name: &Name, document: &Value) -> Result<Self, Invalid> {
        let Document { spec } = typed(document)?;
        if spec.addresses.is_empty() {
            return Err(Invalid::new(
                "spec.addresses",
                "is empty; list CIDRs or `first-last` ranges",
            ));
        }
        let ranges =
            parse_each("spec.addresses", &spec.addresses, |text| parse(text).map_err(at("")))?;
        Ok(Self { name: name.name.clone(), ranges })
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&address))
    }
}

fn parse(text: &str) -> Result<RangeInclusive<IpAddr>, String> {
    let Some((first, last)) = text.split_once('-') else {
        return parse_range(text).map(|range| range.network()..=range.broadcast());
    };
    let (first, last) = (parse_address(first)?, parse_address(last)?);
    if first.is_ipv4() != last.is_ipv4() || first > last {
        return Err(format!(
            "{text:?} is not a range; write two addresses of one family, the lower first"
        ));
    }
    Ok(first..=last)
}
