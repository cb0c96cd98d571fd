// Preloaded, it has a process read its cgroups and mounts from the files in FOLDER.

#define _GNU_SOURCE
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int open64(const char *path, int flags, ...) {
    if (!strcmp(path, "/proc/self/cgroup")) path = FOLDER "/cgroup";
    if (!strcmp(path, "/proc/self/mountinfo")) path = FOLDER "/mountinfo";
    return syscall(SYS_openat, AT_FDCWD, path, flags, 0600);
}
