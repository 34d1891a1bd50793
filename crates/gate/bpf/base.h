/* Types, helpers and memory ordering. No kernel header is needed: these numbers are its ABI. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint8_t u8, __u8;
typedef uint16_t u16, __u16, __be16;
typedef uint32_t u32, __u32, __be32, __wsum;
typedef uint64_t u64, __u64;
typedef int32_t __s32;
typedef int64_t s64, __s64;

struct bpf_dynptr {
    u64 opaque[2];
};

#include <bpf/bpf_helpers.h>

enum { BPF_MAP_TYPE_RINGBUF = 27, BPF_RB_FORCE_WAKEUP = 2 };

#define INLINE static __always_inline

#define LOAD(place) (*(const volatile typeof(place) *)&(place))
#define STORE(place, value) (*(volatile typeof(place) *)&(place) = (value))
#define ADD(place, value) ((void)__sync_fetch_and_add(&(place), (value)))

/* BPF has no fence, but an exchange is fully ordered on every machine. */
INLINE void fence(void) {
    u64 word = 0;
    u64 *place = &word;
    barrier_var(place);
    (void)__sync_lock_test_and_set(place, 0);
}

/* Orders a load before what follows, or what precedes before a store. x86 does both by itself. */
INLINE void order(void) {
#ifdef HOST_x86_64
    barrier();
#else
    fence();
#endif
}

#define ACQUIRE(place)            \
    ({                            \
        u64 value_ = LOAD(place); \
        order();                  \
        value_;                   \
    })
#define RELEASE(place, value) (order(), STORE(place, value))

INLINE u64 least(u64 a, u64 b) { return a < b ? a : b; }
INLINE u64 most(u64 a, u64 b) { return a > b ? a : b; }
