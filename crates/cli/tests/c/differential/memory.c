/* An end's regions and windows, and good and bad references to them. */
#include "differential.h"

/* How rare each mistake is. One ends the episode, which should get some way first. */
#define ODDS 150

static struct area new_area(struct ibv_pd *owner, uint8_t *start, size_t length, uint64_t iova,
                            int rights) {
    return (struct area){MADE(ibv_reg_mr_iova2(owner, start, length, iova, rights)), iova, length};
}

void register_memory(struct end *end, struct ibv_pd *foreign) {
    uint8_t *bytes = end->bytes = map_pages(ARENA);
    uintptr_t address = (uintptr_t)bytes;
    int all = ALL_RIGHTS | IBV_ACCESS_MW_BIND;
    fill(bytes, ARENA, below(1000));
    end->whole = new_area(pd, bytes, ARENA, address, all);
    end->bare = new_area(pd, bytes, ARENA, address, 0);
    end->foreign = new_area(foreign, bytes, ARENA, address, all);
    size_t offset = 8 * below(1000);
    uint64_t iova = one_in(2) ? address + offset : (1ul << 40) + offset;
    end->part = new_area(pd, bytes + offset, 30000 + below(1000), iova, all);

    struct ibv_mr *gone = MADE(ibv_reg_mr(pd, bytes, ARENA, all));
    end->stale_key = gone->rkey;
    OK(ibv_dereg_mr(gone));
    for (int type = 1; type <= 2; type++) {
        struct ibv_mw *mw = MADE(ibv_alloc_mw(pd, type));
        end->windows[type - 1] = (struct window){.mw = mw, .key = mw->rkey};
    }
}

void release_memory(struct end *end) {
    EACH(window, end->windows)
        OK(ibv_dealloc_mw(window->mw));
    struct area areas[] = {end->whole, end->bare, end->foreign, end->part};
    EACH(area, areas)
        OK(ibv_dereg_mr(area->mr));
    OK(munmap(end->bytes, ARENA));
}

/* A place for `length` bytes in `room`, often at one of its ends. */
static size_t choose_offset(size_t room, size_t length) {
    return one_in(3) ? below(2) * (room - length) : below(room - length + 1);
}

int choose_list(struct end *end, struct ibv_sge *list, size_t length, bool written) {
    int count = length ? 1 + below(length < 4 ? length : 4) : 0;
    say(" %zu bytes in %d", length, count);
    for (int i = 0; i < count; i++) {
        size_t later = count - 1 - i, part = later ? 1 + below(length - later) : length;
        struct area area = one_in(3) ? end->part : !written && one_in(3) ? end->bare : end->whole;
        list[i] =
            (struct ibv_sge){area.iova + choose_offset(area.length, part), part, area.mr->lkey};
        length -= part;
    }
    return count;
}

void spoil_list(struct end *end, struct ibv_sge *list, int count, bool written) {
    if (!count)
        return;
    struct ibv_sge *piece = &list[below(count)];
    struct ibv_sge first = {end->whole.iova, piece->length, end->whole.mr->lkey};
    if (mistake(ODDS, "local-stale-key"))
        *piece = first, piece->lkey = end->stale_key;
    else if (mistake(ODDS, "local-domain"))
        *piece = first, piece->lkey = end->foreign.mr->lkey;
    else if (mistake(ODDS, "local-past-end"))
        *piece = first, piece->addr += ARENA - piece->length + 1;
    else if (written && mistake(ODDS, "local-right"))
        *piece = first, piece->lkey = end->bare.mr->lkey;
}

struct remote choose_remote(struct end *end, size_t length, bool aligned) {
    struct area area = one_in(3) ? end->part : end->whole;
    uint32_t key = area.mr->rkey;
    struct window *window = &ANY(end->windows);
    if (window->length && window->length >= length && !one_in(3)) {
        say(" window %d", window->mw->type);
        area = (struct area){.iova = window->address, .length = window->length};
        key = window->key;
    }
    struct remote remote = {area.iova + choose_offset(area.length, length), key};
    remote.address &= aligned ? ~7ul : ~0ul;
    unsigned step = aligned ? 8 : 1, odds = length ? ODDS / 2 : 8;
    if (mistake(odds, "remote-stale-key"))
        remote.key = end->stale_key;
    else if (mistake(odds, "remote-domain"))
        remote = (struct remote){end->foreign.iova, end->foreign.mr->rkey};
    else if (mistake(odds, "remote-right"))
        remote = (struct remote){end->bare.iova, end->bare.mr->rkey};
    /* Soft-RoCE checks a window's range only against its region's, so it cannot judge these. */
    else if (area.mr && mistake(odds, "remote-before-start"))
        remote.address = area.iova - step;
    else if (area.mr && mistake(odds, "remote-past-end"))
        remote.address = (area.iova + area.length - length + step) / step * step;
    else if (!window->length && mistake(odds, "remote-unbound-window"))
        remote = (struct remote){window->address, window->key};
    else if (aligned && mistake(odds / 2, "unaligned"))
        remote = (struct remote){end->whole.iova + 1 + below(7), end->whole.mr->rkey};
    return remote;
}

struct ibv_mw_bind_info choose_binding(struct end *end, struct window *window) {
    size_t offset = 8 * below(1000), length = 1 + below(20000);
    struct ibv_mw_bind_info info = {end->whole.mr, end->whole.iova + offset, length,
                                    one_in(4) ? below(8) << 1 : 7 << 1};
    say(" type %d, %zu bytes, rights %#x", window->mw->type, length, info.mw_access_flags);
    if (mistake(30, "unbindable-region"))
        info.mr = end->bare.mr;
    else if (mistake(30, "bind-past-end"))
        info.addr = end->whole.iova + ARENA - length + 1;
    else if (mistake(30, "bind-domain"))
        info.mr = end->foreign.mr;
    return info;
}

uint32_t checksum(const struct end *end) {
    uint64_t sum = 0;
    for (size_t i = 0; i < ARENA / 8; i++) {
        sum = (sum ^ ((const uint64_t *)end->bytes)[i]) * 0x9e3779b97f4a7c15;
        sum ^= sum >> 32;
    }
    return sum;
}
