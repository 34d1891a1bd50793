//! The C layouts, constants and symbols that verbs programs are compiled against.

pub mod symbols;
pub mod verbs;
pub mod view;
