/*
 * An untrusted ELF file, read through libelf.
 *
 * libelf reads with pread() into memory of its own, so a file that shrinks or changes meanwhile
 * can give wrong bytes or an error, but no fault.
 */
#pragma once

#include <gelf.h>

#include "base/array.h"
#include "base/units.h"
#include "image/binary.h"

/* The most that is read of any one table: a sparse file costs its author nothing. */
#define KYMO_ELF_MAX_TABLE (512 * KYMO_MIB)

#define KYMO_AUTO_ELF KYMO_AUTO(kymo_elf_close)

struct kymo_segment {
    uint64_t offset, size, address;
    bool executable;
};

/* What is needed of a file before any of its tables. */
struct kymo_layout {
    struct kymo_build_id build_id;
    uint64_t entry;
    unsigned machine; /* EM_NONE unless it is a 64-bit ELF file */
    KYMO_ARRAY(struct kymo_segment) segments;
};

/* NULL unless `fd`, which stays the caller's, is an ELF file. */
Elf *kymo_elf_open(int fd);
void kymo_elf_close(Elf **elf);

/* Steps through the sections, from NULL. Fills in the header and the name. */
Elf_Scn *kymo_elf_next_section(Elf *elf, Elf_Scn *previous, GElf_Shdr *header, const char **name);

/* The contents of a section, owned by its file; NULL if there are none, or too many. */
Elf_Data *kymo_elf_data(Elf_Scn *section);
Elf_Data *kymo_elf_data_named(Elf *elf, const char *name);

/* Whether a section of this name holds the stubs of calls to other files. */
bool kymo_elf_is_plt(const char *name);

struct kymo_build_id kymo_elf_build_id(int fd);
bool kymo_build_id_equal(const struct kymo_build_id *a, const struct kymo_build_id *b);

/* Leaves `out` empty if `fd` is no ELF file. The caller frees the segments. */
void kymo_layout_read(int fd, struct kymo_layout *out);

/* The address of the byte at `offset`, as a mapping of `size` bytes from there loads it. */
uint64_t kymo_layout_address(const struct kymo_layout *layout, uint64_t offset, uint64_t size);
