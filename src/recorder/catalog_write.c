/*
 * Writes entries as packets, on any thread.
 *
 * Perfetto sorts packets by time and looks ids up as it goes, and it takes a second track for an
 * id as reuse of that id. So every entry has a track, and all its packets carry its start time.
 */
#include "recorder/catalog_entries.h"

enum {
    PB_TREE_PROCESS_START = 7
};

/* These append to the writer without committing, which might write to the disk under the lock. */

static void put_process_track(const struct group *group, struct kymo_writer *writer)
{
    struct kymo_buffer *out = &writer->packets;
    size_t packet = kymo_packet_begin(writer, KYMO_SEQUENCE_PLAIN, group->main->start_ns);
    size_t track = kymo_proto_begin(out, PB_PACKET_TRACK_DESCRIPTOR);
    kymo_proto_uint(out, PB_TRACK_UUID, group->track_uuid);
    size_t process = kymo_proto_begin(out, PB_TRACK_PROCESS);
    kymo_proto_int(out, PB_TRACK_PROCESS_PID, group->main->entry.pid);
    const char *name = group->command ? group->command : group->main->name;
    if (*name)
        kymo_proto_string(out, PB_TRACK_PROCESS_NAME, name);
    kymo_proto_end(out, process);
    kymo_proto_end(out, track);
    kymo_proto_end(out, packet);
}

static void put_thread_track(const struct task *task, struct kymo_writer *writer)
{
    struct kymo_buffer *out = &writer->packets;
    size_t packet = kymo_packet_begin(writer, KYMO_SEQUENCE_PLAIN, task->start_ns);
    size_t track = kymo_proto_begin(out, PB_PACKET_TRACK_DESCRIPTOR);
    kymo_proto_uint(out, PB_TRACK_UUID, task->entry.track_uuid);
    kymo_proto_uint(out, PB_TRACK_PARENT_UUID, task->group->track_uuid);
    size_t thread = kymo_proto_begin(out, PB_TRACK_THREAD);
    kymo_proto_int(out, PB_TRACK_THREAD_PID, task->entry.pid);
    kymo_proto_int(out, PB_TRACK_THREAD_TID, task->entry.tid);
    if (*task->name)
        kymo_proto_string(out, PB_TRACK_THREAD_NAME, task->name);
    kymo_proto_end(out, thread);
    kymo_proto_end(out, track);
    kymo_proto_end(out, packet);
}

static void put_tree(const struct group *group, struct kymo_writer *writer)
{
    const struct task *main = group->main;
    struct kymo_buffer *out = &writer->packets;
    size_t packet = kymo_packet_begin(writer, KYMO_SEQUENCE_PLAIN, main->start_ns);
    size_t tree = kymo_proto_begin(out, PB_PACKET_PROCESS_TREE);
    size_t process = kymo_proto_begin(out, PB_TREE_PROCESS);
    kymo_proto_int(out, PB_TREE_PROCESS_PID, main->entry.pid);
    kymo_proto_int(out, PB_TREE_PROCESS_PPID, group->parent ? group->parent->main->entry.pid : 0);
    if (!group->command)
        kymo_proto_string(out, PB_TREE_PROCESS_CMDLINE, main->name);
    for (size_t at = 0; at < group->command_size; at += strlen(group->command + at) + 1)
        kymo_proto_string(out, PB_TREE_PROCESS_CMDLINE, group->command + at);
    if (group->user != KYMO_USER_UNKNOWN)
        kymo_proto_uint(out, PB_TREE_PROCESS_UID, group->user);
    kymo_proto_uint(out, PB_TREE_PROCESS_START, group->birth_ns ? group->birth_ns : main->start_ns);
    kymo_proto_end(out, process);
    kymo_proto_end(out, tree);
    kymo_proto_end(out, packet);
}

static void describe(const struct group *group, const struct task *task, struct kymo_writer *writer)
{
    pthread_mutex_lock(&group->catalog->lock);
    put_process_track(group, writer);
    if (task)
        put_thread_track(task, writer);
    pthread_mutex_unlock(&group->catalog->lock);
    kymo_writer_commit(writer);
}

void kymo_process_describe(const struct kymo_process *process, struct kymo_writer *writer)
{
    describe(KYMO_CONTAINER_OF(process, struct program, entry)->group, NULL, writer);
}

void kymo_thread_describe(const struct kymo_thread *thread, struct kymo_writer *writer)
{
    const struct task *task = KYMO_CONTAINER_OF(thread, struct task, entry);
    describe(task->group, task, writer);
}

static bool is_wanted(const struct task *task, uint64_t from_ns, uint64_t version)
{
    const struct group *group = task->group;
    if (group->unplaced)
        return false;
    if (!task_is_main(task))
        return task->version > version && task->end_ns >= from_ns;
    return KYMO_MAX(task->version, group->version) > version &&
           (group->live_tasks || group->children || group->end_ns >= from_ns);
}

static int by_start(const void *left, const void *right)
{
    const struct task *a = *(struct task *const *)left, *b = *(struct task *const *)right;
    return a->start_ns != b->start_ns ? KYMO_COMPARE(a->start_ns, b->start_ns)
                                      : KYMO_COMPARE(a->entry.track_uuid, b->entry.track_uuid);
}

/* The map's order differs between runs, and an import must give the same bytes each time. */
static void put_changes(struct kymo_catalog *catalog, uint64_t from_ns, uint64_t version,
                        struct kymo_writer *writer)
{
    KYMO_ARRAY(struct task *) wanted = { 0 };
    KYMO_MAP_FOREACH(slot, &catalog->tasks)
        for (struct task *task = slot->pointer; task; task = task->older)
            if (is_wanted(task, from_ns, version) && !KYMO_ARRAY_PUSH(&wanted, task))
                kymo_writer_out_of_memory(writer);
    if (wanted.count)
        qsort(wanted.items, wanted.count, sizeof(struct task *), by_start);

    for (size_t i = 0; i < wanted.count; i++) {
        const struct task *task = wanted.items[i];
        if (!task_is_main(task))
            continue;
        put_process_track(task->group, writer);
        if (task->group->command || *task->name) {
            put_tree(task->group, writer);
            task->group->written = true;
        }
    }
    for (size_t i = 0; i < wanted.count; i++)
        put_thread_track(wanted.items[i], writer);
    free(wanted.items);
}

void kymo_catalog_write_changes(struct kymo_catalog *catalog, uint64_t from_ns,
                                struct kymo_writer *writer, uint64_t *version)
{
    pthread_mutex_lock(&catalog->lock);
    if (*version != catalog->version)
        put_changes(catalog, from_ns, *version, writer);
    *version = catalog->written_version = catalog->version;
    pthread_mutex_unlock(&catalog->lock);
    kymo_writer_commit(writer);
}
