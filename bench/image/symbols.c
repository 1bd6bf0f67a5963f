/*
 * Prints the seconds to the first name of an ELF file or the kernel, then those of each later one.
 *
 *   bench-image-symbols FILE|kernel HEX_ADDRESS
 */
#include <err.h>
#include <stdio.h>

#include "base/clock.h"
#include "image/binary.h"

#define LOOKUPS 20000

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(2, "usage: bench-image-symbols FILE|kernel HEX_ADDRESS");
    uint64_t address = strtoull(argv[2], NULL, 16), start_ns = kymo_clock_now();

    struct kymo_image_cache *cache;
    struct kymo_error *error = kymo_image_cache_create(NULL, &cache);
    struct kymo_binary *binary = error ? NULL : kymo_binary_kernel(cache);
    if (!error && strcmp(argv[1], "kernel") != 0)
        error = kymo_binary_open(cache, argv[1], &binary);
    if (error)
        errx(1, "%s", error->message);

    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    if (!kymo_binary_symbol(binary, address, &name, NULL))
        errx(1, "%s has no name at %s", argv[1], argv[2]);
    uint64_t first_ns = kymo_clock_now();
    for (uint64_t i = 0; i < LOOKUPS; i++)
        kymo_binary_symbol(binary, address - i * 64, &name, NULL);
    printf("%.9f %.9f\n", (double)(first_ns - start_ns) / KYMO_SECOND,
           (double)(kymo_clock_now() - first_ns) / KYMO_SECOND / LOOKUPS);
    return 0;
}
