/* Makes many connections busy, and then leaves them idle in an epoll set until it is killed. */
#include "cases.h"

#include <sys/resource.h>

int idle(int connections) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
    int set = epoll_create1(0);
    for (int index = 0; index < connections; index++) {
        struct pair p = pair();
        put(p.a, 0, 20000);
        expect(p.b, 0, 20000);
        EQUAL(epoll_ctl(set, EPOLL_CTL_ADD, p.b, &(struct epoll_event){EPOLLIN, {.fd = p.b}}), 0);
    }
    dprintf(1, "idle\n");
    return epoll_wait(set, &(struct epoll_event){0}, 1, -1);
}
