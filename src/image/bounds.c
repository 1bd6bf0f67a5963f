#include "image/bounds.h"

#include <dwarf.h>

#include "base/cursor.h"
#include "image/elf_file.h"

/* The first bytes of .eh_frame_hdr as linkers write it: its version, and how it encodes the rest.
 */
static const uint8_t usual_header[] = { 1, DW_EH_PE_pcrel | DW_EH_PE_sdata4, DW_EH_PE_udata4,
                                        DW_EH_PE_datarel | DW_EH_PE_sdata4 };

struct section {
    struct kymo_cursor bytes;
    uint64_t address;
};

static struct section find_section(Elf *elf, const char *wanted)
{
    GElf_Shdr header;
    const char *name;
    for (Elf_Scn *section = NULL;
         (section = kymo_elf_next_section(elf, section, &header, &name));) {
        const Elf_Data *data = strcmp(name, wanted) == 0 ? kymo_elf_data(section) : NULL;
        if (data && data->d_buf)
            return (struct section){ kymo_cursor_over(data->d_buf, data->d_size), header.sh_addr };
    }
    return (struct section){ 0 };
}

static uint64_t read_relative(struct kymo_cursor *in, uint64_t base)
{
    return base + (uint64_t)(int32_t)kymo_cursor_u32(in);
}

/* 0 unless the entry at `address` gives the same start, which shows that its fields are 4 bytes. */
static uint64_t read_size(struct section frames, uint64_t address, uint64_t start)
{
    const uint64_t skipped = 8; /* its length, and the way to its common part */
    kymo_cursor_bytes(&frames.bytes, address + skipped - frames.address);
    bool agrees = read_relative(&frames.bytes, address + skipped) == start;
    return agrees ? kymo_cursor_u32(&frames.bytes) : 0;
}

bool kymo_bounds_read(int fd, struct kymo_bounds *out)
{
    KYMO_AUTO_ELF Elf *elf = kymo_elf_open(fd);
    if (!elf)
        return true;
    struct section index = find_section(elf, ".eh_frame_hdr");
    const uint8_t *header = kymo_cursor_bytes(&index.bytes, sizeof(usual_header));
    if (!header || memcmp(header, usual_header, sizeof(usual_header)) != 0)
        return true;
    struct section frames = find_section(elf, ".eh_frame");
    kymo_cursor_u32(&index.bytes); /* the address of those */

    uint64_t end = 0;
    for (uint32_t count = kymo_cursor_u32(&index.bytes); count && !index.bytes.failed; count--) {
        uint64_t start = read_relative(&index.bytes, index.address);
        uint64_t size = read_size(frames, read_relative(&index.bytes, index.address), start);
        if (start < end || start + size <= start)
            continue;
        end = start + size;
        if (!KYMO_ARRAY_PUSH(&out->functions, (struct kymo_range){ start, end }))
            return false;
    }
    return true;
}

bool kymo_bounds_find(const struct kymo_bounds *bounds, uint64_t address, struct kymo_range *range)
{
    *range = (struct kymo_range){ 0, UINT64_MAX };
    for (size_t low = 0, high = bounds->functions.count; low < high;) {
        size_t middle = low + (high - low) / 2;
        struct kymo_range function = bounds->functions.items[middle];
        if (address < function.start) {
            range->end = function.start;
            high = middle;
        } else if (address >= function.end) {
            range->start = function.end;
            low = middle + 1;
        } else {
            *range = function;
            return true;
        }
    }
    return false;
}
