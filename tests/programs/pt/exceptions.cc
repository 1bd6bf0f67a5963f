// An exception that passes a destructor, is caught, and is thrown again.
#define FUNCTION extern "C" __attribute__((noipa))

static volatile int sink;

FUNCTION void clean_up()
{
    sink = sink + 1;
}

namespace
{
struct Guard {
    ~Guard()
    {
        clean_up();
    }
};
} // namespace

FUNCTION void thrower()
{
    throw 1;
}

FUNCTION void passes()
{
    thrower();
    sink = 2;
}

FUNCTION void guarded()
{
    Guard guard;
    passes();
}

FUNCTION void throws_again()
{
    try {
        guarded();
    } catch (int) {
        clean_up();
        throw;
    }
}

FUNCTION void exceptions()
{
    try {
        throws_again();
    } catch (int) {
        clean_up();
    }
    clean_up();
    sink = 3;
}
