#include "cli/target_options.h"

#include <limits.h>
#include <linux/magic.h>
#include <pwd.h>
#include <signal.h>
#include <string.h>
#include <sys/vfs.h>

#include "base/proc.h"
#include "base/units.h"

static uint64_t pid;
static const char *cgroup, *user_name;
static bool machine;

const struct kymo_option kymo_target_options[] = {
    { "pid", 'p', "PID", "target a running process and its descendants", kymo_option_count, &pid },
    { "cgroup", 0, "PATH", "target a container or service by its cgroup", kymo_option_text,
      &cgroup },
    { "all", 'a', NULL, "target the whole machine", kymo_option_flag, &machine },
    { "user", 0, "USER",
      "run the command as USER, who also owns the output (default: under sudo, the invoking user)",
      kymo_option_text, &user_name },
    { 0 },
};

static bool parse_id(const char *text, uint64_t *id)
{
    struct kymo_error *err = kymo_number_parse(text, 0, UINT32_MAX - 1, id);
    bool valid = !err;
    kymo_error_destroy(err);
    return valid;
}

struct kymo_error *kymo_user_resolve(struct kymo_user *user)
{
    *user = (struct kymo_user){ .uid = geteuid(), .gid = getegid() };
    const char *wanted = user_name;
    if (!wanted && user->uid == 0)
        wanted = getenv("SUDO_UID");
    if (!wanted)
        return NULL;

    static struct passwd entry;
    static char strings[16384];
    struct passwd *account = NULL;
    uint64_t id = 0;
    bool numeric = parse_id(wanted, &id);
    if (numeric)
        getpwuid_r((uid_t)id, &entry, strings, sizeof(strings), &account);
    else
        getpwnam_r(wanted, &entry, strings, sizeof(strings), &account);
    if (!account && !numeric)
        return kymo_error_format(KYMO_ERROR_NOT_FOUND, "there is no user '%s'", wanted);

    /* The account may be in a directory that is out of reach, as it can be for the tarball. */
    uint64_t group = id;
    if (!user_name && getenv("SUDO_GID"))
        parse_id(getenv("SUDO_GID"), &group);
    struct kymo_user other = { (uid_t)id, (gid_t)group, true, NULL, NULL };
    if (account)
        other = (struct kymo_user){ entry.pw_uid, entry.pw_gid, true, entry.pw_name, entry.pw_dir };
    if (other.uid == user->uid)
        return NULL;
    if (user->uid != 0)
        return kymo_error_format(KYMO_ERROR_PERMISSION, "only root can use --user; run with sudo");
    *user = other;
    return NULL;
}

static bool is_cgroup(const char *path, char resolved[PATH_MAX])
{
    struct statfs filesystem;
    return realpath(path, resolved) && statfs(resolved, &filesystem) == 0 &&
           filesystem.f_type == CGROUP2_SUPER_MAGIC;
}

/* Takes the folder's path, or the name that /proc/PID/cgroup and systemd give. */
static struct kymo_error *resolve_cgroup(struct kymo_target *target)
{
    static char resolved[PATH_MAX];
    char mounted[PATH_MAX];
    snprintf(mounted, sizeof(mounted), "/sys/fs/cgroup/%s", cgroup);
    if (!is_cgroup(cgroup, resolved) && !is_cgroup(mounted, resolved))
        return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                                 "%s is not a cgroup v2 folder; /proc/PID/cgroup names a process's",
                                 cgroup);
    target->kind = KYMO_TARGET_CGROUP;
    target->cgroup = resolved;
    return NULL;
}

static struct kymo_error *no_process(pid_t id)
{
    struct kymo_task_status thread;
    if (kymo_task_status_read(id, &thread))
        return kymo_error_format(KYMO_ERROR_INVALID, "%d is a thread; give its process, -p %d", id,
                                 thread.pid);
    return kymo_error_format(KYMO_ERROR_NOT_FOUND, "there is no process %d", id);
}

static struct kymo_error *resolve_process(struct kymo_target *target)
{
    target->kind = KYMO_TARGET_PROCESS;
    target->pid = (pid_t)pid;
    /* With a thread that is not a process's first, this fails as for no process. */
    if (tgkill(target->pid, target->pid, 0) == 0)
        return NULL;
    if (errno == ESRCH)
        return no_process(target->pid);
    if (geteuid() == 0)
        return NULL; /* root with few capabilities, as in a hardened service */
    return kymo_error_format(KYMO_ERROR_PERMISSION, "process %d is another user's; run with sudo",
                             target->pid);
}

struct kymo_error *kymo_target_resolve(char **operands, bool machine_by_default,
                                       struct kymo_target *target, struct kymo_user *user)
{
    int given = !!*operands + !!pid + !!cgroup + machine;
    if (given > 1 || (!given && !machine_by_default))
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "give one target: -- COMMAND, -p PID, --cgroup PATH or -a%s",
                                 *operands ? " (-d sets how long to record)" : "");
    struct kymo_error *err = kymo_user_resolve(user);
    if (err)
        return err;

    *target = (struct kymo_target){ .kind = KYMO_TARGET_MACHINE, .user = user->uid };
    if (*operands) {
        target->kind = KYMO_TARGET_COMMAND;
        target->argv = operands;
    }
    if (pid)
        return resolve_process(target);
    return cgroup ? resolve_cgroup(target) : NULL;
}
