/* Ports, options, channels and calls made at the wrong time. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/time.h>

#include "cm.h"

/* The errno of binding a new id with these options, or 0. A failed id is destroyed, a bound one
 * kept. */
static int try_bind(enum rdma_port_space space, const char *text, int port, int reuse) {
    struct rdma_cm_id *id = new_id(NULL, space);

    if (reuse)
        set_flag(id, RDMA_OPTION_ID_REUSEADDR, 1);
    if (!rdma_bind_addr(id, address(text, port)))
        return 0;
    int error = errno;
    destroy(id);
    return error;
}

static void rival(struct peer peer) {
    int port = hear(peer);

    EQUAL(try_bind(RDMA_PS_TCP, addresses[0], port, 0), EADDRINUSE);
    EQUAL(try_bind(RDMA_PS_TCP, addresses[0], port, 1), EADDRINUSE);
    EQUAL(try_bind(RDMA_PS_TCP, "::", port, 0), EADDRNOTAVAIL);
    OK(try_bind(RDMA_PS_UDP, addresses[0], port, 0));
    tell(peer, 0);
    hear(peer);
    OK(try_bind(RDMA_PS_TCP, addresses[0], port, 0));
}

CASE(a_port_has_one_owner) {
    struct peer peer = start(rival);
    struct rdma_cm_id *id = listening(NULL, RDMA_PS_TCP, addresses[0], 1),
                      *unbound = new_id(NULL, RDMA_PS_TCP);

    CHECK(id->verbs);
    OK(rdma_listen(unbound, 1));
    CHECK(!unbound->verbs && same_host(rdma_get_local_addr(unbound), "0.0.0.0"));
    CHECK(port_of(unbound) && port_of(unbound) != port_of(id));
    tell(peer, port_of(id));
    hear(peer);
    destroy(id);
    tell(peer, 0);
    finish(peer);
}

CASE(reuseaddr) {
    struct rdma_cm_id *first = new_id(NULL, RDMA_PS_TCP), *second = new_id(NULL, RDMA_PS_TCP);

    set_flag(first, RDMA_OPTION_ID_REUSEADDR, 1);
    set_flag(second, RDMA_OPTION_ID_REUSEADDR, 1);
    OK(rdma_bind_addr(first, address(addresses[0], 0)));
    int port = port_of(first);
    OK(rdma_bind_addr(second, address(addresses[0], port)));
    EQUAL(try_bind(RDMA_PS_TCP, addresses[0], port, 0), EADDRINUSE);
    FAILS(rdma_listen(first, 1), EADDRINUSE);
    destroy(second);
    OK(rdma_listen(first, 1));
    EQUAL(try_bind(RDMA_PS_TCP, addresses[0], port, 1), EADDRINUSE);
}

/* Needs an IPv4 address. */
CASE(afonly) {
    struct rdma_cm_id *only = new_id(NULL, RDMA_PS_TCP), *both = new_id(NULL, RDMA_PS_TCP);
    int one = 1;

    set_flag(only, RDMA_OPTION_ID_AFONLY, 1);
    set_flag(both, RDMA_OPTION_ID_AFONLY, 0);
    OK(rdma_bind_addr(only, address("::", 0)));
    OK(rdma_listen(only, 1));
    OK(rdma_bind_addr(both, address("::", 0)));
    FAILS(rdma_set_option(only, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &one, sizeof one), EINVAL);

    struct rdma_cm_id *client = routed(new_channel(), RDMA_PS_TCP, addresses[0], port_of(only));
    equip(client);
    OK(rdma_connect(client, NULL));
    NEXT(client->channel, REJECTED);
    OK(try_bind(RDMA_PS_TCP, "0.0.0.0", port_of(only), 0));
    EQUAL(try_bind(RDMA_PS_TCP, "0.0.0.0", port_of(both), 0), EADDRNOTAVAIL);
}

/* The first address is not this host's. */
CASE(foreign_address) {
    struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);

    EQUAL(try_bind(RDMA_PS_TCP, addresses[0], 0, 0), EADDRNOTAVAIL);
    OK(rdma_resolve_addr(id, NULL, address(addresses[0], 7), 100));
    CHECK(NEXT(id->channel, ADDR_ERROR).cm.status < 0);
    FAILS(rdma_disconnect(id), EINVAL);
    OK(rdma_resolve_addr(id, NULL, address(addresses[1], 7), 100));
    NEXT(id->channel, ADDR_RESOLVED);
}

CASE(bad_calls) {
    struct rdma_event_channel *channel = new_channel();
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP), *none;
    char data[57] = "";
    struct rdma_conn_param param = {.qp_num = 5};
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
    int number = 1;

    FAILS(rdma_create_id(channel, &none, NULL, 0x777), EINVAL);
    FAILS(rdma_init_qp_attr(id, &attr, &number), EINVAL);
    FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &number, sizeof number), EINVAL);
    FAILS(rdma_set_option(id, RDMA_OPTION_ID, 99, &number, sizeof number), ENOSYS);
    FAILS(rdma_set_option(id, 99, 0, &number, sizeof number), ENOSYS);
    OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &number, 1));

    OK(rdma_bind_addr(id, address(addresses[0], 0)));
    FAILS(rdma_bind_addr(id, address(addresses[0], 0)), EINVAL);
    FAILS(rdma_resolve_route(id, 100), EINVAL);
    FAILS(rdma_connect(id, &param), EINVAL);
    FAILS(rdma_accept(id, &param), EINVAL);
    FAILS(rdma_reject(id, NULL, 0), EINVAL);
    FAILS(rdma_disconnect(id), EINVAL);
    FAILS(rdma_notify(id, IBV_EVENT_COMM_EST), EINVAL);
    OK(rdma_listen(id, 1));
    FAILS(rdma_listen(id, 1), EINVAL);
    FAILS(rdma_resolve_addr(id, NULL, address(addresses[0], 7), 100), EINVAL);

    param.private_data = data;
    param.private_data_len = sizeof data;
    FAILS(rdma_connect(routed(channel, RDMA_PS_TCP, addresses[0], port_of(id)), &param), EINVAL);
    FAILS(write(channel->fd, data, 4), EINVAL);
    CHECK(!readable(channel, 0));
}

CASE(events_follow_their_id) {
    struct rdma_event_channel *from = new_channel(), *to = new_channel();
    struct rdma_cm_id *id = new_id(from, RDMA_PS_TCP);
    struct epoll_event ready = {.events = EPOLLIN};
    struct rdma_cm_event *event;
    int epoll = epoll_create1(0);

    OK(epoll_ctl(epoll, EPOLL_CTL_ADD, from->fd, &ready));
    OK(fcntl(from->fd, F_SETFL, O_NONBLOCK));
    FAILS(rdma_get_cm_event(from, &event), EAGAIN);
    OK(rdma_resolve_addr(id, NULL, address(addresses[0], 7), 2000));
    EQUAL(epoll_wait(epoll, &ready, 1, -1), 1);
    OK(rdma_migrate_id(id, to));
    EQUAL(epoll_wait(epoll, &ready, 1, 0), 0);
    FAILS(rdma_get_cm_event(from, &event), EAGAIN);
    rdma_destroy_event_channel(from);
    EQUAL(NEXT(to, ADDR_RESOLVED).cm.id, id);

    OK(rdma_resolve_route(id, 2000));
    CHECK(readable(to, -1));
    destroy(id);
    CHECK(!readable(to, 0));
}

static struct peer waker;

static void on_alarm(int signal) {
    static int alarms;

    if (signal == SIGALRM && ++alarms == 10)
        tell(waker, 0);
}

static void late_client(struct peer peer) {
    int port = hear(peer);

    hear(peer);
    struct rdma_cm_id *id = routed(new_channel(), RDMA_PS_TCP, addresses[0], port);
    OK(rdma_connect(id, &(struct rdma_conn_param){.qp_num = 5}));
    NEXT(id->channel, REJECTED);
}

CASE(signals) {
    waker = start(late_client);
    struct rdma_cm_id *listener = listening(new_channel(), RDMA_PS_TCP, addresses[0], 1);
    struct itimerval often = {{0, 5000}, {0, 5000}};
    struct sigaction action = {.sa_handler = on_alarm, .sa_flags = SA_RESTART};
    struct rdma_cm_event *event;

    tell(waker, port_of(listener));
    OK(sigaction(SIGALRM, &action, NULL));
    OK(setitimer(ITIMER_REAL, &often, NULL));
    destroy(NEXT(listener->channel, CONNECT_REQUEST).cm.id);
    finish(waker);
    action.sa_flags = 0;
    OK(sigaction(SIGALRM, &action, NULL));
    FAILS(rdma_get_cm_event(listener->channel, &event), EINTR);
}

static void *wait_for_ever(void *channel) {
    struct rdma_cm_event *event;

    rdma_get_cm_event(channel, &event);
    return NULL;
}

static void *destroy_when_cancelled(void *channel) {
    pthread_cancel(pthread_self());
    rdma_destroy_event_channel(channel);
    pthread_testcancel();
    return NULL;
}

CASE(cancellation) {
    struct rdma_event_channel *channel = new_channel();
    pthread_t thread;
    void *result;

    OK(pthread_create(&thread, NULL, destroy_when_cancelled, new_channel()));
    OK(pthread_join(thread, &result));
    EQUAL(result, PTHREAD_CANCELED);

    OK(pthread_create(&thread, NULL, wait_for_ever, channel));
    OK(pthread_cancel(thread));
    OK(pthread_join(thread, &result));
    EQUAL(result, PTHREAD_CANCELED);
    routed(channel, RDMA_PS_TCP, addresses[0], 7);
}

static struct rdma_event_channel *early;

static void heir(struct peer peer) {
    struct rdma_cm_id *id;

    FAILS(rdma_create_id(early, &id, NULL, RDMA_PS_TCP), EACCES);
    tell(peer, port_of(routed(new_channel(), RDMA_PS_TCP, addresses[0], 7)));
}

CASE(channel_made_before_fork) {
    early = new_channel();
    struct peer peer = start(heir);
    CHECK(hear(peer));
    finish(peer);
}

static void *fail_after_waiting(void *channel) {
    wait_for_ever(channel);
    exit(1);
}

/* rping frees its channel under its event thread, which may then read any number from it. */
CASE(freed_channel) {
    static struct rdma_event_channel freed = {.fd = 0x5566778};
    pthread_t thread;
    rdma_destroy_event_channel(new_channel());
    OK(pthread_create(&thread, NULL, fail_after_waiting, &freed));
    OK(usleep(100000));
    FAILS(write(freed.fd, "text", 4), EBADF);
}
