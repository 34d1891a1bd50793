//! One id of the program's: the commands about it, and the choice of who serves them.
//!
//! Where the kernel has a connection manager, an id starts with a twin there. Its first specific
//! address decides which of the two lives on; a wildcard listener keeps both.

use std::ffi::c_int;
use std::mem::offset_of;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use cordage_abi::ucma::event::*;
use cordage_abi::ucma::*;
use cordage_abi::verbs::IBV_EVENT_COMM_EST;
use cordage_fabric::State;
use cordage_fabric::connection::{Error, Id, Reason, is_local};
use libc::{EINVAL, ENOSYS};

use super::address::Given;
use super::channel::{Mailbox, Notice};
use super::command::{Command, Plain};
use super::convert;
use super::kernel::KernelId;

/// How many ephemeral ports to try, for one that is free in the kernel too.
const PORT_ATTEMPTS: usize = 16;

pub struct Entry {
    /// The program's name for the id. A request has none, and reports no events, until it is accepted.
    pub uid: u64,
    /// How many events the program has read, which it must acknowledge before the id can go.
    pub reported: u32,
    pub mailbox: Arc<Mailbox>,
    pub ours: Option<Id>,
    pub theirs: Option<KernelId>,
}

impl Entry {
    pub fn serve(&mut self, command: Command) -> Result<(), c_int> {
        match (&mut self.ours, &self.theirs) {
            (_, _) if command.code == RDMA_USER_CM_CMD_ACCEPT => self.accept(command.body()),
            (_, _) if command.code == RDMA_USER_CM_CMD_WRITE_CM_EVENT => {
                self.write_event(command.body())
            }
            (Some(id), None) => serve(id, &self.mailbox, command),
            (None, Some(theirs)) => theirs.forward(command),
            _ => self.serve_twins(command),
        }
    }

    fn accept(&mut self, accept: rdma_ucm_accept) -> Result<(), c_int> {
        // Without parameters this confirms a reply.
        let accepting = accept.conn_param.valid != 0;
        self.mailbox.set_named();
        match (&mut self.ours, &self.theirs) {
            (Some(id), _) if accepting => {
                id.accept(convert::offer(&accept.conn_param, accept.ece)).map_err(refused)
            }
            (Some(id), _) => id.establish().map_err(refused),
            (None, theirs) => theirs.as_ref().ok_or(EINVAL)?.accept(accept, self.mailbox.handle),
        }?;
        if accepting {
            self.uid = accept.uid;
        }
        Ok(())
    }

    fn write_event(&self, command: rdma_ucm_write_cm_event) -> Result<(), c_int> {
        if ![RDMA_CM_EVENT_USER, RDMA_CM_EVENT_INTERNAL].contains(&command.event) {
            return Err(EINVAL);
        }
        self.mailbox.post(Notice::Written(Box::new(convert::written(&command))));
        Ok(())
    }

    fn serve_twins(&mut self, command: Command) -> Result<(), c_int> {
        let (Some(ours), Some(theirs)) = (&mut self.ours, &self.theirs) else { return Err(EINVAL) };
        let real = match command.code {
            RDMA_USER_CM_CMD_BIND_IP | RDMA_USER_CM_CMD_BIND => match bind_address(command)? {
                Given::Ip(address) if address.ip().is_unspecified() => {
                    return bind_twins(ours, theirs, address);
                }
                address => self.is_real(address),
            },
            RDMA_USER_CM_CMD_RESOLVE_IP | RDMA_USER_CM_CMD_RESOLVE_ADDR => {
                match resolve_addresses(command)? {
                    (Given::Ip(source), _) if !source.ip().is_unspecified() => {
                        self.is_real(Given::Ip(source))
                    }
                    (_, destination) => self.is_real(destination),
                }
            }
            RDMA_USER_CM_CMD_RESOLVE_IB_SERVICE => true,
            RDMA_USER_CM_CMD_LISTEN | RDMA_USER_CM_CMD_SET_OPTION => {
                if command.code == RDMA_USER_CM_CMD_LISTEN && ours.local_address().is_none() {
                    bind_twins(ours, theirs, (Ipv4Addr::UNSPECIFIED, 0).into())?;
                }
                theirs.forward(command)?;
                return serve(ours, &self.mailbox, command);
            }
            _ => return serve(ours, &self.mailbox, command),
        };
        if let Some(theirs) = self.theirs.as_ref().filter(|_| real) {
            theirs.forward(command)?;
            self.ours = None;
        } else if let Some(ours) = &mut self.ours {
            serve(ours, &self.mailbox, command)?;
            self.theirs = None;
        }
        Ok(())
    }

    /// Whether an address is the kernel's business: all are, but for the host's own that no real device has.
    fn is_real(&self, address: Given) -> bool {
        let Given::Ip(address) = address else { return true };
        let ip = address.ip().to_canonical();
        let on_real_device =
            || self.mailbox.channel().kernel.as_ref().is_some_and(|kernel| kernel.serves(address));
        !ip.is_loopback() && !ip.is_unspecified() && (!is_local(address) || on_real_device())
    }
}

pub fn refused(error: Error) -> c_int {
    crate::watch::note(&error);
    error.errno()
}

fn bind_twins(ours: &mut Id, theirs: &KernelId, wildcard: SocketAddr) -> Result<(), c_int> {
    let mut attempts = if wildcard.port() == 0 { PORT_ATTEMPTS } else { 1 };
    loop {
        let bound = ours.bind(wildcard).map_err(refused)?;
        let Err(error) = theirs.bind(bound) else { return Ok(()) };
        ours.unbind();
        attempts -= 1;
        if attempts == 0 {
            return Err(error);
        }
    }
}

pub fn bind_address(command: Command) -> Result<Given, c_int> {
    match command.code {
        RDMA_USER_CM_CMD_BIND_IP => Given::parse(&command.body::<rdma_ucm_bind_ip>().addr),
        _ => Given::parse(&command.body::<rdma_ucm_bind>().addr),
    }
}

pub fn resolve_addresses(command: Command) -> Result<(Given, Given), c_int> {
    if command.code == RDMA_USER_CM_CMD_RESOLVE_IP {
        let body = command.body::<rdma_ucm_resolve_ip>();
        Ok((Given::parse(&body.src_addr)?, Given::parse(&body.dst_addr)?))
    } else {
        let body = command.body::<rdma_ucm_resolve_addr>();
        Ok((Given::parse(&body.src_addr)?, Given::parse(&body.dst_addr)?))
    }
}

/// Carries out a command on cordage's device.
fn serve(id: &mut Id, mailbox: &Mailbox, command: Command) -> Result<(), c_int> {
    let report = |event, status| mailbox.post(Notice::Plain { event, status });
    let result = match command.code {
        RDMA_USER_CM_CMD_BIND_IP | RDMA_USER_CM_CMD_BIND => {
            id.bind(bind_address(command)?.ip()?).map(drop)
        }
        RDMA_USER_CM_CMD_RESOLVE_IP | RDMA_USER_CM_CMD_RESOLVE_ADDR => {
            let (source, destination) = resolve_addresses(command)?;
            let source = (source != Given::Nothing).then(|| source.ip()).transpose()?;
            match id.resolve(source, destination.ip()?) {
                Ok(()) => report(RDMA_CM_EVENT_ADDR_RESOLVED, 0),
                Err(error @ Error::NoRoute(_)) => report(RDMA_CM_EVENT_ADDR_ERROR, -error.errno()),
                Err(error) => return Err(error.errno()),
            }
            Ok(())
        }
        RDMA_USER_CM_CMD_RESOLVE_ROUTE => {
            id.resolve_route().map(|()| report(RDMA_CM_EVENT_ROUTE_RESOLVED, 0))
        }
        RDMA_USER_CM_CMD_LISTEN => id.listen(),
        RDMA_USER_CM_CMD_CONNECT => match command.body::<rdma_ucm_connect>() {
            connect if connect.conn_param.valid == 0 => return Err(EINVAL),
            connect => id.connect(convert::offer(&connect.conn_param, connect.ece)),
        },
        RDMA_USER_CM_CMD_REJECT => {
            let reject = command.body::<rdma_ucm_reject>();
            let reason = match Reason(reject.reason.into()) {
                Reason(0) => Reason::CONSUMER,
                reason @ (Reason::CONSUMER | Reason::VENDOR_OPTION) => reason,
                _ => return Err(EINVAL),
            };
            id.reject(reason, &reject.private_data[..reject.private_data_len.into()])
        }
        RDMA_USER_CM_CMD_DISCONNECT => id.disconnect(),
        RDMA_USER_CM_CMD_NOTIFY
            if command.body::<rdma_ucm_notify>().event == IBV_EVENT_COMM_EST =>
        {
            id.notify()
        }
        RDMA_USER_CM_CMD_INIT_QP_ATTR => {
            let asked = command.body::<rdma_ucm_init_qp_attr>();
            let response = command.response(asked.response, size_of::<ib_uverbs_qp_attr>())?;
            let attributes = id.attributes(State::from_code(asked.qp_state).ok_or(EINVAL)?);
            attributes.map(|(attributes, mask)| {
                response.give(convert::attributes(&attributes, mask).bytes())
            })
        }
        RDMA_USER_CM_CMD_QUERY_ROUTE | RDMA_USER_CM_CMD_QUERY => return query(id, command),
        RDMA_USER_CM_CMD_SET_OPTION => {
            let option = command.body::<rdma_ucm_set_option>();
            match (option.level, option.optname) {
                (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => {
                    return command.option().map(|class| id.set_traffic_class(class));
                }
                (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => {
                    id.set_reuse_address(command.option::<c_int>()? != 0)
                }
                (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
                    id.set_family_only(command.option::<c_int>()? != 0)
                }
                (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                    id.set_ack_timeout(command.option()?)
                }
                // Only one path leads to a port, so any that the program brings is that one.
                (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => match option.optlen as usize {
                    len if len == 0 || len % size_of::<ibv_path_data>() != 0 => return Err(EINVAL),
                    _ => id.resolve_route().map(|()| report(RDMA_CM_EVENT_ROUTE_RESOLVED, 0)),
                },
                _ => return Err(ENOSYS),
            }
        }
        RDMA_USER_CM_CMD_RESOLVE_IB_SERVICE => return Err(libc::EOPNOTSUPP),
        _ => return Err(EINVAL),
    };
    result.map_err(refused)
}

fn query(id: &Id, command: Command) -> Result<(), c_int> {
    let query = command.body::<rdma_ucm_query>();
    let give = |least, bytes: &[u8]| {
        command.response(query.response, least).map(|response| response.give(bytes))
    };
    match query.option {
        _ if command.code == RDMA_USER_CM_CMD_QUERY_ROUTE => {
            give(offset_of!(rdma_ucm_query_route_resp, ibdev_index), convert::route(id).bytes())
        }
        RDMA_USER_CM_QUERY_ADDR | RDMA_USER_CM_QUERY_GID => {
            let ends = convert::ends(id, query.option == RDMA_USER_CM_QUERY_GID);
            give(offset_of!(rdma_ucm_query_addr_resp, ibdev_index), ends.bytes())
        }
        RDMA_USER_CM_QUERY_PATH => {
            let head = rdma_ucm_query_path_resp { num_paths: id.is_routed().into(), reserved: 0 };
            give(size_of_val(&head), &[head.bytes(), convert::path(id).bytes()].concat())
        }
        _ => Err(ENOSYS),
    }
}
