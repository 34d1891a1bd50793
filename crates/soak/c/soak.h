/* What the soak's workloads share: their data, and the journal that src/witness.rs reads. */
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int journal;
/* Whether to damage what is sent, to show that the check of it can fail. */
static bool is_flawed;

static void need(bool condition, const char *what) {
    if (!condition) {
        perror(what);
        exit(2);
    }
}

static void open_journal(const char *path, const char *flaw) {
    need((journal = open(path, O_WRONLY | O_APPEND)) >= 0, path);
    is_flawed = !strcmp(flaw, "flawed");
}

static void note(const char *text) { need(write(journal, text, strlen(text)) > 0, "journal"); }

static uint64_t mix(uint64_t value) {
    value = (value ^ value >> 31) * 0x9e3779b97f4a7c15 + 1;
    return value ^ value >> 29;
}

/* From 1 to 2^bits, with every order of magnitude as likely as the next. */
static size_t some_size(uint64_t stamp, int bits) {
    return 1 + (mix(stamp) >> 8) % (2u << mix(~stamp) % bits);
}

/* No stretch of it is like another, or like one with another stamp. */
static void fill(char *bytes, size_t length, uint64_t stamp) {
    stamp = mix(stamp);
    for (size_t at = 0; at < length; at += 8) {
        uint64_t word = mix(stamp + at);
        memcpy(bytes + at, &word, length - at < 8 ? length - at : 8);
    }
}

static void compare(const char *got, const char *expected, size_t length, const char *what) {
    if (!memcmp(got, expected, length))
        return;
    size_t at = 0;
    while (got[at] == expected[at])
        at++;
    char text[160];
    snprintf(text, sizeof text, "!byte %zu of %zu in %s is 0x%02hhx and not 0x%02hhx", at, length,
             what, got[at], expected[at]);
    note(text);
    exit(1);
}
