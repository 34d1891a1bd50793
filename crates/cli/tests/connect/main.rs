//! Connections to ports, in separate processes: the C API, the examples, and policy.

mod c_api;
mod key_value;
mod tenants;
