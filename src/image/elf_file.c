#include "image/elf_file.h"

#include <elfutils/libdwelf.h>
#include <pthread.h>

#include "base/shortage.h"

#define MAX_SEGMENTS 1024
#define MAX_NOTES (4 * KYMO_MIB)

static void start_libelf(void)
{
    elf_version(EV_CURRENT);
}

/* Whether the header leaves the count of sections, which libelf allocates for, to a wider field. */
static bool has_extended_count(int fd)
{
    union {
        Elf32_Ehdr narrow;
        Elf64_Ehdr wide;
    } header = { 0 };
    if (pread(fd, &header, sizeof(header), 0) < 0)
        return true;
    if (header.wide.e_ident[EI_CLASS] == ELFCLASS32)
        return header.narrow.e_shoff && !header.narrow.e_shnum;
    return header.wide.e_shoff && !header.wide.e_shnum;
}

Elf *kymo_elf_open(int fd)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_libelf);
    if (fd < 0 || has_extended_count(fd))
        return NULL;

    /* libelf's codes are private, so only errno tells want of memory from a bad file. */
    errno = 0;
    KYMO_AUTO_ELF Elf *elf = elf_begin(fd, ELF_C_READ, NULL);
    if (!elf)
        kymo_shortage_note(errno);
    size_t names;
    GElf_Ehdr file;
    GElf_Shdr header;
    if (!gelf_getehdr(elf, &file) || file.e_phnum > MAX_SEGMENTS ||
        (elf_getshdrstrndx(elf, &names) == 0 && gelf_getshdr(elf_getscn(elf, names), &header) &&
         (header.sh_size > KYMO_ELF_MAX_TABLE || (header.sh_flags & SHF_COMPRESSED))))
        return NULL;
    return KYMO_TAKE_PTR(elf);
}

void kymo_elf_close(Elf **elf)
{
    if (*elf && elf_errno())
        kymo_shortage_note(errno);
    elf_end(KYMO_TAKE_PTR(*elf));
}

Elf_Scn *kymo_elf_next_section(Elf *elf, Elf_Scn *previous, GElf_Shdr *header, const char **name)
{
    size_t names;
    Elf_Scn *section = elf_nextscn(elf, previous);
    if (!gelf_getshdr(section, header) || elf_getshdrstrndx(elf, &names) < 0)
        return NULL;
    *name = elf_strptr(elf, names, header->sh_name);
    if (!*name) {
        kymo_shortage_note(errno);
        *name = "";
    }
    return section;
}

Elf_Data *kymo_elf_data(Elf_Scn *section)
{
    GElf_Shdr header;
    if (!gelf_getshdr(section, &header) || header.sh_size > KYMO_ELF_MAX_TABLE)
        return NULL;
    Elf_Data *data = elf_getdata(section, NULL);
    if (!data)
        kymo_shortage_note(errno);
    return data && data->d_buf ? data : NULL;
}

Elf_Data *kymo_elf_data_named(Elf *elf, const char *name)
{
    GElf_Shdr header;
    const char *found;
    for (Elf_Scn *section = NULL; (section = kymo_elf_next_section(elf, section, &header, &found));)
        if (strcmp(found, name) == 0)
            return kymo_elf_data(section);
    return NULL;
}

bool kymo_elf_is_plt(const char *name)
{
    return strncmp(name, ".plt", 4) == 0 || strcmp(name, ".iplt") == 0;
}

static bool notes_are_small(Elf *elf)
{
    unsigned __int128 total = 0;
    GElf_Shdr header;
    for (Elf_Scn *section = NULL; gelf_getshdr(section = elf_nextscn(elf, section), &header);)
        total += header.sh_type == SHT_NOTE ? header.sh_size : 0;
    GElf_Phdr segment;
    for (int i = 0; gelf_getphdr(elf, i, &segment); i++)
        total += segment.p_type == PT_NOTE ? segment.p_filesz : 0;
    return total <= MAX_NOTES;
}

static void read_layout(Elf *elf, struct kymo_layout *out)
{
    GElf_Ehdr header;
    if (!gelf_getehdr(elf, &header))
        return;
    out->entry = header.e_entry;
    out->machine = gelf_getclass(elf) == ELFCLASS64 ? header.e_machine : EM_NONE;

    GElf_Phdr found;
    for (int i = 0; gelf_getphdr(elf, i, &found); i++) {
        struct kymo_segment segment = { found.p_offset, found.p_filesz, found.p_vaddr,
                                        found.p_flags & PF_X };
        if (found.p_type == PT_LOAD && !KYMO_ARRAY_PUSH(&out->segments, segment))
            break;
    }

    const void *bytes;
    ssize_t size = notes_are_small(elf) ? dwelf_elf_gnu_build_id(elf, &bytes) : 0;
    if (size > 0 && size <= KYMO_BUILD_ID_MAX) {
        out->build_id.size = (uint8_t)size;
        memcpy(out->build_id.bytes, bytes, (size_t)size);
    }
}

void kymo_layout_read(int fd, struct kymo_layout *out)
{
    *out = (struct kymo_layout){ 0 };
    KYMO_AUTO_ELF Elf *elf = kymo_elf_open(fd);
    read_layout(elf, out);
}

struct kymo_build_id kymo_elf_build_id(int fd)
{
    struct kymo_layout layout;
    kymo_layout_read(fd, &layout);
    free(layout.segments.items);
    return layout.build_id;
}

bool kymo_build_id_equal(const struct kymo_build_id *a, const struct kymo_build_id *b)
{
    return a->size == b->size && memcmp(a->bytes, b->bytes, a->size) == 0;
}

uint64_t kymo_layout_address(const struct kymo_layout *layout, uint64_t offset, uint64_t size)
{
    /* lld packs segments, so one page of the file can belong to several, each loaded elsewhere. */
    const struct kymo_segment *best = NULL;
    KYMO_ARRAY_FOREACH(segment, &layout->segments) {
        bool overlaps = segment->offset < offset + size && offset < segment->offset + segment->size;
        if (overlaps && (!best || (segment->executable && !best->executable)))
            best = segment;
    }
    return best ? offset - best->offset + best->address : offset;
}
