/* The loops that `explain` runs over every byte of a huge log. _diagnose/log/scan.py can do without them. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))

enum { SLOT_BITS = 18 };

EXPORTED const size_t scan_slots = (size_t)1 << SLOT_BITS;

static size_t slot_of(const double *word) {
    uint64_t bits;
    memcpy(&bits, word, sizeof bits);
    return (size_t)(bits * UINT64_C(0x9e3779b97f4a7c15) >> (64 - SLOT_BITS));
}

/* Drops the bytes that `table` maps to zero. `out` has room for `size`. */
EXPORTED size_t scan_translate(const uint8_t *text, size_t size, const uint8_t table[256], uint8_t *out) {
    size_t kept = 0;
    for (size_t at = 0; at < size; at++) {
        uint8_t letter = table[text[at]];
        out[kept] = letter;
        kept += letter != 0;
    }
    return kept;
}

/* Whether five of the stem's letters stand as they do in it. With no branch, the loop is vectorised. */
EXPORTED int scan_may_hold(const uint8_t *text, size_t size, const uint8_t *stem, size_t length) {
    if (!length || size < length) return !length;
    size_t second = length / 4, third = length / 2, fourth = length * 3 / 4, last = length - 1;
    uint8_t found = 0;
    for (size_t at = 0; at < size - last; at++)
        found |= (text[at] == stem[0]) & (text[at + second] == stem[second]) &
                 (text[at + third] == stem[third]) & (text[at + fourth] == stem[fourth]) &
                 (text[at + last] == stem[last]);
    return found;
}

EXPORTED void scan_count(uint8_t *slots, double word, int change) { slots[slot_of(&word)] += change; }

/* Moves the words whose slot is in use to the front. */
EXPORTED size_t scan_select(const uint8_t *slots, double *words, size_t count) {
    size_t kept = 0;
    for (size_t at = 0; at < count; at++)
        if (slots[slot_of(&words[at])]) words[kept++] = words[at];
    return kept;
}
