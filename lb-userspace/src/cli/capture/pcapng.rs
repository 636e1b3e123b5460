//! Writes each captured packet as two commented blocks, on an interface for its device and hook.

use std::{
    io::{self, Write},
    time::UNIX_EPOCH,
};

use lb_common::maps::capture::SNAP_LEN;
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgBlock, PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption},
            opt_common::CommonOption,
        },
    },
};

use super::Packet;

pub struct Pcapng<W> {
    /// Blocks go to a buffer first, so that only `out` can fail, and with an error of its own.
    blocks: PcapNgWriter<Vec<u8>>,
    out: W,
    interfaces: Vec<String>,
}

impl<W: Write> Pcapng<W> {
    pub fn new(out: W) -> io::Result<Self> {
        let blocks = PcapNgWriter::new(Vec::new()).map_err(io::Error::other)?;
        let mut file = Self { blocks, out, interfaces: Vec::new() };
        file.write(&[]).map(|()| file)
    }

    pub fn write(&mut self, packets: &[Packet]) -> io::Result<()> {
        for packet in packets {
            let interface_id = self.interface(format!("{} {}", packet.device, packet.hook))?;
            let after = packet.after.iter().map(|snapshot| ("after", snapshot));
            for (stage, snapshot) in [("before", &packet.before)].into_iter().chain(after) {
                let comment = CommonOption::Comment(format!("{stage}; {}", packet.fate()).into());
                self.add(EnhancedPacketBlock {
                    interface_id,
                    timestamp: packet.time.duration_since(UNIX_EPOCH).unwrap_or_default(),
                    original_len: snapshot.length,
                    data: snapshot.frame.as_slice().into(),
                    options: vec![EnhancedPacketOption::Common(comment)],
                })?;
            }
        }
        self.out.write_all(&std::mem::take(self.blocks.get_mut()))?;
        self.out.flush()
    }

    fn interface(&mut self, name: String) -> io::Result<u32> {
        if let Some(known) = self.interfaces.iter().position(|known| *known == name) {
            return Ok(known as u32);
        }
        let mut block = InterfaceDescriptionBlock::new(DataLink::ETHERNET, SNAP_LEN as u32);
        block.options.push(InterfaceDescriptionOption::IfName(name.clone().into()));
        self.interfaces.push(name);
        self.add(block).map(|()| self.interfaces.len() as u32 - 1)
    }

    fn add<'a>(&mut self, block: impl PcapNgBlock<'a>) -> io::Result<()> {
        self.blocks.write_pcapng_block(block).map(drop).map_err(io::Error::other)
    }
}
