use cordage_testkit::{Fabric, Terminal, is_root, require};

use crate::{BLUE, RED, case, matches, two_tenants};

const WIDE: (u16, u16) = (132, 24);
const TOP: &str = "cordage top --interval 200ms";

/// The cells under a heading, in the rows that match a pattern. Figures are aligned to the right.
fn cells(screen: &str, heading: &str, pattern: &str) -> Vec<String> {
    let Some(headings) = screen.lines().find(|line| line.starts_with("NAME")) else {
        return vec![];
    };
    let Some(end) = headings.find(heading).map(|start| start + heading.len()) else {
        return vec![];
    };
    let start = headings[..end - heading.len()].trim_end().len().max(26);
    let rows = screen.lines().filter(|line| matches(line, pattern));
    rows.map(|row| row.chars().take(end).skip(start).collect::<String>().trim().into()).collect()
}

fn has_figure(screen: &str, heading: &str, pattern: &str) -> bool {
    cells(screen, heading, pattern).iter().any(|cell| cell.contains(|c| ('1'..='9').contains(&c)))
}

#[test]
fn it_shows_traffic_and_obeys_its_keys() {
    let fabric = Fabric::embedded();
    let top = Terminal::open(&fabric, WIDE, &format!("echo before; {TOP}"));
    top.wait_until("it showed an empty fabric", |screen| screen.contains("0 processes"));
    let chatter = case(&fabric, &[], "chatter").spawn();
    for row in ["all ", " observed-cases ", "  0x* RC RTS *to 0x"] {
        for heading in ["TX/s", "TX B/s", "RX B/s", "P50", "P99.9", "RNR/s"] {
            top.wait_until(&format!("{row} had {heading}"), |screen| {
                has_figure(screen, heading, row)
            });
        }
    }
    top.tmux(["send-keys", "2", "s"]);
    top.wait_until("it hid the queue pairs", |screen| {
        screen.contains("observed-cases")
            && !screen.contains("RTS")
            && screen.contains("sort: messages")
    });
    top.tmux(["resize-window", "-x", "60", "-y", "5"]);
    top.wait_until("it fitted a small window", |screen| screen.contains("1-2 of 3"));
    top.tmux(["send-keys", "3", "End"]);
    top.wait_until("it scrolled in a small window", |screen| screen.contains("6-7 of 7"));
    top.tmux(["resize-window", "-x", "2", "-y", "2"]);
    top.tmux(["send-keys", "Home", ";", "resize-window", "-x", "132", "-y", "24"]);
    drop(chatter);
    top.wait_until("the processes went", |screen| screen.contains("0 processes"));
    top.tmux(["send-keys", "q"]);
    top.wait_until("it gave the screen back", |screen| screen.contains("before\nended with 0"));
}

#[test]
fn a_signal_leaves_the_terminal_as_it_was() {
    let fabric = Fabric::embedded();
    let line = format!("stty -g >a; sh -c 'echo $$ >pid; exec {TOP}'; stty -g | cmp - a");
    let top = Terminal::open(&fabric, WIDE, &line);
    top.wait_until("it drew", |screen| screen.contains("P99"));
    fabric.plain("sh").args(["-c", "kill $(cat pid)"]).succeed();
    top.wait_until("it ended", |screen| screen.trim() == "ended with 0");
}

#[test]
fn it_says_what_to_use_without_a_terminal() {
    let output = Fabric::embedded().cordage().arg("top").output();
    output.assert_contains("top needs a terminal; `cordage status --json`");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn it_shows_tenants_and_throttling_and_outlives_the_daemon() {
    require!(is_root(), "two tenants need root");
    let fabric = Fabric::managed(&two_tenants("rate = '2 Mbit/s'"));
    let _chatter =
        [RED, BLUE].map(|user| fabric.as_user(user, case(&fabric, &[], "chatter")).spawn());
    let top = Terminal::as_operator(&fabric, WIDE, TOP);
    for row in ["red  ", " observed-cases "] {
        top.wait_until("red was throttled", |screen| has_figure(screen, "THROT/s", row));
    }
    let screen = top.wait_until("blue sent", |screen| has_figure(screen, "P50", "blue  "));
    assert_eq!(cells(&screen, "THROT/s", "blue  "), ["0"], "{screen}");
    top.tmux(["send-keys", "Tab"]);
    top.wait_until("it showed the policy", |screen| matches(screen, "TENANT*THROTTLED/s*\nred"));

    let stranger = Terminal::open(&fabric, WIDE, TOP);
    let screen = stranger.wait_until("it drew", |screen| screen.contains("P99"));
    assert!(screen.contains("0 processes") && !screen.contains("blue"), "{screen}");

    fabric.kill_daemon();
    top.wait_until("it missed the daemon", |screen| screen.contains("is not running"));
    fabric.start_daemon();
    top.wait_until("it found the next", |screen| screen.contains("TENANT"));
}
