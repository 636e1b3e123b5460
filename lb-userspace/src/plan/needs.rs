//! Estimates the room that a catalog's Services will take in the kernel, before any is planned.

use lb_common::{
    config::{Backend, PathId},
    net::Family,
    table::{Line, lines},
};

use super::table;
use crate::objects::Catalog;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    pub frontends: usize,
    pub backends: usize,
    pub table_bytes: usize,
}

impl Needs {
    pub fn of(catalog: &Catalog) -> Self {
        let mut needs = Self::default();
        for (name, service) in &catalog.services {
            for family in Family::BOTH {
                let slices = catalog.slices.get(name).into_iter().flatten();
                let slices = slices.filter(|slice| slice.family == family);
                let Some(backends) = slices.map(|it| it.endpoints.len()).reduce(|a, b| a + b)
                else {
                    continue;
                };
                let lent = catalog.grants.get(name).into_iter().flat_map(|it| &it.node_addresses);
                let addresses = 1 + lent.filter(|&&address| Family::of(address) == family).count();
                let frontends = addresses * service.ports.len();
                needs.frontends += frontends;
                needs.backends += frontends * backends;
                needs.table_bytes += frontends * table_bytes(backends);
            }
        }
        needs
    }
}

/// The table that entry nodes use, a second one as many policies need, and one of previous homes.
fn table_bytes(backends: usize) -> usize {
    let buckets = table::size_for(backends);
    let lines = 2 * lines::<Backend>(backends, buckets) + lines::<PathId>(backends, buckets);
    lines * size_of::<Line>()
}
