//! `cordage_roce0`: between two daemons, over a wire that misbehaves, and against the kernel's Soft-RoCE.

mod device;
mod policy;
mod site;
mod soft_roce;
mod troubles;
mod wire;
