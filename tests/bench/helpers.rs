//! Programs that do next to nothing, to compare with.

use std::net::Ipv4Addr;

use aya::{
    Ebpf,
    maps::Array,
    programs::{Program, TcAttachType, XdpMode, tc},
};
use lab::{Netns, programs};
use lb_common::maps::bench::Sink;

type Bytes = [u8; size_of::<Sink>()];

/// One of `feeder.rs`, attached until this is dropped.
pub struct Attached(Ebpf);

impl Attached {
    pub fn new(name: &str, host: &Netns, device: &str) -> Self {
        let mut helpers = programs::helpers();
        host.enter(|| match helpers.program_mut(name).unwrap() {
            Program::Xdp(it) => {
                it.load().and_then(|()| it.attach(device, XdpMode::Driver)).unwrap();
            }
            Program::SchedClassifier(it) => {
                tc::qdisc_add_clsact(device).unwrap();
                it.load().and_then(|()| it.attach(device, TcAttachType::Ingress)).unwrap();
            }
            _ => panic!("{name} is for no device"),
        });
        Self(helpers)
    }

    /// Tells a sink which frames to take.
    pub fn taking(mut self, len: u32, destination: Ipv4Addr) -> Self {
        let sink: Bytes =
            bytemuck::cast(Sink { len, destination: destination.octets(), swallowed: 0 });
        Array::<_, Bytes>::try_from(self.0.map_mut("SINK").unwrap())
            .unwrap()
            .set(0, sink, 0)
            .unwrap();
        self
    }

    /// How many it has taken.
    pub fn swallowed(&self) -> u64 {
        let sink: Bytes = Array::try_from(self.0.map("SINK").unwrap()).unwrap().get(&0, 0).unwrap();
        bytemuck::cast::<_, Sink>(sink).swallowed
    }
}
