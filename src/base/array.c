#include "base/array.h"

#include <string.h>

#include "base/macros.h"

/* Less than this is not worth giving back. */
#define KEPT_BYTES ((size_t)64 << 10)

static bool resize(void *items_pointer, size_t *capacity, size_t wanted, size_t item_size)
{
    void *items;
    memcpy(&items, items_pointer, sizeof(items));
    items = reallocarray(items, wanted, item_size);
    if (!items)
        return false;
    memcpy(items_pointer, &items, sizeof(items));
    *capacity = wanted;
    return true;
}

bool kymo_array_grow(void *items_pointer, size_t *capacity, size_t needed, size_t item_size)
{
    return resize(items_pointer, capacity, KYMO_MAX(needed, KYMO_MAX(*capacity * 2, 4)), item_size);
}

void kymo_array_trim(void *items_pointer, size_t *capacity, size_t count, size_t item_size)
{
    if (*capacity * item_size > KEPT_BYTES && count < *capacity / 8)
        resize(items_pointer, capacity, *capacity / 2, item_size);
}
