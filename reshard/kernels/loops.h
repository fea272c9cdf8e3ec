/* The kernels, written once over the few primitives that each instruction set defines. twin.py says what they give. */

#define QUIET 0x7FC00000
#define FP16_LIMIT 0x477FEFFF /* the largest fp32 that rounds to a finite fp16 */
#define BYTES(type) ((type) == FP32 ? 4 : 2)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
/* The hardware's own prefetching stops at each page's end. */
#define AHEAD(at, written) __builtin_prefetch((const void *)((uintptr_t)(at) + 2048), written)
#define BY_TYPE(type, call, ...) \
    (type == BF16 ? call(BF16, __VA_ARGS__) : type == FP16 ? call(FP16, __VA_ARGS__) : call(FP32, __VA_ARGS__))

/* A run's last elements go through this, so that no load or store passes the run's end. */
typedef struct {
    char in[4 * LANES], out[4 * LANES];
} Spare;

INLINE U load(Type type, const char *at) {
    if (type == FP32) return LOAD(U, at);
    H halves = LOAD(H, at);
    if (type == BF16) return widen(halves) << 16;
    U bits = (U)from_half(halves);
    if (any_above(bits & ~SIGN, INFINITE)) /* the hardware would make a NaN quiet */
        bits = pick((I)(bits & ~SIGN) > INFINITE, (bits & ~0x400000u) | (widen(halves) << 13 & 0x400000), bits);
    return bits;
}

/* In each high half. */
INLINE U nearest_bf16(U bits) { return bits + 0x7FFF + (bits >> 16 & 1); }

/* `tame` says that any NaN is QUIET. Returns whether a finite value became infinite in fp16. */
INLINE bool store(Type type, char *at, U bits, bool tame) {
    U size = bits & ~SIGN;
    if (type == FP32) {
        STORE(at, bits);
    } else if (type == BF16) {
        if (!tame && any_above(size, INFINITE)) bits = pick((I)size > INFINITE, (bits & SIGN) | QUIET, bits);
        STORE(at, high_halves(nearest_bf16(bits)));
    } else if (!any_above(size, FP16_LIMIT)) {
        STORE(at, to_half((F)bits));
    } else {
        U nan = (bits & SIGN) >> 16 | 0x7C00 | larger(size >> 13 & 0x3FF, EACH(1));
        STORE(at, narrow(pick((I)size > INFINITE, nan, widen(to_half((F)bits)))));
        return any_above(size & (U)((I)size < INFINITE), FP16_LIMIT);
    }
    return false;
}

INLINE bool cast_to(Type to, Type from, Matrix values, Matrix out) {
    bool lost = false;
    for (ptrdiff_t row = 0; row < out.rows; row++) {
        const char *in = values.at + row * values.step;
        char *at = out.at + row * out.step;
        ptrdiff_t left = out.columns;
        for (; left >= LANES; left -= LANES, in += LANES * BYTES(from), at += LANES * BYTES(to)) {
            AHEAD(in, 0);
            AHEAD(at, 1);
            lost |= store(to, at, load(from, in), false);
        }
        if (left) {
            Spare spare = {{0}, {0}};
            memcpy(spare.in, in, left * BYTES(from));
            lost |= store(to, spare.out, load(from, spare.in), false);
            memcpy(at, spare.out, left * BYTES(to));
        }
    }
    return lost;
}

INLINE bool cast_from(Type from, Type to, Matrix values, Matrix out) { return BY_TYPE(to, cast_to, from, values, out); }

static TARGET bool cast(Matrix values, Type from, Matrix out, Type to) {
    return BY_TYPE(from, cast_from, to, values, out);
}

/* The values of LANES codes of four bits, or a 256th of those of e4m3 codes, which then are fp16s. */
INLINE F levels_of(bool packed, const U *table, const char *at) {
    if (packed) {
        Q bytes = spread_bytes(at);
        return (F)lookup(table, (U)(bytes | bytes << 28));
    }
    H halves = signed_bytes(at) << 7 & 0xBF80;
    /* Only NaN's code carries into the top bit of the exponent. Flipping this makes it fp16's quiet NaN. */
    halves ^= (H)((halves & 0x3F80) == 0x3F80) & 0x4180;
    return from_half(halves);
}

/* Any run: it may start inside a byte or end inside a vector, and its scale may be huge or NaN. */
static TARGET bool decode_slowly(Type to, const U *table, const char *codes, ptrdiff_t first, ptrdiff_t count,
                                 float scale, char *out) {
    bool lost = false;
    while (count) {
        Spare spare = {{0}, {0}};
        ptrdiff_t taken = LEAST(count, LANES);
        for (ptrdiff_t i = 0; i < taken; i++, first++) {
            if (table) spare.in[i / 2] |= (char)(((uint8_t)codes[first / 2] >> first % 2 * 4 & 15) << i % 2 * 4);
            else spare.in[i] = codes[first];
        }
        F levels = table ? levels_of(true, table, spare.in) : levels_of(false, table, spare.in) * 256.0f;
        U bits = (U)(levels * scale);
        bits = pick((I)(bits & ~SIGN) > INFINITE, ((U)levels & SIGN) | QUIET, bits);
        for (ptrdiff_t i = taken; i < LANES; i++) bits[i] = 0;
        lost |= store(to, spare.out, bits, true);
        memcpy(out, spare.out, taken * BYTES(to));
        count -= taken, out += taken * BYTES(to);
    }
    return lost;
}

INLINE bool decode_to(Type to, bool packed, const U *table, Matrix codes, Scales scales, Matrix out) {
    bool lost = false;
    for (ptrdiff_t row = 0; row < out.rows; row++) {
        const char *in = codes.at + row * codes.step;
        const char *next = scales.values.at + (scales.top + row) / scales.height * scales.values.step;
        char *at = out.at + row * out.step;
        ptrdiff_t column = 0;
        for (ptrdiff_t edge = scales.width - scales.left; column < out.columns; edge += scales.width, next += 4) {
            ptrdiff_t end = LEAST(edge, out.columns);
            float scale = LOAD(float, next), whole = packed ? scale : 256 * scale;
            if (__builtin_expect(__builtin_fabsf(whole) < __builtin_inff() && !(packed && column & 1), 1))
                for (; column + LANES <= end; column += LANES) {
                    AHEAD(in + (column >> packed), 0);
                    AHEAD(at + column * BYTES(to), 1);
                    F values = levels_of(packed, table, in + (column >> packed)) * whole;
                    lost |= store(to, at + column * BYTES(to), (U)values, true);
                }
            if (__builtin_expect(column < end, 0)) {
                const U *levels = packed ? table : NULL;
                lost |= decode_slowly(to, levels, in, column, end - column, scale, at + column * BYTES(to));
                column = end;
            }
        }
    }
    return lost;
}

static TARGET bool decode(Matrix codes, const float *levels, Scales scales, Matrix out, Type to) {
    U table[16 / LANES];
    if (!levels) return BY_TYPE(to, decode_to, false, NULL, codes, scales, out);
    memcpy(table, levels, sizeof table);
    return BY_TYPE(to, decode_to, true, table, codes, scales, out);
}

/* Magnitudes are compared as integers, which puts NaN above infinity. */
INLINE bool largest_from(Type from, Matrix values, Scales out) {
    for (ptrdiff_t top = 0; top < values.rows; top += out.height) {
        char *at = out.values.at + top / out.height * out.values.step;
        for (ptrdiff_t row = top; row < LEAST(top + out.height, values.rows); row++) {
            const char *in = values.at + row * values.step;
            for (ptrdiff_t column = 0, block = 0; column < values.columns; block++) {
                ptrdiff_t end = LEAST(column + out.width, values.columns);
                U most = EACH(row == top ? 0 : LOAD(uint32_t, at + 4 * block));
                for (; column + LANES <= end; column += LANES) {
                    AHEAD(in + column * BYTES(from), 0);
                    most = larger(most, load(from, in + column * BYTES(from)) & ~SIGN);
                }
                if (column < end) {
                    Spare spare = {{0}, {0}};
                    memcpy(spare.in, in + column * BYTES(from), (end - column) * BYTES(from));
                    most = larger(most, load(from, spare.in) & ~SIGN);
                    column = end;
                }
                STORE(at + 4 * block, largest_lane(most));
            }
        }
    }
    return false;
}

static TARGET void largest(Matrix values, Type from, Scales out) { BY_TYPE(from, largest_from, values, out); }

typedef struct {
    U largest;
    F squared_error, squared_norm;
} Losses;

/* Each form is a small float, whose steps stop halving below some power of two. See kernels.grid. */
typedef struct {
    U codes[16 / LANES], top, least, down, up;
    int dropped; /* bits of mantissa */
} Grid;

INLINE U codes_of(bool packed, Grid grid, bool through_bf16, U bits, float scale, Losses *sums) {
    F given = (F)(bits & ~SIGN);
    U size = smaller((U)(given / scale) & ~SIGN, grid.top);
    if (through_bf16) size = nearest_bf16(size) & 0xFFFF0000;
    if (packed) size = (larger(size, grid.down) - grid.down) | grid.up; /* an odd number is never a tie */
    /* Adding a large multiple of the value's own power of two rounds away the bits that the form lacks. */
    U power = larger(size & INFINITE, grid.least), magic = power + (grid.dropped << 23);
    F sum = (F)size + (F)magic, level = sum - (F)magic;
    U step = (U)sum - magic + ((power - grid.least) >> grid.dropped);
    U codes = packed ? lookup(grid.codes, step | (bits >> 28 & 8)) : step | (bits >> 24 & 0x80);
    F error = given - level * scale;
    sums->largest = larger(sums->largest, (U)error & ~SIGN);
    sums->squared_error += error * error, sums->squared_norm += given * given;
    return codes;
}

INLINE Loss encode_from(Type from, bool packed, Grid grid, bool through_bf16, Matrix values, Scales scales,
                        Matrix out) {
    Loss loss = {0, 0, 0};
    U largest = {0};
    for (ptrdiff_t row = 0; row < values.rows; row++) {
        const char *in = values.at + row * values.step;
        const char *next = scales.values.at + row / scales.height * scales.values.step;
        char *at = out.at + row * out.step;
        Losses sums = {largest, {0}, {0}};
        for (ptrdiff_t column = 0; column < values.columns; next += 4) {
            ptrdiff_t end = LEAST(column + scales.width, values.columns);
            float scale = LOAD(float, next);
            for (; column + LANES <= end; column += LANES) {
                AHEAD(in + column * BYTES(from), 0);
                U codes = codes_of(packed, grid, through_bf16, load(from, in + column * BYTES(from)), scale, &sums);
                if (packed) gather_bytes(at + (column >> 1), (Q)codes | (Q)codes >> 28);
                else store_bytes(at + column, codes);
            }
            if (column < end) {
                Spare spare = {{0}, {0}};
                memcpy(spare.in, in + column * BYTES(from), (end - column) * BYTES(from));
                U codes = codes_of(packed, grid, through_bf16, load(from, spare.in), scale, &sums);
                if (packed) gather_bytes(spare.out, (Q)codes | (Q)codes >> 28);
                else store_bytes(spare.out, codes);
                memcpy(at + (column >> packed), spare.out, (end - column) >> packed);
                column = end;
            }
        }
        largest = sums.largest;
        for (int lane = 0; lane < LANES; lane++)
            loss.squared_error += sums.squared_error[lane], loss.squared_norm += sums.squared_norm[lane];
    }
    loss.largest = ((F)EACH(largest_lane(largest)))[0];
    return loss;
}

static TARGET Loss encode(Matrix values, Type from, Scales scales, const uint32_t *given, bool through_bf16, Matrix out) {
    Grid grid = {.top = EACH(0x43E00000), .least = EACH(121 << 23), .dropped = 20}; /* e4m3: 448, and 2**-6 */
    if (!given && through_bf16) return BY_TYPE(from, encode_from, false, grid, true, values, scales, out);
    if (!given) return BY_TYPE(from, encode_from, false, grid, false, values, scales, out);
    grid = (Grid){.top = EACH(given[16]), .least = EACH(given[17]), .down = EACH(given[18]), .up = EACH(given[19])};
    grid.dropped = 23 - (given[20] & 7);
    memcpy(grid.codes, given, sizeof grid.codes);
    return BY_TYPE(from, encode_from, true, grid, false, values, scales, out);
}

#define ROW_SEED 0x7265736861726421
#define WORD_SEED 0x776F726473212121
#define CHUNK 2048 /* words whose weights stay in the first cache */

INLINE uint64_t weight(uint64_t seed, uint64_t position) {
    uint64_t mixed = (position + 1) * 0x9E3779B97F4A7C15 + seed;
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
    return (mixed ^ mixed >> 31) | 1;
}

/* The share of these bytes of each row, one at a time. */
INLINE uint64_t digest_bytes(Matrix bytes, uint64_t top, uint64_t left, ptrdiff_t first, ptrdiff_t end) {
    uint64_t total = 0;
    for (ptrdiff_t byte = first; byte < end; byte++) {
        uint64_t sum = 0, position = left + byte;
        for (ptrdiff_t row = 0; row < bytes.rows; row++)
            sum += (uint8_t)bytes.at[row * bytes.step + byte] * weight(ROW_SEED, top + row);
        total += sum * weight(WORD_SEED, position / 4) << position % 4 * 8;
    }
    return total;
}

/* A Pattern in every element of a vector, and what the vectors so far have shown. */
typedef struct {
    Q zero, special, lowest;
    Q differing, borrowed;
} Watch;

INLINE void watch_vector(Watch *watch, Q elements) {
    /* Taking one from each element sets a top bit that was clear only if some element is 0. */
    Q lacking = ~elements & watch->special;
    watch->borrowed |= (lacking - watch->lowest) & ~lacking;
    watch->differing |= elements ^ watch->zero;
}

/* With a watch, it also looks at each whole vector of words that it loads. */
INLINE uint64_t digest_with(Watch *watch, Matrix bytes, uint64_t top, uint64_t left) {
    ptrdiff_t head = LEAST((ptrdiff_t)(-left % 4), bytes.columns), words = (bytes.columns - head) / 4;
    uint64_t total = digest_bytes(bytes, top, left, 0, head);
    uint32_t lows[CHUNK], highs[CHUNK];
    for (ptrdiff_t first = 0; first < words; first += CHUNK) {
        ptrdiff_t count = LEAST(CHUNK, words - first);
        for (ptrdiff_t i = 0; i < count; i++) {
            uint64_t whole = weight(WORD_SEED, (left + head) / 4 + first + i);
            lows[i] = (uint32_t)whole, highs[i] = (uint32_t)(whole >> 32);
        }
        for (ptrdiff_t row = 0; row < bytes.rows; row++) {
            const char *in = bytes.at + row * bytes.step + head + 4 * first;
            Q low = {0};
            U high = {0}; /* of these products, only 32 bits count */
            ptrdiff_t i = 0;
            for (; i + LANES <= count; i += LANES) {
                Q pairs = LOAD(Q, in + 4 * i), factors = LOAD(Q, lows + i);
                __builtin_prefetch((const void *)((uintptr_t)in + 4 * i + bytes.step));
                low += times_low(pairs, factors) + times_low(pairs >> 32, factors >> 32);
                high += (U)pairs * LOAD(U, highs + i);
                if (watch) watch_vector(watch, pairs);
            }
            uint64_t sum = 0;
            low += ((Q)high << 32) + ((Q)high & 0xFFFFFFFF00000000);
            for (int lane = 0; lane < LANES / 2; lane++) sum += low[lane];
            for (; i < count; i++) sum += LOAD(uint32_t, in + 4 * i) * ((uint64_t)highs[i] << 32 | lows[i]);
            total += sum * weight(ROW_SEED, top + row);
        }
    }
    return total + digest_bytes(bytes, top, left, head + 4 * words, bytes.columns);
}

static TARGET uint64_t digest(Matrix bytes, uint64_t top, uint64_t left) { return digest_with(NULL, bytes, top, left); }

/* The elements in these bytes of each row, one at a time. */
INLINE void scan_bytes(Matrix bytes, ptrdiff_t first, ptrdiff_t end, Pattern pattern, Scan *found) {
    for (ptrdiff_t row = 0; row < bytes.rows; row++) {
        for (ptrdiff_t byte = first; byte < end; byte += pattern.size) {
            const char *at = bytes.at + row * bytes.step + byte;
            uint64_t element = pattern.size == 1   ? LOAD(uint8_t, at)
                               : pattern.size == 2 ? LOAD(uint16_t, at)
                               : pattern.size == 4 ? LOAD(uint32_t, at)
                                                   : LOAD(uint64_t, at);
            found->nonzero |= ((element ^ pattern.zero) & pattern.magnitude) != 0;
            found->special |= (element & pattern.special) == pattern.special;
        }
    }
}

static TARGET Scan scan(Matrix bytes, uint64_t top, uint64_t left, Pattern pattern) {
    int bits = 8 * pattern.size;
    uint64_t lowest = UINT64_MAX / (UINT64_MAX >> (64 - bits)); /* the lowest bit of each element */
    Watch watch = {
        .zero = (Q){0} + pattern.zero * lowest,
        .special = (Q){0} + pattern.special * lowest,
        .lowest = (Q){0} + lowest,
    };
    Scan found = {.digest = digest_with(&watch, bytes, top, left)};
    for (int lane = 0; lane < LANES / 2; lane++) {
        found.nonzero |= (watch.differing[lane] & pattern.magnitude * lowest) != 0;
        found.special |= (watch.borrowed[lane] & lowest << (bits - 1)) != 0;
    }
    ptrdiff_t head = LEAST((ptrdiff_t)(-left % 4), bytes.columns);
    ptrdiff_t tail = (bytes.columns - head) % (4 * LANES);
    scan_bytes(bytes, 0, head, pattern, &found);
    scan_bytes(bytes, bytes.columns - tail, bytes.columns, pattern, &found);
    found.special &= pattern.special != 0;
    return found;
}
