/*
 * Parses the kernel's perf records, from a ring or a file. It makes no system call and trusts no
 * byte. The layout of a record follows from the attributes of the event that wrote it.
 *
 * Ownership: every pointer in a parsed record points into the bytes that it was parsed from.
 */
#pragma once

#include <linux/perf_event.h>
#include <sys/types.h>

#include "base/cursor.h"

/* PERF_FORMAT_LOST, which headers before Linux 6.0 lack. */
#define KYMO_PERF_FORMAT_LOST (1U << 4)

/* On a fork that perf made up for a running process, whose own mappings follow. */
#define KYMO_PERF_MISC_FORK_EXEC (1 << 13)

struct kymo_perf_sample {
    uint64_t ip, period;
    /* Words of 8 bytes, innermost frame first, with PERF_CONTEXT_ markers among them. */
    struct kymo_cursor callchain;
    struct kymo_cursor counts;    /* of a group: each event's value, then its id and losses */
    struct kymo_cursor raw;       /* a tracepoint's fields */
    uint64_t registers_abi;       /* PERF_SAMPLE_REGS_ABI_; NONE for a kernel thread */
    struct kymo_cursor registers; /* a word for each bit of sample_regs_user */
    struct kymo_cursor stack;     /* the bytes that could be read, from the stack pointer up */
};

/* PERF_RECORD_MMAP and PERF_RECORD_MMAP2. */
struct kymo_perf_mmap {
    uint64_t start, size, offset;
    dev_t device; /* with `inode`, 0 when the record does not tell */
    uint64_t inode, inode_generation;
    struct kymo_cursor build_id; /* empty unless the record has one in place of the inode */
    bool executable;
    const char *path;
};

struct kymo_perf_record {
    uint32_t type; /* PERF_RECORD_ */
    uint16_t misc; /* PERF_RECORD_MISC_: the CPU mode, whether a comm is an exec, and so on */
    /* Each is 0 when the event does not record it. A fork's pid and tid are the child's. */
    pid_t pid, tid;
    uint64_t time_ns, event_id;
    uint32_t cpu;
    union {
        struct kymo_perf_sample sample;
        struct kymo_perf_mmap mmap;
        const char *comm;
        /* The parent in FORK and EXIT; the other side in SWITCH_CPU_WIDE. */
        struct {
            pid_t pid, tid;
        } other;
        uint64_t lost; /* LOST and LOST_SAMPLES */
        /* AUX: what was added to the ring of a hardware trace. */
        struct {
            uint64_t offset, size, flags;
        } aux;
    };
};

/*
 * Parses one whole record, header included. False if it is malformed. Of a type that is not named
 * above, only the common fields are filled in.
 */
bool kymo_perf_record_parse(const struct perf_event_attr *attr, const void *bytes, size_t size,
                            struct kymo_perf_record *record);

/* The part of a call chain that follows the marker `context`, such as PERF_CONTEXT_KERNEL. */
struct kymo_cursor kymo_perf_callchain_part(struct kymo_cursor callchain, uint64_t context);
