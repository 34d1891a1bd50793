/* The libc hooks, as a C program meets them. */
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEVICE "/sys/class/infiniband/cordage0"

int __open_2(const char *path, int flags);
char *__realpath_chk(const char *path, char *result, size_t room);

static void every_family_finds_the_view(void)
{
	char text[PATH_MAX];
	struct stat status;
	struct statx extended;
	struct dirent **entries;
	glob_t matches;

	FILE *file = fopen(DEVICE "/node_type", "r");
	assert(file && fgets(text, sizeof text, file) && !strcmp(text, "1: CA\n"));
	assert(__open_2(DEVICE "/node_type", O_RDONLY) >= 0);
	assert(openat(AT_FDCWD, DEVICE, O_RDONLY | O_DIRECTORY) >= 0);
	assert(!lstat("/dev/infiniband/uverbs255", &status) && S_ISCHR(status.st_mode));
	assert(!fstatat(AT_FDCWD, DEVICE, &status, 0) && S_ISDIR(status.st_mode));
	assert(!statx(AT_FDCWD, DEVICE, 0, STATX_TYPE, &extended) && S_ISDIR(extended.stx_mode));
	assert(!faccessat(AT_FDCWD, DEVICE, R_OK, 0));
	assert(readlink(DEVICE, text, sizeof text) > 0);
	assert(realpath(DEVICE "/device", NULL) && __realpath_chk(DEVICE, text, sizeof text));
	assert(scandir(DEVICE "/ports", &entries, NULL, alphasort) == 3);
	assert(!glob("/sys/class/infiniband/cord*/ports/*/state", 0, NULL, &matches));
	assert(matches.gl_pathc == 1 && !strcmp(matches.gl_pathv[0], DEVICE "/ports/1/state"));
}

static void errors_and_modes_are_the_kernels(void)
{
	char path[PATH_MAX] = DEVICE;
	struct stat status;

	errno = EDOM;
	assert(!stat(DEVICE, &status) && !stat("/", &status) && errno == EDOM);
	assert(!close(open(DEVICE "/node_type", O_RDONLY)) && errno == EDOM);
	assert(stat(DEVICE "/missing", &status) == -1 && errno == ENOENT);
	memset(path + strlen(path), '/', sizeof path - strlen(path) - 1);
	assert(stat(path, &status) == -1 && errno == ENAMETOOLONG);

	umask(0);
	assert(!fstat(open("made", O_CREAT | O_WRONLY, 0641), &status));
	assert((status.st_mode & 0777) == 0641);
}

static void *open_fifo(void *path)
{
	open(path, O_RDONLY);
	return NULL;
}

static void a_thread_can_be_cancelled_inside_a_hook(void)
{
	pthread_t thread;
	void *result;

	assert(!mkfifo("fifo", 0600));
	assert(!pthread_create(&thread, NULL, open_fifo, "fifo"));
	assert(!pthread_cancel(thread) && !pthread_join(thread, &result));
	assert(result == PTHREAD_CANCELED);
}

int main(void)
{
	every_family_finds_the_view();
	errors_and_modes_are_the_kernels();
	a_thread_can_be_cancelled_inside_a_hook();
	return 0;
}
