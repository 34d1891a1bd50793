//! CPython's own tests of sockets and of waiting, in a network that leads nowhere.

use cordage_testkit::{Setup, require};

use crate::{PYTHON, assert_accelerated, eager, run};

/// The classes of `test_socket` that use TCP.
const TCP: &str = "BasicTCPTest* TCPCloserTest NonBlockingTCPTests *FileObjectClassTestCase \
    NetworkConnectionAttributesTest BufferIOTest ContextManagersTest InheritanceTest \
    SendmsgTCPTest RecvmsgTCPTest RecvmsgIntoTCPTest SendfileUsing* CreateServerFunctionalTest \
    TCPTimeoutTest";

/// Those that measure time, race a thread or only sleep. On a busy machine they fail without cordage.
const TIMED: &str = "test_timeout test_select_interrupt* test_control_and_wait test_poll2 \
    test_threaded_poll test_poll_blocks_with_negative_ms testInterruptedTimeout testWithTimeout* \
    testSmallReadNonBlocking testWriteNonBlocking test_above_fd_setsize testCountWithOffset \
    testCountSmall";

fn passes(modules: &str, only: &str, accelerated: u64) {
    let Some(fabric) = Setup::default().private_network().start_embedded() else { return };
    let found = fabric.plain(PYTHON).args(["-c", "import test.test_epoll"]).output();
    require!(found.status.success(), "CPython's test suite is not installed");
    let only = only.split_whitespace().flat_map(|name| ["-m", name]);
    let without = TIMED.split_whitespace().flat_map(|name| ["-i", name]);
    let suite = eager(run(&fabric, PYTHON)).words("-m test -W").words(modules);
    suite.args(only).args(without).succeed().assert_contains("SUCCESS");
    assert_accelerated(&fabric, accelerated, 0);
}

#[test]
fn test_socket() {
    passes("test_socket", TCP, 20);
}

#[test]
fn test_epoll_poll_and_selectors() {
    passes("test_epoll test_poll test_selectors", "", 0);
}
