#include "import/pt/raw.h"

#include <ctype.h>

#include "image/elf_file.h"

#define ONLY_ID 1
#define PAGE_BYTES UINT64_C(4096)
#define BUS_MHZ 100
#define CLOCK_SHIFT 40

/* Reads up to `room` numbers with slashes between them. Returns how many, or 0 for other text. */
static size_t parse_numbers(const char *text, uint64_t max, uint64_t *numbers, size_t room)
{
    for (size_t count = 0; count < room && isdigit((unsigned char)*text);) {
        char *end;
        errno = 0;
        numbers[count] = strtoull(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);
        if (errno || numbers[count++] > max || (*end && *end != '/'))
            return 0;
        if (!*end)
            return count;
        text = end + 1;
    }
    return 0;
}

static struct kymo_error *read_cpu(const char *text, struct kymo_pt_cpu *cpu)
{
    uint64_t numbers[3] = { 0 };
    if (text && parse_numbers(text, UINT8_MAX, numbers, 3) < 2)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "--cpu: '%s' is not a family, model and stepping as in "
                                 "/proc/cpuinfo, such as 6/85/4",
                                 text);
    *cpu = (struct kymo_pt_cpu){ (uint16_t)numbers[0], (uint8_t)numbers[1], (uint8_t)numbers[2] };
    return NULL;
}

static struct kymo_error *read_clock(const struct kymo_pt_raw *raw, struct kymo_pt_clock *clock)
{
    uint64_t mhz = 0, period = 0, ratio[2] = { 0 };
    struct kymo_error *err = NULL;
    if (raw->tsc_mhz && (err = kymo_number_parse(raw->tsc_mhz, 1, UINT8_MAX * BUS_MHZ, &mhz)))
        return kymo_error_wrap(err, "--tsc-mhz");
    if (raw->mtc_period && (err = kymo_number_parse(raw->mtc_period, 0, 15, &period)))
        return kymo_error_wrap(err, "--mtc-period");
    if (!raw->mtc_period != !raw->tsc_ctc_ratio)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "give both --mtc-period and --tsc-ctc-ratio, or neither");
    if (raw->tsc_ctc_ratio &&
        (parse_numbers(raw->tsc_ctc_ratio, UINT32_MAX, ratio, 2) < 2 || !ratio[0] || !ratio[1]))
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "--tsc-ctc-ratio: '%s' is not EBX/EAX of CPUID leaf 0x15, such "
                                 "as 200/2",
                                 raw->tsc_ctc_ratio);
    *clock = (struct kymo_pt_clock){
        .multiplier = mhz ? ((UINT64_C(1000) << CLOCK_SHIFT) + mhz - 1) / mhz : 0,
        .shift = CLOCK_SHIFT,
        .tsc_ticks = (uint32_t)ratio[0],
        .crystal_ticks = (uint32_t)ratio[1],
        .mtc_period = (uint8_t)period,
        .nominal_ratio = (uint8_t)((mhz + BUS_MHZ / 2) / BUS_MHZ),
    };
    return NULL;
}

static void map(struct kymo_pt_recording *recording, struct kymo_binary *binary,
                const struct kymo_segment *segment, uint64_t bias)
{
    uint64_t start = segment->address + bias;
    struct kymo_mapping mapping = { start, start + segment->size, segment->offset, bias, binary };
    if (mapping.end > mapping.start)
        kymo_pt_tasks_map(&recording->tasks, ONLY_ID, 0, &mapping);
    if (start >> 63)
        recording->hides_kernel = false;
}

/* `address` is that of the file's lowest page, or NULL if the file lies where it was linked. */
static struct kymo_error *map_binary(struct kymo_pt_recording *recording,
                                     struct kymo_binary *binary, const uint64_t *address)
{
    KYMO_AUTO_CLOSE int fd = kymo_binary_descriptor(binary);
    struct kymo_layout layout = { 0 };
    kymo_layout_read(fd, &layout);
    KYMO_AUTO_FREE struct kymo_segment *segments = layout.segments.items;
    if (!layout.segments.count && !address)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "%s is not an ELF program; for bare code, add @ADDRESS",
                                 binary->path);
    if (!layout.segments.count) {
        off_t size = lseek(fd, 0, SEEK_END);
        map(recording, binary, &(struct kymo_segment){ .size = (uint64_t)KYMO_MAX(size, 0) },
            *address);
        return NULL;
    }
    uint64_t lowest = UINT64_MAX;
    for (size_t i = 0; i < layout.segments.count; i++)
        lowest = KYMO_MIN(lowest, segments[i].address & ~(PAGE_BYTES - 1));
    if (!address && !lowest)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "%s can be loaded anywhere; add @ADDRESS, from its first line in "
                                 "/proc/PID/maps",
                                 binary->path);
    for (size_t i = 0; i < layout.segments.count; i++)
        if (segments[i].executable)
            map(recording, binary, &segments[i], address ? *address - lowest : 0);
    return NULL;
}

static struct kymo_error *add_image(struct kymo_pt_recording *recording,
                                    struct kymo_image_cache *cache, const char *text)
{
    uint64_t address = 0;
    const char *at = strrchr(text, '@');
    bool has_address = at && parse_numbers(at + 1, UINT64_MAX, &address, 1);
    KYMO_AUTO_FREE char *path = strndup(text, has_address ? (size_t)(at - text) : strlen(text));
    if (!path)
        return kymo_error_no_memory();
    struct kymo_binary *binary;
    struct kymo_error *err = kymo_binary_open(cache, path, &binary);
    if (err)
        return at && !has_address ? kymo_error_wrap(err, "--image (an address is like @0x401000)")
                                  : err;
    if (!recording->tasks.files.all.count)
        kymo_catalog_note_name(recording->tasks.catalog, ONLY_ID, ONLY_ID, basename(path), 1);
    err = map_binary(recording, binary, has_address ? &address : NULL);
    kymo_binary_unref(binary);
    return err;
}

struct kymo_error *kymo_pt_raw_read(const struct kymo_pt_raw *raw, struct kymo_cursor bytes,
                                    struct kymo_image_cache *cache,
                                    struct kymo_pt_recording *recording)
{
    recording->hides_kernel = recording->tasks_untimed = true;
    struct kymo_error *err = read_cpu(raw->cpu, &recording->cpu);
    if (!err)
        err = read_clock(raw, &recording->clock);
    for (size_t i = 0; !err && i < raw->image_count; i++)
        err = add_image(recording, cache, raw->images[i]);
    if (err)
        return err;
    struct kymo_pt_stream stream = { .cpu = UINT32_MAX, .tid = ONLY_ID };
    bool is_kept = kymo_pt_tasks_see(&recording->tasks, ONLY_ID, ONLY_ID, 1) &&
                   KYMO_ARRAY_PUSH(&recording->streams, stream) &&
                   kymo_pt_stream_add(recording->streams.items, bytes, 0);
    return is_kept ? NULL : kymo_error_no_memory();
}
