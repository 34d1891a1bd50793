//! The C layouts, constants and symbols that verbs programs are compiled against.

pub mod next;
pub mod symbols;
#[macro_use]
pub mod verbs;
pub mod ucma;
pub mod view;
