/* Prints what seeded sequences of calls return. Kernel TCP's transcript is the right one. */
#include "cases.h"

#include <linux/sockios.h>

static uint64_t state;

static unsigned below(unsigned bound) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % bound;
}

struct end {
    int fd, level, edge, shot, changing;
    bool shut;
    size_t written, read;
};

/* So little is ever unread that no call depends on the size of a buffer. */
enum { MOST_UNREAD = 24000 };

/* Waits until the kernel has delivered all that it was given. */
static void settle(struct end ends[2]) {
    for (int queued = 1; queued != 0;) {
        queued = 0;
        for (int side = 0; side < 2; side++) {
            struct tcp_info info = {0};
            int bytes = 0;
            setsockopt(ends[side].fd, IPPROTO_TCP, TCP_QUICKACK, &(int){1}, sizeof(int));
            getsockopt(ends[side].fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
            ioctl(ends[side].fd, SIOCOUTQNSD, &bytes);
            queued += info.tcpi_state == TCP_CLOSE ? 0 : bytes;
        }
    }
}

static long do_write(struct end *end, size_t len, bool unseen) {
    static unsigned char bytes[MOST_UNREAD];
    size_t cut = below(len + 1);
    struct iovec parts[] = {{bytes, cut}, {bytes + cut, len - cut}};
    pattern(bytes, end->written, len);
    long result;
    switch (below(unseen ? 5 : 4)) {
    case 0:
        result = write(end->fd, bytes, len);
        break;
    case 1:
        result = send(end->fd, bytes, len, MSG_DONTWAIT);
        break;
    case 2:
        result = writev(end->fd, parts, 2);
        break;
    case 3:
        result = sendmsg(end->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
        break;
    default:
        result = inline_call(SYS_write, end->fd, (long)bytes, len);
        errno = result < 0 ? -result : errno;
        result = result < 0 ? -1 : result;
    }
    end->written += result > 0 ? result : 0;
    return result;
}

static long do_read(struct end *end, size_t len, bool unseen) {
    static unsigned char bytes[MOST_UNREAD], wanted[MOST_UNREAD];
    size_t cut = below(len + 1);
    struct iovec parts[] = {{bytes, cut}, {bytes + cut, len - cut}};
    /* Bytes from an unseen write may come in a read of their own. */
    unsigned way = unseen ? 4 : below(6);
    int flags = way == 2 ? MSG_PEEK : way == 3 ? MSG_TRUNC : MSG_WAITALL;
    long result = way == 0   ? read(end->fd, bytes, len)
                  : way == 1 ? readv(end->fd, parts, 2)
                  : way == 5 ? syscall(SYS_read, end->fd, bytes, len)
                             : recv(end->fd, bytes, len, flags);
    if (result > 0 && way != 3) {
        pattern(wanted, end->read, result);
        EQUAL(memcmp(bytes, wanted, result), 0);
    }
    end->read += result > 0 && way != 2 ? result : 0;
    return result;
}

static long events(int set) {
    struct epoll_event found[2] = {0};
    int count = epoll_wait(set, found, 2, 0);
    return count <= 0 ? count : (long)count << 16 | found[0].events;
}

static int watch(int set, int operation, int fd, uint32_t flags) {
    epoll_ctl(set, operation, fd, &(struct epoll_event){EPOLLIN | EPOLLRDHUP | flags, {.fd = fd}});
    return set;
}

/* Makes a few changes to a set, of which some fail, and waits on it. */
static long change_and_wait(struct end *end) {
    static const uint32_t masks[] = {EPOLLIN,  EPOLLIN, EPOLLIN | EPOLLOUT,
                                     EPOLLOUT, 0,       EPOLLIN | EPOLLRDHUP};
    long errors = 0;
    for (unsigned left = below(3); left > 0; left--) {
        struct epoll_event wanted = {masks[below(6)], {.fd = end->fd}};
        int operation = EPOLL_CTL_ADD + below(3);
        errors = errors << 8 | (epoll_ctl(end->changing, operation, end->fd, &wanted) ? errno : 0);
    }
    return errors << 32 | events(end->changing);
}

static void sequence(int seed) {
    struct pair p = cold_pair(seed % 2 ? AF_INET6 : AF_INET);
    struct end ends[2] = {{.fd = p.a}, {.fd = p.b}};
    bool unseen = seed % 4 == 3;
    state = seed;
    warm(p);
    for (struct end *end = ends; end < ends + 2; end++) {
        nonblocking(end->fd);
        setsockopt(end->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        end->level = watch(epoll_create1(0), EPOLL_CTL_ADD, end->fd, EPOLLOUT);
        end->edge = watch(epoll_create1(0), EPOLL_CTL_ADD, end->fd, EPOLLET);
        end->shot = watch(epoll_create1(0), EPOLL_CTL_ADD, end->fd, EPOLLONESHOT);
        end->changing = epoll_create1(0);
    }
    for (int step = 0; step < 400; step++) {
        unsigned side = below(2), action = below(step < 370 ? 20 : 23);
        struct end *end = ends + side;
        size_t len = 1 + below(below(4) ? 300 : 12000);
        struct pollfd entry = {end->fd, POLLIN | POLLOUT | POLLRDHUP, 0};
        fd_set readable;
        int number = 0;
        long result;
        if (end->fd < 0 || (action < 6 && end->written + len > ends[!side].read + MOST_UNREAD))
            continue;
        settle(ends);
        if (step < 370) {
            /* The calls below are the same with this as without. */
            uint64_t saved = state;
            state = ~state;
            printf("seed %d step %d: the changes give %#lx\n", seed, step, change_and_wait(end));
            state = saved;
        }
        errno = 0;
        switch (action) {
        case 0 ... 5:
            result = do_write(end, len, unseen);
            break;
        case 6 ... 12:
            result = do_read(end, 2 * len - 1, unseen);
            break;
        case 13:
            result = ioctl(end->fd, FIONREAD, &number) + number;
            break;
        case 14:
            result = poll(&entry, 1, 0), result = result << 16 | entry.revents;
            break;
        case 15:
            FD_ZERO(&readable);
            FD_SET(end->fd, &readable);
            result = select(end->fd + 1, &readable, NULL, NULL, &(struct timeval){0});
            break;
        case 16:
            result = events(end->level);
            break;
        /* After a shutdown the kernel adds edges for changes of state that bring no news. */
        case 17:
            result = end->shut ? 0 : events(end->edge);
            break;
        case 18:
            result = events(end->shot);
            break;
        case 19:
            result = watch(end->shot, EPOLL_CTL_MOD, end->fd, EPOLLONESHOT) < 0;
            break;
        case 20:
            result = shutdown(end->fd, SHUT_WR), end->shut = true;
            break;
        case 21:
            result = getsockopt(end->fd, SOL_SOCKET, SO_ERROR, &number, &(socklen_t){4}) + number;
            break;
        default:
            result = unseen ? 0 : close(end->fd);
            end->fd = unseen ? end->fd : -1;
        }
        printf("seed %d step %d: side %u action %u gives %#lx, errno %d\n", seed, step, side,
               action, result, errno);
    }
    closefrom(3);
}

int differential(int first_seed, int seeds) {
    signal(SIGPIPE, SIG_IGN);
    for (int seed = first_seed; seed < first_seed + seeds; seed++)
        sequence(seed);
    return 0;
}
