/* Makes many connections busy, and then leaves them idle in an epoll set until it is killed. */
#include "cases.h"

#include <sys/prctl.h>
#include <sys/resource.h>

int idle(int connections) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
    /* A huge page in each process would be counted against its few connections. */
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    struct sockaddr_storage address;
    int server = listener(AF_INET, &address), set = epoll_create1(0);
    for (int index = 0; index < connections; index++) {
        struct pair p = {.a = socket(AF_INET, SOCK_STREAM, 0)};
        EQUAL(connect(p.a, (struct sockaddr *)&address, sizeof address), 0);
        p.b = accept(server, NULL, NULL);
        for (int round = 0; round < 3; round++) {
            /* Some rings grow, and must shrink again. */
            size_t len = round == 2 && index % 8 == 0 ? 20000 : 8;
            put(p.a, 0, len);
            expect(p.b, 0, len);
            put(p.b, 0, 8);
            expect(p.a, 0, 8);
        }
        EQUAL(epoll_ctl(set, EPOLL_CTL_ADD, p.b, &(struct epoll_event){EPOLLIN, {.fd = p.b}}), 0);
    }
    dprintf(1, "idle\n");
    return epoll_wait(set, &(struct epoll_event){0}, 1, -1);
}
