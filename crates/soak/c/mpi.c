/* usage: soak-mpi JOURNAL sound|flawed JOB
 *
 * For ever, every rank sends every other a block, and checks those that it gets. */
#include <mpi.h>

#include "soak.h"

/* MPI_Wait would spin for as long as a link is cut. */
static void await(MPI_Request *request) {
    for (int done = 0, turn = 0; MPI_Test(request, &done, MPI_STATUS_IGNORE), !done; turn++)
        usleep(turn < 20 ? 100 : turn < 200 ? 1000 : 10000);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Request request;
    need(argc == 4, "arguments");
    open_journal(argv[1], argv[2]);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    for (uint64_t round = strtoull(argv[3], NULL, 10) << 32;; round++) {
        /* Every other round is large enough for the rendezvous protocol and its READs. */
        size_t size = some_size(round, 18) + (round % 2 << 16);
        /* Fresh buffers put the library's registration cache to work. */
        char *out = malloc(ranks * size), *in = calloc(ranks, size), *expected = malloc(size);
        need(out && in && expected, "malloc");
        for (int to = 0; to < ranks; to++)
            fill(out + to * size, size, (round * ranks + rank) * ranks + to);
        out[(rank + 1) % ranks * size] ^= is_flawed;
        MPI_Ialltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD, &request);
        await(&request);
        for (int from = 0; from < ranks; from++) {
            fill(expected, size, (round * ranks + from) * ranks + rank);
            compare(in + from * size, expected, size, "a rank's block");
        }
        free(out);
        free(in);
        free(expected);
        MPI_Ibarrier(MPI_COMM_WORLD, &request);
        await(&request);
        if (rank == 0)
            note(".");
        usleep(100000);
    }
}
