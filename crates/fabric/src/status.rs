//! What is on a fabric, as [`Fabric::snapshot`](crate::Fabric::snapshot) reports it.

pub use cordage_link::status::{
    Account, EndpointStatus, LinkStatus, QueuePairStatus, Snapshot, TenantStatus, Traffic,
};
