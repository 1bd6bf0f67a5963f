#include "recorder/preamble.h"

#include <stdio.h>
#include <sys/utsname.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "trace/track.h"

struct kymo_figure kymo_wall_time(uint64_t time_ns, const char *format)
{
    uint64_t wall_ns = kymo_clock_read(CLOCK_REALTIME) - kymo_clock_now() + time_ns;
    time_t seconds = (time_t)(wall_ns / KYMO_SECOND);
    struct tm fields;
    struct kymo_figure figure;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    size_t length = strftime(figure.text, sizeof(figure.text), format, gmtime_r(&seconds, &fields));
#pragma GCC diagnostic pop
    snprintf(figure.text + length, sizeof(figure.text) - length, ".%03uZ",
             (unsigned)(wall_ns % KYMO_SECOND / KYMO_MILLISECOND));
    return figure;
}

void kymo_target_describe(const struct kymo_target *target, struct kymo_buffer *out)
{
    switch (target->kind) {
    case KYMO_TARGET_COMMAND:
        for (char *const *word = target->argv; *word; word++) {
            kymo_buffer_append(out, " ", word != target->argv);
            kymo_text_append_shell_word(out, *word);
        }
        break;
    case KYMO_TARGET_PROCESS:
        kymo_buffer_printf(out, "pid %d", target->pid);
        break;
    case KYMO_TARGET_CGROUP:
        kymo_buffer_printf(out, "%s", target->cgroup);
        break;
    case KYMO_TARGET_MACHINE:
        kymo_buffer_printf(out, "the machine");
        break;
    }
}

bool kymo_preamble_lists(const struct kymo_preamble *preamble, unsigned source,
                         struct kymo_counts counts)
{
    const struct kymo_source_type *type = preamble->sources[source];
    return type && (!type->only_if_fed || counts.events || counts.lost);
}

/* Without the kernel's release, Perfetto misreads the states of threads. */
static void write_system(const struct utsname *system, struct kymo_writer *writer)
{
    struct kymo_buffer *out = &writer->packets;
    size_t packet = kymo_packet_begin(writer, KYMO_SEQUENCE_PLAIN, 0);
    size_t info = kymo_proto_begin(out, PB_PACKET_SYSTEM_INFO);
    size_t names = kymo_proto_begin(out, PB_SYSTEM_UTSNAME);
    kymo_proto_string(out, PB_UTSNAME_SYSNAME, system->sysname);
    kymo_proto_string(out, PB_UTSNAME_VERSION, system->version);
    kymo_proto_string(out, PB_UTSNAME_RELEASE, system->release);
    kymo_proto_string(out, PB_UTSNAME_MACHINE, system->machine);
    kymo_proto_end(out, names);
    kymo_proto_string(out, PB_SYSTEM_SERVICE_VERSION, "kymo " KYMO_VERSION);
    kymo_proto_end(out, info);
    kymo_packet_end(writer, packet);
}

static void write_recording(const struct kymo_preamble *preamble, const char *host,
                            struct kymo_encoding *encoding)
{
    KYMO_AUTO_BUFFER struct kymo_buffer boot_id = { 0 }, target = { 0 }, sources = { 0 };
    if (!preamble->elsewhere)
        kymo_error_destroy(
            kymo_file_read(AT_FDCWD, "/proc/sys/kernel/random/boot_id", 64, &boot_id));
    boot_id.size = strcspn(kymo_buffer_text(&boot_id), "\n");
    kymo_target_describe(preamble->target, &target);
    for (unsigned i = 0; i < KYMO_SOURCES_MAX; i++)
        if (kymo_preamble_lists(preamble, i, (struct kymo_counts){ 0 }))
            kymo_buffer_printf(&sources, "%s%s", sources.size ? "," : "",
                               preamble->sources[i]->name);
    struct kymo_figure wall_time = kymo_wall_time(encoding->from_ns, KYMO_ISO_8601);

    struct kymo_annotation annotations[KYMO_LABELS_MAX + 8] = {
        { "version", .text = KYMO_VERSION },
        { "host", .text = host },
        { "boot_id", .text = kymo_buffer_text(&boot_id) },
        { "wall_time", .text = preamble->elsewhere ? "" : wall_time.text },
        { "target", .text = kymo_buffer_text(&target) },
        { "target_pid", .number = preamble->target->pid },
        { "sources", .text = kymo_buffer_text(&sources) },
    };
    size_t count = 0;
    while (annotations[count].name)
        count++;

    char keys[KYMO_LABELS_MAX][sizeof("label.") + KYMO_LABEL_KEY_MAX];
    for (size_t i = 0; i < preamble->label_count; i++) {
        const char *label = preamble->labels[i];
        int length = (int)strcspn(label, "=");
        snprintf(keys[i], sizeof(keys[i]), "label.%.*s", length, label);
        annotations[count++] = (struct kymo_annotation){ keys[i], .text = label + length + 1 };
    }
    kymo_own_event_write(encoding, "recording", encoding->from_ns, annotations, count);
}

void kymo_own_event_write(struct kymo_encoding *encoding, const char *name, uint64_t time_ns,
                          const struct kymo_annotation *annotations, size_t count)
{
    struct kymo_track_event event = {
        .type = PB_TYPE_INSTANT,
        .track_uuid = encoding->own_track_uuid,
        .time_ns = time_ns,
        .name = name,
        .category = "kymo",
        .annotations = annotations,
        .annotation_count = count,
    };
    kymo_track_write(encoding->writer, &event);
}

void kymo_preamble_write(const struct kymo_preamble *preamble, struct kymo_encoding *encoding)
{
    struct utsname system;
    if (preamble->elsewhere)
        system = *preamble->elsewhere;
    else
        uname(&system);
    write_system(&system, encoding->writer);
    encoding->own_track_uuid = kymo_writer_new_uuid(encoding->writer);
    kymo_track_describe(encoding->writer, encoding->own_track_uuid, 0, "kymo");
    write_recording(preamble, system.nodename, encoding);
}
