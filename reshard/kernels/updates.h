/* The kernels that make new weights from several tensors. They build on loops.h. */

INLINE bool add_vector(Type from, Type to, const char *in, float share, const char *total, char *out) {
    F sum = (F)load(from, in) * share;
    if (total) sum += LOAD(F, total);
    U bits = (U)sum;
    if (any_above(bits & ~SIGN, INFINITE)) bits = pick((I)(bits & ~SIGN) > INFINITE, EACH(QUIET), bits);
    return store(to, out, bits, true);
}

INLINE bool add_to(Type to, Type from, Matrix values, float share, Matrix total, Matrix out) {
    bool lost = false;
    for (ptrdiff_t row = 0; row < out.rows; row++) {
        const char *in = values.at + row * values.step;
        const char *sums = total.at ? total.at + row * total.step : NULL;
        char *at = out.at + row * out.step;
        ptrdiff_t left = out.columns;
        for (; left >= LANES; left -= LANES, in += LANES * BYTES(from), at += LANES * BYTES(to)) {
            AHEAD(in, 0);
            AHEAD(at, 1);
            lost |= add_vector(from, to, in, share, sums, at);
            if (sums) sums += 4 * LANES;
        }
        if (left) {
            Spare spare = {{0}, {0}};
            memcpy(spare.in, in, left * BYTES(from));
            if (sums) memcpy(spare.out, sums, left * 4);
            lost |= add_vector(from, to, spare.in, share, sums ? spare.out : NULL, spare.out);
            memcpy(at, spare.out, left * BYTES(to));
        }
    }
    return lost;
}

INLINE bool add_from(Type from, Type to, Matrix values, float share, Matrix total, Matrix out) {
    return BY_TYPE(to, add_to, from, values, share, total, out);
}

static TARGET bool add(Matrix values, Type from, float share, Matrix total, Matrix out, Type to) {
    return BY_TYPE(from, add_from, to, values, share, total, out);
}

/* A tile of the product is summed in registers. It has TILE_ROWS rows, and this many vectors in each. */
#define TILE_VECTORS (LANES == 16 ? 4 : 2)
#define TILE_COLUMNS (TILE_VECTORS * LANES / 2)

/* Widen these columns of A, and lay them out in the order in which tiles read them. The last tile's rest is zero. */
INLINE void pack_panel(Matrix a, ptrdiff_t left, ptrdiff_t count, double *panel) {
    for (ptrdiff_t k = 0; k < a.rows; k++) {
        const char *in = a.at + k * a.step + 4 * left;
        for (ptrdiff_t column = 0; column < count; column += TILE_COLUMNS) {
            double *line = panel + column * a.rows + k * TILE_COLUMNS;
            ptrdiff_t taken = LEAST(TILE_COLUMNS, count - column);
            for (ptrdiff_t i = 0; i < taken; i++) line[i] = LOAD(float, in + 4 * (column + i));
            for (ptrdiff_t i = taken; i < TILE_COLUMNS; i++) line[i] = 0;
        }
    }
}

/* Widen these rows of B. Those past its end are zero. */
INLINE void pack_rows(Matrix b, ptrdiff_t top, ptrdiff_t count, double *rows) {
    for (ptrdiff_t row = 0; row < count; row++) {
        const char *in = b.at + (top + row) * b.step;
        for (ptrdiff_t k = 0; k < b.columns; k++) rows[row * b.columns + k] = LOAD(float, in + 4 * k);
    }
    memset(rows + count * b.columns, 0, (TILE_ROWS - count) * b.columns * sizeof *rows);
}

/* A product of two fp32s is exact in fp64, so it makes no difference whether `multiply_add` is fused. */
INLINE void multiply_tile(const double *rows, const double *panel, ptrdiff_t rank, double scale, float *strip) {
    D sums[TILE_ROWS][TILE_VECTORS] = {0};
    for (ptrdiff_t k = 0; k < rank; k++, panel += TILE_COLUMNS) {
        UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
            D factor = rows[row * rank + k] - (D){0}; /* in each lane */
            UNROLLED for (int i = 0; i < TILE_VECTORS; i++)
                sums[row][i] = multiply_add(factor, LOAD(D, panel + i * LANES / 2), sums[row][i]);
        }
    }
    UNROLLED for (int row = 0; row < TILE_ROWS; row++)
        UNROLLED for (int i = 0; i < TILE_VECTORS; i++)
            STORE(strip + row * PANEL_COLUMNS + i * LANES / 2, __builtin_convertvector(sums[row][i] * scale, HalfF));
}

static TARGET bool merge(Matrix weights, Type from, Factors factors, Matrix out, Type to) {
    ptrdiff_t rank = factors.a.rows, width = panel_width(rank);
    double *panel = factors.scratch, *rows = panel + rank * width;
    float *strip = (float *)(rows + rank * TILE_ROWS);
    bool lost = false;
    for (ptrdiff_t left = 0; left < out.columns; left += width) {
        ptrdiff_t across = LEAST(width, out.columns - left);
        pack_panel(factors.a, left, across, panel);
        for (ptrdiff_t top = 0; top < out.rows; top += TILE_ROWS) {
            ptrdiff_t down = LEAST(TILE_ROWS, out.rows - top);
            Matrix old = {weights.at + top * weights.step + left * BYTES(from), down, across, weights.step};
            Matrix merged = {out.at + top * out.step + left * BYTES(to), down, across, out.step};
            pack_rows(factors.b, top, down, rows);
            for (ptrdiff_t column = 0; column < across; column += TILE_COLUMNS) {
                for (ptrdiff_t row = 0; row < down; row++) { /* they arrive while the tile is multiplied */
                    __builtin_prefetch(old.at + row * old.step + column * BYTES(from), 0);
                    __builtin_prefetch(merged.at + row * merged.step + column * BYTES(to), 1);
                }
                multiply_tile(rows, panel + column * rank, rank, factors.scale, strip + column);
            }
            lost |= add(old, from, 1, (Matrix){(char *)strip, down, across, 4 * PANEL_COLUMNS}, merged, to);
        }
    }
    return lost;
}
