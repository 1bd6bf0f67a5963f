/*
 * pt-step [--marked] [--signal N] PATH PROGRAM [ARGUMENT...]
 *
 * Single-steps an x86-64 program and its threads and children, and writes the path that they took.
 * With --marked, that runs from the first int3 to the second, where the program is killed.
 * With --signal, the program gets SIGPROF after every Nth step, and must not block it.
 *
 * The depth of each step comes from the real stack pointer, which no decoder has: a frame lasts
 * until a branch finds its return address popped. One thread runs at a time, so a path repeats.
 */
#include <elfutils/libdwelf.h>
#include <err.h>
#include <getopt.h>
#include <inttypes.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/personality.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>

#include "base/array.h"
#include "base/file.h"
#include "base/proc.h"
#include "path.h"

enum {
    MAX_THREADS = 64,
    QUANTUM = 700,
    INT3 = 0xcc,
};

struct thread {
    pid_t pid, tid; /* tid is 0 once it has ended */
    struct user_regs_struct registers;
    KYMO_ARRAY(uint64_t) slots; /* where each frame's return address lies */
    int base;                   /* less than 0 after returns from frames older than the path */
    int signal;                 /* to deliver */
    struct kymo_buffer maps;    /* as last seen, in a process's first thread */
};

static struct thread threads[MAX_THREADS];
static size_t thread_count;
static FILE *out;
static uint64_t signal_period, steps;

static void trace(enum __ptrace_request request, pid_t tid, uintptr_t data)
{
    if (ptrace(request, tid, NULL, data) < 0)
        err(1, "ptrace request %d", request);
}

static uint64_t peek(const struct thread *thread, uint64_t address)
{
    errno = 0;
    long word = ptrace(PTRACE_PEEKTEXT, thread->tid, address, NULL);
    if (errno)
        err(1, "cannot read %#" PRIx64, address);
    return (uint64_t)word;
}

static int wait_for(struct thread *thread)
{
    int status;
    if (waitpid(thread->tid, &status, __WALL) < 0)
        err(1, "waitpid");
    if (WIFSTOPPED(status))
        trace(PTRACE_GETREGS, thread->tid, (uintptr_t)&thread->registers);
    return status;
}

static void put(const struct thread *thread, struct path_step step, const struct path_text *text)
{
    step.pid = thread->pid;
    step.tid = thread->tid;
    step.depth = thread->base + (int)thread->slots.count;
    if (fwrite(&step, sizeof(step), 1, out) != 1 ||
        (text && fwrite(text, sizeof(*text), 1, out) != 1))
        err(1, "cannot write the path");
}

static void read_build_id(struct path_text *text)
{
    KYMO_AUTO_CLOSE int fd = open(text->text, O_RDONLY);
    Elf *elf = elf_begin(fd, ELF_C_READ_MMAP, NULL);
    const void *id;
    ssize_t size = elf ? dwelf_elf_gnu_build_id(elf, &id) : 0;
    if (size > 0 && (size_t)size <= sizeof(text->build_id)) {
        memcpy(text->build_id, id, (size_t)size);
        text->build_id_size = (uint32_t)size;
    }
    elf_end(elf);
}

static void put_mapping(const struct thread *thread, const char *line)
{
    struct path_step step = { .kind = PATH_MAP };
    struct path_text text = { .text = "//anon" };
    char mode[5] = "";
    /* NOLINTNEXTLINE(cert-err34-c): the kernel wrote it. */
    (void)sscanf(line, "%lx-%lx %4s %lx %x:%x %lu %463[^\n]", &step.from, &step.to, mode,
                 &text.offset, &text.major, &text.minor, &text.inode, text.text);
    if (mode[2] != 'x' || step.from > INT64_MAX)
        return;
    read_build_id(&text);
    put(thread, step, &text);
}

static void put_new_mappings(const struct thread *thread)
{
    struct thread *first = threads;
    while (first->pid != thread->pid)
        first++;
    KYMO_AUTO_BUFFER struct kymo_buffer now = { 0 };
    char *rest = kymo_proc_read_all(thread->pid, thread->tid, "maps", &now);
    for (char *line; (line = strsep(&rest, "\n"));)
        if (!strstr(kymo_buffer_text(&first->maps), line))
            put_mapping(thread, line);
    if (!kymo_proc_read_all(thread->pid, thread->tid, "maps", &first->maps))
        errx(1, "cannot read the mappings");
}

static void put_program(struct thread *thread)
{
    struct path_text text = { 0 };
    kymo_proc_read(thread->pid, 0, "comm", text.text, sizeof(text.text));
    text.text[strcspn(text.text, "\n")] = '\0';
    thread->slots.count = thread->maps.size = 0;
    thread->base = 0;
    put(thread, (struct path_step){ .kind = PATH_NAME }, &text);
    put_new_mappings(thread);
}

static void push_frame(struct thread *thread, uint64_t slot)
{
    if (!KYMO_ARRAY_PUSH(&thread->slots, slot))
        errx(1, "out of memory");
}

static void add_child(const struct thread *parent, bool is_thread)
{
    unsigned long tid;
    trace(PTRACE_GETEVENTMSG, parent->tid, (uintptr_t)&tid);
    if (thread_count == MAX_THREADS)
        errx(1, "too many threads");
    struct thread *child = &threads[thread_count++];
    child->tid = (pid_t)tid;
    child->pid = is_thread ? parent->pid : child->tid;
    wait_for(child);
    if (!is_thread) {
        child->base = parent->base;
        KYMO_ARRAY_FOREACH(slot, &parent->slots)
            push_frame(child, *slot);
        kymo_proc_read_all(child->pid, 0, "maps", &child->maps);
    }
    put(child, (struct path_step){ parent->pid, parent->tid, .kind = PATH_FORK }, NULL);
}

/* A conditional branch is given as taken, with its size. */
static struct path_step classify(uint64_t address, uint64_t code)
{
    static const char prefixes[] = "\x26\x2e\x36\x3e\x64\x65\x66\x67\xf0\xf2\xf3";
    struct path_step step = { .from = address };
    uint8_t skipped = 0;
    for (; (code & 0xf0) == 0x40 || ((uint8_t)code && strchr(prefixes, (char)code)); code >>= 8)
        skipped++;
    uint8_t first = (uint8_t)code, second = (uint8_t)(code >> 8), operation = second >> 3 & 7;
    if ((first & 0xf0) == 0x70 || (first & 0xfc) == 0xe0 || (code & 0xf0ff) == 0x800f) {
        step.kind = PATH_TAKEN;
        step.size = skipped + (first == 0x0f ? 6 : 2);
    } else if (first == 0xe8) {
        step.kind = PATH_CALL;
    } else if (first == 0xe9 || first == 0xeb) {
        step.kind = PATH_JUMP;
    } else if (first == 0xc2 || first == 0xc3) {
        step.kind = PATH_RETURN;
    } else if (first == 0xff && (operation == 2 || operation == 4)) {
        step.kind = operation == 2 ? PATH_INDIRECT_CALL : PATH_INDIRECT_JUMP;
    } else if (first == INT3 || (first == 0x0f && second == 0x05)) {
        step.kind = PATH_SYSCALL;
    }
    return step;
}

static void follow_stack(struct thread *thread, struct path_step *step)
{
    uint64_t top = thread->registers.rsp;
    if (step->kind == PATH_RETURN && !thread->slots.count)
        thread->base--;
    if (step->kind == PATH_RETURN || step->kind == PATH_INDIRECT_JUMP)
        while (thread->slots.count && thread->slots.items[thread->slots.count - 1] < top)
            thread->slots.count--;
    if (step->kind == PATH_CALL || step->kind == PATH_INDIRECT_CALL)
        step->size = (uint8_t)(peek(thread, top) - step->from);
    if (step->kind == PATH_CALL || step->kind == PATH_INDIRECT_CALL || step->kind == PATH_SIGNAL)
        push_frame(thread, top);
}

/* Nobody could end a wait, so it becomes a yield, which looks like a spurious wakeup. */
static void avoid_blocking(struct thread *thread)
{
    struct user_regs_struct *registers = &thread->registers;
    int operation = (int)registers->rsi & FUTEX_CMD_MASK;
    if (registers->rax == SYS_futex &&
        (operation == FUTEX_WAIT || operation == FUTEX_WAIT_BITSET)) {
        registers->rax = SYS_sched_yield;
        trace(PTRACE_SETREGS, thread->tid, (uintptr_t)registers);
    }
}

/* Runs one instruction, or enters a signal's handler, and returns the status that ends that. */
static int advance(struct thread *thread, bool *did_exec)
{
    for (;;) {
        trace(PTRACE_SINGLESTEP, thread->tid, (uintptr_t)thread->signal);
        thread->signal = 0;
        int status = wait_for(thread), event = status >> 16;
        if (event == PTRACE_EVENT_CLONE || event == PTRACE_EVENT_FORK)
            add_child(thread, event == PTRACE_EVENT_CLONE);
        else if (event == PTRACE_EVENT_EXEC)
            *did_exec = true;
        else if (!WIFSTOPPED(status) || WSTOPSIG(status) != SIGCHLD)
            return status;
    }
}

static void finish(void)
{
    if (fclose(out))
        err(1, "cannot write the path");
    exit(0);
}

/* False if it is another thread's turn. */
static bool step_once(struct thread *thread)
{
    uint64_t from = thread->registers.rip, code = peek(thread, from);
    struct path_step step = classify(from, code);
    if (thread->signal)
        step.kind = PATH_SIGNAL;
    if (step.kind == PATH_SYSCALL)
        avoid_blocking(thread);
    long call = step.kind == PATH_SYSCALL ? (long)thread->registers.rax : -1;
    bool did_exec = false;
    int status = advance(thread, &did_exec);
    if (!WIFSTOPPED(status)) {
        if (status)
            errx(1, "the program ended with wait status %#x", status);
        put(thread, step, NULL);
        put(thread, (struct path_step){ .kind = PATH_EXIT }, NULL);
        thread->tid = 0;
        return false;
    }
    step.to = thread->registers.rip;
    if (WSTOPSIG(status) != SIGTRAP)
        thread->signal = WSTOPSIG(status);
    /* A string instruction stops after each round, and is traced once. */
    if (thread->signal || (step.kind == PATH_PLAIN && step.to == from))
        return true;
    if (step.kind == PATH_TAKEN && step.to == from + step.size)
        step.kind = PATH_NOT_TAKEN;
    follow_stack(thread, &step);
    put(thread, step, NULL);
    if ((uint8_t)code == INT3)
        finish();
    if (did_exec)
        put_program(thread);
    else if (call == SYS_mmap || call == SYS_munmap || call == SYS_mprotect)
        put_new_mappings(thread);
    if (signal_period && ++steps % signal_period == 0 && step.kind != PATH_SIGNAL)
        thread->signal = SIGPROF;
    return call != SYS_sched_yield;
}

static void launch(char **command, bool is_marked)
{
    /* A step is much quicker when it wakes no other CPU. */
    cpu_set_t here;
    CPU_ZERO(&here);
    CPU_SET(sched_getcpu(), &here);
    sched_setaffinity(0, sizeof(here), &here);
    struct thread *thread = &threads[thread_count++];
    thread->pid = thread->tid = fork();
    if (!thread->pid) {
        personality(ADDR_NO_RANDOMIZE);
        trace(PTRACE_TRACEME, 0, 0);
        execvp(command[0], command);
        err(1, "cannot run %s", command[0]);
    }
    if (thread->pid < 0 || !WIFSTOPPED(wait_for(thread)))
        errx(1, "the program did not start");
    if (is_marked) {
        trace(PTRACE_CONT, thread->tid, 0);
        int status = wait_for(thread);
        if (!WIFSTOPPED(status) || WSTOPSIG(status) != SIGTRAP)
            errx(1, "the program reached no int3");
    }
    trace(PTRACE_SETOPTIONS, thread->tid,
          PTRACE_O_EXITKILL | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEEXEC);
    put_program(thread);
}

int main(int argc, char **argv)
{
    static const struct option known[] = { { "marked", 0, 0, 'm' },
                                           { "signal", 1, 0, 's' },
                                           { 0 } };
    bool is_marked = false;
    int letter;
    while ((letter = getopt_long(argc, argv, "+", known, NULL)) == 'm' || letter == 's') {
        if (letter == 'm')
            is_marked = true;
        else
            signal_period = strtoull(optarg, NULL, 0);
    }
    if (letter != -1 || argc - optind < 2)
        errx(2, "usage: pt-step [--marked] [--signal N] PATH PROGRAM [ARGUMENT...]");
    out = fopen(argv[optind], "we");
    if (!out)
        err(1, "cannot create the path");
    elf_version(EV_CURRENT);
    launch(argv + optind + 1, is_marked);
    for (bool any = true; any;) {
        any = false;
        for (struct thread *thread = threads; thread < threads + thread_count; thread++) {
            any |= thread->tid != 0;
            for (int left = QUANTUM; thread->tid && left && step_once(thread);)
                left--;
        }
    }
    finish();
}
