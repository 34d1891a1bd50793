//! The types and constants of `<infiniband/verbs.h>`, under their C names.
//!
//! The verbs man pages document the fields. Enumerations are plain integers, because a program
//! can pass any value. Structures that later releases extend are declared as far as cordage
//! serves them.

#![allow(non_camel_case_types, non_snake_case, missing_docs)]

/// Declares C structures, and lists their layouts for the test against the system's header.
macro_rules! layouts {
    ($($(#[$doc:meta])* $kind:ident $name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is an integer, a raw or optional pointer, a pthread
                    // object or a structure of those, and all of them can be zero.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(super) const LAYOUTS: &[crate::verbs::tests::Layout] = &[$(crate::verbs::tests::Layout {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$(
                (stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
            )*],
        },)*];
    };
}

/// Declares C constants, and lists them for the test against the system's header.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64),)*];
    };
}

mod completion;
mod constants;
mod device;
mod memory;
mod queue;
#[cfg(test)]
pub(crate) mod tests;
mod unions;

pub use completion::*;
pub use constants::*;
pub use device::*;
pub use memory::*;
pub use queue::*;
pub use unions::*;

/// A slot for a verb that cordage leaves empty, which makes the caller report `EOPNOTSUPP`.
pub type Unserved = Option<unsafe extern "C" fn()>;
