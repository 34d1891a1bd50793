/*
 * usage: verbs-cases [--cold] [TOPIC | TOPIC/CASE]...
 *
 * Runs the named cases, or all, on the first device; --cold leaves out the paths that send
 * traffic beforehand. To check the expectations themselves, run it on Soft-RoCE:
 *
 *     scripts/rxe-guest -- target/debug/c-programs/verbs-cases
 */
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "harness.h"

bool is_target, polls_while_waiting;
int peer_socket = -1;

static struct test_case {
    char name[96];
    void (*body)(void);
    int flags;
} cases[256];
static size_t case_count;

static const struct path {
    const char *name;
    bool warm, polling;
} paths[] = {
    {"cold, passive target", false, false},
    {"cold, polling target", false, true},
    {"warm, passive target", true, false},
    {"warm, polling target", true, true},
};

void add_case(const char *file, const char *name, void (*body)(void), int flags) {
    CHECK(case_count < COUNT(cases));
    struct test_case *added = &cases[case_count++];
    const char *topic = basename(file);
    snprintf(added->name, sizeof added->name, "%.*s/%s", (int)strcspn(topic, "."), topic, name);
    added->body = body;
    added->flags = flags;
}

static void run_side(const struct test_case *test, const struct path *path) {
    fail_after(60);
    /* The fabric of another host of the same cluster. */
    if (is_target && getenv("TARGET_FABRIC"))
        OK(setenv("CORDAGE_FABRIC", getenv("TARGET_FABRIC"), 1));
    if (!(test->flags & UNOPENED))
        open_device();
    polls_while_waiting = is_target && path->polling;
    if (path->warm)
        warm_up();
    test->body();
    if (test->flags & PAIR && !(test->flags & TARGET_LEAVES))
        barrier();
    exit(0);
}

static bool passes(const struct test_case *test, const struct path *path) {
    int sides = test->flags & PAIR ? 2 : 1, sockets[2];
    pid_t pids[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets));
    for (int side = 0; side < sides; side++) {
        CHECK((pids[side] = fork()) >= 0);
        if (pids[side] == 0) {
            is_target = side == 1;
            peer_socket = sides == 2 ? sockets[side] : -1;
            close(sockets[!side]);
            run_side(test, path);
        }
    }
    close(sockets[0]);
    close(sockets[1]);

    bool passed = true;
    for (int side = 0; side < sides; side++) {
        int status;
        EQUAL(waitpid(pids[side], &status, 0), pids[side]);
        int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
        if (status == 0 || (side == 1 && test->flags & TARGET_LEAVES && signal == SIGKILL))
            continue;
        if (signal)
            printf("  %s: %s\n", side ? "target" : "initiator", strsignal(signal));
        /* A target that is stopped, or waits for a completion, would not notice. */
        if (side + 1 < sides) {
            kill(pids[1], SIGCONT);
            kill(pids[1], SIGALRM);
        }
        passed = false;
    }
    return passed;
}

/* Asks in a child, so that every case starts from a process that has made no verbs call. */
static bool testing_cordage(void) {
    int status;
    pid_t child = fork();
    if (child == 0)
        exit(device_is_cordage() ? 0 : 2);
    EQUAL(waitpid(child, &status, 0), child);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) != 1);
    return status == 0;
}

static bool is_selected(const char *name, char **selectors) {
    for (char **selector = selectors; *selector; selector++) {
        size_t length = strlen(*selector);
        if (!strncmp(name, *selector, length) && (name[length] == '/' || !name[length]))
            return true;
    }
    return !*selectors;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IONBF, 0);
    bool cold = argc > 1 && !strcmp(argv[1], "--cold"), cordage = testing_cordage();
    int runs = 0, failures = 0;
    for (const struct test_case *test = cases; test < cases + case_count; test++) {
        if (!is_selected(test->name, argv + 1 + cold) || (test->flags & CORDAGE_ONLY && !cordage))
            continue;
        /* Other devices have one path, whatever came before and whatever the target does. */
        bool every_path = cordage && (test->flags & EVERY_PATH) == EVERY_PATH;
        EACH(path, paths) {
            if ((path != paths && !every_path) || (path->warm && cold))
                continue;
            double start = now();
            bool passed = passes(test, path);
            printf("%s %s%s%s (%.2f s)\n", passed ? "ok    " : "FAILED", test->name,
                   every_path ? ": " : "", every_path ? path->name : "", now() - start);
            runs++;
            failures += !passed;
        }
    }
    printf("%d of %d runs failed\n", failures, runs);
    return failures || !runs;
}
