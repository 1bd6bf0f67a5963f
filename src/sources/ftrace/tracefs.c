#include "sources/ftrace/tracefs.h"

#include <dirent.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/file.h"
#include "base/proc.h"
#include "base/units.h"

#define PREFIX "kymo-"
#define NAME_DIGITS 16
#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_CLOEXEC)
#define MIN_CPU_BYTES (128 * KYMO_KIB)

static struct kymo_error *refusal(int errnum)
{
    if (errnum == EPERM || errnum == EACCES || errnum == EROFS)
        return kymo_error_format(KYMO_ERROR_PERMISSION,
                                 "ftrace is not allowed; run as root (in a container, with "
                                 "CAP_SYS_ADMIN)");
    if (errnum == ENODEV || errnum == ENOSYS)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "the kernel offers no tracefs; it needs CONFIG_FTRACE");
    return kymo_error_from_errno(errnum, "cannot use tracefs");
}

struct kymo_error *kymo_tracefs_open(int *root)
{
    struct statfs about;
    KYMO_AUTO_CLOSE int mounted = open("/sys/kernel/tracing", FOLDER_FLAGS);
    if (mounted >= 0 && !fstatfs(mounted, &about) && about.f_type == TRACEFS_MAGIC &&
        !faccessat(mounted, "instances", W_OK, AT_EACCESS)) {
        *root = kymo_take_fd(&mounted);
        return NULL;
    }
    KYMO_AUTO_CLOSE int context = fsopen("tracefs", FSOPEN_CLOEXEC);
    if (context < 0 || fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) ||
        (*root = fsmount(context, FSMOUNT_CLOEXEC, 0)) < 0)
        return refusal(errno);
    return NULL;
}

struct kymo_error *kymo_tracefs_check_pids(void)
{
    if (kymo_namespaces()->kernel_pids)
        return NULL;
    return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                             "ftrace does not use this pid namespace's ids; run kymo on the host, "
                             "or in a container that shares the host's pids");
}

struct kymo_error *kymo_tracefs_format(int root, const char *event, struct kymo_format **out)
{
    char path[PATH_MAX], group[NAME_MAX + 1];
    snprintf(path, sizeof(path), "events/%s/format", event);
    snprintf(group, sizeof(group), "%.*s", (int)strcspn(event, "/"), event);
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    struct kymo_error *err = kymo_file_read(root, path, KYMO_MIB, &text);
    if (!err)
        err = kymo_format_parse(group, kymo_buffer_text(&text), text.size, out);
    return err ? kymo_error_wrap(err, "tracepoint %s", event) : NULL;
}

static int is_instance_name(const struct dirent *entry)
{
    const char *digits = entry->d_name + strlen(PREFIX);
    return !strncmp(entry->d_name, PREFIX, strlen(PREFIX)) &&
           strspn(digits, "0123456789abcdef") == NAME_DIGITS && !digits[NAME_DIGITS];
}

static void remove_dead_instances(int root)
{
    KYMO_AUTO_CLOSE int folder = openat(root, "instances", FOLDER_FLAGS);
    KYMO_AUTO_FREE struct dirent **entries = NULL;
    for (int i = scandirat(folder, ".", &entries, is_instance_name, NULL); i-- > 0;) {
        unlinkat(folder, entries[i]->d_name, AT_REMOVEDIR);
        free(entries[i]);
    }
}

static struct kymo_error *make_folder(struct kymo_instance *instance)
{
    /* Another recorder may take the folder for a dead one's before it is held. */
    for (int tries = 0; instance->hold < 0 && tries < 8; tries++) {
        uint64_t id = 0;
        if (getrandom(&id, sizeof(id), GRND_INSECURE) < 0)
            break;
        snprintf(instance->path, sizeof(instance->path), "instances/" PREFIX "%016" PRIx64, id);
        if (mkdirat(instance->root, instance->path, 0700))
            break;
        kymo_close_fd(&instance->folder);
        instance->folder = openat(instance->root, instance->path, FOLDER_FLAGS);
        instance->hold = openat(instance->folder, "tracing_on", O_RDONLY | O_CLOEXEC);
        /* That can succeed as the folder goes, but the removal is over by the time it returns. */
        if (faccessat(instance->root, instance->path, F_OK, AT_EACCESS))
            kymo_close_fd(&instance->hold);
    }
    return instance->hold < 0 ? refusal(errno) : NULL;
}

static struct kymo_error *borrow_main(struct kymo_instance *instance,
                                      const struct kymo_graph_options *graph)
{
    instance->folder = openat(instance->root, ".", FOLDER_FLAGS);
    return instance->folder < 0 ? refusal(errno)
                                : kymo_graph_create(instance->root, graph, &instance->graph);
}

static struct kymo_error *list_cpus(struct kymo_instance *instance)
{
    KYMO_AUTO_FREE struct dirent **entries = NULL;
    int count = scandirat(instance->folder, "per_cpu", &entries, NULL, versionsort);
    if (count < 0)
        return kymo_error_from_errno(errno, "cannot list ftrace's CPUs");
    bool listed = true;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (!strncmp(name, "cpu", 3))
            listed &= KYMO_ARRAY_PUSH(&instance->cpus, (unsigned)strtoul(name + 3, NULL, 10));
        free(entries[i]);
    }
    return listed ? NULL : kymo_error_no_memory();
}

static struct kymo_error *set_number(struct kymo_instance *instance, const char *name, size_t value)
{
    char text[32];
    snprintf(text, sizeof(text), "%zu", value);
    return kymo_file_write(instance->folder, name, text);
}

/* An instance inherits the options of the top one, which someone may have changed. */
static struct kymo_error *reset_options(struct kymo_instance *instance)
{
    static const char *const options[] = { "overwrite", "markers", "nostacktrace",
                                           "nouserstacktrace" };
    struct kymo_error *err = NULL;
    for (size_t i = 0; !err && i < KYMO_COUNT(options); i++)
        err = kymo_file_write(instance->folder, "trace_options", options[i]);
    return err;
}

static struct kymo_error *read_layout(struct kymo_instance *instance)
{
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    struct kymo_error *err =
        kymo_file_read(instance->folder, "events/header_page", KYMO_MIB, &text);
    return err ?: kymo_page_layout_parse(kymo_buffer_text(&text), &instance->layout);
}

static struct kymo_error *set_up(struct kymo_instance *instance,
                                 const struct kymo_instance_config *config)
{
    struct kymo_error *err = kymo_tracefs_open(&instance->root);
    if (err)
        return err;
    remove_dead_instances(instance->root);
    err = config->graph ? borrow_main(instance, config->graph) : make_folder(instance);
    err = err ?: list_cpus(instance) ?: read_layout(instance);
    err = err ?: reset_options(instance);
    /*
     * Older kernels give the top instance its real buffer when any event is first switched, but
     * never once any instance has been sized. Other tracers would be left with two pages.
     */
    err = err ?: kymo_file_write(instance->folder, "events/enable", "0");
    /* Sized while it is on, since older kernels wait for RCU to size one that is off. */
    err = err ?: set_number(instance, "buffer_size_kb", config->cpu_bytes / KYMO_KIB);
    err = err ?: set_number(instance, "buffer_percent", config->wake_percent);
    if (!err && config->keeps_time)
        err = kymo_file_write(instance->folder, "trace_clock", "boot");
    return err ?: kymo_instance_switch(instance, false);
}

struct kymo_error *kymo_instance_create(const struct kymo_instance_config *config,
                                        struct kymo_instance **out)
{
    struct kymo_instance *instance = malloc(sizeof(*instance));
    if (!instance)
        return kymo_error_no_memory();
    *instance = (struct kymo_instance){ .root = -1, .folder = -1, .hold = -1 };
    struct kymo_error *err = set_up(instance, config);
    if (err)
        kymo_instance_destroy(instance);
    else
        *out = instance;
    return err;
}

void kymo_instance_destroy(struct kymo_instance *instance)
{
    if (!instance)
        return;
    kymo_graph_destroy(instance->graph);
    kymo_close_fd(&instance->hold);
    kymo_close_fd(&instance->folder);
    if (*instance->path)
        unlinkat(instance->root, instance->path, AT_REMOVEDIR);
    kymo_close_fd(&instance->root);
    free(instance->cpus.items);
    free(instance);
}

/* Reading a refused filter back gives its text, a caret, and a line that says what is wrong. */
static struct kymo_error *filter_error(int folder, const char *path, const char *event,
                                       const char *filter)
{
    static const char key[] = "parse_error: ";
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    kymo_error_destroy(kymo_file_read(folder, path, KYMO_MIB, &text));
    const char *reason = strstr(kymo_buffer_text(&text), key);
    reason = reason ? reason + strlen(key) : "invalid filter";
    return kymo_error_format(KYMO_ERROR_INVALID, "the kernel refuses the filter '%s' for %s: %.*s",
                             filter, event, (int)strcspn(reason, "\n"), reason);
}

struct kymo_error *kymo_instance_enable(struct kymo_instance *instance, const char *event,
                                        const char *filter)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "events/%s/filter", event);
    struct kymo_error *err = filter ? kymo_file_write(instance->folder, path, filter) : NULL;
    if (err && err->errnum == EINVAL)
        return kymo_error_first(filter_error(instance->folder, path, event, filter), err);
    if (err && err->errnum == ENOENT)
        return kymo_error_first(
            kymo_error_format(KYMO_ERROR_INVALID,
                              "the kernel cannot filter %s; give it an -e without --filter", event),
            err);
    snprintf(path, sizeof(path), "events/%s/enable", event);
    /* What trace_marker and the tracers write has no switch of this kind. */
    if (err || !strncmp(event, "ftrace/", strlen("ftrace/")))
        return err;
    err = kymo_file_write(instance->folder, path, "1");
    return err ? kymo_error_wrap(err, "cannot enable %s", event) : NULL;
}

struct kymo_error *kymo_instance_switch(struct kymo_instance *instance, bool on)
{
    return set_number(instance, "tracing_on", on);
}

int kymo_instance_open_cpu(const struct kymo_instance *instance, unsigned cpu, const char *name,
                           int flags)
{
    char path[64];
    snprintf(path, sizeof(path), "per_cpu/cpu%u/%s", cpu, name);
    return openat(instance->folder, path, flags | O_NONBLOCK | O_CLOEXEC);
}

size_t kymo_instance_cpu_bytes(size_t budget, size_t most, size_t cpus)
{
    size_t share = budget / KYMO_MAX(cpus, 1);
    return KYMO_MIN(KYMO_MAX(share, MIN_CPU_BYTES), most);
}
