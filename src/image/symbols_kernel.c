/* The running kernel's symbols: one at a time where BPF allows, else all of /proc/kallsyms. */
#include <fcntl.h>

#include "base/clock.h"
#include "image/kernel_namer.h"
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

/* Leaves the table with the one symbol at `address`, if there is one. */
static bool ask_kernel(struct kymo_symbols *symbols, uint64_t address)
{
    struct kymo_kernel_name name = { .address = address };
    if (symbols->namer < 0 || !kymo_kernel_namer_run(symbols->namer, &name))
        return false;
    kymo_symbols_reset(symbols);
    if (strncmp(name.text, "0x", 2) == 0)
        return true;

    /* A very long name has lost its offset. */
    const char *plus = strchrnul(name.text, '+'), *digits = plus + (*plus != '\0');
    uint64_t offset = kymo_parse_hex(&digits);
    /* The kernel gives one alias, and for memcpy and the like it is the one for its boot code. */
    const char *start = name.text + (strncmp(name.text, "__pi_", 5) == 0 ? 5 : 0);
    kymo_symbols_add(symbols, (struct kymo_symbol){ address - offset, offset + 1, false, 0 }, start,
                     (size_t)(plus - start));
    kymo_symbols_sort(symbols);
    return true;
}

void kymo_symbols_update_kernel(struct kymo_symbols *symbols, uint64_t address)
{
    if (ask_kernel(symbols, address))
        return;
    if (symbols->read_ns && (kymo_symbols_find(symbols, address) ||
                             kymo_clock_now() - symbols->read_ns < REREAD_AFTER_NS))
        return;
    KYMO_AUTO_CLOSE int fd = open("/proc/kallsyms", O_RDONLY | O_CLOEXEC);
    kymo_symbols_load_kallsyms(symbols, fd);
    symbols->read_ns = kymo_clock_now();
}
