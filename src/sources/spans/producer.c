#include "sources/spans/producer.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

static enum kymo_attach map_memory(struct kymo_producer *producer, int fd)
{
    /* Locks belong to an open description, so the producer's own will not do. */
    char path[32];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    producer->fd = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (producer->fd < 0)
        return KYMO_ATTACH_FAILED;

    uint32_t version = 0;
    size_t size = kymo_pages_file_size(producer->fd);
    if (!size ||
        pread(producer->fd, &version, sizeof(version), offsetof(struct kymo_control, version)) <
            0 ||
        !version)
        return KYMO_ATTACH_NOT_OURS;
    if (version != KYMO_PROTOCOL_VERSION)
        return KYMO_ATTACH_OTHER_VERSION;
    if (size != KYMO_SHM_SIZE)
        return KYMO_ATTACH_NOT_OURS;

    if (!kymo_foreign_map(&producer->memory, producer->fd, size))
        return KYMO_ATTACH_FAILED;
    uint8_t *memory = producer->memory.start;
    producer->control = (struct kymo_control *)(void *)memory;
    producer->inner_pid = producer->control->pid;
    kymo_pages_init(&producer->pages, memory + KYMO_PAGES_OFFSET, size - KYMO_PAGES_OFFSET,
                    KYMO_SHM_PAGE_SIZE);
    return KYMO_ATTACH_DONE;
}

enum kymo_attach kymo_producer_open(int fd, const struct kymo_terms *terms,
                                    struct kymo_producer **out)
{
    /* Opening anything else, such as a device, could have effects; huge pages could fault. */
    struct stat status;
    if (fstat(fd, &status) || !S_ISREG(status.st_mode) || status.st_dev != terms->memfd_device)
        return KYMO_ATTACH_NOT_OURS;

    struct kymo_producer *producer = calloc(1, sizeof(*producer));
    if (!producer)
        return KYMO_ATTACH_FAILED;
    producer->inode = status.st_ino;
    enum kymo_attach result = map_memory(producer, fd);
    if (result == KYMO_ATTACH_DONE && !(producer->sites = kymo_sites_create()))
        result = KYMO_ATTACH_FAILED;
    if (result == KYMO_ATTACH_DONE)
        *out = producer;
    else
        kymo_producer_destroy(producer);
    return result;
}

static bool is_listening(uint32_t recorder)
{
    KYMO_AUTO_CLOSE int fd = kymo_socket_connect(KYMO_SOCKET_BELL, recorder);
    return fd >= 0;
}

/* Frees what a dead recorder was reading, and finds the pages that are in use. */
static void take_over(struct kymo_producer *producer)
{
    /* Pages are used from the lowest up, and each keeps its first system page. */
    struct stat status;
    size_t used =
        fstat(producer->fd, &status) ? 0 : (size_t)status.st_blocks * 512 / KYMO_FOREIGN_UNIT;
    for (uint32_t page = 0; page < KYMO_MIN(used, KYMO_SHM_PAGES); page++) {
        if (!kymo_foreign_page_is_used(&producer->memory, &producer->pages, page))
            continue;
        producer->pages_in_use = page + 1;
        producer->page_age[page] = 1;
        kymo_page_reclaim(&producer->pages, page);
    }
    /* Pairs with the acquire in the producer's find_chunk(). */
    atomic_fetch_add_explicit(&producer->control->drains, 1, memory_order_release);
}

enum kymo_attach kymo_producer_attach(struct kymo_producer *producer,
                                      const struct kymo_terms *terms)
{
    struct kymo_control *control = producer->control;
    uint32_t current = atomic_load_explicit(&control->recording, memory_order_relaxed);
    uint32_t recorder = control->settings.recorder;
    bool is_ours = current && recorder == terms->settings.recorder;
    /* A launcher may not have come round to the program's hello yet. */
    bool is_promised =
        current && !is_ours && current == control->launched && is_listening(recorder);
    if (is_promised || (!terms->is_launcher && kymo_lock_is_held(producer->fd, KYMO_LOCK_CLAIM)) ||
        !kymo_lock_take(producer->fd, KYMO_LOCK_RECORDER))
        return KYMO_ATTACH_TAKEN;

    /* A new id each time, so that writers start afresh if this recorder has had them before. */
    producer->recording = is_ours ? current : (uint32_t)kymo_hash_u64(kymo_clock_now()) | 2;
    producer->is_ours_from_birth = is_ours;
    if (is_ours)
        return KYMO_ATTACH_DONE;

    take_over(producer);
    producer->lost = atomic_load_explicit(&control->lost, memory_order_relaxed);
    atomic_store_explicit(&control->urgent, 0, memory_order_relaxed);
    control->settings = terms->settings;
    /* Pairs with the acquire in kymo_sdk_key(), which then sees the settings. */
    atomic_store(&control->recording, producer->recording);
    return KYMO_ATTACH_DONE;
}

void kymo_producer_shut(struct kymo_producer *producer)
{
    uint32_t recording = producer->recording;
    if (recording)
        atomic_compare_exchange_strong(&producer->control->recording, &recording, 0);
}

void kymo_producer_destroy(struct kymo_producer *producer)
{
    if (!producer)
        return;
    kymo_producer_shut(producer);
    kymo_foreign_unmap(&producer->memory);
    kymo_close_fd(&producer->fd);
    kymo_map_deinit(&producer->writers);
    if (producer->process)
        kymo_process_unref(producer->process);
    kymo_sites_unref(producer->sites);
    free(producer->known_sites.items);
    free(producer);
}

void kymo_producer_fire(const struct kymo_producer *producer, struct kymo_recorder *recorder,
                        pid_t tid, uint64_t time_ns, const char *reason, size_t reason_size)
{
    const struct kymo_rule *rule = kymo_rules_find(kymo_recorder_rules(recorder), KYMO_RULE_APP);
    if (!rule)
        return;
    const char *name = kymo_process_name(producer->process);
    char detail[400];
    snprintf(detail, sizeof(detail), "%s (pid %d): %.*s", *name ? name : "a program", producer->pid,
             (int)reason_size, reason);
    kymo_recorder_fire(recorder, &(struct kymo_trigger){ .rule = rule,
                                                         .time_ns = time_ns,
                                                         .user = producer->user,
                                                         .pid = producer->pid,
                                                         .tid = tid,
                                                         .detail = detail });
}
