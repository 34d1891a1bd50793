/* What the cases of `--remap` share. They run in the harness of ../verbs. */
#pragma once

#include "../verbs/harness/harness.h"

#define PAGE ((size_t)sysconf(_SC_PAGESIZE))
#define LENGTH (64 * PAGE)

/* Whether the byte is in a memory file of cordage's. */
bool is_moved(const void *byte);
/* Registers bytes for this process alone, with all rights. */
struct ibv_mr *enlist(void *bytes, size_t length);
/* LENGTH bytes that hold `seed`, registered and moved. */
struct ibv_mr *moved_pages(unsigned seed);
/* Has this process's own queue pair WRITE `seed` over the region, and checks that it arrives. */
void check_write(struct ibv_mr *mr, unsigned seed);
void check_child(pid_t child);
/* Waits until the kernel no longer counts the threads that have been joined. */
void await_threads(long count);
