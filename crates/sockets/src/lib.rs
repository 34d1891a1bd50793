//! The library that `cordage run --sockets` preloads. It gives a program's busy TCP connections
//! [channels](cordage_stream), and tells them what the program does with its descriptors.
//!
//! It has no Rust interface. The `cordage` package links it and embeds the result.

#[macro_use]
mod hidden;
mod border;
mod buffers;
mod connection;
mod courier;
mod distant;
mod epoll;
mod hooks;
mod poll;
mod process;
mod socket;
mod table;
mod transfer;
mod wait;

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        // This copy of the standard library is private, so the program's own panics still print.
        std::panic::set_hook(Box::new(|_| {}));
        border::inside(|| {
            hooks::prepare();
            hidden::prepare();
            process::start();
        });
    }
    on_load
};

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = {
    extern "C" fn on_exit() {
        process::end();
    }
    on_exit
};
