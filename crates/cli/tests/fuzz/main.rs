//! Damaged conversations with a running daemon, which must go on serving.

mod calls;
mod trunk;

use cordage_testkit::Fabric;

#[track_caller]
fn assert_is_well(fabric: &Fabric) {
    fabric.with_daemon(|daemon| {
        let log = daemon.stderr();
        assert!(!daemon.has_ended() && !log.contains("panicked"), "the daemon has crashed");
        assert!(!log.contains(|it: char| it.is_control() && it != '\n'), "{log:?}");
    });
}
