//! The modes, and the switch that runs ordinary tests in one of them.

use serde_json::Value;

/// A link starts on the relay, and has its gate long before it has carried this much.
const HEAVY_BYTES: u64 = 100_000_000;

/// How frames leave the programs of a managed fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Straight into the peer's ring.
    Direct,
    /// Through the kernel. The daemon needs root for it.
    Gate,
    /// Through the daemon.
    Relay,
}

impl Mode {
    /// What `CORDAGE_TEST_MODE` says. With it, a fabric is a managed one in that mode unless its
    /// test asks for another kind.
    pub fn from_env() -> Option<Self> {
        let name = std::env::var("CORDAGE_TEST_MODE").ok().filter(|name| !name.is_empty())?;
        let mode = [Self::Direct, Self::Gate, Self::Relay].into_iter().find(|m| m.name() == name);
        Some(mode.expect("CORDAGE_TEST_MODE is direct, gate or relay"))
    }

    /// Its word for `--mode`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Gate => "gate",
            Self::Relay => "relay",
        }
    }

    /// Panics unless a tenant's figures show this mode at work on at least `bytes` of traffic.
    #[track_caller]
    pub(crate) fn assert_was_used(self, tenant: &Value, bytes: u64) {
        let figure =
            |path| tenant.pointer(path).and_then(Value::as_u64).expect("a tenant's figure");
        let (accounted, relayed) = (figure("/account/bytes"), figure("/relayed_bytes"));
        let used = match self {
            Self::Direct => (accounted, relayed) == (0, 0),
            Self::Relay => accounted >= bytes && relayed >= bytes,
            Self::Gate => accounted >= bytes && (bytes < HEAVY_BYTES || relayed < accounted / 2),
        };
        assert!(used, "{bytes} bytes did not go in mode {}: {tenant:#}", self.name());
    }

    /// A policy that allows this mode alone. Where rates can be enforced it has both kinds, far
    /// above what a program can reach.
    pub(crate) fn config(self, users: &[u32]) -> String {
        let rates = match self {
            Self::Direct => "",
            Self::Gate | Self::Relay => "rate = '1 Tbit/s'\nmessage_rate = '1000M/s'\n",
        };
        format!("[tenant.test]\nusers = {users:?}\nmodes = '{}'\n{rates}", self.name())
    }
}
