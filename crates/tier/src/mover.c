/* The mover: a thread in the tiered program that takes pages out of it for the pager. The kernel lets
 * only a process itself do that. `mover.rs` is the other end.
 *
 * While it has a request, the pager serves no fault. So it is written in C, and then touches nothing but
 * its own mapping, which is never taken. Its descriptors are in a table of its own, which the program
 * does not see. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <threads.h>
#include <unistd.h>

enum { PAGE = 4096, BATCH = 64, KEPT = 4000, TOKEN = 32, STAGING = BATCH * PAGE };
enum { TAKE, UNSHARE };

/* Linux's, which older headers lack. */
struct move {
    uint64_t to, from, len, mode;
    int64_t moved;
};
#define MOVE _IOWR(0xaa, 5, struct move)
#define NEW_USERFAULTFD _IO(0xaa, 0)
enum { CLOSE_RANGE = 436, UNSHARE_TABLE = 2, POPULATE_READ = 22, POPULATE_WRITE = 23 };

struct hello {
    uint64_t error, start, len, staging;
};
struct request {
    uint64_t kind, count, pages[BATCH];
};
struct reply {
    uint64_t moved, shared, overflowed;
};

/* The start of the mover's mapping. Its stack follows. */
static struct state {
    /* A page that is only ever waited for, and the process whose thread is remapping. */
    char barrier[PAGE];
    _Atomic pid_t remapping;
    pid_t process;
    size_t len;
    char *staging;
    const char *pager;
    sem_t ready;
    /* The threads that are adding to `kept` and the mover shut each other out. */
    atomic_int keeping, moving;
    /* What must stay in memory. An entry's end is written last and read first. */
    atomic_uint count;
    struct {
        _Atomic uint64_t start, end;
    } kept[KEPT];
} *the_state;
static int uses_glibcs_heap;
enum { STATE = (sizeof(struct state) + PAGE - 1) / PAGE * PAGE };

/* A forked child has no mover. */
static struct state *begin_keeping(void) {
    struct state *state = the_state;
    if (!state || state->process != getpid())
        return NULL;
    state->keeping++;
    while (state->moving)
        sched_yield();
    return state;
}

static int is_kept(const struct state *state, uint64_t start, uint64_t end) {
    for (unsigned index = 0; index < state->count && index < KEPT; index++)
        if (end <= state->kept[index].end && state->kept[index].start <= start)
            return 1;
    return 0;
}

static void end_keeping(struct state *state, uint64_t address, size_t len) {
    uint64_t start = address / PAGE * PAGE, end = (address + len + PAGE - 1) / PAGE * PAGE;
    if (!state)
        return;
    if (len && state->count <= KEPT && !is_kept(state, start, end)) {
        unsigned index = state->count++;
        if (index < KEPT)
            state->kept[index].start = start, state->kept[index].end = end;
    }
    state->keeping--;
}

/* When a thread ends, the kernel clears its id for whoever joins it, and waits for no page then. The id
 * is within this many bytes of the thread's handle. */
enum { DESCRIPTOR = 1024 };

static void keep_own_handle(struct state *state) {
    volatile char *handle = (char *)pthread_self();
    (void)handle[0], (void)handle[DESCRIPTOR - 1];
    end_keeping(state, (uintptr_t)handle, DESCRIPTOR);
}

#define NEXT(name)                         \
    static __typeof__(name) *_Atomic next; \
    if (!next)                             \
    next = dlsym(RTLD_NEXT, #name)

/* What a new thread is to run, once it has kept its own handle. Its creator's copy may be gone by then. */
struct errand {
    void *run, *argument;
};

static struct errand *errand(void *run, void *argument) {
    struct errand *errand = malloc(sizeof *errand);
    return errand ? *errand = (struct errand){run, argument}, errand : NULL;
}

static struct errand begin_thread(void *given) {
    struct errand errand = *(struct errand *)given;
    free(given);
    keep_own_handle(begin_keeping());
    return errand;
}

static void *run_pthread(void *given) {
    struct errand errand = begin_thread(given);
    return ((void *(*)(void *))errand.run)(errand.argument);
}

static int run_thrd(void *given) {
    struct errand errand = begin_thread(given);
    return ((thrd_start_t)errand.run)(errand.argument);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument) {
    NEXT(pthread_create);
    if (!the_state)
        return next(thread, attributes, run, argument);
    struct errand *given = errand(run, argument);
    int error = given ? next(thread, attributes, run_pthread, given) : EAGAIN;
    if (error)
        free(given);
    return error;
}

int thrd_create(thrd_t *thread, thrd_start_t run, void *argument) {
    NEXT(thrd_create);
    struct errand *given = errand(run, argument);
    int result = given ? next(thread, run_thrd, given) : thrd_nomem;
    if (result != thrd_success)
        free(given);
    return result;
}

/* The pager would give a child the pages that it is not to have. */
int madvise(void *address, size_t len, int advice) {
    struct state *state = advice == MADV_WIPEONFORK ? begin_keeping() : NULL;
    int result = syscall(SYS_madvise, address, len, advice), saved = errno;
    if (advice == MADV_WIPEONFORK && !result)
        syscall(SYS_madvise, address, len, POPULATE_READ);
    end_keeping(state, (uintptr_t)address, result ? 0 : len);
    errno = saved;
    return result;
}

/* Threads report their changes to the mappings in any order. The pager can put them right if only one
 * thread remaps at a time, and then does nothing more until all that was under way has been heard. */
static void begin_remapping(struct state *state) {
    /* What a forked child finds there is its parent's. */
    for (pid_t own = getpid(); atomic_exchange(&state->remapping, own) == own;)
        syscall(SYS_nanosleep, &(struct timespec){0, 20000}, NULL);
}

static void end_remapping(struct state *state, int has_changed) {
    int saved = errno;
    /* No fault is served while a change is unheard. */
    if (has_changed && !syscall(SYS_madvise, state->barrier, PAGE, MADV_DONTNEED))
        *(volatile char *)state->barrier;
    state->remapping = 0;
    errno = saved;
}

void *mremap(void *from, size_t len, size_t new_len, int flags, ...) {
    struct state *state = the_state;
    va_list rest;
    va_start(rest, flags);
    void *to = flags & ~MREMAP_MAYMOVE ? va_arg(rest, void *) : NULL;
    va_end(rest);
    if (state)
        begin_remapping(state);
    to = (void *)syscall(SYS_mremap, from, len, new_len, flags, to);
    if (state)
        end_remapping(state, 1);
    return to;
}

/* glibc remaps a large block without calling the above. An allocator that does call it takes the lock there. */
void *realloc(void *block, size_t size) {
    enum { LARGE = 64 << 10 };
    NEXT(realloc);
    struct state *state = block && uses_glibcs_heap ? the_state : NULL;
    size_t before = state ? malloc_usable_size(block) : 0;
    if (before < LARGE || !size)
        return next(block, size);
    begin_remapping(state);
    void *grown = next(block, size);
    end_remapping(state, grown && (grown != block || malloc_usable_size(grown) / PAGE != before / PAGE));
    return grown;
}

/* Sends or receives all of a message, with descriptors. False if the pager is gone. */
static int exchange(int (*call)(int, struct msghdr *), int pager, void *bytes, size_t len, int *fds,
                    size_t count) {
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(3 * sizeof(int))];
    } control = {{CMSG_LEN(count * sizeof *fds), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), fds, count * sizeof *fds);
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, len},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = count ? CMSG_SPACE(count * sizeof *fds) : 0};
    int done = call(pager, &message) == (int)len;
    if (done && message.msg_controllen)
        memcpy(fds, CMSG_DATA(&control.header), count * sizeof *fds);
    return done;
}

static int say(int fd, struct msghdr *message) { return syscall(SYS_sendmsg, fd, message, MSG_NOSIGNAL); }
static int hear(int fd, struct msghdr *message) { return syscall(SYS_recvmsg, fd, message, 0); }
static int open_own(const char *path) { return syscall(SYS_openat, AT_FDCWD, path, O_RDONLY); }

/* `state->pager` is the token and then the name of an abstract socket. */
static int greet(struct state *state, int *pager, int *faults, int *requests) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t len = strlen(state->pager) - TOKEN;
    int device = -1;
    char go;
    if (len >= sizeof address.sun_path || syscall(CLOSE_RANGE, 0, ~0u, UNSHARE_TABLE))
        return 0;
    memcpy(address.sun_path + 1, state->pager + TOKEN, len);
    *pager = syscall(SYS_socket, AF_UNIX, SOCK_STREAM, 0);
    if (syscall(SYS_connect, *pager, &address, offsetof(struct sockaddr_un, sun_path) + 1 + len) ||
        !exchange(say, *pager, (void *)state->pager, TOKEN, &device, 0) ||
        !exchange(hear, *pager, &go, 1, &device, 1))
        return 0;

    int flags = O_CLOEXEC | O_NONBLOCK;
    *faults = device < 0 ? syscall(SYS_userfaultfd, flags)
                         : syscall(SYS_ioctl, device, NEW_USERFAULTFD, flags);
    int fds[] = {*faults, open_own("/proc/self/maps"), open_own("/proc/self/pagemap")};
    int failed = fds[0] < 0 || fds[1] < 0 || fds[2] < 0;
    struct hello hello = {failed ? errno : 0, (uintptr_t)state, state->len, (uintptr_t)state->staging};
    int greeted = exchange(say, *pager, &hello, sizeof hello, fds, failed ? 0 : 3) &&
                  exchange(hear, *pager, &go, 1, requests, 1);
    syscall(SYS_close, device), syscall(SYS_close, fds[1]), syscall(SYS_close, fds[2]);
    return greeted;
}

/* Moves what it can to the same places in the staging area. */
static void take(struct state *state, int faults, const struct request *request, struct reply *reply) {
    uint64_t wanted = 0;
    for (unsigned at = 0; at < request->count; at++)
        wanted |= (uint64_t)!is_kept(state, request->pages[at], request->pages[at] + PAGE) << at;
    for (unsigned at = 0, run, singly = 0; at < request->count; at += run) {
        uint64_t from = request->pages[at];
        run = 1;
        if (!(wanted >> at & 1))
            continue;
        while (!singly && at + run < request->count && wanted >> (at + run) & 1 &&
               request->pages[at + run] == from + run * PAGE)
            run++;
        struct move move = {(uintptr_t)state->staging + at * PAGE, from, run * PAGE, 0, 0};
        int error = syscall(SYS_ioctl, faults, MOVE, &move) ? errno : 0;
        if (move.moved > 0 || error == EEXIST) {
            /* The staging area was empty, so a page that is there has come from here. */
            run = move.moved > 0 ? move.moved / PAGE : 1;
            reply->moved |= ~0ull >> (BATCH - run) << at;
        } else if (error == EAGAIN) {
            /* The mappings are changing, and the pager is to hear of that first. */
            return;
        } else if (run > 1) {
            singly = 1, run = 0;
        } else if (error == EBUSY) {
            reply->shared |= 1ull << at;
        }
    }
}

static int send_all(int pager, const char *bytes, size_t len) {
    for (long sent; len; bytes += sent, len -= sent)
        if ((sent = syscall(SYS_sendto, pager, bytes, len, MSG_NOSIGNAL, NULL, 0)) <= 0)
            return 0;
    return 1;
}

static int answer(struct state *state, int pager, int faults, const struct request *request) {
    struct reply reply = {0, 0, 0};
    state->moving = 1;
    reply.overflowed = state->count > KEPT;
    if (!state->keeping && !reply.overflowed)
        take(state, faults, request, &reply);
    state->moving = 0;
    int sent = send_all(pager, (char *)&reply, sizeof reply);
    for (unsigned at = 0, run; sent && at < BATCH; at += run + 1) {
        for (run = 0; at + run < BATCH && reply.moved >> (at + run) & 1;)
            run++;
        sent = send_all(pager, state->staging + at * PAGE, run * PAGE);
    }
    /* The pager hears of this, and only then asks again. */
    syscall(SYS_madvise, state->staging, STAGING, MADV_DONTNEED);
    return sent;
}

static void *serve(void *argument) {
    struct state *state = argument;
    int pager, faults, requests = -1, greeted = greet(state, &pager, &faults, &requests);
    syscall(SYS_prctl, 15 /* PR_SET_NAME */, "cordage-mover");
    sem_post(&state->ready);
    if (!greeted)
        return NULL;

    /* glibc's own signals, as for setuid, are taken only between requests. */
    uint64_t all = ~0ull, usual;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &usual, sizeof all);
    for (struct request request;;) {
        struct pollfd fds[] = {{pager, POLLIN, 0}, {requests, POLLIN, 0}};
        syscall(SYS_ppoll, fds, 2, NULL, &usual, sizeof usual);
        if (fds[0].revents)
            break;
        /* The pager may have taken it back. */
        if (syscall(SYS_read, requests, &request, sizeof request) != sizeof request)
            continue;
        if (request.kind == TAKE && !answer(state, pager, faults, &request))
            break;
        for (unsigned at = 0; request.kind == UNSHARE && at < request.count; at++)
            syscall(SYS_madvise, request.pages[at], PAGE, POPULATE_WRITE);
    }
    /* The cold pages have gone with the pager. */
    syscall(SYS_kill, state->process, SIGKILL);
    return NULL;
}

/* The program's thread-local variables come out of the stack, so it may have to be large. */
static int start_with(const char *pager, char *staging, size_t stack) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    struct state *state = mmap(NULL, STATE + stack, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (state == MAP_FAILED)
        return ENOMEM;
    state->process = getpid(), state->len = STATE + stack;
    state->staging = staging, state->pager = pager;
    state->keeping = 1;
    keep_own_handle(state);
    sem_init(&state->ready, 0, 0);

    pthread_t thread;
    pthread_attr_t attributes;
    sigset_t all, before;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_attr_setstack(&attributes, (char *)state + STATE, stack)
                    ?: pthread_create(&thread, &attributes, serve, state);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (error)
        return munmap(state, STATE + stack), error;
    the_state = state;
    while (sem_wait(&state->ready))
        ;
    return 0;
}

__attribute__((constructor)) static void start(void) {
    const char *pager = getenv("CORDAGE_TIER");
    int saved = errno, flags = MAP_PRIVATE | MAP_ANONYMOUS;
    Dl_info heap, libc;
    uses_glibcs_heap = dladdr(dlsym(RTLD_NEXT, "realloc"), &heap) &&
                       dladdr(dlsym(RTLD_NEXT, "gnu_get_libc_version"), &libc) && heap.dli_fbase == libc.dli_fbase;
    char *staging = pager ? mmap(NULL, STAGING, PROT_READ | PROT_WRITE, flags, -1, 0) : MAP_FAILED;
    if (staging != MAP_FAILED && !madvise(staging, STAGING, MADV_DONTFORK))
        for (size_t stack = 128 << 10; start_with(pager, staging, stack) == EINVAL && stack < 64 << 20;)
            stack *= 4;
    errno = saved;
}
