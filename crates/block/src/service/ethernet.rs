//! ATA over Ethernet's packet socket.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::aoe::{ETHER_TYPE, Mac, Slot, Step, Target};
use crate::export::Export;

/// A socket for one interface's AoE frames.
pub(super) struct Interface {
    socket: OwnedFd,
    mac: Mac,
    mtu: usize,
}

impl Interface {
    pub fn open(name: &str) -> Result<Self> {
        ensure!(name.len() < libc::IFNAMSIZ && !name.contains('\0'), "there is no such interface");
        // With no protocol it receives nothing until it is bound, so no other interface's frame slips in.
        let socket =
            net::socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None);
        let socket =
            socket.map_err(io::Error::from).context("a packet socket needs CAP_NET_RAW")?;
        let ask = |question| {
            // SAFETY: the structure is plain data, and each of these requests only fills it in.
            unsafe {
                let mut request: libc::ifreq = std::mem::zeroed();
                request
                    .ifr_name
                    .iter_mut()
                    .zip(name.bytes())
                    .for_each(|(to, byte)| *to = byte as _);
                match libc::ioctl(socket.as_raw_fd(), question as _, &mut request) {
                    0 => Ok(request.ifr_ifru),
                    _ => Err(io::Error::last_os_error()),
                }
            }
        };
        let (index, mtu, address) =
            (ask(libc::SIOCGIFINDEX)?, ask(libc::SIOCGIFMTU)?, ask(libc::SIOCGIFHWADDR)?);
        // SAFETY: each is the member that its request has filled in.
        let (index, mtu, address) =
            unsafe { (index.ifru_ifindex, mtu.ifru_mtu, address.ifru_hwaddr) };
        ensure!(
            [libc::ARPHRD_ETHER, libc::ARPHRD_LOOPBACK].contains(&address.sa_family),
            "it is not Ethernet"
        );
        ensure!(mtu >= 1046, "its MTU is {mtu}, and AoE needs 1046");
        let place = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: ETHER_TYPE.to_be(),
            sll_ifindex: index,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        // SAFETY: the pointer and the length are those of a live address.
        if unsafe {
            libc::bind(socket.as_raw_fd(), (&raw const place).cast(), size_of_val(&place) as u32)
        } != 0
        {
            return Err(io::Error::last_os_error().into());
        }
        // A frame that finds no room is sent again, so these are only a matter of speed.
        let _ = sockopt::set_socket_recv_buffer_size(&socket, 4 << 20);
        let _ = sockopt::set_socket_send_buffer_size(&socket, 4 << 20);
        Ok(Self {
            socket,
            mac: std::array::from_fn(|index| address.sa_data[index] as u8),
            mtu: mtu as usize,
        })
    }

    /// A frame that cannot be sent is lost, which the initiator has to allow for anyway.
    fn send(&self, frame: &[u8]) {
        let _ = net::send(&self.socket, frame, SendFlags::DONTWAIT);
    }
}

pub(super) struct Ethernet {
    interface: Rc<Interface>,
    target: Rc<RefCell<Target>>,
    export: Rc<Export>,
    buffer: Vec<u8>,
}

impl Ethernet {
    pub fn new(interface: Interface, slot: Slot, export: Rc<Export>) -> Self {
        let record = export.volume.record();
        let target = Target::new(
            interface.mac,
            slot,
            interface.mtu,
            (&record.name, record.id, record.shape.size),
        );
        let mut buffer = vec![0; interface.mtu + 14];
        // What arrived while the volume was being opened may be meant for an earlier server.
        while net::recv(&interface.socket, &mut buffer[..], RecvFlags::DONTWAIT).is_ok() {}
        interface.send(&target.announcement());
        Self { interface: interface.into(), target: Rc::new(target.into()), export, buffer }
    }

    /// Takes in frames. Their tasks start in the order in which they came, and so take their locks.
    pub fn receive(&mut self) {
        for _ in 0..64 {
            let Ok((len, _)) =
                net::recv(&self.interface.socket, &mut self.buffer[..], RecvFlags::DONTWAIT)
            else {
                return;
            };
            match self.target.borrow_mut().receive(&self.buffer[..len]) {
                None => {}
                Some(Step::Send(frame)) => self.interface.send(&frame),
                Some(Step::Perform(operation, job)) => {
                    let (interface, target, export) =
                        (self.interface.clone(), self.target.clone(), self.export.clone());
                    self.export.volume.world.tasks.spawn(async move {
                        let outcome = export.perform(operation).await;
                        interface.send(&target.borrow_mut().finish(job, outcome));
                    });
                }
            }
        }
    }
}

impl AsFd for Ethernet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.interface.socket.as_fd()
    }
}
