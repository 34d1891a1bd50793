/* What this process holds, and small conveniences of the system. */
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <stdio.h>
#include <time.h>

#include "harness.h"

double now(void) {
    struct timespec time;
    OK(clock_gettime(CLOCK_MONOTONIC, &time));
    return time.tv_sec + time.tv_nsec / 1e9;
}

long proc_value(const char *path, const char *name) {
    FILE *file = MADE(fopen(path, "re"));
    char line[256];
    size_t length = strlen(name);
    while (fgets(line, sizeof line, file)) {
        if (!strncmp(line, name, length) && line[length] == ':') {
            fclose(file);
            return atol(line + length + 1);
        }
    }
    FAIL("%s has no %s", path, name);
}

bool is_readable(int fd, int timeout_ms) {
    struct pollfd entry = {.fd = fd, .events = POLLIN};
    int ready = poll(&entry, 1, timeout_ms);
    CHECK(ready >= 0);
    return ready;
}

void set_nonblocking(int fd) { OK(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK)); }

uint8_t *map_pages(size_t length) {
    void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

struct usage usage(void) {
    const char *status = "/proc/self/status";
    struct usage usage = {
        .threads = proc_value(status, "Threads"),
        .resident_kib = proc_value(status, "RssAnon") + proc_value(status, "RssShmem"),
    };
    glob_t descriptors;
    OK(glob("/proc/self/fd/*", 0, NULL, &descriptors));
    usage.descriptors = descriptors.gl_pathc;
    globfree(&descriptors);

    FILE *maps = MADE(fopen("/proc/self/maps", "re"));
    for (int c; (c = getc(maps)) != EOF;)
        usage.mappings += c == '\n';
    fclose(maps);
    return usage;
}

/* The slack is room for one link that is set up in the background meanwhile. */
void check_no_growth(struct usage before) {
    struct usage after = usage();
    step("descriptors %ld to %ld, mappings %ld to %ld, resident %ld to %ld KiB", before.descriptors,
         after.descriptors, before.mappings, after.mappings, before.resident_kib,
         after.resident_kib);
    CHECK(after.descriptors <= before.descriptors + 4);
    CHECK(after.mappings <= before.mappings + 12);
    CHECK(after.threads <= before.threads + 1);
    CHECK(after.resident_kib <= before.resident_kib + 4096);
}
