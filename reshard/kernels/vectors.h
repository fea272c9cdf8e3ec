/* Vectors of LANES elements, as GCC and clang both spell them. */
#include "kernels.h"

typedef float F __attribute__((vector_size(4 * LANES)));
typedef uint32_t U __attribute__((vector_size(4 * LANES)));
typedef int32_t I __attribute__((vector_size(4 * LANES)));
typedef uint64_t Q __attribute__((vector_size(4 * LANES)));
typedef double D __attribute__((vector_size(4 * LANES)));
typedef float HalfF __attribute__((vector_size(2 * LANES)));
typedef uint16_t H __attribute__((vector_size(2 * LANES)));

/* With constant arguments, each use of one becomes a loop with no branch in it. */
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 8")
#define LOAD(T, at) __extension__({ T loaded; memcpy(&loaded, at, sizeof loaded); loaded; })
#define STORE(at, value) __extension__({ __auto_type stored = value; memcpy(at, &stored, sizeof stored); })
#define EACH(value) ((U){0} + (value))
#define SIGN 0x80000000u
#define INFINITE 0x7F800000

INLINE U pick(I mask, U yes, U no) { return ((U)mask & yes) | (~(U)mask & no); }
