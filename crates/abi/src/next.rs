//! Finds the definitions that a preloaded library's exports hide.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// A symbol of a library that comes after this one, looked up once.
pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// `name` ends with a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no NUL") };
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// The symbol's address. After the first success this is one load. It leaves `errno` as it was.
    #[inline]
    pub fn get(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed)).or_else(|| self.look_up())
    }

    /// The same, or null.
    #[inline]
    pub fn address(&self) -> *mut c_void {
        self.get().map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    #[cold]
    fn look_up(&self) -> Option<NonNull<c_void>> {
        // SAFETY: `errno` is this thread's own.
        let (name, errno) = (self.name.as_ptr(), unsafe { *libc::__errno_location() });
        // SAFETY: both strings are NUL-terminated.
        let versioned = |node: &CStr| unsafe { libc::dlvsym(libc::RTLD_NEXT, name, node.as_ptr()) };
        let address = self.versions().find_map(|node| NonNull::new(versioned(node)));
        // SAFETY: the name is NUL-terminated.
        let address =
            address.or_else(|| NonNull::new(unsafe { libc::dlsym(libc::RTLD_NEXT, name) }));
        match address {
            Some(address) => self.address.store(address.as_ptr(), Relaxed),
            // SAFETY: no precondition. This clears an error that is not the program's.
            None => _ = unsafe { libc::dlerror() },
        }
        // SAFETY: `errno` is this thread's own.
        unsafe { *libc::__errno_location() = errno };
        address
    }

    /// The versions to ask for, where `dlsym` finds none or, before glibc 2.36, an obsolete one.
    fn versions(&self) -> impl Iterator<Item = &'static CStr> {
        let name = self.name.to_str().unwrap_or_default();
        let glibc: &[&CStr] = match name {
            "realpath" => &[c"GLIBC_2.3"],
            "glob" | "glob64" => &[c"GLIBC_2.27"],
            _ if name.contains("xstat") => &[c"GLIBC_2.2.5", c"GLIBC_2.4", c"GLIBC_2.17"],
            _ => &[],
        };
        glibc.iter().copied().chain(crate::symbols::version_of(name))
    }
}
