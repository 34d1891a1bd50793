//! The routines in assembly, on whichever processor this is built for. They need no endpoint, so they
//! also run in emulation.

use std::ptr::null_mut;

use cordage_transport::{Atomic, Denied};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::{fault, guarded};

#[test]
fn a_copy_of_any_length_and_alignment_changes_its_own_bytes_alone() {
    let source: Vec<u8> = (0..700).map(|at| (at % 251 + 1) as u8).collect();
    for (len, offset) in (1..600).flat_map(|len| [0, 1, 4, 8, 31].map(|offset| (len, offset))) {
        let mut expected = vec![0; 700];
        expected[offset..][..len].copy_from_slice(&source[3..][..len]);
        for way in ["plain", "streaming", "in order"] {
            let mut target = vec![0u8; 700];
            let (to, from) = (target[offset..].as_mut_ptr(), source[3..].as_ptr());
            // SAFETY: both ranges lie within their vectors.
            let copied = unsafe {
                match way {
                    "in order" => guarded::copy_in_order(to, from, len),
                    _ => guarded::copy_or_stream(to, from, len, way == "streaming"),
                }
            };
            assert!(copied.is_ok() && target == expected, "{way}: {len} bytes at {offset}");
        }
    }
}

#[test]
fn atomics_return_the_old_word() {
    let mut word = 5;
    for (atomic, before) in [
        (Atomic::Add(2), 5),
        (Atomic::CompareSwap(6, 1), 7),
        (Atomic::CompareSwap(7, 9), 7),
        (Atomic::Swap(3), 9),
    ] {
        // SAFETY: the word is a local.
        assert_eq!(unsafe { guarded::atomic(&raw mut word, atomic) }, Ok(before));
    }
    assert_eq!(word, 3);
}

#[test]
fn a_fault_in_any_routine_is_a_refusal() {
    fault::install().unwrap();
    let (page, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
    let mut local = [0; 300];
    // SAFETY: the mapping is new, and each range lies in it or in `local`.
    unsafe {
        let start = mm::mmap_anonymous(null_mut(), 2 * page, access, MapFlags::PRIVATE).unwrap();
        let wall = start.cast::<u8>().add(page);
        mm::mprotect(wall.cast(), page, MprotectFlags::empty()).unwrap();
        for len in [1, 4, 8, 17, 300] {
            let (fits, crosses) = (wall.sub(len), wall.sub(len - 1));
            assert_eq!(guarded::copy_in_order(fits, local.as_ptr(), len), Ok(()));
            assert_eq!(guarded::copy_in_order(crosses, local.as_ptr(), len), Err(Denied));
            assert_eq!(guarded::copy(local.as_mut_ptr(), crosses, len), Err(Denied));
        }
        assert_eq!(guarded::atomic(wall.cast(), Atomic::Add(1)), Err(Denied));
        mm::munmap(start, 2 * page).unwrap();
    }
}

#[test]
fn a_long_copy_is_exact_and_a_fault_in_any_part_of_it_is_a_refusal() {
    fault::install().unwrap();
    let (len, access) = (2 * guarded::BEYOND_CACHE, ProtFlags::READ | ProtFlags::WRITE);
    let source: Vec<u8> = (0..len).map(|at| (at % 251 + 1) as u8).collect();
    // SAFETY: the mapping is new, and each range lies in it or in a vector.
    unsafe {
        let start = mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE).unwrap();
        let to = start.cast::<u8>();
        assert_eq!(guarded::copy_in_order(to.add(3), source.as_ptr(), len - 8), Ok(()));
        let expected = [&[0; 3], &source[..len - 8], &[0; 5]].concat();
        assert!(std::slice::from_raw_parts(to, len) == expected);

        mm::mprotect(to.add(len / 2).cast(), 1, MprotectFlags::empty()).unwrap();
        assert_eq!(guarded::copy(to, source.as_ptr(), len), Err(Denied));
        assert_eq!(guarded::copy(vec![0; len].as_mut_ptr(), to, len), Err(Denied));
        mm::munmap(start, len).unwrap();
    }
}
