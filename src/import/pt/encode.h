/* Writes spooled slices to a trace, encoding and compressing each chunk on any of the threads. */
#pragma once

#include "import/pt/spool.h"
#include "recorder/output.h"

/* Adds the slices that it leaves out to `*too_deep`. */
struct kymo_error *kymo_pt_encode(const struct kymo_pt_spool *spool, unsigned threads,
                                  struct kymo_output *output, uint64_t *too_deep);
