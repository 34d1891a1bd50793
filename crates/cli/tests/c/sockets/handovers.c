/* A descriptor goes elsewhere while bytes are on their way in both directions. */
#include "cases.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <sys/prctl.h>

/* `b` has 90 bytes unread from position 10, and has sent the first 10 of a reply. */
static struct pair midway(void) {
    struct pair p = pair();
    put(p.a, 0, 100);
    expect(p.b, 0, 10);
    put(p.b, 0, 10);
    return p;
}

/* The other end of one who reads 99,990 bytes more and then sends as many. */
static void finish(struct pair p) {
    close(p.b);
    for (size_t at = 100; at < 100000; at += 999)
        put(p.a, at, 999);
    expect(p.a, 0, 100000);
    expect_end(p.a);
}

static void carry_on(int fd) {
    expect(fd, 10, 99990);
    put(fd, 10, 99990);
    exit(0);
}

CASE(duplicates_share_the_stream) {
    struct pair p = midway();
    int copies[] = {dup(p.b), dup2(p.b, 50), dup3(p.b, 51, O_CLOEXEC), fcntl(p.b, F_DUPFD, 60)};
    close(p.b);
    for (int index = 0; index < 4; index++) {
        expect(copies[index], 10 + 10 * index, 10);
        put(copies[index], 10 + 10 * index, 10);
    }
    expect(copies[0], 50, 50);
    for (int index = 0; index < 4; index++)
        EQUAL(dup2(open("/dev/null", O_RDONLY), copies[index]), copies[index]);
    EQUAL(read(copies[0], &(char){0}, 1), 0);
    expect(p.a, 0, 50);
    expect_end(p.a);
}

CASE(a_child_carries_on) {
    struct pair p = midway();
    pid_t child = fork();
    if (child == 0)
        carry_on(p.b);
    finish(p);
    reap(child);
}

CASE(another_program_carries_on) {
    for (volatile int way = 0; way < 6; way++) {
        struct pair p = midway();
        char number[12], *arguments[] = {self, "--continue", number, "10", "99990", NULL};
        /* With no environment, it is as blind to a channel as a static program. */
        char *nothing[] = {NULL}, **environment = way % 2 ? nothing : environ;
        snprintf(number, sizeof number, "%d", p.b);
        fcntl(p.a, F_SETFD, FD_CLOEXEC);
        pid_t child;
        if (way / 2 == 0) {
            EQUAL(posix_spawn(&child, self, NULL, NULL, arguments, environment), 0);
        } else if (way / 2 == 1 && (child = vfork()) == 0) {
            close(p.a);
            _exit(execve(self, arguments, environment));
        } else if (way / 2 == 2 && (child = fork()) == 0) {
            _exit(execle(self, self, "--continue", number, "10", "99990", NULL, environment));
        }
        finish(p);
        reap(child);
    }
}

CASE(a_filter_on_standard_streams_carries_on) {
    struct pair p = midway();
    pid_t child = fork();
    if (child == 0) {
        dup2(p.b, 0);
        dup2(p.b, 1);
        closefrom(3);
        _exit(execlp("head", "head", "-c", "99990", NULL));
    }
    close(p.b);
    put(p.a, 100, 30000);
    shutdown(p.a, SHUT_WR);
    expect(p.a, 0, 30100);
    expect_end(p.a);
    reap(child);
}

CASE(another_process_is_sent_the_descriptor) {
    int ends[2];
    EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {.header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    pid_t child = fork();
    if (child == 0) {
        int fd;
        EQUAL(recvmsg(ends[1], &message, 0), 1);
        memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
        carry_on(fd);
    }
    struct pair p = midway();
    memcpy(CMSG_DATA(&control.header), &p.b, sizeof p.b);
    EQUAL(sendmsg(ends[0], &message, 0), 1);
    finish(p);
    reap(child);
}

CASE(stdio_carries_on) {
    struct pair p = midway();
    unsigned char bytes[90], wanted[90];
    FILE *in = fdopen(p.b, "r"), *out = fdopen(dup(p.b), "w");
    EQUAL(fread(bytes, 1, 90, in), 90);
    pattern(wanted, 10, 90);
    EQUAL(memcmp(bytes, wanted, 90), 0);
    EQUAL(fwrite(bytes, 1, 90, out), 90);
    EQUAL(fclose(out) + fclose(in), 0);
    expect(p.a, 0, 100);
    expect_end(p.a);
}

CASE(dprintf_keeps_its_place_between_writes) {
    struct pair p = pair();
    char text[16] = "";
    EQUAL(write(p.a, "one ", 4), 4);
    EQUAL(dprintf(p.a, "%d ", 2), 2);
    EQUAL(write(p.a, "three", 5), 5);
    EQUAL(recv(p.b, text, 11, MSG_WAITALL), 11);
    EQUAL(strcmp(text, "one 2 three"), 0);
}

CASE(splice_carries_on) {
    struct pair p = midway();
    int ends[2];
    EQUAL(pipe(ends), 0);
    EQUAL(splice(p.b, NULL, ends[1], NULL, 90, 0), 90);
    EQUAL(splice(ends[0], NULL, p.b, NULL, 90, 0), 90);
    expect(p.a, 0, 100);
}

CASE(raw_system_calls_mix_with_libc) {
    for (int hidden = 0; hidden < 2; hidden++) {
        struct pair p = pair();
        unsigned char bytes[10], wanted[10];
        for (size_t at = 0; at < 120; at += 30) {
            put(p.a, at, 10);
            pattern(bytes, at + 10, 10);
            EQUAL(hidden ? inline_call(SYS_write, p.a, (long)bytes, 10)
                         : syscall(SYS_write, p.a, bytes, 10),
                  10);
            put(p.a, at + 20, 10);
            expect(p.b, at, 30);
        }
        for (size_t at = 0; at < 120; at += 30) {
            put(p.a, at, 30);
            expect(p.b, at, 10);
            EQUAL(hidden ? inline_call(SYS_read, p.b, (long)bytes, 10)
                         : syscall(SYS_read, p.b, bytes, 10),
                  10);
            pattern(wanted, at + 10, 10);
            EQUAL(memcmp(bytes, wanted, 10), 0);
            expect(p.b, at + 20, 10);
        }
    }
}

CASE(a_number_that_was_closed_unseen_means_its_new_file) {
    struct pair p = pair();
    inline_call(SYS_close, p.a, 0, 0);
    EQUAL(open("/dev/zero", O_RDWR), 3);
    EQUAL(open("/dev/zero", O_RDWR), p.a);
    put(p.a, 0, 10);
    EQUAL(read(p.a, &(char){1}, 1), 1);
    expect_end(p.b);
}

CASE(a_sandbox_is_not_killed_for_calls_that_it_did_not_make) {
    struct pair p = midway();
    pid_t child = fork();
    if (child == 0) {
        struct sock_filter rules[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
            BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_getsockopt, 3, 0),
            BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_recvfrom, 2, 0),
            BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_getpid, 1, 0),
            BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
            BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
        };
        EQUAL(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        EQUAL(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){6, rules}), 0);
        carry_on(p.b);
    }
    finish(p);
    reap(child);
}

CASE(prefork_workers_share_a_listener) {
    struct sockaddr_storage address;
    int server = listener(AF_INET, &address);
    pid_t workers[3];
    for (int index = 0; index < 3; index++)
        if ((workers[index] = fork()) == 0) {
            int fd = accept(server, NULL, NULL);
            for (size_t at = 0; at < 100000; at += 1000)
                expect(fd, at, 1000), put(fd, at, 1000);
            exit(0);
        }
    for (int index = 0; index < 3; index++) {
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        EQUAL(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
        for (size_t at = 0; at < 100000; at += 1000)
            put(fd, at, 1000), expect(fd, at, 1000);
        expect_end(fd);
    }
    for (int index = 0; index < 3; index++)
        reap(workers[index]);
}
