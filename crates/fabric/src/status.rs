//! What is on a fabric, as [`Fabric::snapshot`](crate::Fabric::snapshot) reports it.

pub use cordage_link::cgroup::CgroupStatus;
pub use cordage_link::latency::Latency;
pub use cordage_link::section::{Audience, Figure, Row, Section};
pub use cordage_link::status::{
    Account, EndpointStatus, LinkStatus, PoolStatus, QueuePairStatus, Snapshot, TenantStatus,
    Traffic,
};
