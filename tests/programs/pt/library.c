/* Built three times, with a different NAME and amount of code, so that addresses mean other code.
 */
#define JOIN(a, b) a##b
#define NAMED(a, b) JOIN(a, b)

int NAMED(NAME, _entry)(int value);

static __attribute__((noipa)) int NAMED(NAME, _inner)(int value)
{
    return value * 3;
}

int NAMED(NAME, _entry)(int value)
{
#pragma GCC unroll 8
    for (int i = 0; i < CALLS; i++)
        value = NAMED(NAME, _inner)(value) + 1;
    return value;
}
