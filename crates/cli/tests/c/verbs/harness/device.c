/* The device, registered memory, and the side channel to the peer. */
#include <sched.h>
#include <sys/socket.h>

#include "harness.h"

struct ibv_context *context;
struct ibv_pd *pd;
struct ibv_device_attr limits;
struct ibv_port_attr port;
bool on_cordage;

/* Prefers $VERBS_DEVICE or else cordage0, so that hardware in the machine does not take the tests. */
static struct ibv_device *choose(struct ibv_device **devices) {
    const char *wanted = getenv("VERBS_DEVICE") ?: "cordage0";
    for (struct ibv_device **device = devices; *device; device++)
        if (!strcmp(ibv_get_device_name(*device), wanted)) {
            on_cordage = !strcmp(wanted, "cordage0");
            return *device;
        }
    return MADE(devices[0]);
}

bool device_is_cordage(void) {
    struct ibv_device **devices = MADE(ibv_get_device_list(NULL));
    choose(devices);
    ibv_free_device_list(devices);
    return on_cordage;
}

void open_device(void) {
    struct ibv_device **devices = MADE(ibv_get_device_list(NULL));
    context = MADE(ibv_open_device(choose(devices)));
    ibv_free_device_list(devices);
    OK(ibv_query_device(context, &limits));
    OK(ibv_query_port(context, 1, &port));
    pd = MADE(ibv_alloc_pd(context));
}

void close_device(void) {
    OK(ibv_dealloc_pd(pd));
    OK(ibv_close_device(context));
}

void exchange(const void *mine, void *theirs, size_t length) {
    static struct ibv_cq *idle_cq;
    if (send(peer_socket, mine, length, MSG_NOSIGNAL) < 0)
        FAIL("the peer has gone");
    while (polls_while_waiting && !is_readable(peer_socket, 0)) {
        struct ibv_wc wc;
        idle_cq = idle_cq ?: new_cq(NULL);
        for (int i = 0; i < 16; i++)
            OK(ibv_poll_cq(idle_cq, 1, &wc));
        sched_yield();
    }
    ssize_t received = recv(peer_socket, theirs, length, MSG_TRUNC);
    if (received <= 0)
        FAIL("the peer has gone");
    EQUAL(received, length);
}

void barrier(void) {
    char token = 0;
    exchange(&token, &token, 1);
}

struct region share(struct ibv_mr *mr) {
    struct region region = {MADE(mr)->addr, mr, {(uintptr_t)mr->addr, mr->rkey}};
    if (peer_socket >= 0)
        exchange(&region.peer, &region.peer, sizeof region.peer);
    return region;
}

struct region new_region(size_t length) {
    return share(ibv_reg_mr(pd, map_pages(length), length, ALL_RIGHTS));
}

struct ibv_sge piece(struct region region, size_t offset, size_t length) {
    return (struct ibv_sge){(uintptr_t)region.bytes + offset, length, region.mr->lkey};
}

struct remote remote_at(struct region region, size_t offset) {
    return (struct remote){region.peer.address + offset, region.peer.key};
}
