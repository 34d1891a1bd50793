/*
 * usage: verbs-containers COMMAND...
 *
 * Runs COMMAND twice, with SIDE set to 0 and 1 and the ends of a socket pair as standard input.
 * COMMAND is to enter a container and run this program there without arguments. The socket carries
 * only the addresses that programs have to swap before they connect.
 */
#include <sys/socket.h>
#include <sys/wait.h>

#include "stream.h"

#define REQUESTS 4000

bool is_target, polls_while_waiting;
int peer_socket = STDIN_FILENO;

static void converse(void) {
    is_target = atoi(MADE(getenv("SIDE")));
    fail_after(60);
    pid_t pid = getpid();
    exchange(&pid, &pid, sizeof pid);
    step("the peer's process ID has to name the wrong process");
    EQUAL(pid, getpid());

    step("sending both ways");
    open_device();
    struct stream stream = open_stream();
    struct stream_address address = stream_address(&stream);
    exchange(&address, &address, sizeof address);
    connect_stream(&stream, address);
    barrier();
    while (stream.completed < REQUESTS || stream.received < REQUESTS / 4) {
        pump(&stream, REQUESTS);
        OK(stream.status);
    }

    step("reaching a target that makes no verbs call");
    struct ibv_qp *qp = connected(OPTIONS());
    struct region region = new_region(2 * MIB);
    if (!is_target) {
        fill(region.bytes, MIB, 1);
        post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, MIB), region.peer);
        DONE(qp, 1);
        post(qp, IBV_WR_RDMA_READ, 2, piece(region, MIB, MIB), region.peer);
        DONE(qp, 2);
        CHECK(holds(region.bytes + MIB, MIB, 1));
    }
    barrier();
    CHECK(holds(region.bytes, MIB, 1));
    if (is_target)
        _exit(0);

    step("outliving the other container");
    while (!stream.status)
        pump(&stream, UINT64_MAX);
    EQUAL(stream.status, IBV_WC_RETRY_EXC_ERR);
}

int main(int argc, char **argv) {
    if (argc == 1) {
        converse();
        return 0;
    }
    int sockets[2], failures = 0;
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets));
    for (int side = 0; side < 2; side++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0) {
            EQUAL(dup2(sockets[side], STDIN_FILENO), STDIN_FILENO);
            OK(setenv("SIDE", side ? "1" : "0", true));
            OK(execvp(argv[1], argv + 1));
        }
        close(sockets[side]);
    }
    for (int status; wait(&status) > 0;)
        failures += status != 0;
    return failures;
}
