/* Fills RocksDB's block cache with 512 MiB, and then reads one tenth of the keys after another.
 *
 *   rocksdb-hot DIRECTORY PHASES SECONDS
 *
 * After each phase it prints "phase N", and waits for SIGUSR1. */
#include <rocksdb/c.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { KEYS = 512 << 10, HOT = KEYS / 10, VALUE = 1000, KEY = 12 };

static char *error;

static void check(int holds) {
    if (error || !holds)
        fprintf(stderr, "%s\n", error ?: "a value is wrong"), exit(1);
}

static void get(rocksdb_t *database, rocksdb_readoptions_t *reading, int number) {
    char key[KEY + 1];
    size_t len;
    snprintf(key, sizeof key, "%0*d", KEY, number);
    char *value = rocksdb_get(database, reading, key, KEY, &len, &error);
    check(value && len == VALUE && !memcmp(value, key, KEY));
    free(value);
}

int main(int argc, char **argv) {
    sigset_t go;
    sigemptyset(&go), sigaddset(&go, SIGUSR1), sigprocmask(SIG_BLOCK, &go, NULL);
    if (argc != 4)
        return 2;
    rocksdb_options_t *options = rocksdb_options_create();
    rocksdb_block_based_table_options_t *tables = rocksdb_block_based_options_create();
    rocksdb_block_based_options_set_block_cache(tables, rocksdb_cache_create_lru(1 << 30));
    rocksdb_options_set_block_based_table_factory(options, tables);
    rocksdb_options_set_compression(options, rocksdb_no_compression);
    rocksdb_options_set_create_if_missing(options, 1);
    rocksdb_t *database = rocksdb_open(options, argv[1], &error);
    check(1);

    rocksdb_writeoptions_t *writing = rocksdb_writeoptions_create();
    rocksdb_writeoptions_disable_WAL(writing, 1);
    for (int number = 0; number < KEYS; number++) {
        char value[VALUE];
        memset(value, number | 1, VALUE);
        snprintf(value, VALUE, "%0*d", KEY, number);
        rocksdb_put(database, writing, value, KEY, value, VALUE, &error);
        check(1);
    }
    rocksdb_flush(database, rocksdb_flushoptions_create(), &error);
    rocksdb_readoptions_t *reading = rocksdb_readoptions_create();
    for (int number = 0; number < KEYS; number++)
        get(database, reading, number);

    for (int phase = 0; phase < atoi(argv[2]); phase++) {
        for (time_t end = time(NULL) + atoi(argv[3]); time(NULL) < end;)
            get(database, reading, phase * 5 * HOT % KEYS + random() % HOT);
        printf("phase %d\n", phase + 1), fflush(stdout);
        sigwait(&go, &(int){0});
    }
    return 0;
}
