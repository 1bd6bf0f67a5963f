/* Keeps the tables derived from binaries among the cache's residents. */
#include "image/internal.h"

/* Growth is charged in steps, since that takes the write lock. */
#define CHARGE_STEP (4 * KYMO_KIB)

static void deinit_table(struct kymo_resident *resident)
{
    struct kymo_table *table = (struct kymo_table *)resident;
    table->type->deinit(table);
    pthread_mutex_destroy(&table->lock);
}

static struct kymo_table *create_table(struct kymo_image *image, const struct kymo_table_type *type)
{
    struct kymo_residents *residents = &image->cache->residents;
    struct kymo_resident **slot = &image->tables[type->slot];

    kymo_residents_lock_write(residents);
    struct kymo_table *table = kymo_resident_use(slot, &residents->stripes[0]);
    if (!table && (table = kymo_resident_create(type->size, deinit_table))) {
        table->type = type;
        pthread_mutex_init(&table->lock, NULL);
        /* One that cannot be kept still serves this caller. */
        kymo_residents_admit(residents, &table->resident, slot);
    }
    kymo_residents_unlock_write(residents);
    return table;
}

struct kymo_table *kymo_table_lock(struct kymo_image *image, const struct kymo_table_type *type)
{
    struct kymo_stripe *stripe = kymo_residents_lock_read(&image->cache->residents);
    struct kymo_table *table = kymo_resident_use(&image->tables[type->slot], stripe);
    kymo_residents_unlock_read(stripe);
    if (!table && !(table = create_table(image, type)))
        return NULL;

    pthread_mutex_lock(&table->lock);
    if (!table->loaded) {
        type->load(table, image);
        table->loaded = true;
    }
    return table;
}

void kymo_table_unlock(struct kymo_image *image, struct kymo_table *table)
{
    size_t bytes = (table->type->size + table->type->bytes(table) + CHARGE_STEP - 1) & -CHARGE_STEP;
    if (bytes != table->charged_bytes) {
        struct kymo_residents *residents = &image->cache->residents;
        table->charged_bytes = bytes;
        kymo_residents_lock_write(residents);
        kymo_residents_resize(residents, &table->resident, bytes);
        kymo_residents_unlock_write(residents);
    }
    pthread_mutex_unlock(&table->lock);
    kymo_resident_unref(&table->resident);
}
