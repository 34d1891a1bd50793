/* Cases that hold for kernel TCP, and so must hold under `cordage run --sockets`. */
#pragma once

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

/* Only a hang reaches it. */
#define LONG_MS 50000

void add_case(const char *file, const char *name, void (*run)(void));
#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_case(__FILE__, #name, name); } \
    static void name(void)

_Noreturn void failed(const char *file, int line, const char *what, long got, long wanted);
#define EQUAL(got, wanted)                                   \
    do {                                                     \
        long got_ = (long)(got), wanted_ = (long)(wanted);   \
        if (got_ != wanted_)                                 \
            failed(__FILE__, __LINE__, #got, got_, wanted_); \
    } while (0)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define FAILS(call, error)   \
    do {                     \
        EQUAL(call, -1);     \
        EQUAL(errno, error); \
    } while (0)

struct pair {
    int a, b;
};

int listener(int family, struct sockaddr_storage *address);
/* A connection that has carried nothing. */
struct pair cold_pair(int family);
/* One that has been busy, so that its next bytes go by its channel if it has one. */
struct pair pair(void);
void warm(struct pair);

/* Streams are a pattern that depends on the position. */
void pattern(unsigned char *bytes, size_t from, size_t len);
void put(int fd, size_t from, size_t len);
void expect(int fd, size_t from, size_t len);
void expect_end(int fd);
short await(int fd, short events);
void nonblocking(int fd);

/* A system call that no library sees. */
long inline_call(long number, long a, long b, long c);
void reap(pid_t);
/* Waits until a thread or process sleeps in the kernel. */
void await_sleep(pid_t);
extern char *self;
