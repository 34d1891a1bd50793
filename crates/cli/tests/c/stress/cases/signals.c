/*
 * Processes that are killed or stopped at any moment of their lives.
 *
 * The initiator survives. Each round it starts a victim, which opens the device, exchanges traffic
 * with it and closes the device, while a timer runs that sends the signal. The target is a
 * bystander, whose connection has to keep working. ROUNDS and SEED change the run.
 */
#include <ftw.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <time.h>

#include "../stream.h"

enum phase { OPENING, CONNECTING, SENDING, CLOSING, CLOSED };

/* What the survivor and a victim share. */
static struct {
    struct stream_address survivor, victim;
    _Atomic enum phase phase;
    atomic_bool connected, released;
} * board;

static struct plan {
    int signal;
    enum phase phase; /* The timer starts with this phase. */
    long nanoseconds;
    uint64_t requests;
} plan;

static long setting(const char *name, long otherwise) {
    return getenv(name) ? atol(getenv(name)) : otherwise;
}

static void enter(enum phase phase) {
    board->phase = phase;
    if (phase != plan.phase)
        return;
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = plan.signal};
    OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
    OK(timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = plan.nanoseconds}, NULL));
}

static void be_victim(void) {
    fail_after(60);
    enter(OPENING);
    open_device();
    struct stream stream = open_stream();
    connect_stream(&stream, board->survivor);
    board->victim = stream_address(&stream);
    enter(CONNECTING);
    while (!board->connected)
        sched_yield();
    enter(SENDING);
    while (stream.completed < plan.requests) {
        pump(&stream, plan.requests);
        OK(stream.status);
    }
    enter(CLOSING);
    close_stream(&stream);
    close_device();
    enter(CLOSED);
    while (!board->released)
        usleep(200);
    exit(0);
}

static pid_t start(void (*body)(void)) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0)
        body();
    return child;
}

static void be_newcomer(void) {
    fail_after(30);
    open_device();
    destroy_qp(new_qp(OPTIONS()));
    close_device();
    exit(0);
}

static void admit_newcomer(void) {
    int status;
    CHECK(waitpid(start(be_newcomer), &status, 0) > 0);
    OK(status);
}

/* Keeps the traffic going until the victim stops or ends, and returns its wait status. */
static int accompany(struct stream *stream, pid_t victim) {
    int status;
    while (!waitpid(victim, &status, WNOHANG | WUNTRACED)) {
        if (!board->connected && board->phase >= CONNECTING) {
            connect_stream(stream, board->victim);
            board->connected = true;
        }
        if (board->connected)
            pump(stream, UINT64_MAX);
        else
            sched_yield();
        CHECK(!stream->status || plan.signal == SIGKILL || board->phase >= CLOSING);
    }
    return status;
}

static struct ibv_qp *bystander;
static struct region counter;

static void reach_bystander(uint64_t round) {
    post(bystander, IBV_WR_ATOMIC_FETCH_AND_ADD, round, piece(counter, 0, 8), counter.peer);
    DONE(bystander, round);
    EQUAL(*(uint64_t *)counter.bytes, round);
}

static void play_round(int round) {
    struct stream stream = open_stream();
    memset(board, 0, sizeof *board);
    board->survivor = stream_address(&stream);
    pid_t victim = start(be_victim);
    int status = accompany(&stream, victim);

    /* Whatever the victim was in the middle of, it holds up nobody else. */
    reach_bystander(round);
    struct stream other = open_stream();
    close_stream(&other);
    if (round % 4 == 0)
        admit_newcomer();

    if (plan.signal == SIGSTOP) {
        CHECK(WIFSTOPPED(status));
        /* Now and then for longer than all the retries take. */
        for (double end = now() + (round % 25 ? 0 : 0.05); board->connected && now() < end;)
            pump(&stream, UINT64_MAX);
        board->released = true;
        OK(kill(victim, SIGCONT));
        OK(accompany(&stream, victim));
    } else {
        EQUAL(status, SIGKILL);
    }
    if (board->connected) {
        while (!stream.status || stream.completed < stream.posted)
            pump(&stream, UINT64_MAX);
        EQUAL(stream.status, IBV_WC_RETRY_EXC_ERR);
    }
    close_stream(&stream);
}

struct holdings {
    long files, shm_kib;
    struct usage own;
};

static long files_seen;

static int count_file(const char *path, const struct stat *status, int kind) {
    (void)path, (void)status, (void)kind;
    files_seen++;
    return 0;
}

static struct holdings holdings(void) {
    const char *fabric = MADE(getenv("CORDAGE_FABRIC"));
    struct statvfs shm;
    files_seen = 0;
    ftw(fabric, count_file, 4);
    OK(statvfs(fabric, &shm));
    return (struct holdings){files_seen, (shm.f_blocks - shm.f_bfree) * shm.f_frsize / KIB,
                             usage()};
}

/* Cleaning up may take a moment. The slack is for tables that fill their pages as they are used. */
static void await_no_more_than(struct holdings before) {
    fail_after(30);
    admit_newcomer();
    for (;; usleep(10000)) {
        struct holdings after = holdings();
        step("files %ld to %ld, shm %ld to %ld KiB, descriptors %ld to %ld, mappings %ld to %ld",
             before.files, after.files, before.shm_kib, after.shm_kib, before.own.descriptors,
             after.own.descriptors, before.own.mappings, after.own.mappings);
        if (after.files <= before.files && after.shm_kib <= before.shm_kib + 1024 &&
            after.own.descriptors <= before.own.descriptors &&
            after.own.mappings <= before.own.mappings + 12)
            return check_no_growth(before.own);
    }
}

static void play(int signal) {
    bystander = connected(OPTIONS());
    counter = new_region(8);
    fail_after(0);
    if (is_target)
        return;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED);
    long seed = setting("SEED", 1), rounds = setting("ROUNDS", 1000);
    srand48(seed);
    struct holdings before = holdings();
    for (int round = 0; round < rounds; round++) {
        plan = (struct plan){.signal = signal, .phase = lrand48() % CLOSED};
        long longest = 16000 << lrand48() % 9;
        plan.nanoseconds = 1 + lrand48() % longest;
        plan.requests = 4 << lrand48() % 8;
        step("seed %ld, round %d, %ld ns into phase %d", seed, round, plan.nanoseconds, plan.phase);
        fail_after(60);
        play_round(round);
    }
    await_no_more_than(before);
}

CASE(killed, PAIR | CORDAGE_ONLY) {
    /* Otherwise the bystander's own connection would be growth. */
    warm_up();
    play(SIGKILL);
}

CASE(stopped, PAIR | CORDAGE_ONLY) {
    warm_up();
    play(SIGSTOP);
}
