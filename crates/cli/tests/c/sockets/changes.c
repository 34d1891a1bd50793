/* Changes to an epoll set, of the kinds that a program makes for each request. */
#include "cases.h"

static int change(int set, int operation, int fd, uint32_t events) {
    return epoll_ctl(set, operation, fd, &(struct epoll_event){events, {.fd = fd}});
}

static uint32_t event(int set, int time) {
    struct epoll_event events[4] = {0};
    int count = epoll_wait(set, events, 4, time);
    CHECK(count == 0 || count == 1);
    return count == 0 ? 0 : events[0].events;
}

/* A new set from which a busy connection has just been deleted. */
static int deleted(int fd) {
    int set = epoll_create1(0);
    EQUAL(change(set, EPOLL_CTL_ADD, fd, EPOLLIN), 0);
    EQUAL(change(set, EPOLL_CTL_DEL, fd, 0), 0);
    return set;
}

/* Sends a byte that makes the kernel's socket readable. */
static void put_unseen(struct pair p) {
    EQUAL(inline_call(SYS_write, p.a, (long)"x", 1), 1);
    await(p.b, POLLIN);
}

CASE(a_client_can_take_turns_at_waiting_to_write_and_to_read) {
    struct pair p = pair();
    int set = epoll_create1(0);
    for (int at = 0; at < 3000; at += 10) {
        EQUAL(change(set, EPOLL_CTL_ADD, p.b, EPOLLOUT), 0);
        FAILS(change(set, EPOLL_CTL_ADD, p.b, EPOLLOUT), EEXIST);
        EQUAL(event(set, LONG_MS), EPOLLOUT);
        put(p.b, at, 10);
        EQUAL(change(set, EPOLL_CTL_DEL, p.b, 0), 0);
        EQUAL(change(set, EPOLL_CTL_ADD, p.b, EPOLLIN), 0);
        EQUAL(event(set, 0), 0);
        expect(p.a, at, 10);
        put(p.a, at, 10);
        EQUAL(event(set, LONG_MS), EPOLLIN);
        expect(p.b, at, 10);
        EQUAL(change(set, EPOLL_CTL_DEL, p.b, 0), 0);
        if (at % 70 == 0)
            FAILS(change(set, EPOLL_CTL_MOD, p.b, EPOLLIN), ENOENT);
    }
}

CASE(a_deleted_socket_is_reported_to_nobody) {
    for (int way = 0; way < 7; way++) {
        struct pair p = pair();
        int set = deleted(p.b), copy = dup(set);
        struct epoll_event found;
        put_unseen(p);
        if (way == 0) {
            EQUAL(event(set, 0), 0);
        } else if (way == 1) {
            EQUAL(poll(&(struct pollfd){set, POLLIN, 0}, 1, 0), 0);
        } else if (way == 2) {
            EQUAL(syscall(SYS_epoll_pwait, set, &found, 1, 0, NULL, 0), 0);
        } else if (way == 3) {
            pid_t child = fork();
            if (child == 0)
                _exit(event(set, 0));
            reap(child);
            EQUAL(change(set, EPOLL_CTL_ADD, p.b, EPOLLPRI), 0);
        } else if (way == 4) {
            /* The kernel would keep an entry while the socket has another descriptor. */
            CHECK(dup(p.b) >= 0);
            close(p.b);
        } else if (way == 5) {
            close(set);
        } else {
            CHECK(dup(p.b) >= 0);
            EQUAL(dup2(p.a, p.b), p.b);
        }
        EQUAL(event(copy, 1), 0);
    }
}

CASE(a_deleted_socket_crowds_nothing_out_and_frees_its_data) {
    for (int same_data = 0; same_data < 2; same_data++) {
        struct pair p = pair();
        int set = deleted(p.b), ends[2];
        EQUAL(pipe(ends), 0);
        struct epoll_event wanted = {EPOLLIN | EPOLLET, {.fd = same_data ? p.b : ends[0]}}, found;
        EQUAL(epoll_ctl(set, EPOLL_CTL_ADD, ends[0], &wanted), 0);
        put_unseen(p);
        put(ends[1], 0, 1);
        EQUAL(epoll_wait(set, &found, 1, 0), 1);
        EQUAL(found.data.fd, wanted.data.fd);
        EQUAL(event(set, 0), 0);
    }
}

CASE(a_writer_hears_of_a_reset_and_not_of_bytes) {
    struct pair p = pair();
    int set = deleted(p.b);
    EQUAL(change(set, EPOLL_CTL_ADD, p.b, EPOLLOUT), 0);
    put_unseen(p);
    EQUAL(event(set, 0), EPOLLOUT);

    p = pair();
    set = deleted(p.b);
    EQUAL(change(set, EPOLL_CTL_ADD, p.b, EPOLLOUT), 0);
    setsockopt(p.a, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    close(p.a);
    while (!(await(p.b, 0) & POLLHUP)) {
    }
    EQUAL(event(set, 0), EPOLLOUT | EPOLLERR | EPOLLHUP);
}

CASE(a_full_socket_is_not_writable) {
    struct pair p = pair();
    int set = deleted(p.b);
    static char bytes[10000];
    EQUAL(change(set, EPOLL_CTL_ADD, p.b, EPOLLOUT), 0);
    /* It may drain a little after it was first full, but this ends only if it stays so. */
    while (event(set, 0) != 0)
        while (send(p.b, bytes, sizeof bytes, MSG_DONTWAIT) > 0) {
        }
    while (event(set, 0) == 0)
        recv(p.a, bytes, sizeof bytes, MSG_DONTWAIT);
}

CASE(a_number_that_was_closed_unseen_can_be_added_again) {
    struct pair p = pair();
    int set = deleted(p.b), ends[2];
    while (dup(0) < set) {
    }
    inline_call(SYS_close, p.b, 0, 0);
    EQUAL(pipe(ends), 0);
    EQUAL(ends[0], p.b);
    EQUAL(change(set, EPOLL_CTL_ADD, ends[0], EPOLLIN), 0);
    put(ends[1], 0, 1);
    EQUAL(event(set, LONG_MS), EPOLLIN);
}

CASE(a_short_read_after_an_edge_leaves_nothing_unannounced) {
    struct pair p = pair();
    int set = epoll_create1(0);
    char bytes[100];
    nonblocking(p.b);
    EQUAL(change(set, EPOLL_CTL_ADD, p.b, EPOLLIN | EPOLLET), 0);
    for (int round = 0; round < 6; round++) {
        put(p.a, 0, 10);
        if (round % 2)
            put_unseen(p);
        for (ssize_t left = 10 + round % 2; left > 0;) {
            EQUAL(event(set, LONG_MS), EPOLLIN);
            ssize_t part = read(p.b, bytes, sizeof bytes);
            left -= part > 0 ? part : 0;
        }
    }
}
