/* Tells the user what a decoded recording lacks, and how to get it. */
#pragma once

#include "import/pt/convert.h"

void kymo_pt_give_notices(const struct kymo_pt_recording *recording,
                          const struct kymo_pt_summary *summary, bool is_raw,
                          void (*say)(const char *format, ...) KYMO_PRINTF(1, 2));
