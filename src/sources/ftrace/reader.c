#include "sources/ftrace/reader.h"

#include <fcntl.h>
#include <sys/uio.h>

struct kymo_error *kymo_cpu_reader_init(struct kymo_cpu_reader *reader,
                                        const struct kymo_instance *instance, unsigned cpu)
{
    *reader = (struct kymo_cpu_reader){
        .cpu = cpu,
        .instance = instance,
        .pipe = kymo_instance_open_cpu(instance, cpu, "trace_pipe_raw", O_RDONLY),
    };
    if (reader->pipe < 0)
        return kymo_error_from_errno(errno, "cannot open the ftrace buffer of CPU %u", cpu);
    return NULL;
}

void kymo_cpu_reader_deinit(struct kymo_cpu_reader *reader)
{
    kymo_close_fd(&reader->pipe);
}

/* A page says how much was lost before it only if it has room, so the count comes from here. */
static void count_kernel_loss(struct kymo_cpu_reader *reader)
{
    static const char *const keys[] = { "\noverrun:", "\ncommit overrun:", "\ndropped events:" };
    char text[512] = "";
    KYMO_AUTO_CLOSE int fd =
        kymo_instance_open_cpu(reader->instance, reader->cpu, "stats", O_RDONLY);
    if (fd < 0 || read(fd, text, sizeof(text) - 1) <= 0)
        return;
    uint64_t total = 0;
    for (size_t i = 0; i < KYMO_COUNT(keys); i++) {
        const char *line = strstr(text, keys[i]);
        total += line ? strtoull(line + strlen(keys[i]), NULL, 10) : 0;
    }
    if (total > reader->kernel_lost) {
        reader->pending.lost += total - reader->kernel_lost;
        reader->kernel_lost = total;
    }
}

/* The kernel gives one page for each read, but runs through a vector of them in one call. */
static size_t read_pages(struct kymo_cpu_reader *reader, const struct kymo_page_run *run)
{
    struct iovec pages[KYMO_POOL_BLOCK_PAGES];
    size_t size = reader->instance->layout.size;
    for (size_t i = 0; i < run->count; i++)
        pages[i] = (struct iovec){ run->pages + i * size, size };
    ssize_t got = readv(reader->pipe, pages, (int)run->count);
    /* A CPU that has never been online fails with ENODEV. */
    reader->has_buffer |= got >= 0 || errno == EAGAIN;
    return got > 0 ? (size_t)got / size : 0;
}

static void label_pages(struct kymo_cpu_reader *reader, const struct kymo_page_run *run,
                        size_t count, bool kept)
{
    const struct kymo_page_layout *layout = &reader->instance->layout;
    for (size_t i = 0; i < count; i++) {
        struct kymo_page page = kymo_page_open(layout, run->pages + i * layout->size);
        reader->pending.after_gap |= page.after_gap || !kept;
        if (page.after_gap)
            count_kernel_loss(reader);
        if (kept) {
            run->labels[i] = reader->pending;
            run->labels[i].stream = reader->cpu;
            reader->pending = (struct kymo_page_label){ 0 };
            continue;
        }
        for (struct kymo_record record; kymo_page_next(&page, &record);)
            reader->pending.lost++;
    }
}

/*
 * A busy CPU always has a little more, and each read of that takes a whole page of the pool. Of any
 * two pages that the kernel filled, one is over half full.
 */
static bool has_caught_up(const struct kymo_page_layout *layout, const struct kymo_page_run *run)
{
    enum {
        SHORT_PAGES = 3 /* the first may be the rest of a page that was read in part */
    };
    for (size_t back = 1; back <= SHORT_PAGES; back++) {
        if (back > run->count)
            return false;
        struct kymo_page page =
            kymo_page_open(layout, run->pages + (run->count - back) * layout->size);
        if (kymo_cursor_left(&page.entries) > layout->size / 4)
            return false;
    }
    return true;
}

void kymo_cpu_reader_drain(struct kymo_cpu_reader *reader, struct kymo_page_pool *pool,
                           size_t max_pages)
{
    for (size_t total = 0; total < max_pages;) {
        struct kymo_page_run run = kymo_page_pool_reserve(pool);
        size_t count = read_pages(reader, &run);
        label_pages(reader, &run, count, kymo_page_pool_fill(pool, count));
        if (count < run.count || has_caught_up(&reader->instance->layout, &run))
            return;
        total += count;
    }
}

uint64_t kymo_cpu_reader_finish(struct kymo_cpu_reader *reader)
{
    if (reader->has_buffer)
        count_kernel_loss(reader);
    uint64_t lost = reader->pending.lost;
    reader->pending.lost = 0;
    return lost;
}
