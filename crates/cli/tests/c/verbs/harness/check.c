/* Reporting failures, and recognisable data. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include "harness.h"

static char current_step[160];

void step(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(current_step, sizeof current_step, format, arguments);
    va_end(arguments);
}

void fail_at(const char *file, int line, const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    dprintf(STDOUT_FILENO, "  %s, %s:%d: %s [%s]\n", is_target ? "target" : "initiator",
            basename(file), line, message, current_step);
    _exit(1);
}

static void give_up(int signal) {
    (void)signal;
    FAIL("did not finish");
}

void fail_after(unsigned seconds) {
    signal(SIGALRM, give_up);
    alarm(seconds);
}

/* A prime, so that data which is out of place by any chunk size does not match. */
#define PERIOD 65521

static const uint8_t *pattern(unsigned seed) {
    static uint8_t bytes[2 * PERIOD];
    if (!bytes[0]) {
        unsigned state = 1;
        for (size_t i = 0; i < PERIOD; i++)
            bytes[i] = bytes[PERIOD + i] = 1 + rand_r(&state) % 255;
    }
    return bytes + seed * 257 % PERIOD;
}

static size_t run_length(size_t left) { return left < PERIOD ? left : PERIOD; }

void fill(void *bytes, size_t length, unsigned seed) {
    for (size_t at = 0; at < length; at += PERIOD)
        memcpy((uint8_t *)bytes + at, pattern(seed), run_length(length - at));
}

bool holds(const void *bytes, size_t length, unsigned seed) {
    for (size_t at = 0; at < length; at += PERIOD)
        if (memcmp((const uint8_t *)bytes + at, pattern(seed), run_length(length - at)))
            return false;
    return true;
}

bool is_zero(const void *bytes, size_t length) {
    const uint8_t *first = bytes;
    return !length || (!*first && !memcmp(first, first + 1, length - 1));
}
