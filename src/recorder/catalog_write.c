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

struct tasks {
    struct task **items;
    size_t count, capacity;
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

static void put_tree(const struct group *group, bool arguments, struct kymo_writer *writer)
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
    size_t end = arguments ? group->command_size : KYMO_MIN(group->command_size, 1);
    for (size_t at = 0; at < end; at += strlen(group->command + at) + 1)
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

/*
 * Refers to each wanted task, so that it outlasts the lock. The map's order differs between runs,
 * and an import must give the same bytes each time.
 */
static void gather(struct kymo_catalog *catalog, uint64_t from_ns, uint64_t version,
                   struct kymo_writer *writer, struct tasks *wanted)
{
    KYMO_MAP_FOREACH(slot, &catalog->tasks)
        for (struct task *task = slot->pointer; task; task = task->older) {
            if (!is_wanted(task, from_ns, version))
                continue;
            if (KYMO_ARRAY_PUSH(wanted, task))
                kymo_thread_ref(&task->entry);
            else
                kymo_writer_out_of_memory(writer);
        }
    KYMO_ARRAY_SORT(wanted, by_start);
}

static void put_process(struct group *group, bool arguments, struct kymo_writer *writer)
{
    put_process_track(group, writer);
    if (group->command || *group->main->name) {
        put_tree(group, arguments, writer);
        group->written = true;
    }
}

/* A dump opens with every task of its window, which in one batch would take megabytes. */
static void commit_unlocked(struct kymo_catalog *catalog, struct kymo_writer *writer)
{
    if (writer->packets.size < KYMO_WRITER_BATCH)
        return;
    pthread_mutex_unlock(&catalog->lock);
    kymo_writer_commit(writer);
    pthread_mutex_lock(&catalog->lock);
}

void kymo_catalog_write_changes(struct kymo_catalog *catalog, uint64_t from_ns, bool arguments,
                                struct kymo_writer *writer, uint64_t *version)
{
    struct tasks wanted = { 0 };
    pthread_mutex_lock(&catalog->lock);
    if (*version != catalog->version)
        gather(catalog, from_ns, *version, writer, &wanted);
    *version = catalog->written_version = catalog->version;
    KYMO_ARRAY_FOREACH(task, &wanted) {
        if (task_is_main(*task))
            put_process((*task)->group, arguments, writer);
        commit_unlocked(catalog, writer);
    }
    KYMO_ARRAY_FOREACH(task, &wanted) {
        put_thread_track(*task, writer);
        kymo_thread_unref(&(*task)->entry);
        commit_unlocked(catalog, writer);
    }
    pthread_mutex_unlock(&catalog->lock);
    kymo_writer_commit(writer);
    free(wanted.items);
}
