#include "base/hash.h"

#include <string.h>
#include <sys/random.h>

uint64_t kymo_hash_key;

__attribute__((constructor)) static void choose_key(void)
{
    if (getrandom(&kymo_hash_key, sizeof(kymo_hash_key), GRND_NONBLOCK) < 0)
        kymo_hash_key = (uintptr_t)&kymo_hash_key;
}

uint64_t kymo_hash_bytes(const void *bytes, size_t size)
{
    const uint8_t *at = bytes;
    uint64_t hash = kymo_hash_key + size, word;
    for (; size >= sizeof(word); size -= sizeof(word), at += sizeof(word)) {
        memcpy(&word, at, sizeof(word));
        hash = kymo_hash_fold(hash ^ word, 0x9e3779b97f4a7c15);
    }
    for (word = 0; size; size--)
        word = word << 8 | at[size - 1];
    return kymo_hash_u64(hash ^ word);
}
