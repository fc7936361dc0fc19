/* Slurm refuses cgroup v2 if /proc/PID/cgroup has lines of v1, as it does wherever the kernel
 * has any v1 hierarchy. Preloaded into slurmd and slurmstepd, this leaves those lines out. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int only_v2(const char *path)
{
    char line[4096];
    FILE *real = fopen(path, "re");
    if (!real)
        return -1;
    int copy = memfd_create("cgroup", MFD_CLOEXEC);
    while (copy >= 0 && fgets(line, sizeof line, real))
        if (strncmp(line, "0::", 3) == 0 && pwrite(copy, line, strlen(line), 0) < 0) {
            close(copy);
            copy = -1;
        }
    fclose(real);
    return copy;
}

int open(const char *path, int flags, ...)
{
    mode_t mode = 0;
    if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) {
        va_list rest;
        va_start(rest, flags);
        mode = va_arg(rest, mode_t);
        va_end(rest);
    }
    if (fnmatch("/proc/*/cgroup", path, FNM_PATHNAME) == 0 && access("/sys/fs/cgroup/cgroup.controllers", F_OK) == 0)
        return only_v2(path);
    return openat(AT_FDCWD, path, flags, mode);
}
