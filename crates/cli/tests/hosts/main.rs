//! One fabric across hosts in network namespaces.

mod programs;
