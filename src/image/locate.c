#include "image/locate.h"

#include <inttypes.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/proc.h"
#include "image/debug_files.h"
#include "image/registry.h"
#include "image/rules.h"

#define DELETED " (deleted)"
#define FRESH_SECONDS 3600
#define MAX_PRELOADED (16 * KYMO_MIB)

/* Mixed into keys that are not a file's device and inode. */
enum {
    KEY_VDSO = 1,
    KEY_MISSING
};

/* The task whose folder in /proc has the process's root and files. */
static pid_t shown_task(const struct kymo_locator *locator)
{
    struct kymo_task_status status;
    bool survives = locator->survivor && kymo_task_status_read(locator->survivor, &status) &&
                    status.pid == locator->pid;
    return survives ? locator->survivor : locator->pid;
}

void kymo_locator_refresh(struct kymo_locator *locator)
{
    struct kymo_origins *origins = &locator->cache->origins;
    struct kymo_origin *origin =
        locator->pid ? kymo_origin_of_process(origins, shown_task(locator), &locator->inner_pid)
                     : NULL;
    if (origin) {
        kymo_origin_unref(locator->origin);
        locator->origin = origin;
    } else if (!locator->origin) {
        locator->origin = kymo_origin_of_user(origins, locator->pid ? locator->user : geteuid());
    }
}

static struct timespec wall_time(uint64_t boot_ns)
{
    /* Read in this order, the result errs late, so a file made just before it ran is accepted. */
    uint64_t ns = boot_ns - kymo_clock_now();
    ns += kymo_clock_read(CLOCK_REALTIME);
    return (struct timespec){ (time_t)(ns / KYMO_SECOND), (long)(ns % KYMO_SECOND) };
}

static bool is_after(struct timespec a, struct timespec b)
{
    return a.tv_sec != b.tv_sec ? a.tv_sec > b.tv_sec : a.tv_nsec > b.tv_nsec;
}

static bool written_since(const struct stat *info, uint64_t time_ns)
{
    /* Deleting changes the ctime alone, and an archive can bring an mtime from the future. */
    struct timespec mapped = wall_time(time_ns);
    return time_ns && is_after(info->st_mtim, mapped) && is_after(info->st_ctim, mapped);
}

static bool has_inode(int fd, const struct stat *info, const struct kymo_mapping_report *report)
{
    struct statfs system;
    if (info->st_ino != report->inode || fstatfs(fd, &system) < 0)
        return false;
    /* These two give stat() another device than they give a mapping. */
    if (info->st_dev != report->device && system.f_type != OVERLAYFS_SUPER_MAGIC &&
        system.f_type != BTRFS_SUPER_MAGIC)
        return false;
    /* ext4 gives a deleted file's number to the next new one. FUSE would wait on its server. */
    long generation = 0;
    return !report->generation || system.f_type == FUSE_SUPER_MAGIC ||
           ioctl(fd, FS_IOC_GETVERSION, &generation) < 0 ||
           (uint32_t)generation == (uint32_t)report->generation;
}

static bool is_reported_file(const struct kymo_locator *locator, int fd,
                             const struct kymo_mapping_report *report)
{
    struct stat info;
    if (fd < 0 || fstat(fd, &info) < 0)
        return false;
    if (report->build_id.size) {
        struct kymo_build_id build_id = kymo_elf_build_id(fd);
        return kymo_build_id_equal(&build_id, &report->build_id);
    }
    if (!locator->pid)
        return !report->by_inode || has_inode(fd, &info, report);
    return has_inode(fd, &info, report) && !written_since(&info, report->time_ns);
}

enum way {
    BY_MAP_FILES,
    BY_PATH,
    BY_EXE,
    BY_OUTER_PATH,
    BY_BUILD_ID,
    WAYS
};

static int open_by(enum way way, const struct kymo_locator *locator,
                   const struct kymo_mapping_report *report, const char *path)
{
    KYMO_AUTO_BUFFER struct kymo_buffer other = { 0 };
    if (way == BY_PATH)
        return kymo_origin_open(locator->origin, path);
    if (way == BY_BUILD_ID)
        return kymo_folders_open(locator->cache->folders, &report->build_id, KYMO_WANT_CODE,
                                 &other);
    if (!locator->pid || (way == BY_OUTER_PATH && !report->inode))
        return -1;

    if (way != BY_OUTER_PATH && !kymo_namespaces()->own_proc)
        return -1;
    if (way == BY_MAP_FILES)
        kymo_buffer_printf(&other, "/proc/%d/map_files/%" PRIx64 "-%" PRIx64, shown_task(locator),
                           report->start, report->start + report->size);
    else if (way == BY_EXE)
        kymo_buffer_printf(&other, "/proc/%d/exe", shown_task(locator));
    /* /proc/PID/maps spells paths from our root. Only the inode that was mapped is opened. */
    return kymo_open_regular(way == BY_OUTER_PATH ? path : kymo_buffer_text(&other), report->inode);
}

static uint64_t report_key(const struct kymo_locator *locator,
                           const struct kymo_mapping_report *report)
{
    if (locator->pid && !report->build_id.size)
        return kymo_registry_file_key(report->device, report->inode);
    /* Anyone can give a file any build id, so one user's must not stand in for another's. */
    uint64_t identity[] = { kymo_hash_bytes(report->build_id.bytes, report->build_id.size),
                            kymo_hash_bytes(report->path, strlen(report->path)), locator->user };
    return kymo_hash_bytes(identity, sizeof(identity));
}

static struct kymo_image *missing(struct kymo_image_cache *cache, uint64_t key, const char *path,
                                  const struct kymo_build_id *build_id)
{
    key += kymo_hash_bytes(path, strlen(path)) + KEY_MISSING;
    struct kymo_image *image = kymo_registry_get(&cache->registry, key);
    if (image || !(image = kymo_image_create(cache, KYMO_BINARY_MISSING, path)))
        return image;
    image->binary.build_id = *build_id;
    return kymo_registry_put(&cache->registry, key, image, NULL);
}

/* Every 64-bit process has the vDSO that we have. */
static struct kymo_image *own_vdso(struct kymo_image_cache *cache)
{
    struct kymo_image *image = kymo_registry_get(&cache->registry, KEY_VDSO);
    KYMO_AUTO_CLOSE int fd = image ? kymo_registry_descriptor(image) : -1;
    if (fd >= 0)
        return image;

    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel passes an address as a number. */
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)getauxval(AT_SYSINFO_EHDR);
    fd = header ? memfd_create("vdso", MFD_CLOEXEC) : -1;
    if (fd < 0 ||
        !kymo_fd_write_all(fd, header, header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr)))
        return image;
    struct kymo_image *stale = image;
    if ((image = kymo_image_of_file(cache, kymo_take_fd(&fd), "[vdso]", NULL)))
        image = kymo_registry_put(&cache->registry, KEY_VDSO, image, stale);
    kymo_image_unref(stale);
    return image;
}

struct kymo_binary *kymo_binary_vdso(struct kymo_image_cache *cache)
{
    struct kymo_image *image = own_vdso(cache);
    return image ? &image->binary : NULL;
}

static struct kymo_image *search(struct kymo_locator *locator,
                                 const struct kymo_mapping_report *report, const char *path)
{
    kymo_locator_refresh(locator);
    for (enum way way = 0; way < WAYS; way++) {
        KYMO_AUTO_CLOSE int fd = open_by(way, locator, report, path);
        if (is_reported_file(locator, fd, report))
            return kymo_image_of_file(locator->cache, kymo_take_fd(&fd), path, locator->origin);
    }
    return NULL;
}

/* No descriptor keeps what `cp` overwrites, and that is likely for a file that was just made. */
static void preload_if_fresh(struct kymo_image *image)
{
    if (image->info.st_mtime < time(NULL) - FRESH_SECONDS ||
        (size_t)image->info.st_size > MAX_PRELOADED || !image->layout.machine)
        return;
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    kymo_binary_symbol(&image->binary, image->layout.entry, &name, NULL);
    kymo_rule_table_unlock(kymo_rule_table_lock(image));
}

struct kymo_image *kymo_locate_file(struct kymo_locator *locator,
                                    const struct kymo_mapping_report *report)
{
    struct kymo_image_cache *cache = locator->cache;
    /* Under an emulator, we may have none. */
    if (locator->pid && report->start > UINT32_MAX && strcmp(report->path, "[vdso]") == 0)
        return own_vdso(cache)
                   ?: missing(cache, report_key(locator, report), report->path, &report->build_id);
    if (!locator->pid && report->build_id.size && strcmp(report->path, "[vdso]") == 0) {
        struct kymo_image *vdso = own_vdso(cache);
        if (vdso && kymo_build_id_equal(&vdso->binary.build_id, &report->build_id))
            return vdso;
        kymo_image_unref(vdso);
    }

    uint64_t key = report_key(locator, report);
    struct kymo_image *known = kymo_registry_get(&cache->registry, key);
    if (known) {
        KYMO_AUTO_CLOSE int fd = kymo_binary_descriptor(&known->binary);
        if (is_reported_file(locator, fd, report))
            return known;
    }

    size_t length = strlen(report->path);
    if (length > strlen(DELETED) && strcmp(report->path + length - strlen(DELETED), DELETED) == 0)
        length -= strlen(DELETED);
    KYMO_AUTO_FREE char *path = strndup(report->path, length);
    struct kymo_image *image = path ? search(locator, report, path) : NULL;
    if (image) {
        image = kymo_registry_put(&cache->registry, key, image, known);
        preload_if_fresh(image);
    } else if (path) {
        image = missing(cache, key, path, &report->build_id);
    }
    kymo_image_unref(known);
    return image;
}

/* When the process started, or failing that when it was first seen; 0 if neither is known. */
static uint64_t start_ns(const struct kymo_locator *locator)
{
    struct kymo_task_stat stat;
    return kymo_task_stat_read(locator->pid, 0, &stat) ? stat.start_ns : locator->first_seen_ns;
}

struct kymo_image *kymo_locate_jit(struct kymo_locator *locator)
{
    struct kymo_image *image = kymo_image_create(locator->cache, KYMO_BINARY_JIT, "[jit]");
    if (image && locator->pid) {
        kymo_locator_refresh(locator);
        image->origin = kymo_origin_ref(locator->origin);
        image->inner_pid = locator->inner_pid ? locator->inner_pid : locator->pid;
        /* File times come from a clock that lags by up to a tick. */
        image->process_start = wall_time(start_ns(locator)).tv_sec - 1;
    }
    return image;
}
