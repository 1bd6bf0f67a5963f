#include "leaf.h"

int leaf(int value)
{
    return value * 3 + 1;
}
