/* Sizes, durations and counts as people type and read them. */
#pragma once

#include <stdint.h>

#include "base/error.h"

#define KYMO_KIB ((size_t)1 << 10)
#define KYMO_MIB ((size_t)1 << 20)
#define KYMO_GIB ((size_t)1 << 30)

/* "4096", "64K", "1.5 GiB", "64mb". Every prefix is binary. */
struct kymo_error *kymo_size_parse(const char *text, uint64_t *bytes);

/* "50ms", "1.5s", "2m", "1h". A bare number is seconds. */
struct kymo_error *kymo_duration_parse(const char *text, uint64_t *ns);

/* A whole number from `min` to `max`. */
struct kymo_error *kymo_number_parse(const char *text, uint64_t min, uint64_t max, uint64_t *out);

/* Returned by value, so that `kymo_size_format(n).text` can be an argument to printf. */
struct kymo_figure {
    char text[32];
};

struct kymo_figure kymo_size_format(uint64_t bytes);  /* "1.50 MiB" */
struct kymo_figure kymo_duration_format(uint64_t ns); /* "20.1 ms" */
struct kymo_figure kymo_count_format(uint64_t count); /* "1,234,567" */
