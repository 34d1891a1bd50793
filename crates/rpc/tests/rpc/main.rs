//! Calls over the fabric and over TCP: answered in place, steered, and scheduled.

mod agents;
mod calls;

use cordage_fabric::{Device, Options};
use cordage_rpc::{Address, Client, Server, ServerOptions};

struct Site(tempfile::TempDir);

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    fn options(&self) -> Options {
        Options::in_directory(self.0.path())
    }

    fn device(&self) -> Device {
        Device::open(&self.options()).unwrap()
    }

    /// A server on the fabric and on TCP.
    fn server(&self, capacity: usize) -> Server {
        let mut options = ServerOptions::new(["127.0.0.1:0", "tcp:127.0.0.1:0"].map(address));
        options.capacity = capacity;
        Server::bind(Some(&self.device()), &options).unwrap()
    }

    fn client(&self, addresses: &[Address]) -> Client {
        Client::connect(Some(&self.device()), addresses).unwrap()
    }
}

fn address(text: &str) -> Address {
    text.parse().unwrap()
}
