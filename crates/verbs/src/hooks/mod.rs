//! The libc functions that this library interposes.
//!
//! They are in every process under `cordage run`. A call that does not concern cordage costs a
//! few comparisons, takes no lock, allocates nothing and leaves `errno` to libc, so it stays
//! async-signal-safe. Hooks are `C-unwind` and own nothing while libc runs, because a cancelled
//! thread unwinds through them.

/// Defines hooks. In each body, `$next` is the function that the hook hides.
///
/// C declares some of them variadic. On Linux's 64-bit ABIs integer arguments travel the same way
/// in both cases, and one that the caller left out is only passed on.
macro_rules! hooks {
    ($next:ident; $(
        fn [$($name:ident),+] $parameters:tt -> $result:ty $body:block
    )*) => {
        $($(hooks!(@one $next $name $parameters $result $body);)+)*

        /// Looks the hidden functions up, so that no signal handler has to.
        pub(super) fn prepare() {
            $($($name::NEXT.get();)+)*
        }
    };
    (@one $next:ident $name:ident ($($parameter:ident: $type:ty),*) $result:ty $body:block) => {
        mod $name {
            use cordage_abi::next::Next;
            pub static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));
        }

        #[unsafe(no_mangle)]
        pub(super) unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> $result {
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
            let Some(address) = $name::NEXT.get() else {
                return crate::border::fail(libc::ENOSYS);
            };
            // SAFETY: libc's function of this name has this signature, and the caller keeps its
            // contract. A body passes the arguments on, or valid replacements for them.
            unsafe {
                let $next = std::mem::transmute::<*mut libc::c_void, Function>(address.as_ptr());
                $body
            }
        }
    };
}

mod counters;
mod descriptors;
mod farewell;
mod paths;
mod signals;
mod view;

pub use view::{has_device, without_view};

/// Does at load time what would not be safe in a signal handler.
pub fn prepare() {
    view::root();
    descriptors::prepare();
    farewell::prepare();
    farewell::find_runs();
    paths::prepare();
    signals::prepare();
}
