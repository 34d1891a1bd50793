//! Stores and servers on a fabric. The volume is called v, and is exported on `v.sock`.

use std::time::Duration;

use cordage_testkit::{Command, Fabric, NbdClient, Process, wait_until};
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};
use serde_json::Value;

pub const MIB: usize = 1 << 20;
pub const URI: &str = "nbd+unix:///?socket=v.sock";

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

/// Starts a store or a server, and waits until it has said this.
#[track_caller]
pub fn start(command: Command, greeting: &str) -> Process {
    let mut process = command.timeout(Duration::from_secs(600)).spawn();
    process.wait_for_output(greeting);
    process
}

#[track_caller]
pub fn refused(command: Command, why: &str) {
    let output = command.output();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output}");
    output.assert_contains(why);
}

pub trait Site {
    fn fabric(&self) -> &Fabric;

    fn block(&self, words: &str) -> Command {
        self.fabric().cordage().arg("block").words(words)
    }

    #[track_caller]
    fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.block(words).arg("--json").succeed().stdout).unwrap()
    }

    #[track_caller]
    fn store(&self, name: &str) -> Process {
        start(
            self.block(&format!("store --name {name} --file {name}.img --size 24MiB")),
            "is ready",
        )
    }

    /// No store is left out merely because the machine is busy.
    fn server(&self, words: &str) -> Command {
        self.block("serve --volume v --nbd-socket v.sock --store-timeout 2min").words(words)
    }

    #[track_caller]
    fn serve(&self, words: &str) -> Process {
        start(self.server(words), "serving")
    }

    fn client(&self) -> NbdClient {
        NbdClient::connect(&self.fabric().scratch().join("v.sock"))
    }

    #[track_caller]
    fn wait_for(&self, state: &str) -> Value {
        let mut status = Value::Null;
        wait_until(&format!("the volume is {state}"), || {
            status = self.json("status --volume v");
            status["state"] == state
        });
        status
    }
}

impl Site for Fabric {
    fn fabric(&self) -> &Fabric {
        self
    }
}
