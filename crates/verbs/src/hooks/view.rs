//! Decides which paths belong to the view of `/sys` and `/dev`, and where they really are.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use cordage_abi::view::{CM_FILE, DEVICES, ROOT};

use crate::border::{Failure, fail};

const PATH_MAX: usize = libc::PATH_MAX as usize;

/// What a path names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// Something that is not ours, real RDMA devices included.
    Elsewhere,
    /// A file or directory of the view.
    Tree,
    /// The verbs device file, which only has to look like one.
    VerbsDevice,
    /// The connection manager's device file.
    CmDevice,
}

/// The directory that this library was loaded from, where the launcher puts the view.
pub fn root() -> Option<&'static [u8]> {
    static DIRECTORY: OnceLock<Option<&[u8]>> = OnceLock::new();
    *DIRECTORY.get_or_init(|| {
        let mut info = MaybeUninit::uninit();
        // SAFETY: dladdr fills `info` when it succeeds. The name lives as long as the library,
        // which is never unloaded.
        let file = unsafe {
            if libc::dladdr(root as *const c_void, info.as_mut_ptr()) == 0 {
                return None;
            }
            CStr::from_ptr(info.assume_init().dli_fname).to_bytes()
        };
        Some(&file[..=file.iter().rposition(|&byte| byte == b'/')?])
    })
}

/// Whether the launcher has put a device in the view.
pub fn has_device(name: &str) -> bool {
    let path = format!("{ROOT}/sys/class/infiniband/{name}");
    root().is_some_and(|root| rustix::fs::stat([root, path.as_bytes()].concat()).is_ok())
}

thread_local! {
    static HIDDEN: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with this thread seeing the machine as it is.
pub fn without_view<T>(work: impl FnOnce() -> T) -> T {
    let before = HIDDEN.replace(true);
    let result = work();
    HIDDEN.set(before);
    result
}

/// # Safety
/// `path` is null or a C string.
#[inline]
pub unsafe fn place(path: *const c_char) -> Place {
    // SAFETY: the second byte is read only if the first is not the terminator.
    unsafe {
        if path.is_null() || *path as u8 != b'/' || !b"sd/".contains(&(*path.add(1) as u8)) {
            return Place::Elsewhere;
        }
        match classify(CStr::from_ptr(path).to_bytes()) {
            place if place != Place::Elsewhere && !HIDDEN.get() => place,
            _ => Place::Elsewhere,
        }
    }
}

fn classify(path: &[u8]) -> Place {
    let mut names = path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, [] | b"."));
    let [first, second, third, fourth] = std::array::from_fn(|_| names.next().unwrap_or_default());
    let is = |name: &[u8], ours: &str| name == ours.as_bytes();
    let is_device = |name| DEVICES.iter().any(|device| is(name, device.name));
    let is_file = |name| DEVICES.iter().any(|device| is(name, device.file));
    match (first, second, third, fourth) {
        (b"dev", b"infiniband", b"", _) => Place::Tree,
        (b"dev", b"infiniband", name, b"") if is_file(name) => Place::VerbsDevice,
        (b"dev", b"infiniband", name, b"") if is(name, CM_FILE) => Place::CmDevice,
        (b"sys", b"class", b"infiniband" | b"infiniband_verbs", b"")
        | (b"sys", b"class", b"infiniband_verbs", b"abi_version")
        | (b"sys", b"devices", b"virtual", b"cordage")
        | (b"sys", b"class", b"misc", b"rdma_cm") => Place::Tree,
        (b"sys", b"class", b"infiniband", name) if is_device(name) => Place::Tree,
        (b"sys", b"class", b"infiniband_verbs", name) if is_file(name) => Place::Tree,
        _ => Place::Elsewhere,
    }
}

/// Calls `call` with the path that the kernel should see in place of `path`.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
pub unsafe fn redirect<T: Failure>(
    path: *const c_char,
    call: impl FnOnce(*const c_char) -> T,
) -> T {
    // SAFETY: the caller's promise; a null path is `Elsewhere`.
    unsafe {
        match place(path) {
            Place::Elsewhere => call(path),
            Place::Tree => in_tree(CStr::from_ptr(path), call),
            Place::VerbsDevice | Place::CmDevice => call(c"/dev/null".as_ptr()),
        }
    }
}

/// Out of line, so that other calls do not pay for the buffer on a small signal stack.
#[cold]
#[inline(never)]
fn in_tree<T: Failure>(path: &CStr, call: impl FnOnce(*const c_char) -> T) -> T {
    let Some(root) = root() else { return call(path.as_ptr()) };
    let mut buffer = [0; PATH_MAX];
    let mut rest = &mut buffer[..];
    for piece in [root, ROOT.as_bytes(), path.to_bytes_with_nul()] {
        let Some(room) = rest.split_off_mut(..piece.len()) else { return fail(libc::ENAMETOOLONG) };
        room.copy_from_slice(piece);
    }
    call(buffer.as_ptr().cast())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_names_are_redirected() {
        for (path, expected) in [
            ("/sys/class/infiniband", Place::Tree),
            ("//sys/./class//infiniband/", Place::Tree),
            ("/sys/class/infiniband/cordage0/ports/1/lid", Place::Tree),
            ("/sys/class/misc/rdma_cm/abi_version", Place::Tree),
            ("/dev/infiniband/", Place::Tree),
            ("/dev/infiniband/uverbs255", Place::VerbsDevice),
            ("/dev/infiniband/rdma_cm", Place::CmDevice),
            ("/dev/infiniband/uverbs0", Place::Elsewhere),
            ("/sys/class/infiniband/mlx5_0/node_guid", Place::Elsewhere),
            ("/sys/class/infiniband/cordage00", Place::Elsewhere),
            ("/sys/class/infiniband/../net", Place::Elsewhere),
            ("/sys/class/infiniband_mad", Place::Elsewhere),
            ("/sys/class/misc", Place::Elsewhere),
            ("/", Place::Elsewhere),
        ] {
            assert_eq!(classify(path.as_bytes()), expected, "{path}");
        }
    }
}
