//! The daemon's guards: policy on honest programs, and its defences against a client that skips the
//! library. Each test starts a daemon of its own.

/// Makes two tests of each function that takes a mode: one for the relay and one for the gate.
macro_rules! in_both_modes {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn relay() {
                super::$name(cordage_fabric::Mode::Relay);
            }

            #[test]
            fn gate() {
                super::$name(cordage_fabric::Mode::Gate);
            }
        }
    )+};
}

mod access;
mod control;
mod flow;
mod hostile;
mod rates;
mod rogue;
mod site;
