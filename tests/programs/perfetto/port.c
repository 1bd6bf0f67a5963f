/*
 * perfetto-port SOCKET RECORDING...
 *
 * Runs recordings on a bare producer port until a line is typed. Each is a comma-separated list
 * of NAME[=PRODUCER_PATTERN]. Every data source has its config in the file NAME.config, and a
 * buffer of its own, which is written to the file RECORDING_NUMBER.NAME.
 */
#include <err.h>
#include <event2/event.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/file.h"
#include "base/map.h"
#include "sources/perfetto/port.h"

enum {
    MOST = 4
};

struct buffer {
    char path[128];
    struct kymo_buffer config;
    char *pattern;
    struct kymo_writer writer;
    struct kymo_map sequences;
};

static struct recording {
    struct kymo_port_recording *recording;
    struct buffer buffers[MOST];
    size_t count;
} recordings[MOST];

static void check(struct kymo_error *err)
{
    if (err)
        errx(EXIT_FAILURE, "%s", err->message);
}

static void publish(void *context, unsigned index, struct kymo_block *block)
{
    struct buffer *buffer = &((struct recording *)context)->buffers[index];
    block->type->encode(&buffer->sequences, block,
                        &(struct kymo_encoding){ .writer = &buffer->writer });
    kymo_block_unref(block);
}

static void start(struct kymo_port *port, struct recording *recording, char *list)
{
    struct kymo_port_request requests[MOST];
    for (; list && recording->count < MOST; recording->count++) {
        struct buffer *buffer = &recording->buffers[recording->count];
        buffer->pattern = strsep(&list, ",");
        const char *name = strsep(&buffer->pattern, "=");
        snprintf(buffer->path, sizeof(buffer->path), "%s.config", name);
        check(kymo_file_read(AT_FDCWD, buffer->path, KYMO_MIB, &buffer->config));
        snprintf(buffer->path, sizeof(buffer->path), "%td.%s", recording - recordings, name);
        check(kymo_writer_init(&buffer->writer, creat(buffer->path, 0600), buffer->path,
                               KYMO_COMPRESS_NONE));
        requests[recording->count] = (struct kymo_port_request){
            name,
            buffer->config.data,
            buffer->config.size,
            (unsigned)recording->count,
            .producer_patterns = &buffer->pattern,
            .producer_pattern_count = buffer->pattern != NULL,
        };
    }
    struct kymo_port_recording_options options = {
        .requests = requests,
        .request_count = recording->count,
        .ring_bytes = (size_t[MOST]){ 0 },
        .buffer_count = recording->count,
        .context = recording,
        .publish = publish,
    };
    check(kymo_port_recording_create(port, &options, &recording->recording));
    kymo_port_recording_start(recording->recording);
}

static void end(struct event_base *loop, struct recording *recording)
{
    kymo_port_recording_flush(recording->recording, 0);
    while (kymo_port_recording_awaits(recording->recording, KYMO_PORT_FLUSHED))
        event_base_loop(loop, EVLOOP_ONCE);
    kymo_port_recording_stop(recording->recording);
    while (kymo_port_recording_awaits(recording->recording, KYMO_PORT_STOPPED))
        event_base_loop(loop, EVLOOP_ONCE);
    kymo_port_recording_collect(recording->recording, true);

    for (unsigned i = 0; i < recording->count; i++) {
        struct buffer *buffer = &recording->buffers[i];
        struct kymo_packet_stats stats = kymo_port_recording_stats(recording->recording, i);
        printf("%s: %" PRIu64 " packets, %" PRIu64 " lost, %" PRIu64 " patches, %" PRIu64
               " faults\n",
               buffer->path, stats.packets, stats.lost, stats.patches,
               stats.abi_violations + stats.patches_failed);
        check(kymo_writer_flush(&buffer->writer));
        kymo_writer_deinit(&buffer->writer);
        kymo_map_deinit(&buffer->sequences);
        kymo_buffer_deinit(&buffer->config);
    }
    kymo_port_recording_destroy(recording->recording);
}

static void on_input(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *ended)
{
    *(bool *)ended = true;
}

static bool all_are_served(void)
{
    for (struct recording *recording = recordings; recording < recordings + MOST; recording++)
        for (size_t i = 0; i < recording->count; i++)
            if (!kymo_port_recording_is_served(recording->recording, i))
                return false;
    return true;
}

int main(int argc, char **argv)
{
    if (argc < 3 || argc > 2 + MOST)
        errx(EXIT_FAILURE, "usage: perfetto-port SOCKET RECORDING...");
    struct event_base *loop = event_base_new();
    int listener;
    struct kymo_port *port;
    check(kymo_ipc_listen(argv[1], 0600, KYMO_IPC_NO_GROUP, &listener));
    check(kymo_port_create(&(struct kymo_port_options){ .loop = loop }, listener, &port));
    for (int i = 2; i < argc; i++)
        start(port, &recordings[i - 2], argv[i]);
    fputs("ready\n", stderr);

    bool ended = false;
    event_base_once(loop, STDIN_FILENO, EV_READ, on_input, &ended, NULL);
    while (!ended && !all_are_served())
        event_base_loop(loop, EVLOOP_ONCE);
    if (!ended)
        fputs("all served\n", stderr);
    while (!ended)
        event_base_loop(loop, EVLOOP_ONCE);
    for (int i = 2; i < argc; i++)
        end(loop, &recordings[i - 2]);
    kymo_port_destroy(port);
    event_base_free(loop);
    return EXIT_SUCCESS;
}
