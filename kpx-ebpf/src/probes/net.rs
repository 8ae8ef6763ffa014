//! Hooks: `sock_send_length`, `sock_recv_length`, `tcp_retransmit_skb` and `inet_sock_set_state`.
//! Outputs: the map `CONNECTIONS`, `CONNECTION` when one leaves it, and `SOCKET_CALLS`.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::btf_maps::HashMap;
use aya_ebpf::macros::{btf_map, raw_tracepoint};
use aya_ebpf::programs::RawTracePointContext;
use kpx_common::events::{Header, kind};
use kpx_common::network::{Connection, MAX_CONNECTIONS, Reading};

use super::maps::{ON_DEMAND, is_watched, setting, this_cpu};
use super::memory::{kernel, opaque};
use super::output::{count_loss, header, now, pace, send, send_prefix};
use super::registers::FILE_SYSCALLS;
use super::system_call;
use super::task::{Ids, Task};

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const SOCK_STREAM: u16 = 1;
const IPPROTO_TCP: u16 = 6;
const TCP_CLOSE: u32 = 7;
const TCP_LISTEN: u32 = 10;
/// The flag of a socket whose peer has ended its stream.
const SOCK_DONE: u64 = 1 << 1;
/// `MSG_PEEK` and `MSG_ERRQUEUE`, with which a receive takes nothing from the stream.
const NOT_TAKING: u64 = 0x2002;
const CALLS_PER_EVENT: u32 = 128;

/// By the address of the kernel's `sock`.
#[btf_map]
static CONNECTIONS: HashMap<u64, Connection, MAX_CONNECTIONS, ON_DEMAND> = HashMap::new();

#[inline(always)]
fn known(sock: u64) -> Option<&'static mut Connection> {
    // SAFETY: RCU keeps the value alive. Racing writers store the same counters.
    CONNECTIONS.get_ptr_mut(sock).map(|it| unsafe { &mut *it })
}

#[raw_tracepoint(tracepoint = "sock_send_length")]
fn on_send(context: RawTracePointContext) {
    transfer(context.arg(0), context.arg::<u64>(1) as i32, 0);
}

#[raw_tracepoint(tracepoint = "sock_recv_length")]
fn on_receive(context: RawTracePointContext) {
    let takes = context.arg::<u64>(2) & NOT_TAKING == 0;
    let bytes = if takes { context.arg::<u64>(1) } else { 0 };
    transfer(context.arg(0), bytes as i32, 1);
}

#[inline(always)]
fn transfer(sock: u64, bytes: i32, direction: usize) -> Option<()> {
    let ids = Ids::current();
    let cpu = this_cpu().filter(|_| is_watched(ids.pid))?;
    cpu.socket_calls += 1;
    if cpu.socket_calls >= CALLS_PER_EVENT {
        cpu.socket_calls = 0;
        let event = header(kind::SOCKET_CALLS, ids, CALLS_PER_EVENT, now());
        let wake = pace(cpu, CALLS_PER_EVENT);
        send_prefix(&event, size_of::<Header>() as u64, ids.pid, wake);
    }
    if bytes <= 0 {
        return None;
    }
    let connection = match known(sock) {
        Some(connection) => connection,
        None => {
            if !admit(sock, ids) {
                return None;
            }
            let connection = known(sock)?;
            // The counters hold this call already.
            let first = &mut connection.first.streams[direction].sequence;
            *first = first.wrapping_sub(bytes as u32);
            connection
        }
    };
    read(sock, &mut connection.last);
    let number = system_call::number(Task::current_user_registers()?);
    connection.last.streams[direction].as_file = FILE_SYSCALLS.contains(&number).into();
    Some(())
}

#[inline(never)]
fn admit(sock: u64, ids: Ids) -> bool {
    let tcp = |offset| kernel::<u16>(sock, offset);
    let family = tcp(setting!(kernel.tcp.family));
    if family != AF_INET && family != AF_INET6
        || tcp(setting!(kernel.tcp.protocol)) != IPPROTO_TCP
        || tcp(setting!(kernel.tcp.kind)) != SOCK_STREAM
    {
        return false;
    }
    let address = |v4: u32, v6: u32| -> [u8; 16] {
        if family == AF_INET6 {
            return kernel(sock, v6);
        }
        let mapped = u64::from(kernel::<u32>(sock, v4)) << 32 | 0xffff_0000;
        bytemuck::cast([opaque(0), mapped])
    };
    let socket = kernel(sock, setting!(kernel.tcp.socket));
    let file = kernel(socket, setting!(kernel.tcp.socket_file));
    let ([local, remote], [local_v6, remote_v6], [local_port, remote_port]) = (
        setting!(kernel.tcp.addresses),
        setting!(kernel.tcp.addresses_v6),
        setting!(kernel.tcp.ports),
    );
    let mut first: Reading = bytemuck::Zeroable::zeroed();
    read(sock, &mut first);
    let connection = Connection {
        header: header(kind::CONNECTION, ids, 0, now()),
        inode: kernel(
            kernel(file, setting!(kernel.file_inode)),
            setting!(kernel.inode_number),
        ),
        local: address(local, local_v6),
        remote: address(remote, remote_v6),
        local_port: tcp(local_port).into(),
        remote_port: u16::from_be(tcp(remote_port)).into(),
        first,
        last: first,
    };
    let added = CONNECTIONS.insert(sock, connection, BPF_NOEXIST.into());
    if added.is_err() && known(sock).is_none() {
        count_loss(ids.pid);
    }
    added.is_ok()
}

#[inline(always)]
fn read(sock: u64, reading: &mut Reading) {
    let (delivered, sequences) = (
        setting!(kernel.tcp.delivered),
        setting!(kernel.tcp.sequences),
    );
    for (direction, stream) in reading.streams.iter_mut().enumerate() {
        stream.delivered = kernel(sock, delivered[direction]);
        stream.sequence = kernel(sock, sequences[direction]);
    }
    // Reading the end of the stream takes a sequence number too.
    let received = &mut reading.streams[1].sequence;
    if kernel::<u64>(sock, setting!(kernel.tcp.flags)) & SOCK_DONE != 0
        && *received == kernel::<u32>(sock, setting!(kernel.tcp.arrived))
    {
        *received = received.wrapping_sub(1);
    }
    reading.retransmissions = kernel(sock, setting!(kernel.tcp.retransmissions));
    reading.smoothed_rtt = kernel(sock, setting!(kernel.tcp.smoothed_rtt));
}

#[raw_tracepoint(tracepoint = "tcp_retransmit_skb")]
fn on_retransmit(context: RawTracePointContext) {
    let sock = context.arg(0);
    if let Some(connection) = known(sock) {
        connection.last.retransmissions = kernel(sock, setting!(kernel.tcp.retransmissions));
    }
}

/// Any change of state ends an entry, so that a later socket at the same address starts afresh.
/// A half-closed connection simply comes back.
#[raw_tracepoint(tracepoint = "inet_sock_set_state")]
fn on_socket_state(context: RawTracePointContext) {
    let sock = context.arg(0);
    let Some(connection) = known(sock) else {
        return;
    };
    // A socket that leaves these states is a new one, with counters of its own.
    if !matches!(context.arg::<u64>(1) as u32, TCP_CLOSE | TCP_LISTEN) {
        read(sock, &mut connection.last);
    }
    send(&*connection, connection.header.pid);
    CONNECTIONS.remove(sock).ok();
}
