//! Addresses, ports and protocols, held in network byte order.

pub mod checksum;
pub mod mark;
pub mod proxy;
pub mod sctp;
pub mod time;

use core::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use bytemuck::{Pod, Zeroable, cast};

use crate::codes;

codes! {
    /// An IP version.
    Family {
        V4 = 0,
        V6 = 1,
    }
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    #[inline(always)]
    pub fn is_v4(self) -> bool {
        self == Self::V4
    }

    /// The length of an IP header without options or extensions.
    #[inline(always)]
    pub fn header_len(self) -> u32 {
        if self.is_v4() { 20 } else { 40 }
    }

    /// This family's place in an array ordered as [`Self::BOTH`].
    #[inline(always)]
    pub fn index(self) -> usize {
        usize::from(!self.is_v4())
    }
}

codes! {
    /// An IP protocol number.
    Protocol {
        ICMP = 1,
        TCP = 6,
        UDP = 17,
        ICMPV6 = 58,
        SCTP = 132,
    }
}

/// An address of either family; IPv4 is mapped into `::ffff:0:0/96`.
#[derive(Clone, Copy, Default, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Addr(pub [u32; 4]);

impl Addr {
    const MAPPED: u32 = 0xffff_u32.to_be();

    #[inline(always)]
    pub fn from_v4(octets: [u8; 4]) -> Self {
        Self([0, 0, Self::MAPPED, u32::from_ne_bytes(octets)])
    }

    #[inline(always)]
    pub fn from_v6(octets: [u8; 16]) -> Self {
        cast(octets)
    }

    #[inline(always)]
    pub fn is_v4(&self) -> bool {
        self.0[0] | self.0[1] | (self.0[2] ^ Self::MAPPED) == 0
    }

    #[inline(always)]
    pub fn v4(&self) -> [u8; 4] {
        self.0[3].to_ne_bytes()
    }

    #[inline(always)]
    pub fn v6(&self) -> [u8; 16] {
        cast(*self)
    }

    /// A quick hash, whose high bits spread consecutive addresses evenly. No other node needs to
    /// agree with it.
    #[inline(always)]
    pub fn digest(&self) -> u32 {
        let [a, b, c, d] = self.0;
        // 2³² divided by the golden ratio.
        u32::from_be(a ^ b ^ c ^ d).wrapping_mul(0x9e37_79b9)
    }

    /// Whether an error or a reset may be sent to this address (RFC 1122, 3.2.2; RFC 4443, 2.4).
    #[inline(always)]
    pub fn names_one_host(&self) -> bool {
        if self.is_v4() {
            !matches!(self.v4()[0], 0 | 127 | 224..)
        } else {
            self.0[0].to_ne_bytes()[0] != 0xff && self.0[0] | self.0[1] | self.0[2] != 0
        }
    }
}

// Derived, this would call `memcmp`, which in the kernel is a loop over single bytes.
impl PartialEq for Addr {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (&self.0, &other.0);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
    }
}

impl From<IpAddr> for Addr {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::from_v4(v4.octets()),
            IpAddr::V6(v6) => Self::from_v6(v6.octets()),
        }
    }
}

impl From<Addr> for IpAddr {
    fn from(address: Addr) -> Self {
        Ipv6Addr::from(address.v6()).to_canonical()
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        IpAddr::from(*self).fmt(f)
    }
}

/// A TCP or UDP port.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Port(u16);

impl Port {
    #[inline(always)]
    pub const fn new(number: u16) -> Self {
        Self(number.to_be())
    }

    #[inline(always)]
    pub const fn number(self) -> u16 {
        u16::from_be(self.0)
    }

    #[inline(always)]
    pub const fn from_wire(bytes: [u8; 2]) -> Self {
        Self(u16::from_ne_bytes(bytes))
    }

    #[inline(always)]
    pub const fn to_wire(self) -> [u8; 2] {
        self.0.to_ne_bytes()
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}

/// An address and a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Endpoint {
    pub addr: Addr,
    pub port: Port,
    zero: u16,
}

impl Endpoint {
    #[inline(always)]
    pub fn new(addr: Addr, port: Port) -> Self {
        Self { addr, port, zero: 0 }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self::new(address.ip().into(), Port::new(address.port()))
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(endpoint: Endpoint) -> Self {
        Self::new(endpoint.addr.into(), endpoint.port.number())
    }
}

/// An Ethernet address.
#[derive(Clone, Copy, Default, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Mac([u16; 3]);

impl Mac {
    #[inline(always)]
    pub fn new(octets: [u8; 6]) -> Self {
        cast(octets)
    }

    #[inline(always)]
    pub fn octets(self) -> [u8; 6] {
        cast(self)
    }
}

impl PartialEq for Mac {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (&self.0, &other.0);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) == 0
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.octets();
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

/// The kernel's number for a network device. No device has the default, zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct IfIndex(pub u32);
