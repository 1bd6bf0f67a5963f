#include "base/units.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"

struct unit {
    const char *name;
    uint64_t scale;
};

#define DIGITS "0123456789"
#define SIZE_UNITS(prefix, shift)                                               \
    { prefix, UINT64_C(1) << (shift) }, { prefix "B", UINT64_C(1) << (shift) }, \
    {                                                                           \
        prefix "iB", UINT64_C(1) << (shift)                                     \
    }

/* The result stays below 2^62, so that callers can add it to a timestamp or double it. */
static bool parse_scaled(const char *text, const struct unit *units, uint64_t *out)
{
    size_t length = strspn(text, DIGITS ".");
    char *end;
    long double number = strtold(text, &end);
    if (!length || end != text + length)
        return false;

    end += strspn(end, " ");
    for (; units->name; units++) {
        if (strcasecmp(end, units->name) == 0 && number * units->scale < 0x1p62L) {
            *out = (uint64_t)(number * units->scale + 0.5L);
            return true;
        }
    }
    return false;
}

struct kymo_error *kymo_size_parse(const char *text, uint64_t *bytes)
{
    static const struct unit units[] = {
        { "", 1 },           { "B", 1 },          SIZE_UNITS("K", 10), SIZE_UNITS("M", 20),
        SIZE_UNITS("G", 30), SIZE_UNITS("T", 40), { NULL, 0 },
    };
    if (parse_scaled(text, units, bytes))
        return NULL;
    return kymo_error_format(KYMO_ERROR_INVALID,
                             "'%s' is not a size; write one such as 512K, 64M or 1G", text);
}

struct kymo_error *kymo_duration_parse(const char *text, uint64_t *ns)
{
    static const struct unit units[] = {
        { "ns", 1 },
        { "us", KYMO_MICROSECOND },
        { "µs", KYMO_MICROSECOND },
        { "ms", KYMO_MILLISECOND },
        { "", KYMO_SECOND },
        { "s", KYMO_SECOND },
        { "m", 60 * KYMO_SECOND },
        { "min", 60 * KYMO_SECOND },
        { "h", 3600 * KYMO_SECOND },
        { "d", 86400 * KYMO_SECOND },
        { NULL, 0 },
    };
    if (parse_scaled(text, units, ns))
        return NULL;
    return kymo_error_format(KYMO_ERROR_INVALID,
                             "'%s' is not a duration; write one such as 50ms, 10s or 2m", text);
}

struct kymo_error *kymo_number_parse(const char *text, uint64_t min, uint64_t max, uint64_t *out)
{
    errno = 0;
    uint64_t number = strtoull(text, NULL, 10);
    if (!*text || text[strspn(text, DIGITS)] || errno || number < min || number > max)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "'%s' is not a whole number from %" PRIu64 " to %" PRIu64, text,
                                 min, max);
    *out = number;
    return NULL;
}

/* Three significant digits, in the largest unit that leaves a whole part. */
static struct kymo_figure format_scaled(uint64_t amount, double step, const char *const names[4])
{
    double value = (double)amount;
    size_t unit = 0;
    for (; value >= step && unit < 3; unit++)
        value /= step;

    int decimals = unit ? (value < 99.95) + (value < 9.995) : 0;
    struct kymo_figure figure;
    snprintf(figure.text, sizeof(figure.text), "%.*f %s", decimals, value, names[unit]);
    return figure;
}

struct kymo_figure kymo_size_format(uint64_t bytes)
{
    return format_scaled(bytes, 1024, (const char *const[]){ "B", "KiB", "MiB", "GiB" });
}

struct kymo_figure kymo_duration_format(uint64_t ns)
{
    return format_scaled(ns, 1000, (const char *const[]){ "ns", "us", "ms", "s" });
}

struct kymo_figure kymo_count_format(uint64_t count)
{
    char digits[24];
    int length = snprintf(digits, sizeof(digits), "%" PRIu64, count);
    struct kymo_figure figure = { 0 };
    char *at = figure.text;
    for (int i = 0; i < length; i++) {
        if (i && (length - i) % 3 == 0)
            *at++ = ',';
        *at++ = digits[i];
    }
    return figure;
}
