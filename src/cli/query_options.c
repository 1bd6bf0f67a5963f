#include "cli/query_options.h"

#include <sys/stat.h>

#include "base/clock.h"
#include "image/binary.h"

#define PROGRESS_AFTER_NS (300 * KYMO_MILLISECOND)
/* That is some megabytes, or some million events. */
#define PROGRESS_AFTER_STEPS 128
#define PROGRESS_EVERY_NS (100 * KYMO_MILLISECOND)

static struct kymo_strings processes, symbol_folders;
static struct kymo_moment from, to;
static const char *event;

static struct kymo_error *parse_moment(const char *text, void *place)
{
    struct kymo_moment *moment = place;
    *moment = (struct kymo_moment){ .is_set = true, .from_end = *text == '-' };
    return kymo_duration_parse(text + moment->from_end, &moment->offset_ns);
}

const struct kymo_option kymo_query_options[] = {
    { "process", 0, "NAME|PID", "only this process; may be repeated", kymo_option_texts,
      &processes },
    { "event", 0, "NAME", "the samples of this event (default: a clock or cycles, else the first)",
      kymo_option_text, &event },
    { "from", 0, "TIME", "start this long into the trace; -2s is 2 s before its end", parse_moment,
      &from },
    { "to", 0, "TIME", "stop there, likewise", parse_moment, &to },
    { "symbols", 0, "DIR", "name stripped frames from the files under DIR; may be repeated",
      kymo_option_texts, &symbol_folders },
    { 0 },
};

static struct kymo_binary *find_binary(struct kymo_cli_query *query, const char *hex)
{
    size_t length = strlen(hex);
    if (length / 2 > KYMO_BUILD_ID_MAX || !KYMO_ARRAY_RESERVE(&query->binaries, 1))
        return NULL;
    bool is_new;
    uint32_t id = kymo_intern_add(&query->build_ids, hex, length, &is_new);
    if (is_new) {
        struct kymo_build_id build_id = { .size = (uint8_t)(length / 2) };
        for (size_t i = 0; i < build_id.size; i++)
            build_id.bytes[i] =
                (uint8_t)strtoul((char[]){ hex[2 * i], hex[2 * i + 1], 0 }, NULL, 16);
        query->binaries.items[query->binaries.count++] = kymo_binary_find(query->images, &build_id);
    }
    return id ? query->binaries.items[id - 1] : NULL;
}

static bool name_frame(void *context, const char *build_id, uint64_t address,
                       struct kymo_buffer *name)
{
    struct kymo_binary *binary = find_binary(context, build_id);
    return binary && kymo_binary_symbol(binary, address, name, NULL);
}

/* The line is wiped when a reading ends, so that what is printed next starts clean. */
static void show_progress(void *context, double share)
{
    struct kymo_cli_query *query = context;
    uint64_t now_ns = kymo_clock_now();
    if (++query->steps == PROGRESS_AFTER_STEPS)
        query->next_progress_ns = now_ns;
    if (share >= 1 && query->shows_progress) {
        fputs("\r\033[K", stderr);
        query->shows_progress = false;
    } else if (share < 1 && now_ns >= query->next_progress_ns) {
        fprintf(stderr, "\rkymo: reading the trace, %.0f%%\033[K", share * 100);
        query->next_progress_ns = now_ns + PROGRESS_EVERY_NS;
        query->shows_progress = true;
    }
}

static struct kymo_error *open_symbols(struct kymo_cli_query *query)
{
    KYMO_ARRAY_FOREACH(folder, &symbol_folders) {
        struct stat status;
        if (stat(*folder, &status) != 0)
            return kymo_error_from_errno(errno, "--symbols %s", *folder);
        if (!S_ISDIR(status.st_mode))
            return kymo_error_format(KYMO_ERROR_INVALID,
                                     "--symbols %s: name the folder that holds the file", *folder);
    }
    if (!KYMO_ARRAY_RESERVE(&symbol_folders, 1))
        return kymo_error_no_memory();
    symbol_folders.items[symbol_folders.count] = NULL;
    query->query.hooks.name_frame = name_frame;
    return kymo_image_cache_create(&(struct kymo_image_options){ .folders = symbol_folders.items },
                                   &query->images);
}

struct kymo_error *kymo_cli_query_init(struct kymo_cli_query *query, const char *path)
{
    query->query = (struct kymo_query){
        .path = path,
        .processes = processes.items,
        .process_count = processes.count,
        .event = event,
        .from = from,
        .to = to,
        .hooks = { .progress = isatty(STDERR_FILENO) ? show_progress : NULL, .context = query },
    };
    query->next_progress_ns = kymo_clock_now() + PROGRESS_AFTER_NS;
    return symbol_folders.count ? open_symbols(query) : NULL;
}

void kymo_cli_query_deinit(struct kymo_cli_query *query)
{
    KYMO_ARRAY_FOREACH(binary, &query->binaries)
        if (*binary)
            kymo_binary_unref(*binary);
    free(query->binaries.items);
    kymo_intern_deinit(&query->build_ids);
    kymo_image_cache_destroy(query->images);
}
