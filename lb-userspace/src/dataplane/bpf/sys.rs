//! The calls that aya and the standard library lack. All of the agent's `unsafe` is in here.

#![expect(unsafe_code, reason = "raw bpf(2) commands, a packet socket's address and the heap")]

use std::{
    ffi::CString,
    io,
    marker::PhantomData,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya::maps::{HashMap, MapData, MapType};
use aya_log::EbpfLogger;
use bytemuck::{Pod, Zeroable};
use lb_common::{
    net::IfIndex,
    pinned::{
        flow::Tuple,
        layout::{LONGEST_VALUE, Value},
    },
};
use nix::libc;
use socket2::{SockAddr, SockAddrStorage};
use tokio::io::{Interest, unix::AsyncFd};

/// Lets aya store what bytemuck has checked.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Raw<T>(pub T);

// SAFETY: bytemuck's `Pod` promises what aya's does: no padding, and any bytes are valid.
unsafe impl<T: Pod> aya::Pod for Raw<T> {}

/// aya checks the sizes of `K` and `V` against the kernel's map as it makes one of these.
pub type Hash<K, V> = HashMap<MapData, Raw<K>, Raw<V>>;

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP_ELEM: u32 = 1;
const MAP_UPDATE_ELEM: u32 = 2;
const OBJ_GET: u32 = 7;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const PROG_QUERY: u32 = 16;
const MAP_LOOKUP_AND_DELETE_ELEM: u32 = 21;
const MAP_LOOKUP_BATCH: u32 = 24;
const MAP_UPDATE_BATCH: u32 = 26;
const LINK_DETACH: u32 = 34;

/// # Safety
///
/// `attributes` must be the start of `command`'s member of `union bpf_attr`, and each address in it
/// must be valid for what the command reads and writes there.
unsafe fn bpf<T>(command: u32, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: the caller vouches for the attributes.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

fn address<T: ?Sized>(value: &mut T) -> u64 {
    std::ptr::from_mut(value).cast::<u8>().expose_provenance() as u64
}

#[repr(C)]
#[derive(Default)]
struct Batch {
    in_batch: u64,
    out_batch: u64,
    keys: u64,
    values: u64,
    count: u32,
    map_fd: u32,
}

/// An array or a hash map, which takes many entries in one system call.
pub struct Bulk<K, V>(MapData, PhantomData<(K, V)>);

impl<K: Pod, V: Pod> Bulk<K, V> {
    /// `None` for any other map.
    pub fn new(map: MapData) -> Option<Self> {
        let info = map.info().ok()?;
        let fits = matches!(info.map_type(), Ok(MapType::Array | MapType::Hash))
            && [info.key_size(), info.value_size()]
                == [size_of::<K>() as u32, size_of::<V>() as u32];
        fits.then_some(Self(map, PhantomData))
    }

    /// On failure, the first few may have been written.
    pub fn write(&self, entries: impl Iterator<Item = (K, V)>) -> io::Result<()> {
        let (mut keys, mut values): (Vec<K>, Vec<V>) = entries.unzip();
        if keys.is_empty() {
            return Ok(());
        }
        let mut attributes = Batch {
            keys: address(&mut *keys),
            values: address(&mut *values),
            count: keys.len() as u32,
            map_fd: self.0.fd().as_fd().as_raw_fd() as u32,
            ..Batch::default()
        };
        // SAFETY: both buffers hold `count` items, of the sizes that `new` has checked.
        unsafe { bpf(MAP_UPDATE_BATCH, &mut attributes) }.map(drop)
    }
}

/// Copies every entry of an array or a hash map into a larger one of its kind.
pub fn copy(from: &MapData, to: &MapData) -> io::Result<()> {
    const BATCH: usize = 4096;

    let shape = |map: &MapData| {
        let info = map.info().ok()?;
        Some((info.map_type().ok()?, info.key_size() as usize, info.value_size() as usize))
    };
    let (key_size, value_size) = match shape(from).filter(|&it| Some(it) == shape(to)) {
        Some((MapType::Array | MapType::Hash, key, value)) => (key, value),
        Some((MapType::PerCpuArray, key, value)) => {
            let processors = aya::util::nr_cpus().map_err(|(_, error)| error)?;
            (key, value.next_multiple_of(8) * processors)
        }
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    };
    let (mut keys, mut values) = (vec![0u8; BATCH * key_size], vec![0u8; BATCH * value_size]);
    let descriptor = |map: &MapData| map.fd().as_fd().as_raw_fd() as u32;
    let (mut position, mut has_begun) = (0u32, false);
    loop {
        let cursor = address(&mut position);
        let mut lookup = Batch {
            in_batch: if std::mem::replace(&mut has_begun, true) { cursor } else { 0 },
            out_batch: cursor,
            keys: address(&mut *keys),
            values: address(&mut *values),
            count: BATCH as u32,
            map_fd: descriptor(from),
        };
        // SAFETY: both buffers hold `count` items of the map's sizes, and the cursor of these kinds
        // of map is a `u32`.
        let finished = match unsafe { bpf(MAP_LOOKUP_BATCH, &mut lookup) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            other => other.map(|_| false)?,
        };
        let mut update = Batch { in_batch: 0, out_batch: 0, map_fd: descriptor(to), ..lookup };
        // SAFETY: the kernel has set `count` to the items that it wrote, and `to` has the same sizes.
        unsafe { bpf(MAP_UPDATE_BATCH, &mut update) }?;
        if finished {
            return Ok(());
        }
    }
}

/// A hash map of flows, in any layout. A type that is shorter than its values stands for their
/// start, and is stored with zeros behind it.
pub struct Entries {
    map: MapData,
    value_size: usize,
}

/// What a key must be for its value to be stored.
pub enum Put {
    Any = 0,
    New = 1,
    Existing = 2,
}

impl Entries {
    /// A map that `evicts` the least recently used, or else takes memory only for what it holds.
    pub fn create(
        name: &str,
        evicts: bool,
        value_size: usize,
        capacity: u32,
    ) -> io::Result<OwnedFd> {
        const NO_PREALLOC: u32 = 1;

        #[repr(C)]
        #[derive(Default)]
        struct Attributes {
            map_type: u32,
            key_size: u32,
            value_size: u32,
            capacity: u32,
            flags: u32,
            unused: [u32; 2],
            name: [u8; 16],
        }

        let (map_type, flags) =
            if evicts { (MapType::LruHash, 0) } else { (MapType::Hash, NO_PREALLOC) };
        let mut attributes = Attributes {
            map_type: map_type as u32,
            key_size: size_of::<Tuple>() as u32,
            value_size: value_size as u32,
            capacity,
            flags,
            ..Attributes::default()
        };
        attributes.name[..15].iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte);
        // SAFETY: the attributes hold no address.
        let fd = unsafe { bpf(MAP_CREATE, &mut attributes) }?;
        // SAFETY: the kernel has just opened it for us.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    /// `None` if the kernel would go beyond a [`Tuple`] or a [`Value`] for it.
    pub fn new(map: MapData) -> Option<Self> {
        let info = map.info().ok()?;
        let value_size = info.value_size() as usize;
        let fits = matches!(info.map_type(), Ok(MapType::Hash | MapType::LruHash))
            && info.key_size() as usize == size_of::<Tuple>()
            && value_size <= LONGEST_VALUE;
        fits.then_some(Self { map, value_size })
    }

    pub fn map(&self) -> &MapData {
        &self.map
    }

    fn descriptor(&self) -> u32 {
        self.map.fd().as_fd().as_raw_fd() as u32
    }

    /// Visits every entry, thousands to a system call. Entries may be removed meanwhile.
    pub fn for_each<V: Pod>(&self, mut visit: impl FnMut(&Tuple, &V)) -> io::Result<()> {
        const BATCH: usize = 4096;

        let (mut keys, mut values) =
            (vec![Tuple::zeroed(); BATCH], vec![0u8; BATCH * self.value_size]);
        let mut position = 0u32;
        loop {
            let cursor = address(&mut position);
            let mut attributes = Batch {
                in_batch: cursor,
                out_batch: cursor,
                keys: address(&mut *keys),
                values: address(&mut *values),
                count: BATCH as u32,
                map_fd: self.descriptor(),
            };
            // SAFETY: both buffers hold `count` items of the map's sizes; a hash map's cursor is a
            // `u32`.
            let finished = match unsafe { bpf(MAP_LOOKUP_BATCH, &mut attributes) } {
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                other => other.map(|_| false)?,
            };
            keys.iter()
                .zip(values.chunks(self.value_size))
                .take(attributes.count as usize)
                .for_each(|(key, value)| visit(key, &start_of(value)));
            if finished {
                return Ok(());
            }
        }
    }

    /// Runs a command on one entry, which may read or write `value`.
    fn on_entry(
        &self,
        command: u32,
        mut key: Tuple,
        value: &mut Value,
        flags: u64,
    ) -> io::Result<()> {
        #[repr(C)]
        struct Attributes {
            map_fd: u32,
            padding: u32,
            key: u64,
            value: u64,
            flags: u64,
        }

        let mut attributes = Attributes {
            map_fd: self.descriptor(),
            padding: 0,
            key: address(&mut key),
            value: address(value),
            flags,
        };
        // SAFETY: the callers' commands take these attributes, and `new` has checked the sizes.
        unsafe { bpf(command, &mut attributes) }.map(drop)
    }

    fn read<V: Pod>(&self, command: u32, key: &Tuple) -> Option<V> {
        let mut value = [0; LONGEST_VALUE];
        self.on_entry(command, *key, &mut value, 0).ok().map(|()| start_of(&value))
    }

    pub fn get<V: Pod>(&self, key: &Tuple) -> Option<V> {
        self.read(MAP_LOOKUP_ELEM, key)
    }

    /// Removes an entry and returns what it held at that instant.
    pub fn take<V: Pod>(&self, key: &Tuple) -> Option<V> {
        self.read(MAP_LOOKUP_AND_DELETE_ELEM, key)
    }

    pub fn put<V: Pod>(&self, key: &Tuple, value: &V, put: Put) -> io::Result<()> {
        let mut padded = [0; LONGEST_VALUE];
        padded[..size_of::<V>()].copy_from_slice(bytemuck::bytes_of(value));
        self.on_entry(MAP_UPDATE_ELEM, *key, &mut padded, put as u64)
    }
}

fn start_of<V: Pod>(value: &[u8]) -> V {
    bytemuck::pod_read_unaligned(&value[..size_of::<V>()])
}

fn open(pin: &Path) -> io::Result<OwnedFd> {
    let mut path = CString::new(pin.as_os_str().as_bytes())?.into_bytes_with_nul();
    // SAFETY: the first attribute is the address of a C string.
    let fd = unsafe { bpf(OBJ_GET, &mut address(&mut *path)) }?;
    // SAFETY: the kernel has just opened it for us.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Takes a pinned link off its hook now. Removing the pin alone does that only some time later.
pub fn detach(pin: &Path) -> io::Result<()> {
    let link = open(pin)?;
    // SAFETY: the only attribute is the link's descriptor.
    unsafe { bpf(LINK_DETACH, &mut link.as_raw_fd()) }.map(drop)
}

/// The device of a pinned XDP link, or the default if the link is detached.
pub fn linked_device(pin: &Path) -> io::Result<IfIndex> {
    #[repr(C)]
    struct Attributes {
        fd: i32,
        len: u32,
        info: u64,
    }

    let link = open(pin)?;
    // `struct bpf_link_info`, as far as `xdp.ifindex`.
    let mut info = [0u32; 5];
    let (fd, len) = (link.as_raw_fd(), size_of_val(&info) as u32);
    // SAFETY: `info` has room for `len` bytes. They end short of any address that the kernel would
    // follow, or hold a null one.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut Attributes { fd, len, info: address(&mut info) }) }?;
    Ok(IfIndex(info[4]))
}

/// The ids of the programs that are linked to a device's ingress or egress, in the order in which
/// they run. aya's own query needs `CAP_SYS_ADMIN`.
pub fn tc_programs(device: IfIndex, ingress: bool) -> io::Result<Vec<u32>> {
    const TCX_INGRESS: u32 = 46;
    const TCX_EGRESS: u32 = 47;
    const BPF_MPROG_MAX: usize = 64;

    #[repr(C)]
    #[derive(Default)]
    struct Attributes {
        device: u32,
        hook: u32,
        flags: [u32; 2],
        ids: u64,
        count: u32,
        padding: u32,
        other_arrays: [u64; 3],
        revision: u64,
    }

    let mut ids = vec![0u32; BPF_MPROG_MAX];
    let mut attributes = Attributes {
        device: device.0,
        hook: if ingress { TCX_INGRESS } else { TCX_EGRESS },
        ids: address(&mut *ids),
        count: BPF_MPROG_MAX as u32,
        ..Attributes::default()
    };
    // SAFETY: `ids` has room for `count` items and the other arrays are null. The attributes reach
    // to `revision`, which the kernel writes whatever their size.
    unsafe { bpf(PROG_QUERY, &mut attributes) }?;
    ids.truncate(attributes.count as usize);
    Ok(ids)
}

/// Has all threads share one heap. With one each, every thread would keep the most that it ever needed.
pub fn share_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes plain numbers.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

/// Gives free memory back to the kernel. glibc keeps all that lies below anything in use, such as the
/// 13 MiB that aya takes for a moment to read the kernel's types.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes a plain number, and locks the heap itself.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Has the calling thread yield to the agent's others when processors are short. On Linux each thread
/// has its own nice value.
pub fn give_way() {
    // SAFETY: it takes a plain number.
    unsafe { libc::nice(5) };
}

/// Lets tokio wait for the programs' log lines.
pub fn register<T>(logger: EbpfLogger<T>) -> io::Result<AsyncFd<EbpfLogger<T>>> {
    // SAFETY: the logger owns its ring buffer's descriptor, and never replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(logger, Interest::READABLE) }?)
}

/// Where a packet socket sends a whole Ethernet frame.
pub fn link_address(device: IfIndex) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the storage is large and aligned enough for any address, and zeros make a valid one.
    unsafe {
        let address = storage.view_as::<libc::sockaddr_ll>();
        address.sll_family = libc::AF_PACKET as u16;
        address.sll_ifindex = device.0 as i32;
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32)
    }
}
