// Every rank sends every other rank blocks of many sizes, and checks what it gets.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_WORDS = (1 << 20) / sizeof(int) };

static int word(int from, int to, int index, int words) {
    return ((from * 61 + to) << 20) + index + words;
}

int main(int argc, char **argv) {
    int rank, ranks, wrong = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    for (int words = 1; words <= MOST_WORDS; words *= 4) {
        // Fresh buffers each time put the library's registration cache to work.
        int *out = calloc(ranks * words, sizeof *out), *in = calloc(ranks * words, sizeof *in);
        if (!out || !in)
            MPI_Abort(MPI_COMM_WORLD, 2);
        for (int i = 0; i < ranks * words; i++)
            out[i] = word(rank, i / words, i % words, words);
        MPI_Alltoall(out, words, MPI_INT, in, words, MPI_INT, MPI_COMM_WORLD);
        for (int i = 0; i < ranks * words; i++)
            wrong += in[i] != word(i / words, rank, i % words, words);
        free(out);
        free(in);
    }

    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) {
        char version[MPI_MAX_LIBRARY_VERSION_STRING];
        int length;
        MPI_Get_library_version(version, &length);
        if (wrong)
            printf("%s\n%d words are wrong\n", version, wrong);
        else
            printf("%s\n%d ranks agree\n", version, ranks);
    }
    MPI_Finalize();
    return wrong != 0;
}
