/* bench-report-spans REQUESTS: writes three spans, of uneven lengths, for each request. */
#include <kymo.h>
#include <stdlib.h>

static void work(unsigned *seed)
{
    for (volatile int left = rand_r(seed) % 256; left; left--)
        ;
}

int main(int argc, char **argv)
{
    unsigned seed = 1;
    for (long id = argc > 1 ? strtol(argv[1], NULL, 10) : 0; id > 0; id--) {
        KYMO_SCOPE("request", KYMO_INT("id", id));
        KYMO_BEGIN("parse");
        work(&seed);
        KYMO_END();
        KYMO_SCOPE("reply");
        work(&seed);
    }
    return 0;
}
