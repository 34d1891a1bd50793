//! What the launcher and the stand-in agree on about the view of `/sys` and `/dev`.
//!
//! The launcher builds a directory tree beside the stand-in, whose hooks send paths there.

/// The tree's name, in the directory that the stand-in is loaded from.
pub const ROOT: &str = "view";

/// The device's name.
pub const DEVICE: &str = "cordage0";

/// The name of the device's character special file. The kernel numbers its own from zero.
pub const DEVICE_FILE: &str = "uverbs255";

/// The name of the connection manager's character special file.
pub const CM_FILE: &str = "rdma_cm";
