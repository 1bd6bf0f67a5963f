#include "image/symbols.h"

#include <ctype.h>

#include "image/kernel_namer.h"

/* How many symbols that start before an address are tried for one that covers it. */
#define MAX_NESTING 64
#define RADIX_BITS 11
#define LINE_BUFFER (64 * KYMO_KIB)

void kymo_symbols_reset(struct kymo_symbols *symbols)
{
    symbols->entries.count = symbols->sorted = symbols->names.size = 0;
    symbols->read_bytes = 0;
}

void kymo_symbols_add(struct kymo_symbols *symbols, struct kymo_symbol symbol, const char *name,
                      size_t length)
{
    symbol.name = (uint32_t)symbols->names.size;
    kymo_buffer_append(&symbols->names, name, length);
    kymo_buffer_append(&symbols->names, "", 1);
    if (!symbols->names.failed)
        (void)KYMO_ARRAY_PUSH(&symbols->entries, symbol);
}

static void sort_by_digit(const struct kymo_symbol *from, struct kymo_symbol *to, size_t count,
                          unsigned shift)
{
    enum {
        DIGITS = 1 << RADIX_BITS
    };
    uint32_t next[DIGITS + 1] = { 0 };
    for (size_t i = 0; i < count; i++)
        next[(from[i].start >> shift) % DIGITS + 1]++;
    for (size_t digit = 1; digit < DIGITS; digit++)
        next[digit] += next[digit - 1];
    for (size_t i = 0; i < count; i++)
        to[next[(from[i].start >> shift) % DIGITS]++] = from[i];
}

/* A stable radix sort: qsort() would be most of the cost of loading a large program. */
void kymo_symbols_sort(struct kymo_symbols *symbols)
{
    struct kymo_symbol *items = symbols->entries.items;
    size_t count = symbols->entries.count;
    uint64_t varying = 0;
    bool in_order = true;
    for (size_t i = 1; i < count; i++) {
        varying |= items[i].start ^ items[0].start;
        in_order &= items[i - 1].start <= items[i].start;
    }

    if (!in_order) {
        KYMO_AUTO_FREE struct kymo_symbol *spare = calloc(count, sizeof(*spare));
        if (!spare)
            return;
        for (unsigned shift = 0; shift < 64 && varying >> shift; shift += RADIX_BITS) {
            sort_by_digit(items, spare, count, shift);
            symbols->entries.items = spare;
            spare = items;
            items = symbols->entries.items;
        }
        symbols->entries.capacity = count;
    }
    symbols->sorted = count;
}

static const char *name_of(const struct kymo_symbols *symbols, const struct kymo_symbol *symbol)
{
    return (const char *)symbols->names.data + symbol->name;
}

/* Of aliases, the public one has the fewest underscores before it, and is the shortest. */
static bool has_better_name(const char *name, const char *other)
{
    int order = KYMO_COMPARE(strspn(name, "_"), strspn(other, "_"));
    order = order ? order : KYMO_COMPARE(strcspn(name, "@"), strcspn(other, "@"));
    return (order ? order : strcmp(name, other)) < 0;
}

static bool is_better(const struct kymo_symbols *symbols, const struct kymo_symbol *symbol,
                      const struct kymo_symbol *best)
{
    if (symbols->newest_wins)
        return symbol->name > best->name;
    if (symbol->open_ended != best->open_ended)
        return best->open_ended;
    return symbol->start == best->start &&
           has_better_name(name_of(symbols, symbol), name_of(symbols, best));
}

/* The index of the first sorted symbol that starts after `address`. */
static size_t first_after(const struct kymo_symbols *symbols, uint64_t address)
{
    size_t after = 0;
    for (size_t end = symbols->sorted; after < end;) {
        size_t middle = after + (end - after) / 2;
        if (symbols->entries.items[middle].start <= address)
            after = middle + 1;
        else
            end = middle;
    }
    return after;
}

const struct kymo_symbol *kymo_symbols_find(const struct kymo_symbols *symbols, uint64_t address)
{
    const struct kymo_symbol *items = symbols->entries.items, *best = NULL;
    for (size_t i = symbols->entries.count; symbols->newest_wins && i > symbols->sorted; i--)
        if (address - items[i - 1].start < items[i - 1].size)
            return &items[i - 1];

    size_t after = first_after(symbols, address);
    for (size_t i = after; i && after - i < MAX_NESTING; i--) {
        const struct kymo_symbol *symbol = &items[i - 1];
        bool covers = address - symbol->start < symbol->size &&
                      (!symbol->open_ended || symbol->start == items[after - 1].start);
        if (covers && (!best || is_better(symbols, symbol, best)))
            best = symbol;
    }
    return best;
}

void kymo_symbols_read_lines(struct kymo_symbols *symbols, int fd, uint64_t limit,
                             void (*parse)(struct kymo_symbols *symbols, const char *line))
{
    char text[LINE_BUFFER];
    size_t size = 0;
    ssize_t got;
    while (symbols->read_bytes < limit && (got = pread(fd, text + size, sizeof(text) - size,
                                                       (off_t)(symbols->read_bytes + size))) > 0) {
        size += (size_t)got;
        char *line = text;
        for (char *end; (end = memchr(line, '\n', (size_t)(text + size - line))); line = end + 1) {
            *end = '\0';
            parse(symbols, line);
        }
        /* A line that fills the buffer is dropped. */
        size_t used = line == text && size == sizeof(text) ? size : (size_t)(line - text);
        symbols->read_bytes += used;
        size -= used;
        memmove(text, text + used, size);
    }
}

uint64_t kymo_parse_hex(const char **text)
{
    const char *at = *text + (strncmp(*text, "0x", 2) == 0 ? 2 : 0);
    uint64_t value = 0;
    for (; isxdigit((unsigned char)*at); at++)
        value = value << 4 | (uint64_t)((*at & 0xf) + (*at >> 6) * 9);
    *text = at;
    return value;
}

static void load_symbols(struct kymo_table *table, struct kymo_image *image)
{
    struct kymo_symbols *symbols = (struct kymo_symbols *)table;
    symbols->namer = image->binary.kind == KYMO_BINARY_KERNEL ? kymo_kernel_namer_open() : -1;
    if (image->binary.kind == KYMO_BINARY_FILE)
        kymo_symbols_load_elf(symbols, image);
}

static size_t symbols_bytes(const struct kymo_table *table)
{
    const struct kymo_symbols *symbols = (const struct kymo_symbols *)table;
    return symbols->entries.count * sizeof(struct kymo_symbol) + symbols->names.size;
}

static void deinit_symbols(struct kymo_table *table)
{
    struct kymo_symbols *symbols = (struct kymo_symbols *)table;
    kymo_close_fd(&symbols->namer);
    free(symbols->entries.items);
    kymo_buffer_deinit(&symbols->names);
}

static struct kymo_symbols *lock_symbols(struct kymo_image *image)
{
    static const struct kymo_table_type type = { KYMO_TABLE_SYMBOLS, sizeof(struct kymo_symbols),
                                                 load_symbols, symbols_bytes, deinit_symbols };
    return (struct kymo_symbols *)kymo_table_lock(image, &type);
}

bool kymo_binary_symbol(struct kymo_binary *binary, uint64_t address, struct kymo_buffer *name,
                        uint64_t *start)
{
    name->size = 0;
    if (!binary || binary->kind == KYMO_BINARY_MISSING)
        return false;
    struct kymo_image *image = kymo_image_of(binary);
    struct kymo_symbols *symbols = lock_symbols(image);
    if (!symbols)
        return false;

    if (binary->kind == KYMO_BINARY_KERNEL)
        kymo_symbols_update_kernel(symbols, address);
    else if (binary->kind == KYMO_BINARY_JIT)
        kymo_symbols_update_jit(symbols, image);

    const struct kymo_symbol *symbol = kymo_symbols_find(symbols, address);
    if (symbol && binary->kind == KYMO_BINARY_JIT)
        kymo_buffer_append(name, name_of(symbols, symbol), strlen(name_of(symbols, symbol)));
    else if (symbol)
        kymo_demangle(name_of(symbols, symbol), name);
    if (symbol && start)
        *start = symbol->start;
    kymo_table_unlock(image, &symbols->table);
    return name->size && !name->failed;
}

struct kymo_range kymo_binary_symbol_range(struct kymo_binary *binary, uint64_t address)
{
    struct kymo_image *image = kymo_image_of(binary);
    struct kymo_symbols *symbols = binary->kind == KYMO_BINARY_FILE ? lock_symbols(image) : NULL;
    if (!symbols)
        return (struct kymo_range){ address, address };

    /* The answer can change only where a symbol starts or ends. */
    const struct kymo_symbol *items = symbols->entries.items;
    size_t after = first_after(symbols, address);
    struct kymo_range range = { after ? items[after - 1].start : 0,
                                after < symbols->sorted ? items[after].start : UINT64_MAX };
    for (size_t i = after; i && after - i < MAX_NESTING; i--) {
        uint64_t end = items[i - 1].start + items[i - 1].size;
        if (end <= address)
            range.start = KYMO_MAX(range.start, end);
        else
            range.end = KYMO_MIN(range.end, end);
    }
    kymo_table_unlock(image, &symbols->table);
    return range;
}
