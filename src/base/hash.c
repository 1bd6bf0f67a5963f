#include "base/hash.h"

#include <string.h>
#include <sys/random.h>

uint64_t kymo_hash_key;

__attribute__((constructor)) static void choose_key(void)
{
    if (getrandom(&kymo_hash_key, sizeof(kymo_hash_key), GRND_NONBLOCK) < 0)
        kymo_hash_key = (uintptr_t)&kymo_hash_key;
}

static uint64_t load(const uint8_t *at, size_t size)
{
    uint64_t word = 0;
    memcpy(&word, at, size);
    return word;
}

/* Pairs of words are folded under keys of their own and summed, so that none waits for another. */
uint64_t kymo_hash_bytes(const void *bytes, size_t size)
{
    const uint8_t *at = bytes;
    uint64_t hash = size, first = 0, last = 0;
    uint64_t keys[2] = { kymo_hash_key, kymo_hash_u64(size) };
    for (size_t done = 0; size - done > 16; done += 16) {
        hash += kymo_hash_fold(load(at + done, 8) ^ keys[0], load(at + done + 8, 8) ^ keys[1]);
        keys[0] += kymo_hash_key | 1;
        keys[1] += 0x9e3779b97f4a7c15;
    }
    /* The last bytes, some of them perhaps for the second time. */
    if (size >= 8) {
        first = load(at + size - (size < 16 ? size : 16), 8);
        last = load(at + size - 8, 8);
    } else if (size >= 4) {
        first = load(at, 4) << 32 | load(at + size - 4, 4);
    } else if (size) {
        first = (uint64_t)at[0] << 16 | (uint64_t)at[size / 2] << 8 | at[size - 1];
    }
    return kymo_hash_u64(hash + kymo_hash_fold(first ^ keys[0], last ^ keys[1]));
}
