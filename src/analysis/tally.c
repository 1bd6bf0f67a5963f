#include "analysis/tally.h"

#include <string.h>

void *kymo_tally_extend(void *items_pointer, size_t *count, size_t *capacity, size_t index,
                        size_t item_size)
{
    if (index >= *capacity && !kymo_array_grow(items_pointer, capacity, index + 1, item_size))
        return NULL;
    char *items;
    memcpy(&items, items_pointer, sizeof(items));
    memset(items + *count * item_size, 0, (index + 1 - *count) * item_size);
    *count = index + 1;
    return items + index * item_size;
}
