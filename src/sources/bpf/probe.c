#include "sources/bpf/probe.h"

#include <assert.h>
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <malloc.h>
#include <sys/resource.h>

#include "base/cpus.h"
#include "base/proc.h"
#include "sources/bpf/traits.h"

/* The rings count as the recorder's memory, so they shrink on a machine with many CPUs. */
#define RING_SIZE_MAX (2 * KYMO_MIB)
#define RING_SIZE_MIN (128 * KYMO_KIB)
#define RINGS_SIZE (16 * KYMO_MIB)

#define BOTH_USERS (KYMO_PROBE_SCHED | KYMO_PROBE_WAITS)

/* Written by the build. */
extern const unsigned char kymo_probe_object[];
extern const unsigned long kymo_probe_object_size;

/* In the order of attaching: what a waking owes must be collectable before it is seen. */
static const struct {
    const char *name;
    unsigned users;
    bool needs_resume;
} programs[] = {
    { "kymo_resume", KYMO_PROBE_WAITS, true }, { "kymo_switch", BOTH_USERS, false },
    { "kymo_waking", BOTH_USERS, false },      { "kymo_first_run", KYMO_PROBE_SCHED, false },
    { "kymo_fork", KYMO_PROBE_WAITS, false },  { "kymo_adopt", KYMO_PROBE_WAITS, false },
    { "kymo_list", KYMO_PROBE_WAITS, false },
};

struct kymo_probe {
    struct kymo_recorder *recorder;
    struct bpf_object *object;
    struct kymo_bpf_settings settings;
    struct bpf_link *links[KYMO_COUNT(programs)];
    unsigned cpus;
    unsigned fit_for, users, attached; /* sets of users */
};

/* The probe that awaits its second user. */
static struct kymo_probe *offered;

static struct bpf_map *find_map(const struct kymo_probe *probe, const char *name)
{
    struct bpf_map *map = bpf_object__find_map_by_name(probe->object, name);
    assert(map);
    return map;
}

static struct bpf_program *find_program(const struct kymo_probe *probe, const char *name)
{
    struct bpf_program *program = bpf_object__find_program_by_name(probe->object, name);
    assert(program);
    return program;
}

/* Finds out in microseconds what would otherwise show after parsing the kernel's types. */
static struct kymo_error *check_allowed(void)
{
    if (!kymo_namespaces()->kernel_pids)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "BPF names threads as the host does; run kymo in the host's pid "
                                 "namespace");
    const struct bpf_insn nothing[] = { { .code = BPF_ALU64 | BPF_MOV | BPF_K },
                                        { .code = BPF_JMP | BPF_EXIT } };
    KYMO_AUTO_CLOSE int fd = bpf_prog_load(BPF_PROG_TYPE_RAW_TRACEPOINT, NULL, "GPL", nothing,
                                           KYMO_COUNT(nothing), NULL);
    if (fd < 0 && errno == EPERM)
        return kymo_error_format(KYMO_ERROR_PERMISSION,
                                 "BPF needs root, or CAP_BPF and CAP_PERFMON");
    if (fd < 0)
        return kymo_error_from_errno(errno, "BPF needs a kernel with CONFIG_BPF_EVENTS");
    return NULL;
}

static uint32_t ring_records(unsigned cpus)
{
    size_t size = RING_SIZE_MAX;
    while (size > RING_SIZE_MIN && size * cpus > RINGS_SIZE)
        size /= 2;
    return (uint32_t)(size / sizeof(struct kymo_bpf_event));
}

/* These calls fail only on an object that is loaded, or on a size that the programs lack. */
static void configure(struct kymo_probe *probe)
{
    unsigned cpus = probe->cpus;
    struct kymo_bpf_settings *settings = &probe->settings;
    settings->with_waits = (probe->fit_for & KYMO_PROBE_WAITS) != 0;
    settings->ring_records = probe->fit_for & KYMO_PROBE_SCHED ? ring_records(cpus) : 0;
    bpf_map__set_initial_value(find_map(probe, ".rodata.settings"), settings, sizeof(*settings));

    size_t ring_size =
        sizeof(struct kymo_bpf_ring) + settings->ring_records * sizeof(struct kymo_bpf_event);
    bpf_map__set_value_size(find_map(probe, "rings"), (uint32_t)ring_size);
    bpf_map__set_max_entries(find_map(probe, "rings"), cpus);
    bpf_map__set_max_entries(find_map(probe, "scratches"), 2 * cpus);

    static const char *const maps_of_waits[] = { "threads", "waits", "scratches" };
    for (size_t i = 0; i < KYMO_COUNT(maps_of_waits); i++)
        bpf_map__set_autocreate(find_map(probe, maps_of_waits[i]), settings->with_waits);
    for (size_t i = 0; i < KYMO_COUNT(programs); i++)
        bpf_program__set_autoload(find_program(probe, programs[i].name),
                                  programs[i].users & probe->fit_for &&
                                      (settings->has_resume || !programs[i].needs_resume));
}

/* A small virtual machine often has over a hundred possible CPUs, whose rings would all be tiny. */
static struct kymo_error *count_cpus(struct kymo_probe *probe)
{
    struct kymo_cpus present, possible;
    struct kymo_error *err = kymo_cpus_read(KYMO_CPUS_PRESENT, &present);
    err = err ?: kymo_cpus_read(KYMO_CPUS_POSSIBLE, &possible);
    if (!err)
        probe->cpus = KYMO_MIN(2 * present.limit, possible.limit);
    return err;
}

static struct kymo_error *load_for(struct kymo_probe *probe, unsigned users)
{
    LIBBPF_OPTS(bpf_object_open_opts, options, .object_name = "kymo");
    probe->object = bpf_object__open_mem(kymo_probe_object, kymo_probe_object_size, &options);
    if (!probe->object)
        return kymo_error_from_errno(errno, "cannot open the BPF programs");
    probe->fit_for = users;
    configure(probe);
    int result = bpf_object__load(probe->object);
    if (result == 0)
        return NULL;
    bpf_object__close(KYMO_TAKE_PTR(probe->object));
    return kymo_error_from_errno(-result, "the kernel refused the BPF programs (KYMO_BPF_LOG=1 "
                                          "shows why)");
}

static struct kymo_error *load(struct kymo_probe *probe, enum kymo_probe_user user,
                               unsigned expected)
{
    bool can_wait = false;
    struct kymo_error *err = check_allowed();
    err = err ?: count_cpus(probe);
    err = err ?: kymo_traits_read(&probe->settings, &can_wait);
    if (err)
        return err;
    if (!can_wait && user == KYMO_PROBE_WAITS)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED, "it needs Linux 5.15 or later");
    if (can_wait && expected) {
        err = load_for(probe, user | expected);
        if (!err)
            return NULL;
        /* The fault may lie with the other user, which will meet it again. */
        kymo_error_destroy(err);
    }
    return load_for(probe, user);
}

struct kymo_error *kymo_probe_create(struct kymo_recorder *recorder, enum kymo_probe_user user,
                                     unsigned expected, struct kymo_probe **out)
{
    if (offered && offered->recorder == recorder && offered->fit_for & ~offered->users & user) {
        offered->users |= user;
        *out = KYMO_TAKE_PTR(offered);
        return NULL;
    }

    KYMO_AUTO_FREE struct kymo_probe *probe = calloc(1, sizeof(*probe));
    if (!probe)
        return kymo_error_no_memory();
    *probe = (struct kymo_probe){ .recorder = recorder, .users = user };
    if (!getenv("KYMO_BPF_LOG"))
        libbpf_set_print(NULL);

    /*
     * Linux 5.10 charges programs and maps to this limit. A command must not inherit it lifted, and
     * libbpf would lift it only for the first load.
     */
    struct rlimit locked;
    getrlimit(RLIMIT_MEMLOCK, &locked);
    setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ RLIM_INFINITY, RLIM_INFINITY });
    struct kymo_error *err = load(probe, user, expected);
    setrlimit(RLIMIT_MEMLOCK, &locked);
    /* The kernel's types took megabytes. A flight recorder must keep the heap that it reserved. */
    if (!kymo_recorder_is_watching(recorder))
        malloc_trim(0);
    if (err)
        return err;
    if (probe->fit_for != user)
        offered = probe;
    *out = KYMO_TAKE_PTR(probe);
    return NULL;
}

void kymo_probe_destroy(struct kymo_probe *probe, enum kymo_probe_user user)
{
    if (!probe)
        return;
    kymo_probe_detach(probe, user);
    probe->users &= ~(unsigned)user;
    if (probe->users)
        return;
    if (offered == probe)
        offered = NULL;
    bpf_object__close(probe->object);
    free(probe);
}

struct kymo_error *kymo_probe_attach(struct kymo_probe *probe, enum kymo_probe_user user)
{
    probe->attached |= user;
    for (size_t i = 0; i < KYMO_COUNT(programs); i++) {
        struct bpf_program *program = find_program(probe, programs[i].name);
        if (probe->links[i] || !(programs[i].users & user) || !bpf_program__autoload(program))
            continue;
        probe->links[i] = bpf_program__attach(program);
        if (!probe->links[i])
            return kymo_error_from_errno(errno, "cannot attach to %s",
                                         bpf_program__section_name(program));
    }
    return NULL;
}

void kymo_probe_detach(struct kymo_probe *probe, enum kymo_probe_user user)
{
    probe->attached &= ~(unsigned)user;
    for (size_t i = KYMO_COUNT(programs); i--;)
        if (!(programs[i].users & probe->attached))
            bpf_link__destroy(KYMO_TAKE_PTR(probe->links[i]));
}

const struct kymo_bpf_settings *kymo_probe_settings(const struct kymo_probe *probe)
{
    return &probe->settings;
}

unsigned kymo_probe_cpus(const struct kymo_probe *probe)
{
    return probe->cpus;
}

void kymo_probe_note_new_cpus(const struct kymo_probe *probe)
{
    struct kymo_cpus present = { 0 };
    kymo_error_destroy(kymo_cpus_read(KYMO_CPUS_PRESENT, &present));
    if (present.limit > probe->cpus)
        kymo_recorder_note(probe->recorder,
                           "BPF misses the CPUs from %u up, which were added after the start; "
                           "start kymo again",
                           probe->cpus);
}

int kymo_probe_map(const struct kymo_probe *probe, const char *name)
{
    return bpf_map__fd(find_map(probe, name));
}

struct kymo_error *kymo_probe_iterate(struct kymo_probe *probe, const char *program,
                                      struct kymo_buffer *out)
{
    size_t index = 0;
    while (strcmp(programs[index].name, program) != 0)
        index++;
    KYMO_AUTO_CLOSE int fd = bpf_iter_create(bpf_link__fd(probe->links[index]));
    if (fd < 0)
        return kymo_error_from_errno(errno, "cannot list the threads");

    const size_t step = 32 * KYMO_KIB;
    for (out->size = 0;;) {
        uint8_t *room = kymo_buffer_reserve(out, step);
        if (!room)
            return kymo_error_no_memory();
        ssize_t got = read(fd, room, step);
        if (got == 0)
            return NULL;
        /* The kernel gives up its turn after a long run of tasks with no output. */
        if (got < 0 && errno != EAGAIN && errno != EINTR)
            return kymo_error_from_errno(errno, "cannot list the threads");
        out->size += (size_t)KYMO_MAX(got, 0);
    }
}

uint64_t kymo_probe_skips(const struct kymo_probe *probe, const char *program)
{
    struct bpf_prog_info info = { 0 };
    uint32_t size = sizeof(info);
    int fd = bpf_program__fd(find_program(probe, program));
    return bpf_obj_get_info_by_fd(fd, &info, &size) == 0 ? info.recursion_misses : 0;
}
