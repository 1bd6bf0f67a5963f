/* The running kernel's symbols, from /proc/kallsyms. */
#include <fcntl.h>

#include "base/clock.h"
#include "image/symbols.h"

/* kallsyms gives no sizes. Code further than this from a symbol is of something that came later. */
#define MAX_FUNCTION (64 * KYMO_KIB)
#define REREAD_AFTER_NS (60 * KYMO_SECOND)

/* "ffffffff81000000 T name", then "\t[module]" outside the kernel proper. */
static void parse_line(struct kymo_symbols *symbols, const char *line)
{
    uint64_t start = kymo_parse_hex(&line);
    /* Every address is 0 for those who may not see them. */
    if (!start || line[0] != ' ' || !line[1] || line[2] != ' ')
        return;
    const char *name = line + 3;
    char type = (char)(line[1] | 0x20);
    /* __pfx_ labels the padding before each function. */
    if ((type == 't' || type == 'w') && strncmp(name, "__pfx_", 6) != 0)
        kymo_symbols_add(symbols, (struct kymo_symbol){ start, MAX_FUNCTION, true, 0 }, name,
                         (size_t)(strchrnul(name, '\t') - name));
}

void kymo_symbols_load_kallsyms(struct kymo_symbols *symbols, int fd)
{
    kymo_symbols_reset(symbols);
    kymo_symbols_read_lines(symbols, fd, KYMO_ELF_MAX_TABLE, parse_line);
    kymo_symbols_sort(symbols);
}

void kymo_symbols_update_kernel(struct kymo_symbols *symbols, uint64_t address)
{
    if (symbols->read_ns && (kymo_symbols_find(symbols, address) ||
                             kymo_clock_now() - symbols->read_ns < REREAD_AFTER_NS))
        return;
    KYMO_AUTO_CLOSE int fd = open("/proc/kallsyms", O_RDONLY | O_CLOEXEC);
    kymo_symbols_load_kallsyms(symbols, fd);
    symbols->read_ns = kymo_clock_now();
}
