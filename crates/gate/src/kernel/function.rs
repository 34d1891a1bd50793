//! Links an operator's object file into the gate's.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::ptr;

use libbpf_rs::Btf;
use libbpf_rs::btf::types::{Func, Linkage};
use rustix::fs::{MemfdFlags, memfd_create};

use super::complaint::{Complaint, listen};
use crate::MAX_OBJECT_BYTES;

fn unusable(reason: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the policy function is unusable: {reason}"))
}

pub(super) fn refused(reason: &str, complaint: Complaint) -> io::Error {
    unusable(format_args!("{reason}:{complaint}"))
}

/// The object file in which `function` has replaced the weak default of `gate`.
pub(super) fn link(gate: &[u8], function: &[u8]) -> io::Result<Vec<u8>> {
    check(function)?;
    let mut output = File::from(memfd_create("cordage-gate", MemfdFlags::CLOEXEC)?);
    listen(|| Ok(combine(&output, [gate, function])?))
        .map_err(|complaint| refused("it does not link with the gate", complaint))?;
    let mut linked = Vec::new();
    output.rewind()?;
    output.read_to_end(&mut linked)?;
    Ok(linked)
}

/// libbpf-rs has a `Linker`, but it needs a path to write to and panics when linking fails.
fn combine(output: &File, objects: [&[u8]; 2]) -> io::Result<()> {
    let check =
        |code: i32| if code < 0 { Err(io::Error::from_raw_os_error(-code)) } else { Ok(()) };
    // SAFETY: the linker is used only if it was made, and is freed once. It reads the objects within
    // their lengths, and leaves the descriptor open.
    unsafe {
        let linker = libbpf_sys::bpf_linker__new_fd(output.as_raw_fd(), ptr::null_mut());
        if linker.is_null() {
            return Err(io::Error::last_os_error());
        }
        let add = |object: &[u8]| {
            let (start, len) = (object.as_ptr().cast_mut().cast(), object.len() as _);
            check(libbpf_sys::bpf_linker__add_buf(linker, start, len, ptr::null()))
        };
        let result = objects.into_iter().try_for_each(add);
        let result = result.and_then(|()| check(libbpf_sys::bpf_linker__finalize(linker)));
        libbpf_sys::bpf_linker__free(linker);
        result
    }
}

/// Without this, a misspelt name would leave the default in force, and let everything pass.
fn check(function: &[u8]) -> io::Result<()> {
    if function.len() > MAX_OBJECT_BYTES {
        return Err(unusable(format_args!("its file is over {} MiB", MAX_OBJECT_BYTES >> 20)));
    }
    let types = listen(|| Btf::from_raw("policy", function))
        .map_err(|complaint| refused("it is not an object from `clang -target bpf -c`", complaint))?
        .ok_or_else(|| unusable("it has no type information; compile it with -g"))?;
    let is_it = |function: Func<'_>| {
        function.name().is_some_and(|name| name == "cordage_policy")
            && function.linkage() == Linkage::Global
    };
    if types.type_by_kind().any(is_it) {
        Ok(())
    } else {
        Err(unusable("it defines no global function named cordage_policy"))
    }
}
