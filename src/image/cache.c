#include "image/cache.h"

#include <sys/resource.h>

#include "image/debug_files.h"
#include "image/registry.h"

#define DEFAULT_MEMORY_LIMIT (256 * KYMO_MIB)
#define MAX_DEFAULT_DESCRIPTORS 4096

static size_t descriptor_limit(const struct kymo_image_options *options)
{
    struct rlimit files = { 0 };
    getrlimit(RLIMIT_NOFILE, &files);
    size_t limit = KYMO_MIN(files.rlim_cur / 4, MAX_DEFAULT_DESCRIPTORS);
    return options->descriptor_limit ? options->descriptor_limit : KYMO_MAX(limit, 1);
}

struct kymo_error *kymo_image_cache_create(const struct kymo_image_options *options,
                                           struct kymo_image_cache **out)
{
    static const struct kymo_image_options defaults;
    options = options ? options : &defaults;

    struct kymo_image_cache *cache = aligned_alloc(KYMO_CACHE_LINE, sizeof(*cache));
    if (!cache)
        return kymo_error_no_memory();
    memset(cache, 0, sizeof(*cache));

    size_t descriptors = descriptor_limit(options);
    size_t for_roots = descriptors / 4;
    kymo_residents_init(&cache->residents,
                        options->memory_limit ? options->memory_limit : DEFAULT_MEMORY_LIMIT);
    kymo_registry_init(&cache->registry, descriptors - for_roots);
    struct kymo_error *err =
        kymo_origins_init(&cache->origins, options->root ? options->root : "/", for_roots);
    if (!err)
        err = kymo_folders_create(options->folders, &cache->folders);
    if (!err && !(cache->kernel = kymo_image_create(cache, KYMO_BINARY_KERNEL, "[kernel]")))
        err = kymo_error_no_memory();
    if (err) {
        kymo_image_cache_destroy(cache);
        return err;
    }
    *out = cache;
    return NULL;
}

void kymo_image_cache_destroy(struct kymo_image_cache *cache)
{
    if (!cache)
        return;
    kymo_image_cache_clear(cache);
    kymo_image_unref(cache->kernel);
    kymo_registry_deinit(&cache->registry);
    kymo_folders_destroy(cache->folders);
    kymo_origins_deinit(&cache->origins);
    kymo_residents_deinit(&cache->residents);
    free(cache);
}

void kymo_image_cache_trim(struct kymo_image_cache *cache)
{
    kymo_registry_trim(&cache->registry);
}

struct kymo_image_usage kymo_image_cache_usage(struct kymo_image_cache *cache)
{
    struct kymo_residents *residents = &cache->residents;
    pthread_mutex_lock(&cache->registry.lock);
    struct kymo_stripe *stripe = kymo_residents_lock_read(residents);
    pthread_mutex_lock(&cache->origins.lock);
    struct kymo_image_usage usage = {
        .bytes = residents->bytes,
        .ids = cache->sections.by_id.count - cache->sections.free_ids.count,
        .mappings = residents->mappings,
        .tables = residents->queue.count - residents->mappings,
        .binaries = cache->registry.image_count - 1, /* the kernel is always there */
        .descriptors = cache->registry.descriptors + cache->origins.descriptors,
        .evictions = residents->evictions,
    };
    pthread_mutex_unlock(&cache->origins.lock);
    kymo_residents_unlock_read(stripe);
    pthread_mutex_unlock(&cache->registry.lock);
    return usage;
}
