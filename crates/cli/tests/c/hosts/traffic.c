/* Checked traffic between two hosts, for as long as a test disturbs it. */
#include "../stress/stream.h"

#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>

/* Says how far it has got, and goes on until there is a file named "stop" or a request fails. */
CASE(stream, PAIR | CORDAGE_ONLY) {
    const char *side = is_target ? "target" : "initiator";
    fail_after(600);
    stream_timeout = atoi(MADE(getenv("STREAM_TIMEOUT")));
    stream_retries = 7;
    struct stream stream = open_stream();
    struct stream_address own = stream_address(&stream), peer;
    exchange(&own, &peer, sizeof own);
    connect_stream(&stream, peer);
    barrier();
    printf("%s is process %d\n", side, getpid());

    uint64_t limit = UINT64_MAX;
    for (uint64_t told = 0; !stream.status && stream.completed < limit;) {
        pump(&stream, limit);
        if (stream.completed >= told + 100) {
            printf("%s at %lu\n", side, told = stream.completed);
            if (limit == UINT64_MAX && access("stop", F_OK) == 0)
                limit = stream.posted;
        }
    }
    printf("%s ends with %s\n", side, ibv_wc_status_str(stream.status));
    /* The peer may still need receives. */
    shutdown(peer_socket, SHUT_WR);
    while (!stream.status && !is_readable(peer_socket, 0))
        pump(&stream, limit);
    _exit(0);
}
