#include "import/perf_file.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/units.h"

enum {
    PIPE_HEADER_SIZE = 16,
    FILE_HEADER_SIZE = 104,
    SECTION_SIZE = 16,
    FEATURE_WORDS = 4,
    BUILD_ID_ROOM = 20,
    MISC_BUILD_ID_SIZE = 1 << 15,
    UPDATE_NAME = 2,
    AUXTRACE_INTEL_PT = 1,
    BUFFERS_PER_RELEASE = 16,
};

enum feature {
    FEATURE_BUILD_ID = 2,
    FEATURE_HOSTNAME = 3,
    FEATURE_OSRELEASE = 4,
    FEATURE_ARCH = 6,
    FEATURE_CPUID = 9,
    FEATURE_EVENT_DESC = 12,
    FEATURE_DIR_FORMAT = 24,
};

static struct kymo_error *damaged(const char *part)
{
    return kymo_error_format(KYMO_ERROR_INVALID,
                             "the file is damaged: bad size in %s; copy or record it again", part);
}

static struct kymo_error *in_parts(void)
{
    return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                             "it is a folder, or part of one, as `perf record --threads` writes; "
                             "make one file of it with `perf inject -i FOLDER -o FILE`");
}

static struct kymo_error *spool(int fd, int *out)
{
    struct kymo_error *err = kymo_file_temporary(out);
    if (err)
        return err;
    char chunk[64 * KYMO_KIB];
    for (ssize_t got = 0; kymo_fd_write_all(*out, chunk, (size_t)got);) {
        got = TEMP_FAILURE_RETRY(read(fd, chunk, sizeof(chunk)));
        if (got <= 0)
            return got ? kymo_error_from_errno(errno, "cannot read it") : NULL;
    }
    return kymo_error_from_errno(errno, "cannot keep a temporary copy (TMPDIR chooses where)");
}

struct kymo_error *kymo_perf_file_init_bare(struct kymo_perf_file *file, int fd)
{
    *file = (struct kymo_perf_file){ .system.sysname = "Linux" };
    struct stat info;
    if (fstat(fd, &info) < 0)
        return kymo_error_from_errno(errno, "cannot read it");
    if (S_ISDIR(info.st_mode))
        return in_parts();
    KYMO_AUTO_CLOSE int copy = -1;
    if (S_ISFIFO(info.st_mode) || S_ISSOCK(info.st_mode)) {
        struct kymo_error *err = spool(fd, &copy);
        if (err)
            return err;
        info.st_size = lseek(copy, 0, SEEK_END);
    }
    if (info.st_size <= 0)
        return NULL;
    void *bytes = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, copy < 0 ? fd : copy, 0);
    if (bytes == MAP_FAILED && errno == ENOMEM)
        return kymo_error_format(KYMO_ERROR_LIMIT,
                                 "its %s do not fit in kymo's address space; raise `ulimit -v`",
                                 kymo_size_format((uint64_t)info.st_size).text);
    if (bytes == MAP_FAILED)
        return kymo_error_from_errno(errno, "cannot map it");
    file->bytes = kymo_cursor_over(bytes, (size_t)info.st_size);
    return NULL;
}

/* Reads an offset and a size. The result has failed if they lead out of the file. */
static struct kymo_cursor read_section(const struct kymo_perf_file *file, struct kymo_cursor *in)
{
    struct kymo_cursor all = file->bytes;
    kymo_cursor_bytes(&all, kymo_cursor_u64(in));
    struct kymo_cursor section = kymo_cursor_slice(&all, kymo_cursor_u64(in));
    section.failed |= all.failed || in->failed;
    return section;
}

static struct kymo_error *add_event(struct kymo_perf_file *file, struct kymo_cursor attr,
                                    struct kymo_cursor ids)
{
    if (attr.failed || ids.failed || kymo_cursor_left(&attr) < PERF_ATTR_SIZE_VER0)
        return damaged("an event's attributes");
    if (file->events.count == KYMO_PERF_FILE_MAX_EVENTS)
        return kymo_error_format(KYMO_ERROR_LIMIT, "it has more than %d events; record fewer",
                                 KYMO_PERF_FILE_MAX_EVENTS);
    struct kymo_perf_event event = { 0 };
    memcpy(&event.attr, attr.at, KYMO_MIN(kymo_cursor_left(&attr), sizeof(event.attr)));
    kymo_perf_event_name(&event);
    bool kept = KYMO_ARRAY_PUSH(&file->events, event);
    while (kept && kymo_cursor_left(&ids) >= sizeof(uint64_t))
        kept = kymo_map_put_number(&file->event_numbers, kymo_cursor_u64(&ids), file->events.count);
    return kept ? NULL : kymo_error_no_memory();
}

size_t kymo_perf_file_event(const struct kymo_perf_file *file, uint64_t id)
{
    return kymo_map_get_number(&file->event_numbers, id) - 1;
}

static uint64_t path_key(const char *path)
{
    return kymo_hash_bytes(path, strlen(path));
}

const struct kymo_build_id *kymo_perf_file_build_id(const struct kymo_perf_file *file,
                                                    const char *path)
{
    uint64_t number = kymo_map_get_number(&file->build_id_numbers, path_key(path));
    return number ? &file->build_ids.items[number - 1] : NULL;
}

/* Steps over one entry, which has a record's header. */
static struct kymo_error *add_build_id(struct kymo_perf_file *file, struct kymo_cursor *in)
{
    kymo_cursor_u32(in);
    uint16_t misc = kymo_cursor_u16(in);
    struct kymo_cursor entry =
        kymo_cursor_slice(in, kymo_cursor_u16(in) - sizeof(struct perf_event_header));
    kymo_cursor_u32(&entry); /* the pid of a virtual machine */
    const uint8_t *bytes = kymo_cursor_bytes(&entry, BUILD_ID_ROOM);
    uint8_t size = (uint8_t)kymo_cursor_u32(&entry);
    const char *path = kymo_cursor_string(&entry);
    if (!bytes || entry.failed || (misc & MISC_BUILD_ID_SIZE && size > BUILD_ID_ROOM))
        return damaged("the list of build ids");
    /* Older versions give no size, and pad a short id with zeros. */
    if (!(misc & MISC_BUILD_ID_SIZE))
        for (size = BUILD_ID_ROOM; size && memcmp(bytes + size - 4, "\0\0\0", 4) == 0;)
            size -= 4;
    uint16_t mode = misc & PERF_RECORD_MISC_CPUMODE_MASK;
    if (!size || mode == PERF_RECORD_MISC_GUEST_KERNEL || mode == PERF_RECORD_MISC_GUEST_USER)
        return NULL;

    struct kymo_build_id id = { .size = size };
    memcpy(id.bytes, bytes, size);
    bool kept = KYMO_ARRAY_PUSH(&file->build_ids, id) &&
                kymo_map_put_number(&file->build_id_numbers, path_key(path), file->build_ids.count);
    return kept ? NULL : kymo_error_no_memory();
}

static void copy_text(struct kymo_cursor text, char *out, size_t room)
{
    int length = (int)KYMO_MIN(kymo_cursor_left(&text), room - 1);
    if (length && *text.at)
        (void)snprintf(out, room, "%.*s", length, (const char *)text.at);
}

static void read_text(struct kymo_cursor *in, char *out, size_t room)
{
    copy_text(kymo_cursor_slice(in, kymo_cursor_u32(in)), out, room);
}

static void read_event_names(struct kymo_perf_file *file, struct kymo_cursor *in)
{
    uint32_t count = kymo_cursor_u32(in), attr_size = kymo_cursor_u32(in);
    for (size_t i = 0; i < KYMO_MIN(count, file->events.count); i++) {
        struct kymo_perf_event *event = &file->events.items[i];
        kymo_cursor_bytes(in, attr_size);
        uint64_t id_count = kymo_cursor_u32(in);
        read_text(in, event->name, sizeof(event->name));
        kymo_cursor_bytes(in, id_count * sizeof(uint64_t));
    }
}

/* "GenuineIntel,6,85,4" */
static void read_cpu(struct kymo_perf_file *file, struct kymo_cursor *in)
{
    char text[64] = "", *rest = text;
    read_text(in, text, sizeof(text));
    if (strcmp(strsep(&rest, ","), "GenuineIntel") != 0)
        return;
    for (size_t i = 0; rest && i < KYMO_COUNT(file->intel_cpu); i++)
        file->intel_cpu[i] = strtoul(strsep(&rest, ","), NULL, 10);
}

static struct kymo_error *read_feature(struct kymo_perf_file *file, uint64_t feature,
                                       struct kymo_cursor in)
{
    struct utsname *system = &file->system;
    struct kymo_error *err = NULL;
    if (!kymo_cursor_left(&in))
        return NULL;
    if (feature == FEATURE_DIR_FORMAT)
        return in_parts();
    if (feature == FEATURE_HOSTNAME)
        read_text(&in, system->nodename, sizeof(system->nodename));
    else if (feature == FEATURE_OSRELEASE)
        read_text(&in, system->release, sizeof(system->release));
    else if (feature == FEATURE_ARCH)
        read_text(&in, system->machine, sizeof(system->machine));
    else if (feature == FEATURE_CPUID)
        read_cpu(file, &in);
    else if (feature == FEATURE_EVENT_DESC)
        read_event_names(file, &in);
    while (feature == FEATURE_BUILD_ID && !err && kymo_cursor_left(&in))
        err = add_build_id(file, &in);
    return !err && in.failed ? damaged("the description of the recording") : err;
}

/* `table` has a section for each bit that is set in `bits`. */
static struct kymo_error *read_features(struct kymo_perf_file *file, struct kymo_cursor bits,
                                        struct kymo_cursor table)
{
    struct kymo_error *err = NULL;
    for (uint64_t first = 0; kymo_cursor_left(&bits); first += 64) {
        for (uint64_t word = kymo_cursor_u64(&bits); word && !err; word &= word - 1) {
            struct kymo_cursor section = read_section(file, &table);
            if (section.failed)
                file->is_truncated = true;
            else
                err = read_feature(file, first + (uint64_t)__builtin_ctzll(word), section);
        }
    }
    return err;
}

static struct kymo_error *read_events(struct kymo_perf_file *file, struct kymo_cursor table,
                                      uint64_t entry_size)
{
    if (table.failed || entry_size < SECTION_SIZE || !kymo_cursor_left(&table))
        return damaged("the list of events, or the file ends within it");
    struct kymo_error *err = NULL;
    size_t id_bytes = 0;
    while (!err && kymo_cursor_left(&table)) {
        struct kymo_cursor attr = kymo_cursor_slice(&table, entry_size - SECTION_SIZE);
        struct kymo_cursor ids = read_section(file, &table);
        /* Lists that overlap could take far longer to read than the file. */
        id_bytes += kymo_cursor_left(&ids);
        ids.failed |= id_bytes > kymo_cursor_left(&file->bytes);
        err = add_event(file, attr, ids);
    }
    return err;
}

static struct kymo_error *read_file_header(struct kymo_perf_file *file, struct kymo_cursor in)
{
    uint64_t entry_size = kymo_cursor_u64(&in);
    struct kymo_cursor events = read_section(file, &in), rest = file->bytes;
    uint64_t offset = kymo_cursor_u64(&in), size = kymo_cursor_u64(&in);
    kymo_cursor_bytes(&in, SECTION_SIZE);
    struct kymo_cursor features = kymo_cursor_slice(&in, FEATURE_WORDS * sizeof(uint64_t));
    kymo_cursor_bytes(&rest, offset);
    if (in.failed || rest.failed || offset < FILE_HEADER_SIZE)
        return damaged("the header, or the file ends within it");
    struct kymo_error *err = read_events(file, events, entry_size);
    if (err)
        return err;

    /* A perf that was killed has left the size at 0. */
    file->is_truncated = file->records_are_cut = !size || size > kymo_cursor_left(&rest);
    file->records = file->records_are_cut ? rest : kymo_cursor_slice(&rest, size);
    return file->records_are_cut ? NULL : read_features(file, features, rest);
}

struct kymo_error *kymo_perf_file_init(struct kymo_perf_file *file, int fd)
{
    struct kymo_error *err = kymo_perf_file_init_bare(file, fd);
    if (err)
        return err;
    struct kymo_cursor in = file->bytes;
    const uint8_t *magic = kymo_cursor_bytes(&in, 8);
    if (magic && memcmp(magic, "2ELIFREP", 8) == 0)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "it is from a big-endian machine; read it with perf");
    if (!magic || memcmp(magic, "PERFILE2", 8) != 0)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "it is not a perf.data; name a file that `perf record` wrote");
    uint64_t header_size = kymo_cursor_u64(&in);
    if (header_size == FILE_HEADER_SIZE)
        return read_file_header(file, in);
    file->is_pipe = file->records_are_cut = true;
    file->records = in;
    return header_size == PIPE_HEADER_SIZE ? NULL : damaged("the header");
}

void kymo_perf_file_deinit(struct kymo_perf_file *file)
{
    if (file->bytes.at)
        munmap((void *)file->bytes.at, kymo_cursor_left(&file->bytes));
    free(file->events.items);
    free(file->build_ids.items);
    free(file->aux.items);
    kymo_map_deinit(&file->event_numbers);
    kymo_map_deinit(&file->build_id_numbers);
}

void kymo_perf_file_release(const struct kymo_perf_file *file)
{
    if (file->bytes.at)
        madvise((void *)file->bytes.at, kymo_cursor_left(&file->bytes), MADV_DONTNEED);
}

static struct kymo_error *learn_event(struct kymo_perf_file *file, struct kymo_cursor in)
{
    struct kymo_cursor start = in;
    kymo_cursor_u32(&start);
    uint32_t size = kymo_cursor_u32(&start);
    struct kymo_cursor attr = kymo_cursor_slice(&in, size ? size : PERF_ATTR_SIZE_VER0);
    return add_event(file, attr, in);
}

static void learn_update(struct kymo_perf_file *file, struct kymo_cursor in)
{
    uint64_t kind = kymo_cursor_u64(&in);
    size_t index = kymo_perf_file_event(file, kymo_cursor_u64(&in));
    if (kind == UPDATE_NAME && index != SIZE_MAX)
        copy_text(in, file->events.items[index].name, sizeof(file->events.items[index].name));
}

static struct kymo_error *learn_hardware_trace(struct kymo_perf_file *file, struct kymo_cursor in)
{
    file->has_hardware_trace = true;
    if ((uint32_t)kymo_cursor_u64(&in) != AUXTRACE_INTEL_PT)
        return NULL;
    file->has_intel_pt = true;
    if (kymo_cursor_left(&in) <= KYMO_PERF_PT_PER_CPU * sizeof(uint64_t))
        return damaged("the settings of Intel PT");
    for (size_t i = 0; i < KYMO_PERF_PT_INFO_WORDS; i++)
        file->pt_info[i] = kymo_cursor_u64(&in);
    return NULL;
}

struct kymo_error *kymo_perf_file_add_aux(struct kymo_perf_file *file, struct kymo_cursor bytes)
{
    kymo_cursor_bytes(&bytes, offsetof(struct perf_event_header, size));
    struct kymo_cursor in =
        kymo_cursor_slice(&bytes, kymo_cursor_u16(&bytes) - sizeof(struct perf_event_header));
    if (in.failed)
        return NULL; /* the file ends within the record */
    struct kymo_perf_aux aux = { .bytes = bytes };
    kymo_cursor_u64(&in); /* the buffer's size */
    aux.offset = kymo_cursor_u64(&in);
    aux.reference = kymo_cursor_u64(&in);
    kymo_cursor_u32(&in); /* the ring's index */
    aux.tid = (pid_t)kymo_cursor_u32(&in);
    aux.cpu = kymo_cursor_u32(&in);
    if (in.failed)
        return damaged("a buffer of the hardware trace");
    if (file->aux.count % BUFFERS_PER_RELEASE == 0)
        kymo_perf_file_release(file);
    return KYMO_ARRAY_PUSH(&file->aux, aux) ? NULL : kymo_error_no_memory();
}

struct kymo_error *kymo_perf_file_learn(struct kymo_perf_file *file, struct kymo_cursor record)
{
    struct kymo_cursor in = record;
    switch ((uint32_t)kymo_cursor_u64(&in)) {
    case KYMO_PERF_RECORD_ATTR:
        return learn_event(file, in);
    case KYMO_PERF_RECORD_BUILD_ID:
        return add_build_id(file, &record);
    case KYMO_PERF_RECORD_FEATURE: {
        uint64_t feature = kymo_cursor_u64(&in);
        return read_feature(file, feature, in);
    }
    case KYMO_PERF_RECORD_EVENT_UPDATE:
        learn_update(file, in);
        return NULL;
    case KYMO_PERF_RECORD_AUXTRACE_INFO:
        return learn_hardware_trace(file, in);
    default:
        return NULL;
    }
}
