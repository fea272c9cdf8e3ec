/* What module.c asks of each instruction set. It has checked every bound before it calls. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || defined(__FAST_MATH__)
#error "The kernels need a little-endian machine and IEEE arithmetic."
#endif

typedef enum { BF16, FP16, FP32 } Type;

typedef struct {
    char *at;
    ptrdiff_t rows, columns, step; /* the step between rows is in bytes */
} Matrix;

typedef struct {
    Matrix values; /* fp32 */
    ptrdiff_t height, width; /* of a block */
    ptrdiff_t top, left; /* where the first element lies in its block */
} Scales;

typedef struct {
    double largest, squared_error, squared_norm;
} Loss;

typedef struct {
    Loss loss;
    long long unequal;
} Distance;

/* A LoRA's, in fp32. */
typedef struct {
    Matrix b, a;
    double scale;
    double *scratch; /* of merge_scratch(rank) bytes */
} Factors;

/* A merge widens a panel of A's columns that stays in the second cache, and passes B over it TILE_ROWS at a time. */
#define TILE_ROWS 6
#define PANEL_COLUMNS 1024 /* at most */
#define PANEL_VALUES 32768

/* A whole number of every instruction set's tiles. */
static inline ptrdiff_t panel_width(ptrdiff_t rank) {
    ptrdiff_t width = PANEL_COLUMNS;
    while (width > 32 && width * rank > PANEL_VALUES) width /= 2;
    return width;
}

/* The panel, the rows of B, and their product in fp32. */
static inline size_t merge_scratch(ptrdiff_t rank) {
    return 8 * rank * (panel_width(rank) + TILE_ROWS) + 4 * TILE_ROWS * PANEL_COLUMNS;
}

/* How to tell an element's kind from its bits. See dtypes.Pattern. */
typedef struct {
    uint64_t zero, magnitude, special;
    int size; /* in bytes: 1, 2, 4 or 8 */
} Pattern;

typedef struct {
    uint64_t digest;
    bool nonzero, special;
} Scan;

typedef struct {
    const char *name;
    uint64_t (*digest)(Matrix bytes, uint64_t top, uint64_t left);
    Scan (*scan)(Matrix bytes, uint64_t top, uint64_t left, Pattern pattern);
    /* These two return whether a finite value was too large for fp16. */
    bool (*cast)(Matrix values, Type from, Matrix out, Type to);
    bool (*decode)(Matrix codes, const float *levels, Scales scales, Matrix out, Type to);
    void (*largest)(Matrix values, Type from, Scales out);
    Loss (*encode)(Matrix values, Type from, Scales scales, const uint32_t *grid, bool through_bf16, Matrix out);
    Distance (*distance)(Matrix a, Type type_a, Matrix b, Type type_b);
    uint64_t (*fingerprint)(Matrix halves, uint64_t down, uint64_t across);
    void (*column_sums)(Matrix values, Type from, Matrix out);
    /* These two return as `cast` does. */
    bool (*add)(Matrix values, Type from, float share, Matrix total, Matrix out, Type to);
    bool (*merge)(Matrix weights, Type from, Factors factors, Matrix out, Type to);
} Kernels;

#define KERNELS(name) \
    {name, digest, scan, cast, decode, largest, encode, distance, fingerprint, column_sums, add, merge}

extern const Kernels PORTABLE, AVX2, AVX512;
