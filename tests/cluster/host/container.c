/* A SPANK plugin that does to a task what pyxis does: before the TaskProlog, it moves the task into
 * new user, cgroup and mount namespaces, and gives it the image's settings.
 *
 * The task's variable IMAGE names the new root. The plugin's arguments are the host's paths to bind there. */
#define _GNU_SOURCE
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

const char plugin_name[] = "container", plugin_type[] = "spank";
const unsigned plugin_version = SLURM_YEAR << 16 | SLURM_MONTH << 8;

int spank_getenv(void *spank, const char *name, char *value, int size);
int spank_setenv(void *spank, const char *name, const char *value, int overwrite);

static int put(const char *path, const char *format, unsigned id)
{
    FILE *file = fopen(path, "we");
    return !file || (fprintf(file, format, id) < 0) | fclose(file);
}

int slurm_spank_task_init(void *spank, int count, char **paths)
{
    char image[256], target[PATH_MAX];
    if (spank_getenv(spank, "IMAGE", image, sizeof image))
        return 0;
    unsigned uid = getuid(), gid = getgid();
    if (prctl(PR_SET_DUMPABLE, 1) || unshare(CLONE_NEWUSER | CLONE_NEWCGROUP | CLONE_NEWNS) ||
        put("/proc/self/setgroups", "deny", 0) || put("/proc/self/uid_map", "%1$u %1$u 1", uid) ||
        put("/proc/self/gid_map", "%1$u %1$u 1", gid) || mount(image, image, NULL, MS_BIND | MS_REC, NULL))
        return -1;
    for (int i = 0; i < count; i++) {
        snprintf(target, sizeof target, "%s%s", image, paths[i]);
        if (mount(paths[i], target, NULL, MS_BIND | MS_REC, NULL))
            return -1;
    }
    if (chdir(image) || syscall(SYS_pivot_root, ".", ".") || umount2(".", MNT_DETACH) || chdir("/"))
        return -1;
    return spank_setenv(spank, "OMPI_MCA_pml", "ucx", 1) || spank_setenv(spank, "FI_PROVIDER", "tcp", 1) ? -1 : 0;
}
