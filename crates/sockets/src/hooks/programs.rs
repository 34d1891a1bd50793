//! The calls by which descriptors go where this library cannot follow.

use std::ffi::{c_char, c_int, c_long, c_void};

use cordage_stream::Reason;

use super::descriptors::{before_close_range, before_replace};
use super::transfers::{each_passed, hand_over};
use crate::{epoll, process, table};

type Text = *const c_char;
type List = *const Text;

export! {
    next;

    [_exit, _Exit, quick_exit](status: c_int) -> () {
        process::end();
        next()
    }

    [execv, execvp](path: Text, arguments: List) -> c_int {
        process::before_exec(true);
        next()
    }

    [execve, execvpe](path: Text, arguments: List, environment: List) -> c_int {
        process::before_exec(true);
        next()
    }

    [fexecve](fd: c_int, arguments: List, environment: List) -> c_int {
        process::before_exec(true);
        next()
    }

    [execveat](at: c_int, path: Text, arguments: List, environment: List, flags: c_int) -> c_int {
        process::before_exec(true);
        next()
    }

    [posix_spawn, posix_spawnp](pid: *mut c_int, path: Text, actions: *const c_void,
        attributes: *const c_void, arguments: List, environment: List) -> c_int {
        process::before_exec(false);
        next()
    }

    [posix_spawn_file_actions_adddup2](actions: *mut c_void, old: c_int, new: c_int) -> c_int {
        hand_over(old);
        next()
    }

    [system](command: Text) -> c_int {
        process::before_exec(false);
        next()
    }

    [popen](command: Text, mode: Text) -> *mut libc::FILE {
        process::before_exec(false);
        next()
    }

    // Its parent leaves by an `_exit` that no hook sees.
    [daemon](stay: c_int, keep: c_int) -> c_int {
        process::before_exec(false);
        next()
    }

    [prctl](option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
        if option == libc::PR_SET_SECCOMP {
            process::before_seccomp();
        }
        next()
    }

    [syscall](number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long {
        if number == libc::SYS_futex {
            return next();
        }
        before_system_call(number, [a, b, c]);
        let result = next();
        match number {
            libc::SYS_io_uring_setup if result >= 0 => process::retire(Reason::Uring),
            libc::SYS_dup | libc::SYS_dup3 => _ = table::duplicate(a as c_int, result as c_int),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_dup2 => _ = table::duplicate(a as c_int, result as c_int),
            libc::SYS_socket | libc::SYS_accept | libc::SYS_accept4 => _ = table::open(result as c_int),
            _ => {}
        }
        result
    }
}

/// A channel is right without this, but then a raw read waits for the writer's courier.
///
/// # Safety
/// The arguments are the first of that call's.
#[allow(non_upper_case_globals)]
unsafe fn before_system_call(number: c_long, [a, b, c]: [usize; 3]) {
    use libc::*;
    const SECCOMP_SET_MODE_FILTER: usize = 1;
    let fd = a as c_int;
    match number {
        SYS_read | SYS_readv | SYS_preadv2 | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg => {
            hand_over(fd)
        }
        SYS_write | SYS_writev | SYS_pwritev2 | SYS_sendto | SYS_sendmsg | SYS_sendmmsg
        | SYS_sendfile | SYS_shutdown => {
            if number == SYS_sendmsg {
                // SAFETY: the caller's promise.
                unsafe { each_passed(b as *const msghdr, hand_over) };
            }
            table::with_connection(fd, |connection| connection.flush(fd));
        }
        SYS_splice => [fd, c as c_int].into_iter().for_each(|fd| table::retire(fd, Reason::Splice)),
        SYS_epoll_ctl => {
            epoll::share(fd);
            table::retire(c as c_int, Reason::Unread);
        }
        SYS_epoll_pwait | SYS_epoll_pwait2 => epoll::share(fd),
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait => epoll::share(fd),
        SYS_close => table::close(fd),
        SYS_close_range => before_close_range(a as _, b as _, c as _),
        SYS_dup3 => before_replace(fd, b as c_int),
        #[cfg(target_arch = "x86_64")]
        SYS_dup2 => before_replace(fd, b as c_int),
        SYS_execve | SYS_execveat => process::before_exec(true),
        SYS_exit_group => process::end(),
        SYS_seccomp if a <= SECCOMP_SET_MODE_FILTER => process::before_seccomp(),
        SYS_prctl if fd == PR_SET_SECCOMP => process::before_seccomp(),
        _ => {}
    }
}

/// Exports functions that take any number of arguments, which Rust cannot pass on. Each saves the
/// argument registers, prepares for the exec, and jumps to the function that it hides.
macro_rules! export_variadic {
    ($($name:ident)*) => {$(
        const _: () = {
            extern "C" fn prepare() -> *mut c_void {
                static NEXT: cordage_abi::next::Next =
                    cordage_abi::next::Next::new(concat!(stringify!($name), "\0"));
                process::before_exec(true);
                NEXT.address()
            }

            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            unsafe extern "C" fn $name() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(
                    "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
                    "call {}",
                    "mov r11, rax",
                    "pop rax; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
                    "jmp r11",
                    sym prepare,
                );
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!(
                    "stp x29, x30, [sp, #-80]!",
                    "stp x0, x1, [sp, #16]; stp x2, x3, [sp, #32]",
                    "stp x4, x5, [sp, #48]; stp x6, x7, [sp, #64]",
                    "bl {}",
                    "mov x16, x0",
                    "ldp x0, x1, [sp, #16]; ldp x2, x3, [sp, #32]",
                    "ldp x4, x5, [sp, #48]; ldp x6, x7, [sp, #64]",
                    "ldp x29, x30, [sp], #80",
                    "br x16",
                    sym prepare,
                );
            }
        };
    )*};
}

export_variadic!(execl execle execlp);
