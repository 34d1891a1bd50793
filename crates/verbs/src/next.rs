//! Finds the definitions that this library's exports hide, in libc and the stock libibverbs.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::border::keeping_errno;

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

    /// The symbol's address. After the first success this is one load.
    #[inline]
    pub fn get(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed)).or_else(|| keeping_errno(|| self.look_up()))
    }

    #[cold]
    fn look_up(&self) -> Option<NonNull<c_void>> {
        let name = self.name.as_ptr();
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
        glibc.iter().copied().chain(cordage_abi::symbols::version_of(name))
    }
}
