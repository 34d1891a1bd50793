/* Peers that are killed, stopped or in a hurry. */
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>

#include "../harness/harness.h"

static pid_t peer_pid(void) {
    pid_t pid = getpid();
    exchange(&pid, &pid, sizeof pid);
    return pid;
}

/* Returns once the process has acted on the signal and is in `state`, as ps(1) names it. */
static void signal_peer(pid_t pid, int signal, char state) {
    char path[32], current = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    OK(kill(pid, signal));
    for (; current != state; sched_yield()) {
        FILE *file = MADE(fopen(path, "re"));
        EQUAL(fscanf(file, "%*d (%*[^)]) %c", &current), 1);
        fclose(file);
    }
}

/* The process is a zombie as soon as its first thread is, but its descriptors go with its last. */
static void kill_peer(pid_t pid) {
    signal_peer(pid, SIGKILL, 'Z');
    CHECK(is_readable(peer_socket, 30000));
}

/* Makes no answer to the initiator, which is about to end this process. */
static void wait_to_be_killed(struct ibv_qp *qp) {
    while (!is_readable(peer_socket, polls_while_waiting ? 0 : -1))
        stays_empty(qp->recv_cq, 0.001);
    FAIL("the initiator left this process alive");
}

static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                             IBV_WR_ATOMIC_FETCH_AND_ADD};

CASE(a_killed_peer_exhausts_the_retries, EVERY_PATH | TARGET_LEAVES) {
    struct ibv_qp *qps[COUNT(opcodes)];
    EACH(qp, qps)
        *qp = connected(OPTIONS(.timeout = 10));
    struct region region = new_region(8);
    pid_t peer = peer_pid();
    if (is_target)
        wait_to_be_killed(qps[0]);
    kill_peer(peer);
    for (size_t i = 0; i < COUNT(opcodes); i++) {
        step("opcode %d", opcodes[i]);
        post(qps[i], opcodes[i], 1, piece(region, 0, 8), region.peer);
        post(qps[i], opcodes[i], 2, piece(region, 0, 8), region.peer);
        EXPECT(qps[i], 1, IBV_WC_RETRY_EXC_ERR);
        EXPECT(qps[i], 2, IBV_WC_WR_FLUSH_ERR);
    }
}

/* Soft-RoCE may answer with an access error while the kernel takes the dead process apart. */
CASE(a_death_ends_requests_under_way_and_wakes_a_sleeper,
     EVERY_PATH | TARGET_LEAVES | CORDAGE_ONLY) {
    struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));
    struct ibv_qp *waiting = connected(OPTIONS(.timeout = 12, .cq = new_cq(channel)));
    struct ibv_qp *streaming = connected(OPTIONS(.timeout = 12));
    struct region region = new_region(MIB);
    pid_t peer = peer_pid();
    if (is_target)
        wait_to_be_killed(waiting);

    post_send(waiting, 1, piece(region, 0, 8));
    OK(ibv_req_notify_cq(waiting->send_cq, 0));
    for (int id = 0; id < 64; id++) {
        if (id == 32)
            kill_peer(peer);
        post(streaming, id % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, id, piece(region, 0, MIB),
             region.peer);
    }
    CHECK(is_readable(channel->fd, 30000));
    EXPECT(waiting, 1, IBV_WC_RETRY_EXC_ERR);

    int id = 0;
    struct ibv_wc wc;
    while ((wc = next_completion(streaming->send_cq)).status == IBV_WC_SUCCESS)
        EQUAL(wc.wr_id, id++);
    EQUAL(wc.status, IBV_WC_RETRY_EXC_ERR);
    EQUAL(wc.wr_id, id);
    while (++id < 64)
        EXPECT(streaming, id, IBV_WC_WR_FLUSH_ERR);
}

CASE(a_death_is_reported_no_sooner_than_the_timeout, PAIR | TARGET_LEAVES) {
    struct ibv_qp *qp = connected(OPTIONS(.timeout = 14, .retry_cnt = 1));
    struct region region = new_region(8);
    pid_t peer = peer_pid();
    if (is_target)
        wait_to_be_killed(qp);
    double start = now();
    post_send(qp, 1, piece(region, 0, 8));
    kill_peer(peer);
    EXPECT(qp, 1, IBV_WC_RETRY_EXC_ERR);
    CHECK(now() - start >= 4.096e-6 * (1 << 14));
}

CASE(a_forked_child_does_not_keep_its_dead_parent_alive, PAIR | TARGET_LEAVES | CORDAGE_ONLY) {
    struct ibv_qp *qp = connected(OPTIONS(.timeout = 10));
    struct region region = new_region(8);
    /* The child lingers until the initiator has gone. */
    if (is_target && fork() == 0) {
        struct pollfd hangup = {.fd = peer_socket};
        _exit(poll(&hangup, 1, 60000) != 1);
    }
    pid_t peer = peer_pid();
    if (is_target)
        wait_to_be_killed(qp);
    signal_peer(peer, SIGKILL, 'Z');
    post_send(qp, 1, piece(region, 0, 8));
    EXPECT(qp, 1, IBV_WC_RETRY_EXC_ERR);
}

CASE(a_stopped_peer_keeps_its_connection, EVERY_PATH) {
    /* The retries would run out after 17 ms. */
    struct ibv_qp *qp = connected(OPTIONS(.timeout = on_cordage ? 11 : 16, .retry_cnt = 1));
    struct region region = new_region(4 * MIB);
    if (is_target) {
        post_receive(qp, 1, piece(region, 0, 8));
        post_receive(qp, 2, piece(region, 0, 4 * MIB));
    }
    pid_t peer = peer_pid();
    if (!is_target) {
        fill(region.bytes, 4 * MIB, 1);
        signal_peer(peer, SIGSTOP, 'T');
        post_send(qp, 1, piece(region, 0, 8));
        post_send(qp, 2, piece(region, 0, 4 * MIB));
        CHECK(stays_empty(new_cq(NULL), 0.1));
        OK(kill(peer, SIGCONT));
    }
    DONE(qp, 1);
    DONE(qp, 2);
    CHECK(holds(region.bytes, 4 * MIB, 1));
}

CASE(a_receiver_that_exits_at_once_has_still_acknowledged, EVERY_PATH | TARGET_LEAVES) {
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(8);
    for (int id = 0; id < 8 && is_target; id++)
        post_receive(qp, id, piece(region, 0, 8));
    barrier();
    for (int id = 0; id < 8 && !is_target; id++)
        post_send(qp, id, piece(region, 0, 8));
    /* The acknowledgement has to outlive the process that sent it. */
    if (!is_target)
        CHECK(is_readable(peer_socket, 30000));
    for (int id = 0; id < 8; id++)
        DONE(qp, id);
    if (is_target)
        _exit(0);
}

CASE(an_unreliable_message_outlives_its_sender, EVERY_PATH | TARGET_LEAVES) {
    struct ibv_qp *qp = connected(OPTIONS(.type = IBV_QPT_UC));
    struct region region = new_region(8);
    if (!is_target)
        post_receive(qp, 1, piece(region, 0, 8));
    barrier();
    if (is_target) {
        fill(region.bytes, 8, 1);
        post_send(qp, 1, piece(region, 0, 8));
        DONE(qp, 1);
        _exit(0);
    }
    CHECK(is_readable(peer_socket, 30000));
    DONE(qp, 1);
    CHECK(holds(region.bytes, 8, 1));
}
