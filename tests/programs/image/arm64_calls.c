/* Calls for an emulated arm64, with no C library. arm64_start.S does the rest. */
#define KEEP __attribute__((noinline))

void signal_self(void);
void dump_stack(void);
void on_signal(void);
void outer(void);

static volatile int sink;

static KEEP void with_alloca(int size)
{
    volatile int *room = __builtin_alloca((unsigned)size * sizeof(int));
    room[0] = size;
    dump_stack();
    sink += room[0];
}

void on_signal(void)
{
    with_alloca(sink + 40);
    sink++;
}

static KEEP void middle(void)
{
    volatile int room[100];
    room[0] = 1;
    signal_self();
    sink += room[0];
}

void outer(void)
{
    middle();
    sink++;
}
