/* Compilers run with this library preloaded. It notes each path that they look for, and changes no result.
 *
 * A compiler's own report lists the files that it found. What it sought in vain matters as much: `__has_include`
 * depends on it, and so does which of two headers of one name comes first.
 *
 * A note is "PROGRAM CHANGE-TIME PATH" and a zero byte. The time is 0 where there is no regular file.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static void note(const char *path) {
    const char *log = getenv("DSPREBUILD_LOOKUPS");
    if (!log || !path || !*path) return;
    int error = errno;
    struct stat status;
    long long changed = 0;
    if (syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) == 0 && S_ISREG(status.st_mode))
        changed = status.st_ctim.tv_sec * 1000000000LL + status.st_ctim.tv_nsec + 1;
    char line[8192];
    long size = snprintf(line, sizeof line, "%s %lld %s", program_invocation_short_name, changed, path) + 1;
    long file = syscall(SYS_openat, AT_FDCWD, log, O_WRONLY | O_APPEND | O_CLOEXEC);
    /* A lost note could hide an input, so it fails the compile. */
    if (size > (long)sizeof line || file < 0 || syscall(SYS_write, file, line, size) != size) abort();
    syscall(SYS_close, file);
    errno = error;
}

/* Each of these functions takes up to four integers or pointers, which travel in the same registers. */
#define WATCH(name, path, call)                                   \
    long watch_##name(long, long, long, long) __asm__(#name);     \
    long watch_##name(long a, long b, long c, long d) {           \
        note((const char *)path);                                 \
        return call;                                              \
    }
#define FORWARD(name, path) WATCH(name, path, ((long (*)(long, long, long, long))dlsym(RTLD_NEXT, #name))(a, b, c, d))

FORWARD(open, a)
FORWARD(open64, a)
FORWARD(__open_2, a)
FORWARD(__open64_2, a)
FORWARD(openat, b)
FORWARD(openat64, b)
FORWARD(fopen, a)
FORWARD(fopen64, a)
FORWARD(realpath, a)
FORWARD(__realpath_chk, a)
FORWARD(canonicalize_file_name, a)
/* glibc has had either the first two of these or the last two, so dlsym would not find them all. */
WATCH(stat, a, syscall(SYS_newfstatat, AT_FDCWD, a, b, 0))
WATCH(stat64, a, syscall(SYS_newfstatat, AT_FDCWD, a, b, 0))
WATCH(__xstat, b, syscall(SYS_newfstatat, AT_FDCWD, b, c, 0))
WATCH(__xstat64, b, syscall(SYS_newfstatat, AT_FDCWD, b, c, 0))
