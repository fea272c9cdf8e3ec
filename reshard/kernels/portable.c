/* No intrinsics: the compiler makes NEON of this on Arm, and SSE2 on x86. */
#define LANES 4
#define TARGET
#include "vectors.h"

typedef int8_t B __attribute__((vector_size(LANES)));

INLINE U widen(H v) { return __builtin_convertvector(v, U); }
INLINE H narrow(U v) { return __builtin_convertvector(v, H); }
INLINE H high_halves(U v) { return narrow(v >> 16); }
INLINE H signed_bytes(const char *at) { return __builtin_convertvector(LOAD(B, at), H); }
INLINE Q spread_bytes(const char *at) { return (Q){(uint8_t)at[0], (uint8_t)at[1]}; }
INLINE void store_bytes(char *at, U v) { STORE(at, __builtin_convertvector(v, B)); }
INLINE void gather_bytes(char *at, Q v) { at[0] = (char)v[0], at[1] = (char)v[1]; }
INLINE Q times_low(Q a, Q b) { return (a & 0xFFFFFFFF) * (b & 0xFFFFFFFF); }
INLINE U larger(U a, U b) { return pick((I)a > (I)b, a, b); } /* magnitudes have no sign bit */
INLINE U smaller(U a, U b) { return pick((I)a > (I)b, b, a); }
INLINE D doubles(F v, int half) { return (D){v[2 * half], v[2 * half + 1]}; }
INLINE D multiply_add(D a, D b, D c) { return a * b + c; }
INLINE D larger_double(D a, D b) { return (D)pick((I)(a > b), (U)a, (U)b); }

INLINE U lookup(const U *table, U index) {
    U found;
    for (int i = 0; i < LANES; i++) found[i] = LOAD(uint32_t, (const char *)table + 4 * (index[i] & 15));
    return found;
}

INLINE uint32_t largest_lane(U v) {
    uint32_t a = v[0] > v[1] ? v[0] : v[1], b = v[2] > v[3] ? v[2] : v[3];
    return a > b ? a : b;
}

INLINE bool any_above(U v, uint32_t limit) {
    Q above = (Q)((I)v > (int32_t)limit);
    return above[0] | above[1];
}

INLINE F from_half(H v) {
    U size = widen(v) & 0x7FFF;
    U normal = (size << 13) + pick((I)size >= 0x7C00, EACH(224 << 23), EACH(112 << 23));
    F subnormal = __builtin_convertvector((I)size, F) * 0x1p-24f;
    return (F)(pick((I)size < 0x400, (U)subnormal, normal) | (widen(v) << 16 & SIGN));
}

INLINE H to_half(F v) {
    U size = (U)v & ~SIGN;
    U normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    U subnormal = (U)((F)size + 0.5f) - 0x3F000000; /* a step of 0.5 is fp16's smallest value */
    U bits = pick((I)size < 113 << 23, subnormal, smaller(normal, EACH(0x7C00)));
    return narrow(pick((I)size > INFINITE, EACH(0x7E00), bits) | ((U)v & SIGN) >> 16);
}

#include "loops.h"
#include "measures.h"
#include "updates.h"
const Kernels PORTABLE = KERNELS("portable");
