#include "image/registry.h"

#include <fcntl.h>

void kymo_registry_init(struct kymo_registry *registry, size_t descriptor_limit)
{
    /* Recursive, since dropping a key can destroy its image, which then closes its descriptor. */
    *registry = (struct kymo_registry){ .lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP,
                                        .descriptor_limit = descriptor_limit };
    TAILQ_INIT(&registry->open);
}

static void drop_key(struct kymo_image *image)
{
    image->keys--;
    kymo_image_unref(image);
}

void kymo_registry_deinit(struct kymo_registry *registry)
{
    KYMO_MAP_FOREACH(entry, &registry->images)
        drop_key(entry->pointer);
    kymo_map_deinit(&registry->images);
}

static bool is_idle(const struct kymo_image *image)
{
    return image->references == image->keys;
}

static bool drop_if_idle(struct kymo_map_entry *entry, void *spare_wanted)
{
    struct kymo_image *image = entry->pointer;
    if (!is_idle(image) || (*(bool *)spare_wanted && image->wanted))
        return false;
    drop_key(image);
    return true;
}

static void sweep(struct kymo_registry *registry, bool spare_wanted)
{
    kymo_map_remove_if(&registry->images, drop_if_idle, &spare_wanted);
    registry->sweep_at = registry->images.count * 2;
}

void kymo_registry_trim(struct kymo_registry *registry)
{
    pthread_mutex_lock(&registry->lock);
    sweep(registry, true);
    KYMO_MAP_FOREACH(entry, &registry->images) {
        struct kymo_image *image = entry->pointer;
        image->wanted = !is_idle(image);
    }
    pthread_mutex_unlock(&registry->lock);
}

uint64_t kymo_registry_file_key(dev_t device, uint64_t inode)
{
    uint64_t identity[] = { device, inode };
    return kymo_hash_bytes(identity, sizeof(identity));
}

struct kymo_image *kymo_registry_get(struct kymo_registry *registry, uint64_t key)
{
    pthread_mutex_lock(&registry->lock);
    struct kymo_image *image = kymo_map_get(&registry->images, key);
    if (image) {
        image->references++;
        image->wanted = true;
    }
    pthread_mutex_unlock(&registry->lock);
    return image;
}

struct kymo_image *kymo_registry_put(struct kymo_registry *registry, uint64_t key,
                                     struct kymo_image *image, const struct kymo_image *stale)
{
    pthread_mutex_lock(&registry->lock);
    if (registry->images.count > KYMO_MAX(registry->sweep_at, registry->descriptor_limit * 4))
        sweep(registry, false);

    struct kymo_image *found = kymo_map_get(&registry->images, key);
    if (found && found != stale) {
        found->references++;
        kymo_image_unref(image);
        image = found;
    } else if (kymo_map_put(&registry->images, key, image)) {
        image->references++;
        image->keys++;
        if (found)
            drop_key(found);
    }
    image->wanted = true;
    pthread_mutex_unlock(&registry->lock);
    return image;
}

void kymo_registry_close(struct kymo_image *image)
{
    struct kymo_registry *registry = &image->cache->registry;
    pthread_mutex_lock(&registry->lock);
    if (image->fd >= 0) {
        TAILQ_REMOVE(&registry->open, image, open_link);
        kymo_close_fd(&image->fd);
        registry->descriptors--;
    }
    pthread_mutex_unlock(&registry->lock);
}

static void make_room(struct kymo_registry *registry)
{
    if (registry->descriptors >= registry->descriptor_limit)
        sweep(registry, false);
    if (registry->descriptors < registry->descriptor_limit)
        return;

    struct kymo_image *image;
    TAILQ_FOREACH(image, &registry->open, open_link) {
        struct stat info;
        if (fstat(image->fd, &info) < 0 || info.st_nlink)
            break;
    }
    kymo_registry_close(image ? image : TAILQ_FIRST(&registry->open));
}

void kymo_registry_keep_open(struct kymo_image *image, int fd)
{
    struct kymo_registry *registry = &image->cache->registry;
    pthread_mutex_lock(&registry->lock);
    kymo_registry_close(image);
    make_room(registry);
    image->fd = fd;
    TAILQ_INSERT_TAIL(&registry->open, image, open_link);
    registry->descriptors++;
    pthread_mutex_unlock(&registry->lock);
}

int kymo_registry_descriptor(struct kymo_image *image)
{
    struct kymo_registry *registry = &image->cache->registry;
    int copy = -1;
    pthread_mutex_lock(&registry->lock);
    if (image->fd >= 0) {
        TAILQ_REMOVE(&registry->open, image, open_link);
        TAILQ_INSERT_TAIL(&registry->open, image, open_link);
        copy = fcntl(image->fd, F_DUPFD_CLOEXEC, 0);
    }
    pthread_mutex_unlock(&registry->lock);
    return copy;
}
