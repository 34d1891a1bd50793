/* usage: soak-redis JOURNAL sound|flawed NAME ADDRESS PORT
 *
 * For ever, stores values in Redis and reads them back, on one connection after another. SIGUSR1
 * makes it leak, to show that the check for that can fail. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <sys/mman.h>

#include "soak.h"

enum { BITS = 17, ROOM = (2 << BITS) + 1024, ROUNDS = 30, STEPS = 3 };

static char value[ROOM], request[ROOM], expected[ROOM], reply[ROOM];
static int server;
static volatile sig_atomic_t must_leak;

static void ask_for_leak(int signal) { must_leak = signal; }

static void leak(void) {
    for (int i = 0; i < 128; i++) {
        need(dup(journal) >= 0, "dup");
        /* Neighbours with the same rights would become one mapping. */
        mmap(NULL, 1 << 19, PROT_READ | PROT_WRITE * (i % 2),
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    }
}

static bool say(size_t length) {
    ssize_t sent = 0;
    for (size_t at = 0; at < length && sent >= 0; at += sent)
        sent = send(server, request + at, length - at, MSG_NOSIGNAL);
    return sent >= 0;
}

/* What arrives before a connection breaks must be right too. */
static bool hear(size_t length) {
    for (size_t at = 0; at < length;) {
        ssize_t got = recv(server, reply + at, length - at, 0);
        if (got <= 0)
            return false;
        compare(reply, expected, at += got, "a reply");
    }
    return true;
}

static size_t append_value(char *bytes, size_t at, size_t size) {
    at += sprintf(bytes + at, "$%zu\r\n", size);
    memcpy(bytes + at, value, size);
    return at + size + sprintf(bytes + at + size, "\r\n");
}

static bool store_and_fetch(const char *key, uint64_t stamp) {
    size_t size = some_size(stamp, BITS) + (stamp % STEPS ? 0 : 1 << 15);
    fill(value, size, stamp);
    size_t length = sprintf(request, "*3\r\n$3\r\nSET\r\n$%zu\r\n%s\r\n", strlen(key), key);
    length = append_value(request, length, size);
    request[length - 3] ^= is_flawed;
    return say(length) && hear(sprintf(expected, "+OK\r\n")) &&
           say(sprintf(request, "GET %s\r\n", key)) && hear(append_value(expected, 0, size));
}

/* Sends a command whose answer is a number. */
static bool count(size_t length, uint64_t *number) {
    size_t at = 0;
    for (bool open = say(length); !at || reply[at - 1] != '\n'; at++)
        if (!open || at == 32 || recv(server, reply + at, 1, 0) != 1)
            return false;
    compare(reply, ":", 1, "a reply");
    *number = strtoull(reply + 1, NULL, 10);
    return true;
}

/* Each connection has a key of its own, since a write on the last one may still be on its way. */
static bool converse(const char *name) {
    uint64_t turn, deleted;
    char key[64];
    if (!count(sprintf(request, "INCR %s\r\n", name), &turn))
        return false;
    for (uint64_t old = turn - 4; old != turn; old++)
        if (!count(sprintf(request, "DEL %s:%ju\r\n", name, (uintmax_t)old), &deleted))
            return false;
    snprintf(key, sizeof key, "%s:%ju", name, (uintmax_t)turn);
    uint64_t stamp = mix(turn << 32 | getpid()) >> 1;
    for (int round = 0; round < ROUNDS; round++) {
        if (must_leak) {
            must_leak = 0;
            leak();
        }
        for (int step = 0; step < STEPS; step++)
            if (!store_and_fetch(key, stamp++))
                return false;
        note(".");
        usleep(100000);
    }
    return true;
}

int main(int argc, char **argv) {
    need(argc == 6, "arguments");
    open_journal(argv[1], argv[2]);
    signal(SIGUSR1, ask_for_leak);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[5]))};
    need(inet_pton(AF_INET, argv[4], &address.sin_addr) == 1, argv[4]);
    for (;; usleep(100000)) {
        need((server = socket(AF_INET, SOCK_STREAM, 0)) >= 0, "socket");
        setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        if (!connect(server, (struct sockaddr *)&address, sizeof address) && !converse(argv[3]))
            note("x");
        close(server);
    }
}
