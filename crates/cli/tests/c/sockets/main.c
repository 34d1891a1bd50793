/* Runs each case whose file or name contains an argument, in a process of its own. */
#include "cases.h"

static struct {
    const char *file, *name;
    void (*run)(void);
} cases[128];
static int count;
char *self;

void add_case(const char *file, const char *name, void (*run)(void)) {
    cases[count].file = strrchr(file, '/') + 1;
    cases[count].name = name;
    cases[count++].run = run;
}

void failed(const char *file, int line, const char *what, long got, long wanted) {
    fprintf(stderr, "%s:%d: %s is %ld, not %ld (errno: %m)\n", file, line, what, got, wanted);
    _exit(1);
}

int listener(int family, struct sockaddr_storage *address) {
    struct sockaddr_in four = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
    int fd = socket(family, SOCK_STREAM, 0);
    socklen_t len = sizeof *address;
    EQUAL(family == AF_INET ? bind(fd, &four, sizeof four) : bind(fd, &six, sizeof six), 0);
    EQUAL(listen(fd, 128), 0);
    EQUAL(getsockname(fd, (struct sockaddr *)address, &len), 0);
    return fd;
}

struct pair cold_pair(int family) {
    struct sockaddr_storage address;
    int server = listener(family, &address);
    struct pair made = {.a = socket(family, SOCK_STREAM, 0)};
    EQUAL(connect(made.a, (struct sockaddr *)&address, sizeof address), 0);
    made.b = accept4(server, NULL, NULL, 0);
    close(server);
    return made;
}

void warm(struct pair p) {
    for (int round = 0; round < 24; round++) {
        /* A path through the daemon is set up in the background. */
        if (getenv("SETTLE"))
            usleep(1000);
        put(p.a, round, 8);
        expect(p.b, round, 8);
        put(p.b, round, 8);
        expect(p.a, round, 8);
    }
}

struct pair pair(void) {
    struct pair made = cold_pair(AF_INET);
    warm(made);
    return made;
}

void pattern(unsigned char *bytes, size_t from, size_t len) {
    for (size_t at = from; at < from + len; at++)
        *bytes++ = at * 31 + (at >> 8) * 7 + (at >> 16);
}

void put(int fd, size_t from, size_t len) {
    unsigned char *bytes = malloc(len);
    pattern(bytes, from, len);
    EQUAL(write(fd, bytes, len), len);
    free(bytes);
}

void expect(int fd, size_t from, size_t len) {
    unsigned char got[50000], wanted[sizeof got];
    while (len > 0) {
        ssize_t part = read(fd, got, len < sizeof got ? len : sizeof got);
        if (part < 0 && errno == EAGAIN && await(fd, POLLIN))
            continue;
        CHECK(part > 0);
        pattern(wanted, from, part);
        if (memcmp(got, wanted, part) != 0)
            failed(__FILE__, __LINE__, "the position of wrong bytes", from, -1);
        from += part;
        len -= part;
    }
}

void expect_end(int fd) {
    await(fd, POLLIN);
    EQUAL(read(fd, &(char){0}, 1), 0);
}

short await(int fd, short events) {
    struct pollfd entry = {.fd = fd, .events = events};
    EQUAL(poll(&entry, 1, LONG_MS), 1);
    return entry.revents;
}

void nonblocking(int fd) { EQUAL(fcntl(fd, F_SETFL, O_NONBLOCK), 0); }

long inline_call(long number, long a, long b, long c) {
#if defined(__x86_64__)
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a;
    register long x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
#endif
}

void reap(pid_t child) {
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

void await_sleep(pid_t id) {
    char path[64], text[256];
    snprintf(path, sizeof path, "/proc/%d/stat", id);
    for (;; usleep(200)) {
        int fd = open(path, O_RDONLY);
        ssize_t len = read(fd, text, sizeof text - 1);
        CHECK(len > 0);
        close(fd);
        text[len] = 0;
        if (strrchr(text, ')')[2] == 'S')
            return;
    }
}

int differential(int first_seed, int seeds);
int idle(int connections);

int main(int argc, char **argv) {
    self = argv[0];
    if (argc == 5 && strcmp(argv[1], "--continue") == 0) {
        /* What an exec leads to: reads the rest of a stream and sends one back. */
        int fd = atoi(argv[2]);
        expect(fd, atol(argv[3]), atol(argv[4]));
        put(fd, atol(argv[3]), atol(argv[4]));
        return 0;
    }
    if (argc == 4 && strcmp(argv[1], "--differential") == 0)
        return differential(atoi(argv[2]), atoi(argv[3]));
    if (argc == 3 && strcmp(argv[1], "--idle") == 0)
        return idle(atoi(argv[2]));

    int ran = 0, failures = 0;
    for (int index = 0; index < count; index++) {
        bool chosen = false;
        for (int at = 1; at < argc; at++)
            chosen |= strstr(cases[index].file, argv[at]) || strstr(cases[index].name, argv[at]);
        if (!chosen)
            continue;
        pid_t child = fork();
        if (child == 0) {
            alarm(LONG_MS / 1000 + 5);
            cases[index].run();
            exit(0);
        }
        int status;
        waitpid(child, &status, 0);
        dprintf(1, "%s %s\n", status == 0 ? "ok" : "FAILED", cases[index].name);
        failures += status != 0;
        ran++;
    }
    return ran == 0 || failures != 0;
}
