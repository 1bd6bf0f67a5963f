#include "image/binary.h"

#include <fcntl.h>

#include "image/debug_files.h"
#include "image/registry.h"

struct kymo_image *kymo_image_create(struct kymo_image_cache *cache, enum kymo_binary_kind kind,
                                     const char *path)
{
    size_t path_size = strlen(path) + 1;
    struct kymo_image *image = calloc(1, sizeof(*image) + path_size);
    if (!image)
        return NULL;
    image->binary.kind = kind;
    image->binary.serial = ++cache->registry.last_serial;
    image->binary.path = memcpy(image->path, path, path_size);
    image->cache = cache;
    image->references = 1;
    image->fd = -1;
    cache->registry.image_count++;
    return image;
}

void kymo_image_unref(struct kymo_image *image)
{
    if (!image || --image->references)
        return;
    struct kymo_image_cache *cache = image->cache;
    kymo_registry_close(image);
    kymo_residents_lock_write(&cache->residents);
    for (size_t i = 0; i < KYMO_TABLE_SLOTS; i++)
        kymo_residents_drop(&cache->residents, image->tables[i]);
    kymo_residents_unlock_write(&cache->residents);
    cache->registry.image_count--;
    kymo_origin_unref(image->origin);
    free(image->layout.segments.items);
    free(image);
}

struct kymo_binary *kymo_binary_ref(struct kymo_binary *binary)
{
    if (binary)
        kymo_image_of(binary)->references++;
    return binary;
}

void kymo_binary_unref(struct kymo_binary *binary)
{
    kymo_image_unref(kymo_image_of(binary));
}

bool kymo_image_is_intact(const struct kymo_image *image, int fd)
{
    const struct stat *then = &image->info;
    struct stat now;
    if (fd < 0 || fstat(fd, &now) < 0 || now.st_dev != then->st_dev || now.st_ino != then->st_ino ||
        now.st_size != then->st_size ||
        memcmp(&now.st_mtim, &then->st_mtim, sizeof(now.st_mtim)) != 0)
        return false;
    if (memcmp(&now.st_ctim, &then->st_ctim, sizeof(now.st_ctim)) == 0)
        return true;

    /*
     * Deleting and renaming change the ctime, but so does a copy that sets the old mtime again.
     * The build id alone would not do: ld leaves the names of symbols out of it.
     */
    struct kymo_build_id build_id = kymo_elf_build_id(fd);
    return kymo_build_id_equal(&build_id, &image->binary.build_id);
}

static struct kymo_image *create_for_file(struct kymo_image_cache *cache, int fd, const char *path,
                                          const struct stat *info, struct kymo_origin *origin)
{
    struct kymo_image *image = kymo_image_create(cache, KYMO_BINARY_FILE, path);
    if (image) {
        image->info = *info;
        image->origin = kymo_origin_ref(origin);
        kymo_layout_read(fd, &image->layout);
        image->binary.build_id = image->layout.build_id;
    }
    return image;
}

struct kymo_image *kymo_image_of_file(struct kymo_image_cache *cache, int fd, const char *path,
                                      struct kymo_origin *origin)
{
    KYMO_AUTO_CLOSE int owned = fd;
    struct stat info;
    if (owned < 0 || fstat(owned, &info) < 0)
        return NULL;

    uint64_t key = kymo_registry_file_key(info.st_dev, info.st_ino);
    struct kymo_image *image = kymo_registry_get(&cache->registry, key);
    if (!image || !kymo_image_is_intact(image, owned)) {
        struct kymo_image *stale = image;
        image = create_for_file(cache, owned, path, &info, origin);
        if (image)
            image = kymo_registry_put(&cache->registry, key, image, stale);
        kymo_image_unref(stale);
    }
    if (image)
        kymo_registry_keep_open(image, kymo_take_fd(&owned));
    return image;
}

int kymo_binary_descriptor(struct kymo_binary *binary)
{
    struct kymo_image *image = kymo_image_of(binary);
    if (binary->kind != KYMO_BINARY_FILE)
        return -1;

    KYMO_AUTO_CLOSE int fd = kymo_registry_descriptor(image);
    if (fd < 0 && image->origin)
        fd = kymo_origin_open(image->origin, image->path);
    else if (fd < 0)
        fd = kymo_open_regular(image->path, image->info.st_ino);
    return kymo_image_is_intact(image, fd) ? kymo_take_fd(&fd) : -1;
}

size_t kymo_image_read(struct kymo_image *image, uint64_t address, void *bytes, size_t size)
{
    KYMO_ARRAY_FOREACH(segment, &image->layout.segments) {
        uint64_t skipped = address - segment->address;
        if (skipped >= segment->size)
            continue;
        KYMO_AUTO_CLOSE int fd = kymo_binary_descriptor(&image->binary);
        ssize_t got = fd < 0 ? 0 : pread(fd, bytes, size, (off_t)(segment->offset + skipped));
        return got < 0 ? 0 : (size_t)got;
    }
    return 0;
}

struct kymo_error *kymo_binary_open(struct kymo_image_cache *cache, const char *path,
                                    struct kymo_binary **out)
{
    errno = 0;
    int fd = kymo_open_regular(path, 0);
    if (fd < 0 && errno)
        return kymo_error_from_errno(errno, "cannot open %s", path);
    if (fd < 0)
        return kymo_error_format(KYMO_ERROR_INVALID, "%s is not a regular file", path);

    struct kymo_image *image = kymo_image_of_file(cache, fd, path, NULL);
    if (!image)
        return kymo_error_no_memory();
    *out = &image->binary;
    return NULL;
}

struct kymo_binary *kymo_binary_find(struct kymo_image_cache *cache,
                                     const struct kymo_build_id *build_id)
{
    KYMO_AUTO_BUFFER struct kymo_buffer path = { 0 };
    int fd = kymo_folders_open(cache->folders, build_id, KYMO_WANT_SYMBOLS, &path);
    struct kymo_image *image = kymo_image_of_file(cache, fd, kymo_buffer_text(&path), NULL);
    return image ? &image->binary : NULL;
}

struct kymo_binary *kymo_binary_kernel(struct kymo_image_cache *cache)
{
    return &cache->kernel->binary;
}
