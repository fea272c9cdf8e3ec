/* Whether Python's own unpickler can read a pickle in time and memory that follow from its length.
 *
 * It can if the memo is filled in order, no tuple is large when written out, and no list or dict is used twice. This
 * follows the stack, and keeps for each value only how many values hashing it would visit.
 */
#include "kernels.h"

enum { MOST = 256, CALLED = 34, MUTABLE = 0x4000, MARK = 0x8000 }; /* a call gives at most a shape of 32 axes */

static size_t number(const uint8_t *at, size_t width) {
    uint64_t value = 0;
    memcpy(&value, at, width);
    return value;
}

/* The stack and the memo each have room for `size` entries: an opcode adds one at most. */
bool plain_pickle(const uint8_t *data, size_t size, uint16_t *stack, uint16_t *memo) {
    size_t at = 0, end = size, depth = 0, remembered = 0;
    bool framed = false;
    while (at < size) {
        if (at == end) end = size, framed = false;
        uint8_t op = data[at++];
        size_t width = 0, taken = 0; /* of its argument, and the values that it takes off the stack */
        unsigned made = 1;
        bool counted = false, to_mark = false;
        switch (op) {
        case 'N': case 0x88: case 0x89: case ')': break;
        case 'K': width = 1; break;
        case 'M': width = 2; break;
        case 'J': width = 4; break;
        case 'G': width = 8; break;
        case 0x8C: case 'C': case 0x8A: width = 1, counted = true; break;
        case 'X': case 'B': width = 4, counted = true; break;
        case ']': case '}': made = MUTABLE | 1; break;
        case '(': made = MARK; break;
        case 0x85: case 0x86: case 0x87: taken = op - 0x84; break;
        case 't': to_mark = true; break;
        case 'R': case 0x81: taken = 2, made = CALLED; break;
        case 0x93: taken = 2; break;
        case 'a': case 'b': taken = 1, made = 0; break;
        case 's': taken = 2, made = 0; break;
        case 'e': case 'u': to_mark = true, made = 0; break;
        case 'h': width = 1; break;
        case 'j': width = 4; break;
        case 0x94: made = 0; break;
        case 'q': case 0x80: width = 1, made = 0; break;
        case 'r': width = 4, made = 0; break;
        case 0x95: width = 8, made = 0; break;
        case 'c':
            for (int line = 0; line < 2; line++) {
                const uint8_t *found = memchr(data + at, '\n', end - at);
                if (!found) return false;
                at = found + 1 - data;
            }
            break;
        case '.': return true;
        default: return false;
        }
        if (width > end - at) return false; /* nor may it straddle a frame, where unpicklers disagree */
        size_t argument = number(data + at, width);
        at += width;
        if ((counted || op == 0x95) && argument > end - at) return false;
        if (counted) at += argument;
        if (op == 0x95) {
            if (framed) return false;
            end = at + argument, framed = true;
        } else if (op == 'h' || op == 'j') {
            if (argument >= remembered || memo[argument] > MOST) return false;
            made = memo[argument];
        } else if (op == 0x94 || op == 'q' || op == 'r') {
            if (!depth || (width && argument != remembered)) return false;
            memo[remembered++] = stack[depth - 1];
        }
        size_t held = 1;
        unsigned mutable = 0;
        for (; to_mark || taken; taken--) {
            if (!depth) return false;
            uint16_t value = stack[--depth];
            if (value == MARK && to_mark) break;
            if (value == MARK) return false;
            held += value & ~MUTABLE, mutable |= value & MUTABLE;
        }
        if (op == 't' || (op >= 0x85 && op <= 0x87)) {
            if (held > MOST) return false;
            made = (unsigned)held | mutable;
        }
        if (made) stack[depth++] = (uint16_t)made;
    }
    return false;
}
