/*
 * Times the image cache, or libipt's, on sections of this program's own file.
 *
 *   bench-image-cache kymo|libipt SECTIONS THREADS
 *
 * Prints the nanoseconds of one add, then of one 16-byte read, round robin, over all threads.
 */
#include <err.h>
#include <intel-pt.h>
#include <pthread.h>
#include <stdio.h>

#include "base/clock.h"
#include "image/binary.h"

#define FILE_PATH "/proc/self/exe"
#define SECTION_BYTES 64
#define RUN_NS (100 * KYMO_MILLISECOND)
#define BATCH 1000
#define MAX_THREADS 64

static struct kymo_image_cache *cache;
static struct kymo_binary *binary;
static struct pt_image_section_cache *peer;
static uint32_t section_count;
static pthread_barrier_t barrier;

static void check(struct kymo_error *error)
{
    if (error)
        errx(1, "%s", error->message);
}

static uint64_t address_of(uint32_t id)
{
    return (uint64_t)id << 16;
}

/* Each section has an extent of its own, so none shares a mapping. */
static void add(uint32_t id)
{
    struct kymo_section section = { binary, id % 4096, SECTION_BYTES + id / 4096, address_of(id) };
    uint32_t given;
    if (peer)
        given = (uint32_t)pt_iscache_add_file(peer, FILE_PATH, section.offset, section.size,
                                              section.address);
    else
        check(kymo_section_add(cache, &section, &given));
    if (given != id)
        errx(1, "cannot add section %u", id);
}

static void read_section(uint32_t id)
{
    uint8_t bytes[16];
    size_t size = sizeof(bytes);
    if (peer)
        size = (size_t)pt_iscache_read(peer, bytes, size, (int)id, address_of(id));
    else
        check(kymo_section_read(cache, id, address_of(id), bytes, &size));
    if (size != sizeof(bytes))
        errx(1, "cannot read section %u", id);
}

static void *read_for_a_while(void *reads_per_ns)
{
    pthread_barrier_wait(&barrier);
    uint64_t start_ns = kymo_clock_now(), elapsed_ns = 0, reads = 0;
    for (uint32_t id = 0; elapsed_ns < RUN_NS; elapsed_ns = kymo_clock_now() - start_ns) {
        for (int i = 0; i < BATCH; i++, reads++) {
            id = id == section_count ? 1 : id + 1;
            read_section(id);
        }
    }
    *(double *)reads_per_ns = (double)reads / (double)elapsed_ns;
    return NULL;
}

static double time_reads(size_t thread_count)
{
    for (uint32_t id = 1; id <= section_count; id++)
        read_section(id);

    pthread_t threads[MAX_THREADS];
    double rates[MAX_THREADS], total = 0;
    pthread_barrier_init(&barrier, NULL, (unsigned)thread_count);
    for (size_t i = 0; i < thread_count; i++)
        if (pthread_create(&threads[i], NULL, read_for_a_while, &rates[i]))
            errx(1, "cannot start a thread");
    for (size_t i = 0; i < thread_count; i++) {
        pthread_join(threads[i], NULL);
        total += rates[i];
    }
    return 1 / total;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        errx(2, "usage: bench-image-cache kymo|libipt SECTIONS THREADS");
    section_count = (uint32_t)strtoul(argv[2], NULL, 10);
    size_t thread_count = KYMO_MIN(strtoul(argv[3], NULL, 10), MAX_THREADS);

    /* Both have room to keep every section mapped. */
    check(kymo_image_cache_create(NULL, &cache));
    check(kymo_binary_open(cache, FILE_PATH, &binary));
    if (strcmp(argv[1], "libipt") == 0) {
        peer = pt_iscache_alloc(NULL);
        pt_iscache_set_limit(peer, UINT64_MAX);
    }

    uint64_t start_ns = kymo_clock_now();
    for (uint32_t id = 1; id <= section_count; id++)
        add(id);
    double add_ns = (double)(kymo_clock_now() - start_ns) / section_count;
    printf("%f %f\n", add_ns, thread_count ? time_reads(thread_count) : 0);
    return 0;
}
