//! The libc functions that this library interposes.
//!
//! A call on a descriptor that is known to be no busy connection costs a load and a branch. Hooks are
//! `C-unwind`, because a cancelled thread unwinds through them. Some are variadic in C, which on Linux's
//! 64-bit ABIs makes no difference to integer arguments.

/// Exports functions under one or more names. In each body, `$next` is the function that it hides.
macro_rules! export {
    ($next:ident; $([$($name:ident),+] $parameters:tt -> $result:ty $body:block)*) => {
        $($(export!($next $name $parameters $result $body);)+)*

        pub(super) fn prepare() {
            $($($name::address();)+)*
        }
    };
    ($next:ident $name:ident ($($parameter:ident: $type:ty),*) $result:ty $body:block) => {
        hidden!(fn $name($($parameter: $type),*) -> $result;);

        #[unsafe(no_mangle)]
        #[allow(non_snake_case)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> $result {
            // SAFETY: the program keeps the function's contract, and a body relies on nothing else.
            unsafe {
                let $next = || $name::call($($parameter),*);
                $body
            }
        }
    };
}

mod descriptors;
mod programs;
mod transfers;
mod waits;

/// Looks the hidden functions up, so that no signal handler has to.
pub fn prepare() {
    descriptors::prepare();
    programs::prepare();
    transfers::prepare();
    waits::prepare();
}
