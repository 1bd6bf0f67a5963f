/* Handles a signal, and from the handler writes x29, x30, sp, pc and the stack to standard output. */
#define FUNCTION(name) .globl name; .type name, %function; name:
#define SYSTEM_CALL(number) mov x8, number; svc 0

    .text
FUNCTION(_start)
    .cfi_startproc
    .cfi_undefined x30
    mov x29, 0
    mov x0, sp
    adr x1, stack_top
    str x0, [x1]
    mov x0, 10                /* SIGUSR1 */
    adr x1, action
    mov x2, 0
    mov x3, 8
    SYSTEM_CALL(134)          /* rt_sigaction */
    bl outer
    mov x0, 0
    SYSTEM_CALL(93)           /* exit */
    .cfi_endproc

/* A leaf: when the signal arrives, its return address is in x30 alone. */
FUNCTION(signal_self)
    .cfi_startproc
    SYSTEM_CALL(172)          /* getpid */
    mov x1, 10
    SYSTEM_CALL(129)          /* kill */
    ret
    .cfi_endproc

FUNCTION(dump_stack)
    .cfi_startproc
    adr x1, registers
    stp x29, x30, [x1]
    mov x2, sp
    adr x3, .
    stp x2, x3, [x1, 16]
    mov x0, 1
    mov x2, 32
    SYSTEM_CALL(64)           /* write */
    mov x0, 1
    mov x1, sp
    ldr x2, stack_top
    sub x2, x2, x1
    SYSTEM_CALL(64)
    ret
    .cfi_endproc

/* As in the kernel's vDSO: a nop before it, and no call frame information. */
    nop
FUNCTION(sigreturn)
    SYSTEM_CALL(139)

    .data
    .balign 8
action:    .quad on_signal, 0x04000000 /* SA_RESTORER */, sigreturn, 0
stack_top: .quad 0
registers: .fill 4, 8
