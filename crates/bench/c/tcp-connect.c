/* `PORT` answers one request a connection. `PORT COUNT` prints the median microseconds of one. */
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double microseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

int main(int argc, char **argv) {
    if (argc < 2)
        errx(2, "usage: tcp-connect PORT [COUNT]");
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    char message[64] = {0};
    if (argc == 2) {
        int server = socket(AF_INET, SOCK_STREAM, 0);
        if (bind(server, &address, sizeof address) || listen(server, 128))
            err(1, "listen");
        for (int fd; (fd = accept(server, NULL, NULL)) >= 0; close(fd))
            if (read(fd, message, sizeof message) <= 0 || write(fd, message, sizeof message) <= 0)
                err(1, "answer");
        err(1, "accept");
    }
    int count = atoi(argv[2]);
    double *times = calloc(count, sizeof *times);
    for (int index = 0; index < count; index++) {
        double start = microseconds();
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(fd, &address, sizeof address) || write(fd, message, sizeof message) <= 0 ||
            read(fd, message, sizeof message) <= 0 || close(fd))
            err(1, "request");
        times[index] = microseconds() - start;
    }
    qsort(times, count, sizeof *times, ascending);
    printf("%f\n", times[count / 2]);
}
