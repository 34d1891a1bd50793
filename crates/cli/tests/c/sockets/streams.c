/* Reads, writes, options and the end of a connection. */
#include "cases.h"

ssize_t __read_chk(int, void *, size_t, size_t);
ssize_t __recv_chk(int, void *, size_t, size_t, int);
ssize_t __recvfrom_chk(int, void *, size_t, size_t, int, struct sockaddr *, socklen_t *);
int __poll_chk(struct pollfd *, nfds_t, int, size_t);

CASE(one_thread_connects_to_its_own_listener) {
    for (int family = AF_INET; family <= AF_INET6; family += AF_INET6 - AF_INET) {
        struct sockaddr_storage address;
        int server = listener(family, &address);
        struct pair p = {.a = socket(family, SOCK_STREAM, 0)};
        EQUAL(connect(p.a, (struct sockaddr *)&address, sizeof address), 0);
        for (int at = 0; at < 100; at++)
            put(p.a, at, 1);
        p.b = accept(server, NULL, NULL);
        expect(p.b, 0, 100);
        warm(p);
    }
}

CASE(a_nonblocking_connect_progresses_alone_and_a_refusal_shows_once) {
    struct sockaddr_storage address;
    int server = listener(AF_INET, &address), error;
    struct pair p = {.a = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0)};
    FAILS(connect(p.a, (struct sockaddr *)&address, sizeof address), EINPROGRESS);
    EQUAL(await(p.a, POLLOUT), POLLOUT);
    p.b = accept4(server, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    warm(p);
    FAILS(read(p.b, &error, 1), EAGAIN);

    close(server);
    int refused = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    FAILS(connect(refused, (struct sockaddr *)&address, sizeof address), EINPROGRESS);
    CHECK(await(refused, POLLOUT) & POLLERR);
    for (int wanted = ECONNREFUSED; wanted >= 0; wanted -= ECONNREFUSED) {
        EQUAL(getsockopt(refused, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}), 0);
        EQUAL(error, wanted);
    }
}

CASE(every_name_of_read_and_write_continues_the_stream) {
    struct pair p = pair();
    unsigned char sent[200], got[200];
    pattern(sent, 0, sizeof sent);
    struct iovec out[] = {{sent + 30, 4},  {NULL, 0},       {sent + 34, 6}, {sent + 40, 10},
                          {sent + 50, 10}, {sent + 60, 10}, {sent + 70, 10}};
    struct mmsghdr two[] = {{.msg_hdr = {.msg_iov = out + 5, .msg_iovlen = 1}},
                            {.msg_hdr = {.msg_iov = out + 6, .msg_iovlen = 1}}};
    errno = EXDEV;
    EQUAL(write(p.a, sent, 10), 10);
    EQUAL(send(p.a, sent + 10, 10, MSG_MORE), 10);
    EQUAL(sendto(p.a, sent + 20, 10, MSG_NOSIGNAL, NULL, 0), 10);
    EQUAL(writev(p.a, out, 3), 10);
    EQUAL(sendmsg(p.a, &(struct msghdr){.msg_iov = out + 3, .msg_iovlen = 1}, 0), 10);
    EQUAL(pwritev64v2(p.a, out + 4, 1, -1, 0), 10);
    EQUAL(sendmmsg(p.a, two, 2, 0), 2);
    EQUAL(write(p.a, sent, 0), 0);
    EQUAL(write(p.a, sent + 80, 120), 120);

    EQUAL(recv(p.b, got, 200, MSG_PEEK | MSG_WAITALL), 200);
    EQUAL(recv(p.b, got, 200, MSG_WAITALL), 200);
    EQUAL(write(p.a, sent, 200), 200);
    memset(got, 0, sizeof got);
    struct sockaddr_in from;
    socklen_t from_len = sizeof from;
    struct iovec in[] = {{got + 50, 3},  {got + 53, 7},  {got + 60, 10},
                         {got + 70, 10}, {got + 80, 10}, {got + 90, 110}};
    struct msghdr message = {.msg_iov = in + 2, .msg_iovlen = 1, .msg_flags = -1};
    two[0].msg_hdr.msg_iov = in + 4;
    two[1].msg_hdr.msg_iov = in + 5;
    EQUAL(__poll_chk(&(struct pollfd){p.b, POLLIN, 0}, 1, LONG_MS, sizeof(struct pollfd)), 1);
    EQUAL(read(p.b, got, 0), 0);
    EQUAL(read(p.b, got, 10), 10);
    EQUAL(__read_chk(p.b, got + 10, 10, 10), 10);
    EQUAL(__recv_chk(p.b, got + 20, 10, 10, 0), 10);
    EQUAL(recvfrom(p.b, got + 30, 10, 0, &from, &from_len), 10);
    EQUAL(from_len, 0);
    EQUAL(__recvfrom_chk(p.b, got + 40, 10, 10, 0, NULL, NULL), 10);
    EQUAL(readv(p.b, in, 2), 10);
    EQUAL(recvmsg(p.b, &message, 0), 10);
    EQUAL(message.msg_flags, 0);
    EQUAL(preadv64v2(p.b, in + 3, 1, -1, 0), 10);
    EQUAL(recvmmsg(p.b, two, 2, 0, NULL), 2);
    EQUAL(two[1].msg_len, 110);
    EQUAL(memcmp(got, sent, 200), 0);
    EQUAL(errno, EXDEV);
}

CASE(a_null_buffer_is_a_fault_and_loses_nothing) {
    struct pair p = pair();
    void *volatile nothing = NULL;
    put(p.a, 0, 10);
    FAILS(write(p.a, nothing, 10), EFAULT);
    FAILS(read(p.b, nothing, 10), EFAULT);
    EQUAL(recv(p.b, nothing, 4, MSG_TRUNC), 4);
    expect(p.b, 4, 6);
}

CASE(sendfile_keeps_offsets) {
    struct pair p = pair();
    int file = fileno(tmpfile());
    put(file, 0, 3000000);
    pid_t child = fork();
    if (child == 0) {
        off64_t offset = 100;
        EQUAL(lseek(file, 0, SEEK_SET), 0);
        EQUAL(sendfile(p.a, file, NULL, 100), 100);
        while (offset < 3000000)
            CHECK(sendfile64(p.a, file, &offset, 4000000) > 0);
        EQUAL(sendfile64(p.a, file, &offset, 10), 0);
        EQUAL(lseek(file, 0, SEEK_CUR), 100);
        exit(0);
    }
    expect(p.b, 0, 3000000);
    reap(child);
}

CASE(sizes_around_every_boundary_arrive_whole) {
    struct pair p = pair();
    pid_t child = fork();
    for (size_t power = 512; power <= 4 << 20; power *= 2)
        for (size_t len = power - 1; len <= power + 1; len++) {
            child == 0 ? put(p.a, len, len) : expect(p.b, len, len);
            child == 0 ? expect(p.a, 0, 1) : put(p.b, 0, 1);
        }
    child == 0 ? exit(0) : reap(child);
}

CASE(a_write_that_the_socket_would_buffer_does_not_wait_for_the_reader) {
    struct pair p = pair();
    int buffer;
    EQUAL(getsockopt(p.a, SOL_SOCKET, SO_SNDBUF, &buffer, &(socklen_t){sizeof buffer}), 0);
    put(p.a, 0, buffer / 2);
    put(p.b, 0, buffer / 2);
    expect(p.b, 0, buffer / 2);
    expect(p.a, 0, buffer / 2);
}

static size_t fill(int fd) {
    unsigned char bytes[10000];
    for (size_t total = 0;;) {
        pattern(bytes, total, sizeof bytes);
        ssize_t sent = send(fd, bytes, sizeof bytes, MSG_DONTWAIT);
        if (sent < 0) {
            EQUAL(errno, EAGAIN);
            return total;
        }
        total += sent;
    }
}

CASE(shutdown_behind_a_full_buffer_delivers_everything_and_allows_a_reply) {
    for (int buffer = 0; buffer <= 20000; buffer += 10000) {
        struct pair p = pair();
        if (buffer != 0)
            EQUAL(setsockopt(p.a, SOL_SOCKET, SO_SNDBUF, &buffer, sizeof buffer), 0);
        size_t total = fill(p.a);
        EQUAL(shutdown(p.a, SHUT_WR), 0);
        FAILS(send(p.a, "x", 1, MSG_NOSIGNAL), EPIPE);
        expect(p.b, 0, total);
        expect_end(p.b);
        put(p.b, 0, 1000);
        expect(p.a, 0, 1000);
    }
}

CASE(close_and_exit_deliver_what_is_queued) {
    for (int way = 0; way < 4; way++) {
        struct pair p = pair();
        pid_t child = fork();
        if (child == 0) {
            put(p.a, 0, 30000);
            way == 0 ? (void)close(p.a) : way == 1 ? closefrom(3) : way == 2 ? exit(0) : _exit(0);
            raise(SIGKILL);
        }
        close(p.a);
        waitpid(child, NULL, 0);
        /* The kernel has it all, so even a reader that no library sees gets it. */
        unsigned char got[30000], wanted[30000];
        for (long done = 0, part; done < 30000; done += part)
            CHECK((part = inline_call(SYS_read, p.b, (long)got + done, 30000 - done)) > 0);
        pattern(wanted, 0, 30000);
        EQUAL(memcmp(got, wanted, 30000), 0);
        expect_end(p.b);
    }
}

CASE(a_killed_peer_leaves_its_bytes_and_then_the_end) {
    for (int by_stdio = 0; by_stdio < 2; by_stdio++) {
        struct pair p = pair();
        pid_t child = fork();
        if (child == 0) {
            char byte;
            EQUAL(read(p.a, &byte, 1), 1);
            EQUAL(write(p.a, "last words\n", 11), 11);
            raise(SIGKILL);
        }
        close(p.a);
        put(p.b, 0, 1);
        waitpid(child, NULL, 0);
        char line[20] = "";
        await(p.b, POLLRDHUP);
        CHECK(by_stdio ? fgets(line, 20, fdopen(p.b, "r")) != NULL : read(p.b, line, 20) == 11);
        EQUAL(strcmp(line, "last words\n"), 0);
        expect_end(p.b);
    }
}

CASE(closing_with_bytes_unread_or_without_linger_resets) {
    for (int lingers = 0; lingers < 2; lingers++) {
        struct pair p = pair();
        if (lingers)
            setsockopt(p.b, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
        else
            put(p.a, 0, 10), await(p.b, POLLIN);
        close(p.b);
        FAILS(read(p.a, &(char){0}, 1), ECONNRESET);
        FAILS(send(p.a, "x", 1, MSG_NOSIGNAL), EPIPE);
    }
}

static volatile sig_atomic_t pipes;
static void count_pipe(int signal) { pipes += signal == SIGPIPE; }

CASE(writing_to_a_closed_peer_raises_sigpipe) {
    struct pair p = pair();
    signal(SIGPIPE, count_pipe);
    close(p.b);
    expect_end(p.a);
    put(p.a, 0, 1);
    await(p.a, 0);
    FAILS(write(p.a, "x", 1), EPIPE);
    EQUAL(pipes, 1);
}

CASE(timeouts_end_reads_and_writes) {
    struct pair p = pair();
    struct timeval time = {.tv_usec = 20000};
    char bytes[10];
    EQUAL(setsockopt(p.b, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time), 0);
    EQUAL(setsockopt(p.a, SOL_SOCKET, SO_SNDTIMEO, &time, sizeof time), 0);
    FAILS(read(p.b, bytes, 1), EAGAIN);
    put(p.a, 0, 4);
    await(p.b, POLLIN);
    EQUAL(recv(p.b, bytes, 10, MSG_WAITALL), 4);
    ssize_t sent = write(p.a, calloc(64, 1 << 20), 64 << 20);
    CHECK(sent > 0 && sent < 64 << 20);
}

CASE(urgent_data_and_a_low_water_mark_work) {
    struct pair p = pair();
    char byte;
    put(p.a, 0, 10);
    EQUAL(send(p.a, "!", 1, MSG_OOB), 1);
    put(p.a, 10, 10);
    await(p.b, POLLPRI);
    EQUAL(recv(p.b, &byte, 1, MSG_OOB), 1);
    EQUAL(byte, '!');
    expect(p.b, 0, 20);

    p = pair();
    put(p.a, 0, 5);
    EQUAL(setsockopt(p.b, SOL_SOCKET, SO_RCVLOWAT, &(int){10}, sizeof(int)), 0);
    EQUAL(poll(&(struct pollfd){p.b, POLLIN, 0}, 1, 0), 0);
    put(p.a, 5, 5);
    await(p.b, POLLIN);
    expect(p.b, 0, 10);
}

CASE(options_and_descriptor_numbers_are_untouched) {
    struct pair p = pair();
    int value, lowest = dup(0);
    close(lowest);
    put(p.a, 0, 5000);
    put(p.a, 5000, 5000);
    expect(p.b, 0, 10000);
    EQUAL(getsockopt(p.a, IPPROTO_TCP, TCP_NODELAY, &value, &(socklen_t){sizeof value}), 0);
    EQUAL(value, 0);
    EQUAL(dup(0), lowest);
    EQUAL(dup(0), p.b + 1);
}
