/* The kernels that compare tensors, or sum them. They build on loops.h. */

#define LARGEST_FINITE 0x7F7FFFFF

/* In fp64 no difference of two fp32s overflows or underflows, and nor does its square. */
typedef struct {
    D largest, squared_error[2], squared_norm[2];
    I unequal, unbounded;
} Differences;

INLINE void measure_vector(U a, U b, Differences *sums) {
    I unequal = (F)a != (F)b;
    if (any_above(larger(a & ~SIGN, b & ~SIGN), LARGEST_FINITE)) {
        I size_a = (I)(a & ~SIGN), size_b = (I)(b & ~SIGN);
        I special = (size_a > LARGEST_FINITE) | (size_b > LARGEST_FINITE);
        unequal &= ~((size_a > INFINITE) & (size_b > INFINITE));
        sums->unbounded |= special & unequal;
        a &= (U)(size_a <= LARGEST_FINITE);
        b = pick(special, a, b);
    }
    sums->unequal -= unequal;
    UNROLLED for (int half = 0; half < 2; half++) {
        D value = doubles((F)a, half), error = value - doubles((F)b, half);
        sums->largest = larger_double(sums->largest, (D)((Q)error & INT64_MAX));
        sums->squared_error[half] = multiply_add(error, error, sums->squared_error[half]);
        sums->squared_norm[half] = multiply_add(value, value, sums->squared_norm[half]);
    }
}

#define COUNTABLE ((ptrdiff_t)1 << 30) /* columns whose count cannot overflow a lane */

INLINE Distance distance_of(Type type_b, Type type_a, Matrix a, Matrix b) {
    Differences sums = {0};
    Distance found = {0};
    for (ptrdiff_t row = 0; row < a.rows; row++) {
        const char *in_a = a.at + row * a.step, *in_b = b.at + row * b.step;
        for (ptrdiff_t first = 0; first < a.columns; first += COUNTABLE) {
            ptrdiff_t left = LEAST(a.columns - first, COUNTABLE);
            for (; left >= LANES; left -= LANES, in_a += LANES * BYTES(type_a), in_b += LANES * BYTES(type_b)) {
                AHEAD(in_a, 0);
                AHEAD(in_b, 0);
                measure_vector(load(type_a, in_a), load(type_b, in_b), &sums);
            }
            if (left) {
                Spare last_a = {{0}, {0}}, last_b = {{0}, {0}};
                memcpy(last_a.in, in_a, left * BYTES(type_a));
                memcpy(last_b.in, in_b, left * BYTES(type_b));
                measure_vector(load(type_a, last_a.in), load(type_b, last_b.in), &sums);
            }
            for (int lane = 0; lane < LANES; lane++) found.unequal += sums.unequal[lane];
            sums.unequal = (I){0};
        }
    }
    for (int lane = 0; lane < LANES / 2; lane++) {
        if (sums.largest[lane] > found.loss.largest) found.loss.largest = sums.largest[lane];
        found.loss.squared_error += sums.squared_error[0][lane] + sums.squared_error[1][lane];
        found.loss.squared_norm += sums.squared_norm[0][lane] + sums.squared_norm[1][lane];
    }
    if (largest_lane((U)sums.unbounded & 1)) found.loss.largest = found.loss.squared_error = __builtin_inf();
    return found;
}

INLINE Distance distance_from(Type type_a, Type type_b, Matrix a, Matrix b) {
    return BY_TYPE(type_b, distance_of, type_a, a, b);
}

static TARGET Distance distance(Matrix a, Type type_a, Matrix b, Type type_b) {
    return BY_TYPE(type_a, distance_from, type_b, a, b);
}

/* The compiler makes vectors of these loops. */
static TARGET uint64_t fingerprint(Matrix halves, uint64_t down, uint64_t across) {
    uint64_t total = 0, of_column = 1, powers[CHUNK];
    for (ptrdiff_t first = 0; first < halves.columns; first += CHUNK) {
        ptrdiff_t count = LEAST(CHUNK, halves.columns - first);
        for (ptrdiff_t i = 0; i < count; i++, of_column *= across) powers[i] = of_column;
        uint64_t of_row = 1;
        for (ptrdiff_t row = 0; row < halves.rows; row++, of_row *= down) {
            const char *in = halves.at + row * halves.step + 2 * first;
            uint64_t sum = 0;
            for (ptrdiff_t i = 0; i < count; i++) sum += LOAD(uint16_t, in + 2 * i) * powers[i];
            total += sum * of_row;
        }
    }
    return total;
}

/* Adding this rounds an fp64 to a whole number, which the low bits of the sum then hold. */
#define ROUNDER 0x1.8p52
#define ROUNDER_BITS 0x4338000000000000

INLINE void sum_vector(U bits, char *highs, char *lows) {
    UNROLLED for (int half = 0; half < 2; half++, highs += sizeof(Q), lows += sizeof(Q)) {
        D scaled = doubles((F)bits, half) * 0x1p20, high = scaled + ROUNDER;
        D low = (scaled - (high - ROUNDER)) * 0x1p30 + ROUNDER;
        STORE(highs, LOAD(Q, highs) + ((Q)high - ROUNDER_BITS));
        STORE(lows, LOAD(Q, lows) + ((Q)low - ROUNDER_BITS));
    }
}

INLINE bool column_sums_of(Type from, Matrix values, Matrix out) {
    ptrdiff_t whole = values.columns / LANES * LANES, left = values.columns - whole;
    char *highs = out.at, *lows = out.at + out.step;
    char last_highs[8 * LANES] = {0}, last_lows[8 * LANES] = {0};
    memset(highs, 0, 8 * whole);
    memset(lows, 0, 8 * whole);
    for (ptrdiff_t row = 0; row < values.rows; row++) {
        const char *in = values.at + row * values.step;
        for (ptrdiff_t column = 0; column < whole; column += LANES)
            sum_vector(load(from, in + column * BYTES(from)), highs + 8 * column, lows + 8 * column);
        Spare spare = {{0}, {0}};
        memcpy(spare.in, in + whole * BYTES(from), left * BYTES(from));
        sum_vector(load(from, spare.in), last_highs, last_lows);
    }
    memcpy(highs + 8 * whole, last_highs, 8 * left);
    memcpy(lows + 8 * whole, last_lows, 8 * left);
    return false;
}

static TARGET void column_sums(Matrix values, Type from, Matrix out) { BY_TYPE(from, column_sums_of, values, out); }
