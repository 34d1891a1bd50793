//! The connection manager, beneath the stock librdmacm.

mod cases;
mod programs;
