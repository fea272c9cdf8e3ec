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
} Kernels;

extern const Kernels PORTABLE, AVX2, AVX512;
