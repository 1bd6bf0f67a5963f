/* Compiles one row of DWARF call frame information, as libdw has interpreted it, into a rule. */
#pragma once

#include <elfutils/libdw.h>

#include "image/rules.h"

/* False if `cfi` does not cover `address`, or says something there that a rule cannot. */
bool kymo_cfi_compile(Dwarf_CFI *cfi, unsigned machine, uint64_t address, struct kymo_rule *out);
