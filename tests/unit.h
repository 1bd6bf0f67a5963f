/* What every unit test includes: cmocka, seeded random numbers and checks on errors. */
#pragma once

#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "base/error.h"
#include "base/macros.h"

/* Declares a cmocka test that needs no state. */
#define TEST(name) static void name(__attribute__((unused)) void **state)

/* The next number, below `bound`, of the sequence that `*seed` started. */
static inline uint64_t random_below(uint64_t *seed, uint64_t bound)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (*seed ^ *seed >> 32) % bound;
}

static inline void assert_ok(struct kymo_error *err)
{
    if (err)
        fail_msg("unexpected error: %s", err->message);
}

/* Checks that `err` is an error whose message holds `text`, and destroys it. */
static inline void assert_error(struct kymo_error *err, const char *text)
{
    if (!err || !strstr(err->message, text))
        fail_msg("expected an error with \"%s\", got: %s", text, err ? err->message : "success");
    kymo_error_destroy(err);
}
