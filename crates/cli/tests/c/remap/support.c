#include <sched.h>
#include <stdio.h>
#include <sys/wait.h>

#include "remap.h"

bool is_moved(const void *byte) {
    FILE *maps = MADE(fopen("/proc/self/maps", "re"));
    bool moved = false;
    uintptr_t start, end;
    for (char line[512]; fgets(line, sizeof line, maps);)
        if (sscanf(line, "%lx-%lx", &start, &end) == 2 && (uintptr_t)byte - start < end - start)
            moved = strstr(line, "/memfd:cordage-");
    fclose(maps);
    return moved;
}

struct ibv_mr *enlist(void *bytes, size_t length) {
    return MADE(ibv_reg_mr(pd, bytes, length, ALL_RIGHTS));
}

struct ibv_mr *moved_pages(unsigned seed) {
    uint8_t *pages = map_pages(LENGTH);
    fill(pages, LENGTH, seed);
    struct ibv_mr *mr = enlist(pages, LENGTH);
    CHECK(is_moved(pages) && is_moved(pages + LENGTH - 1) && holds(pages, LENGTH, seed));
    return mr;
}

void check_write(struct ibv_mr *mr, unsigned seed) {
    uint8_t *bytes = map_pages(mr->length);
    struct ibv_mr *source = MADE(ibv_reg_mr(pd, bytes, mr->length, 0));
    struct ibv_qp *qp = connected(OPTIONS());
    fill(bytes, mr->length, seed);
    post(qp, IBV_WR_RDMA_WRITE, 1, (struct ibv_sge){(uintptr_t)bytes, mr->length, source->lkey},
         (struct remote){(uintptr_t)mr->addr, mr->rkey});
    DONE(qp, 1);
    CHECK(holds(mr->addr, mr->length, seed));
    destroy_qp(qp);
    OK(ibv_dereg_mr(source));
    OK(munmap(bytes, mr->length));
}

void check_child(pid_t child) {
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

void await_threads(long count) {
    while (usage().threads != count)
        sched_yield();
}
