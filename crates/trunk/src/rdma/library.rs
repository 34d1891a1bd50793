//! The system's libibverbs, loaded when a config first asks for it, and owners for its objects.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::LazyLock;

use cordage_abi::verbs::*;

macro_rules! verbs {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Verbs {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        fn load() -> Result<Verbs, String> {
            // SAFETY: the library is never unloaded, and the types are those of its header.
            unsafe {
                let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
                if library.is_null() {
                    return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
                }
                Ok(Verbs {$($name: {
                    let found = libc::dlsym(library, concat!(stringify!($name), "\0").as_ptr().cast());
                    std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>>(found)
                        .ok_or(concat!("it is too old to have ", stringify!($name)))?
                },)*})
            }
        }
    };
}

verbs! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
}

pub(super) fn verbs() -> io::Result<&'static Verbs> {
    static VERBS: LazyLock<Result<Verbs, String>> = LazyLock::new(load);
    VERBS.as_ref().map_err(|why| io::Error::other(format!("cannot load libibverbs: {why}")))
}

fn failure(what: &str, error: io::Error) -> io::Error {
    io::Error::other(format!("cannot {what}: {error}"))
}

/// For the verbs that return an error number.
pub(super) fn check(what: &str, code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(what, io::Error::from_raw_os_error(code.abs()))) }
}

/// An object of the library's, and the verb that ends it.
pub(super) struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: libibverbs' objects may be used from any thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above, and from several at once.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `made` has just been returned by the verb that `end` undoes. What it was made from outlasts it.
    pub(super) unsafe fn new(
        what: &str,
        made: *mut T,
        end: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        Ok(Self(NonNull::new(made).ok_or_else(|| failure(what, io::Error::last_os_error()))?, end))
    }

    pub(super) fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: it exists until this is dropped, and changes only inside verbs.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `new` was promised this. A failure means that the device has gone, and the object with it.
        unsafe { self.1(self.raw()) };
    }
}
