//! `libcordage-tasks.so`: converts the calls of `include/cordage/tasks.h` for `cordage-tasks`.
//!
//! That header states what a caller must guarantee. A pointer that may be null is an `Option` here.

mod border;
mod kernel;
mod runtime;
mod system;
