/* Threads, signals, poll, select and epoll. */
#include "cases.h"

#include <stdatomic.h>
#include <sys/time.h>

enum way { READ, POLL, SELECT, EPOLL, WAYS };

static int watch(int set, int fd, uint32_t events) {
    set = set < 0 ? epoll_create1(0) : set;
    EQUAL(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.fd = fd}}), 0);
    return set;
}

static uint32_t event(int set, int time) {
    struct epoll_event events[4] = {0};
    int count = epoll_wait(set, events, 4, time);
    CHECK(count == 0 || count == 1);
    return count == 0 ? 0 : events[0].events;
}

static int wait_by(enum way way, int fd, int set) {
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(fd, &readable);
    return way == READ     ? recv(fd, &(char){0}, 1, MSG_PEEK)
           : way == POLL   ? poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1)
           : way == SELECT ? select(fd + 1, &readable, NULL, NULL, NULL)
                           : epoll_wait(set, &(struct epoll_event){0}, 1, -1);
}

struct job {
    int fd, set;
    enum way way;
    atomic_int id, result, error;
};

static void *waiter(void *argument) {
    struct job *job = argument;
    job->id = gettid();
    job->result = wait_by(job->way, job->fd, job->set);
    job->error = errno;
    return NULL;
}

static pthread_t start(struct job *job, void *(*run)(void *)) {
    pthread_t thread;
    EQUAL(pthread_create(&thread, NULL, run, job), 0);
    while (job->id == 0)
        sched_yield();
    await_sleep(job->id);
    return thread;
}

CASE(a_sleeper_wakes_for_small_and_large_writes) {
    for (enum way way = 0; way < WAYS; way++)
        for (size_t len = 1; len <= 30000; len *= 30000) {
            struct pair p = pair();
            struct job job = {.fd = p.b, .set = watch(-1, p.b, EPOLLIN), .way = way};
            pthread_t thread = start(&job, waiter);
            put(p.a, 0, len);
            pthread_join(thread, NULL);
            EQUAL(job.result, 1);
            expect(p.b, 0, len);
        }
}

static void *long_writer(void *argument) {
    struct job *job = argument;
    job->id = gettid();
    put(job->fd, 0, 20 << 20);
    job->result = 1;
    return NULL;
}

CASE(two_threads_on_one_socket_each_wake_for_their_own_condition) {
    struct pair p = pair();
    struct job reader = {.fd = p.a, .way = READ}, writer = {.fd = p.a};
    pthread_t reading = start(&reader, waiter), writing = start(&writer, long_writer);
    expect(p.b, 0, 20 << 20);
    pthread_join(writing, NULL);
    EQUAL(reader.result, 0);
    put(p.b, 0, 1);
    pthread_join(reading, NULL);
    EQUAL(reader.result, 1);
}

/* The kernel too would split a record if the socket filled, so it has room for all. */
enum { RECORDS = 300 };

static void *record_writer(void *argument) {
    struct job *job = argument;
    for (uint32_t number = 0; number < RECORDS; number++) {
        uint32_t record[25] = {job->way, number};
        record[24] = ~number;
        EQUAL(write(job->fd, record, sizeof record), sizeof record);
    }
    return NULL;
}

CASE(the_records_of_threads_and_processes_stay_whole_and_in_order) {
    struct pair p = pair();
    struct job jobs[] = {{.fd = p.a, .way = 0}, {.fd = p.a, .way = 1}};
    pid_t child = fork();
    if (child == 0) {
        record_writer(jobs + 1);
        exit(0);
    }
    pthread_t thread;
    pthread_create(&thread, NULL, record_writer, jobs);
    uint32_t next[2] = {0}, record[25];
    while (next[0] + next[1] < 2 * RECORDS) {
        EQUAL(recv(p.b, record, sizeof record, MSG_WAITALL), sizeof record);
        CHECK(record[0] < 2 && record[24] == ~record[1]);
        EQUAL(record[1], next[record[0]]++);
    }
    pthread_join(thread, NULL);
    reap(child);
}

static atomic_int handled;
static void note(int signal) { handled += signal != 0; }

CASE(a_signal_interrupts_or_restarts_a_sleep) {
    /* A handler for crashes has no say. */
    sigaction(SIGILL, &(struct sigaction){.sa_handler = _exit}, NULL);
    for (enum way way = 0; way < WAYS; way++)
        for (int restart = 0; restart < 2; restart++) {
            struct pair p = pair();
            struct job job = {.fd = p.b, .set = watch(-1, p.b, EPOLLIN), .way = way};
            struct sigaction action = {.sa_handler = note, .sa_flags = restart ? SA_RESTART : 0};
            sigaction(SIGUSR1, &action, NULL);
            pthread_t thread = start(&job, waiter);
            handled = 0;
            pthread_kill(thread, SIGUSR1);
            while (!handled)
                sched_yield();
            bool goes_on = restart && way == READ;
            if (goes_on)
                put(p.a, 0, 1);
            pthread_join(thread, NULL);
            EQUAL(job.result, goes_on ? 1 : -1);
            CHECK(goes_on || job.error == EINTR);
        }
}

CASE(a_signal_interrupts_a_spin) {
    struct pair p = pair();
    int set = watch(-1, p.b, EPOLLIN);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = note}, NULL);
    for (int round = 0; round < 40; round++) {
        /* One that comes before the call is missed by the kernel too, so it repeats. */
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20 + 3 * round}}, NULL);
        FAILS(wait_by(round % WAYS, p.b, set), EINTR);
        setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    }
}

CASE(a_mask_lets_a_pending_signal_in) {
    struct pair p = pair();
    int set = watch(-1, p.b, EPOLLIN);
    sigset_t blocked, open;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    sigprocmask(SIG_BLOCK, &blocked, &open);
    signal(SIGUSR1, note);
    raise(SIGUSR1);
    FAILS(ppoll(&(struct pollfd){p.b, POLLIN, 0}, 1, NULL, &open), EINTR);
    raise(SIGUSR1);
    FAILS(epoll_pwait(set, &(struct epoll_event){0}, 1, -1, &open), EINTR);
    raise(SIGUSR1);
    EQUAL(handled, 2);
}

CASE(a_sleeper_can_be_cancelled) {
    for (enum way way = 0; way < WAYS; way++) {
        struct pair p = pair();
        struct job job = {.fd = p.b, .set = watch(-1, p.b, EPOLLIN), .way = way};
        pthread_t thread = start(&job, waiter);
        void *result;
        pthread_cancel(thread);
        pthread_join(thread, &result);
        CHECK(result == PTHREAD_CANCELED);
        warm(p);
    }
}

static void *call_when_cancelled(void *argument) {
    struct job *job = argument;
    pthread_cancel(pthread_self());
    job->result = job->set == 0   ? read(job->fd, &(char){0}, 1)
                  : job->set == 1 ? write(job->fd, "", 1)
                                  : close(job->fd);
    return NULL;
}

CASE(calls_that_need_not_wait_are_cancellation_points) {
    for (int call = 0; call < 3; call++) {
        struct pair p = pair();
        struct job job = {.fd = p.b, .set = call};
        pthread_t thread;
        void *result;
        put(p.a, 0, 1);
        pthread_create(&thread, NULL, call_when_cancelled, &job);
        pthread_join(thread, &result);
        CHECK(result == PTHREAD_CANCELED);
    }
}

CASE(poll_and_select_mix_sockets_with_other_descriptors) {
    struct pair p = pair(), quiet = pair();
    int ends[2];
    EQUAL(pipe(ends), 0);
    put(p.a, 0, 1);
    put(ends[1], 0, 1);
    await(p.b, POLLIN);
    struct pollfd list[] = {{quiet.b, POLLIN, 7},
                            {p.b, POLLIN | POLLOUT, 0},
                            {-1, POLLIN, 7},
                            {ends[0], POLLIN, 0},
                            {p.b, POLLRDNORM, 0}};
    EQUAL(poll(list, 5, -1), 3);
    CHECK(list[0].revents == 0 && list[1].revents == (POLLIN | POLLOUT) && list[2].revents == 0);
    CHECK(list[3].revents == POLLIN && list[4].revents == POLLRDNORM);

    fd_set in, out;
    FD_ZERO(&in);
    FD_ZERO(&out);
    FD_SET(p.b, &in);
    FD_SET(p.b, &out);
    FD_SET(quiet.b, &in);
    FD_SET(ends[0], &in);
    EQUAL(pselect(FD_SETSIZE, &in, &out, NULL, NULL, NULL), 3);
    CHECK(FD_ISSET(p.b, &in) && FD_ISSET(p.b, &out) && !FD_ISSET(quiet.b, &in));
    struct timeval time = {.tv_usec = 2000};
    FD_ZERO(&in);
    FD_SET(quiet.b, &in);
    EQUAL(select(FD_SETSIZE, &in, NULL, NULL, &time), 0);
    CHECK(!FD_ISSET(quiet.b, &in) && time.tv_usec == 0);
}

CASE(an_edge_is_reported_once_for_each_arrival) {
    struct pair p = pair();
    int set = watch(-1, p.b, EPOLLIN | EPOLLRDHUP | EPOLLET);
    for (int at = 0; at < 3; at++) {
        put(p.a, at, 1);
        EQUAL(event(set, LONG_MS), EPOLLIN);
        EQUAL(event(set, 0), 0);
        EQUAL(event(set, 30), 0);
    }
    expect(p.b, 0, 3);
    put(p.a, 0, 1);
    shutdown(p.a, SHUT_WR);
    await(p.b, POLLRDHUP);
    EQUAL(event(set, 0), EPOLLIN | EPOLLRDHUP);
}

CASE(a_one_shot_waits_to_be_armed_again) {
    struct pair p = pair();
    struct epoll_event armed = {EPOLLIN | EPOLLONESHOT, {.fd = p.b}};
    int set = watch(-1, p.b, armed.events);
    for (int at = 0; at < 6; at += 2) {
        put(p.a, at, 1);
        EQUAL(event(set, LONG_MS), EPOLLIN);
        put(p.a, at + 1, 1);
        EQUAL(event(set, 30), 0);
        expect(p.b, at, 2);
        EQUAL(epoll_ctl(set, EPOLL_CTL_MOD, p.b, &armed), 0);
        EQUAL(event(set, 0), 0);
    }
}

CASE(a_set_can_be_nested_polled_or_duplicated) {
    for (int way = 0; way < 3; way++) {
        struct pair p = pair();
        int inner = watch(-1, p.b, EPOLLIN);
        put(p.a, 0, 2);
        int outer = way == 0 ? watch(-1, inner, EPOLLIN) : dup(inner);
        for (int at = 0; at < 2; at++) {
            EQUAL(way == 1 ? (uint32_t)await(inner, POLLIN) : event(outer, LONG_MS), EPOLLIN);
            expect(p.b, at, 1);
        }
        EQUAL(event(outer, 0), 0);
    }
}

CASE(a_socket_can_be_registered_before_it_connects) {
    struct sockaddr_storage address;
    int server = listener(AF_INET, &address);
    struct pair p = {.a = socket(AF_INET, SOCK_STREAM, 0)};
    int set = watch(-1, p.a, EPOLLIN | EPOLLOUT | EPOLLET);
    EQUAL(connect(p.a, (struct sockaddr *)&address, sizeof address), 0);
    p.b = accept(server, NULL, NULL);
    warm(p);
    event(set, 0);
    put(p.b, 0, 1);
    EQUAL(event(set, LONG_MS), EPOLLIN | EPOLLOUT);
    close(p.a);
    EQUAL(event(set, 0), 0);
}

CASE(a_small_array_starves_nobody) {
    int set = epoll_create1(0), ends[2];
    uint64_t wanted = 0, seen = 0;
    EQUAL(pipe(ends), 0);
    for (int index = 0; index < 5; index++) {
        struct pair p = index == 0 ? (struct pair){ends[1], ends[0]} : pair();
        watch(set, p.b, EPOLLIN);
        put(p.a, 0, 1);
        await(p.b, POLLIN);
        wanted |= 1ull << p.b;
    }
    for (int round = 0; round < 20; round++) {
        struct epoll_event one;
        EQUAL(epoll_wait(set, &one, 1, 0), 1);
        seen |= 1ull << one.data.fd;
    }
    EQUAL(seen, wanted);
}

CASE(a_sleeper_sees_a_socket_that_another_thread_adds) {
    struct pair p = pair();
    struct job job = {.set = epoll_create1(0), .way = EPOLL};
    pthread_t thread = start(&job, waiter);
    put(p.a, 0, 1);
    watch(job.set, p.b, EPOLLIN);
    pthread_join(thread, NULL);
    EQUAL(job.result, 1);
}
