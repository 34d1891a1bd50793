//! The wire formats, against captures of the kernel's Soft-RoCE and against bad input.

mod captures;
mod frames;
mod pacing;
