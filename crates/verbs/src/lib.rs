//! The library that stands in for `libibverbs.so.1` under `cordage run`.
//!
//! It has no Rust interface. The `cordage` package links it, with the symbol versions of
//! [`cordage_abi::symbols`], and embeds the result.

#[macro_use]
mod border;
#[macro_use]
mod watch;
mod card;
mod endpoint;
mod hooks;
mod ucma;
mod verbs;

/// Runs when the library is loaded, in every process under `cordage run`.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        // This copy of the standard library is private, so the program's own panics still print.
        #[cfg(not(test))]
        std::panic::set_hook(Box::new(|_| {}));
        border::keeping_errno(hooks::prepare);
        // By the time that a device is opened, the program may have threads.
        cordage_ring::allow_bias();
        if std::env::var_os("CORDAGE_REMAP").is_some() {
            cordage_fabric::watch_forks();
        }
        // The program may change its environment later.
        watch::prepare();
    }
    on_load
};

/// Runs when the process exits, after the destructors of whatever uses the library.
#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = {
    extern "C" fn on_exit() {
        watch::at_exit();
    }
    on_exit
};
