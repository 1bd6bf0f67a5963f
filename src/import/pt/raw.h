/* Makes a recording of bare Intel PT packets, with what the user says of their code and CPU. */
#pragma once

#include "import/pt/recording.h"

/* Each text is as the user typed it. What is not known is NULL or 0. */
struct kymo_pt_raw {
    const char *const *images; /* FILE or FILE@ADDRESS */
    size_t image_count;
    const char *cpu; /* FAMILY/MODEL[/STEPPING] */
    const char *tsc_mhz, *mtc_period;
    const char *tsc_ctc_ratio; /* N/D */
};

/* The recording borrows the bytes. Its one thread has id 1. */
struct kymo_error *kymo_pt_raw_read(const struct kymo_pt_raw *raw, struct kymo_cursor bytes,
                                    struct kymo_image_cache *cache,
                                    struct kymo_pt_recording *recording);
