//! A real terminal for full-screen programs: a window of a private tmux server.

use std::ffi::OsStr;

use crate::{Command, Fabric, Process};

/// A terminal in a fabric's surroundings. Dropping it hangs up on what runs in it.
pub struct Terminal {
    tmux: Command,
    server: Process,
}

impl Terminal {
    /// Runs a line of shell in a terminal of this size. What it leaves on the screen stays there.
    #[track_caller]
    pub fn open(fabric: &Fabric, (columns, lines): (u16, u16), line: &str) -> Self {
        Self::with(fabric.plain("tmux"), fabric, (columns, lines), line)
    }

    /// The same, as the tests' own user, who is a daemon's operator.
    #[track_caller]
    pub fn as_operator(fabric: &Fabric, size: (u16, u16), line: &str) -> Self {
        Self::with(fabric.plain("tmux").privileged(), fabric, size, line)
    }

    #[track_caller]
    fn with(tmux: Command, fabric: &Fabric, (columns, lines): (u16, u16), line: &str) -> Self {
        let socket = fabric.scratch().join(format!("tmux-{}", fabric.free_port()));
        let tmux = tmux.env("SHELL", "/bin/sh").env("LANG", "C.UTF-8");
        let tmux = tmux.words("-u -f /dev/null -S").arg(&socket);
        let mut server = tmux.clone().arg("-D").spawn();
        // A client that found no server listening would start one of its own.
        server.wait_until("tmux listened", |_| {
            tmux.clone().arg("list-sessions").output().status.success()
        });
        let terminal = Self { tmux, server };
        let session = format!("set -g status off ; new-session -d -x {columns} -y {lines}");
        terminal
            .tmux(session.split(' ').chain([&*format!("{line}; echo ended with $?; exec cat")]));
        terminal
    }

    /// Runs a command of tmux, such as `send-keys q`, and returns what it prints.
    #[track_caller]
    pub fn tmux(&self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
        self.tmux.clone().args(words).succeed().stdout
    }

    /// Waits until the text on the screen meets a condition, and returns it.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut(&str) -> bool) -> String {
        let (deadline, mut screen) =
            (std::time::Instant::now() + crate::wait::DEFAULT_TIMEOUT, String::new());
        let met = crate::wait::poll(deadline, || {
            screen = self.tmux(["capture-pane", "-p"]);
            condition(&screen).then_some(())
        });
        assert!(met.is_some(), "timed out waiting until {what}:\n{screen}{}", self.server.stderr());
        screen
    }
}
