//! Which ids belong to `cordage_roce0`. As on Linux, a device has the addresses of its interface.

use std::ffi::c_int;
use std::sync::Arc;

use cordage_abi::ucma::*;
use cordage_abi::view::{DEVICES, ROCE};
use cordage_fabric::connection::source_on;
use cordage_fabric::{Device, Ethernet};

use super::address::Given;
use super::command::Command;
use super::entry::{Entry, bind_address, refused, resolve_addresses};
use crate::endpoint;
use crate::hooks::has_device;

/// The device, as far as this process has needed it.
#[derive(Default)]
pub struct Roce {
    interface: Option<Option<Ethernet>>,
    /// Kept from its first id on, so that the program's contexts share its endpoint.
    device: Option<Arc<Device>>,
}

impl Roce {
    fn interface(&mut self) -> Option<&Ethernet> {
        let ask = || has_device(DEVICES[ROCE].name).then(|| endpoint::ethernet().ok()).flatten();
        self.interface.get_or_insert_with(|| ask().flatten()).as_ref()
    }

    fn device(&mut self) -> Result<&Device, c_int> {
        Ok(self.device.insert(endpoint::device(ROCE).map_err(|error| error.errno())?))
    }

    /// Carries out a command, having moved the id here if that gives it an address of this device. A
    /// listener that both devices' peers can reach listens on both.
    pub fn serve(&mut self, entry: &mut Entry, command: Command) -> Result<(), c_int> {
        let Some(interface) = self.interface() else { return entry.serve(command) };
        let Some(id) = &mut entry.ours else { return entry.serve(command) };
        let is_ours =
            |given| matches!(given, Given::Ip(it) if interface.index_of(it.ip()).is_some());
        let moves = match command.code {
            _ if id.guid().is_some() || id.device().ethernet().is_some() => false,
            RDMA_USER_CM_CMD_BIND_IP | RDMA_USER_CM_CMD_BIND => is_ours(bind_address(command)?),
            RDMA_USER_CM_CMD_RESOLVE_IP | RDMA_USER_CM_CMD_RESOLVE_ADDR => {
                match resolve_addresses(command)? {
                    (source @ Given::Ip(it), _) if !it.ip().is_unspecified() => is_ours(source),
                    (_, Given::Ip(to)) => {
                        source_on(interface, to).is_some() && !id.has_trunk_to(to)
                    }
                    _ => false,
                }
            }
            _ => false,
        };
        if moves {
            id.move_to(self.device()?).map_err(refused)?;
            entry.theirs = None;
        }
        entry.serve(command)?;
        match &mut entry.ours {
            _ if command.code != RDMA_USER_CM_CMD_LISTEN => {}
            Some(id) if id.guid().is_none() => id.listen_also(self.device()?).map_err(refused)?,
            Some(id) if id.device().ethernet().is_some() => {
                // Another program may have the port there, or the address may be only the daemon's.
                let _ = endpoint::device(0).map(|device| id.listen_also(&device));
            }
            _ => {}
        }
        Ok(())
    }
}
