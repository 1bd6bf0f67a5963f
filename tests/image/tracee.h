/* Takes samples of a child through ptrace, as exact as the kernel's and at any instruction. */
#pragma once

#include <elf.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>

#include "fixtures.h"
#include "image/unwind.h"

struct tracee {
    pid_t pid;
    int signal; /* that it stopped with */
    struct kymo_space *space;
    struct kymo_stack_sample sample;
    uint64_t stack[16 * KYMO_KIB], chain[127];
};

static inline void tracee_wait(struct tracee *tracee)
{
    int status;
    assert_int_equal(waitpid(tracee->pid, &status, 0), tracee->pid);
    assert_true(WIFSTOPPED(status));
    tracee->signal = WSTOPSIG(status);
}

/* Runs a command until it stops itself, and loads its mappings. */
static inline void tracee_start(struct tracee *tracee, const char *const *command)
{
    tracee->pid = fork();
    if (tracee->pid == 0) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        execvp(command[0], (char *const *)command);
        _exit(127);
    }
    tracee_wait(tracee);
    ptrace(PTRACE_SETOPTIONS, tracee->pid, 0, PTRACE_O_EXITKILL);
    while (tracee->signal != SIGSTOP) {
        ptrace(PTRACE_CONT, tracee->pid, 0, 0);
        tracee_wait(tracee);
    }
    tracee->space = kymo_space_create(cache, tracee->pid, getuid());
    assert_ok(kymo_space_load(tracee->space));
}

/* Runs one instruction. False once it has stopped itself again. */
static inline bool tracee_step(struct tracee *tracee)
{
    ptrace(PTRACE_SINGLESTEP, tracee->pid, 0, tracee->signal == SIGUSR1 ? (long)SIGUSR1 : 0L);
    tracee_wait(tracee);
    return tracee->signal != SIGSTOP;
}

/* Leaves the space, which outlives the process. */
static inline void tracee_kill(struct tracee *tracee)
{
    kill(tracee->pid, SIGKILL);
    waitpid(tracee->pid, NULL, 0);
}

static inline void tracee_end(struct tracee *tracee)
{
    tracee_kill(tracee);
    kymo_space_destroy(tracee->space);
}

static inline struct kymo_registers tracee_registers(const struct tracee *tracee)
{
    struct user_regs_struct r;
    assert_int_equal(
        ptrace(PTRACE_GETREGSET, tracee->pid, NT_PRSTATUS, &(struct iovec){ &r, sizeof(r) }), 0);
#ifdef __aarch64__
    uint64_t values[] = { r.regs[29], r.regs[30], r.sp, r.pc };
#else
    uint64_t values[] = { r.rax, r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.rbp, r.rsp, r.rip,
                          r.r8,  r.r9,  r.r10, r.r11, r.r12, r.r13, r.r14, r.r15 };
#endif
    struct kymo_registers registers;
    kymo_registers_from_perf(KYMO_MACHINE_NATIVE, KYMO_PERF_REGISTERS, values, &registers);
    return registers;
}

/* Copies the stack, and follows frame pointers as the kernel does. */
static inline void tracee_sample(struct tracee *tracee)
{
    struct kymo_registers registers = tracee_registers(tracee);
    struct iovec local = { tracee->stack, sizeof(tracee->stack) };
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): an address in the child */
    struct iovec remote = { (void *)registers.sp, sizeof(tracee->stack) };
    ssize_t size = process_vm_readv(tracee->pid, &local, 1, &remote, 1, 0);
    assert_true(size > 0);

    size_t count = 0;
    tracee->chain[count++] = registers.pc;
    for (uint64_t at = registers.fp - registers.sp;
         count < KYMO_COUNT(tracee->chain) && at < (uint64_t)size - 16;
         at = tracee->stack[at / 8] - registers.sp)
        tracee->chain[count++] = tracee->stack[at / 8 + 1];
    tracee->sample = (struct kymo_stack_sample){ KYMO_MACHINE_NATIVE, registers,     tracee->stack,
                                                 (size_t)size,        tracee->chain, count };
}

/* The stack as " inner ... outer END", with "?" for no name. Valid until the next call. */
static inline const char *stack_text(struct kymo_space *space,
                                     const struct kymo_stack_sample *sample)
{
    static const char *const ends[] = { "COMPLETE", "CUT", "BROKEN" };
    static char text[16 * KYMO_KIB];
    struct kymo_frame frames[200];
    enum kymo_stack_end end;
    size_t count = kymo_unwind(space, sample, frames, KYMO_COUNT(frames), &end);

    char *at = text;
    for (size_t i = 0; i < count; i++) {
        const char *name = name_at(frames[i].binary, frames[i].address);
        if (frames[i].binary && strcmp(frames[i].binary->path, "[vdso]") == 0)
            name = "[vdso]";
        at += snprintf(at, 64, " %.60s", *name ? name : "?");
    }
    (void)snprintf(at, 64, " %s", ends[end]);
    return text;
}

static inline size_t occurrences(const char *text, const char *part)
{
    size_t count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}
