/* A tiled Cholesky factorisation on two threads, by cordage's tasks or by OpenMP's. Both call the
 * same compiled kernels. It checks the result, and prints the milliseconds of the second of two
 * rounds.
 *
 *     cholesky cordage|openmp */
#include <cordage/tasks.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SIDE = 16, TILES = 96, ORDER = SIDE * TILES };
typedef double Tile[SIDE][SIDE];
static _Alignas(64) Tile matrix[TILES][TILES];

#define KERNEL __attribute__((noipa)) static void

static inline double dot(const double *first, const double *second, int count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int at = 0; at < count; at++)
        sum += first[at] * second[at];
    return sum;
}

KERNEL factorise(Tile tile) {
    for (int row = 0; row < SIDE; row++)
        for (int column = 0; column < SIDE; column++) {
            double rest = tile[row][column] - dot(tile[row], tile[column], column);
            tile[row][column] = column < row    ? rest / tile[column][column]
                                : column == row ? sqrt(rest)
                                                : 0;
        }
}

KERNEL solve(Tile diagonal, Tile tile) {
    for (int row = 0; row < SIDE; row++)
        for (int at = 0; at < SIDE; at++)
            tile[row][at] = (tile[row][at] - dot(tile[row], diagonal[at], at)) / diagonal[at][at];
}

KERNEL subtract(Tile left, Tile right, Tile tile) {
    for (int row = 0; row < SIDE; row++)
        for (int column = 0; column < SIDE; column++)
            tile[row][column] -= dot(left[row], right[column], SIDE);
}

static void with_openmp(void) {
#pragma omp parallel num_threads(2)
#pragma omp single
    for (int step = 0; step < TILES; step++) {
#pragma omp task depend(inout : matrix[step][step])
        factorise(matrix[step][step]);
        for (int row = step + 1; row < TILES; row++) {
#pragma omp task depend(in : matrix[step][step]) depend(inout : matrix[row][step])
            solve(matrix[step][step], matrix[row][step]);
            for (int at = step + 1; at <= row; at++) {
#pragma omp task depend(in : matrix[row][step], matrix[at][step]) depend(inout : matrix[row][at])
                subtract(matrix[row][step], matrix[at][step], matrix[row][at]);
            }
        }
    }
}

/* The context is the number of tiles, which tells the three kernels apart. */
static int kernel(void *count, const struct cordage_span *tiles) {
    if ((size_t)count == 1)
        factorise(tiles[0].data);
    else if ((size_t)count == 2)
        solve(tiles[1].data, tiles[0].data);
    else
        subtract(tiles[1].data, tiles[2].data, tiles[0].data);
    return 0;
}

static int push(struct cordage_system *system, const struct cordage_buffer *updated,
                const struct cordage_buffer *first, const struct cordage_buffer *second) {
    struct cordage_use uses[] = {
        {updated, CORDAGE_UPDATE}, {first, CORDAGE_READ}, {second, CORDAGE_READ}};
    size_t count = 1 + !!first + !!second;
    struct cordage_task_spec spec = {kernel, .context = (void *)count, .uses = uses,
                                     .use_count = count};
    return cordage_push(system, &spec, NULL);
}

static int with_cordage(struct cordage_system *system, void *context,
                        const struct cordage_span *none) {
    (void)context, (void)none;
    static struct cordage_buffer tiles[TILES][TILES];
    int failed = 0;
    for (int row = 0; row < TILES; row++)
        for (int at = 0; at <= row; at++)
            failed |= cordage_lend(system, matrix[row][at], sizeof(Tile), &tiles[row][at]);
    for (int step = 0; step < TILES; step++) {
        failed |= push(system, &tiles[step][step], NULL, NULL);
        for (int row = step + 1; row < TILES; row++) {
            failed |= push(system, &tiles[row][step], &tiles[step][step], NULL);
            for (int at = step + 1; at <= row; at++)
                failed |= push(system, &tiles[row][at], &tiles[row][step], &tiles[at][step]);
        }
    }
    return failed;
}

static double entry(int row, int column) {
    return row == column ? ORDER : (row * column + row + column) % 17 / 17.0;
}

/* Whether the factors give back the last row, which depends on every tile. */
static int is_right(void) {
    for (int column = 0; column < ORDER; column++) {
        double sum = 0;
        for (int at = 0; at <= column / SIDE; at++)
            sum += dot(matrix[TILES - 1][at][SIDE - 1], matrix[column / SIDE][at][column % SIDE],
                       SIDE);
        if (!(fabs(sum - entry(ORDER - 1, column)) < 1e-8))
            return 0;
    }
    return 1;
}

int main(int count, char **arguments) {
    struct cordage_runtime *runtime = NULL;
    struct cordage_runtime_options options = {&(struct cordage_pool){"cpu", .threads = 1},
                                              .pool_count = 1};
    if (count != 2 ||
        (strcmp(arguments[1], "cordage") == 0 && cordage_runtime_create(&options, &runtime)))
        return 2;
    double seconds = 0;
    for (int round = 0; round < 2; round++) {
        for (int row = 0; row < ORDER; row++)
            for (int at = 0; at < ORDER; at++)
                matrix[row / SIDE][at / SIDE][row % SIDE][at % SIDE] = entry(row, at);
        double start = omp_get_wtime();
        if (!runtime)
            with_openmp();
        else if (cordage_run(runtime, with_cordage, NULL))
            return 1;
        seconds = omp_get_wtime() - start;
        if (!is_right())
            return 1;
    }
    printf("%f\n", seconds * 1e3);
    return 0;
}
