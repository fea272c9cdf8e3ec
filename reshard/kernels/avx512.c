#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#include "vectors.h"

INLINE U widen(H v) { return (U)_mm512_cvtepu16_epi32((__m256i)v); }
INLINE H narrow(U v) { return (H)_mm512_cvtepi32_epi16((__m512i)v); }
INLINE H high_halves(U v) {
    U odd = (U){0, 1, 2, 3, 4, 5, 6, 7} * 0x00040004 + 0x00030001;
    return (H)_mm512_castsi512_si256(_mm512_permutexvar_epi16((__m512i)odd, (__m512i)v));
}
INLINE F from_half(H v) { return (F)_mm512_cvtph_ps((__m256i)v); }
INLINE H to_half(F v) { return (H)_mm512_cvtps_ph((__m512)v, _MM_FROUND_TO_NEAREST_INT); }
INLINE H signed_bytes(const char *at) { return (H)_mm256_cvtepi8_epi16(LOAD(__m128i, at)); }
INLINE Q spread_bytes(const char *at) { return (Q)_mm512_cvtepu8_epi64(_mm_loadl_epi64((const void *)at)); }
INLINE void store_bytes(char *at, U v) { STORE(at, _mm512_cvtepi32_epi8((__m512i)v)); }
INLINE void gather_bytes(char *at, Q v) { _mm_storel_epi64((void *)at, _mm512_cvtepi64_epi8((__m512i)v)); }
INLINE U lookup(const U *table, U index) { return (U)_mm512_permutexvar_epi32((__m512i)index, (__m512i)*table); }
INLINE Q times_low(Q a, Q b) { return (Q)_mm512_mul_epu32((__m512i)a, (__m512i)b); }
INLINE U larger(U a, U b) { return (U)_mm512_max_epu32((__m512i)a, (__m512i)b); }
INLINE U smaller(U a, U b) { return (U)_mm512_min_epu32((__m512i)a, (__m512i)b); }
INLINE uint32_t largest_lane(U v) { return _mm512_reduce_max_epu32((__m512i)v); }
INLINE bool any_above(U v, uint32_t limit) { return _mm512_cmpgt_epu32_mask((__m512i)v, (__m512i)EACH(limit)); }
INLINE D doubles(F v, int half) {
    return (D)_mm512_cvtps_pd(half ? _mm512_extractf32x8_ps((__m512)v, 1) : _mm512_castps512_ps256((__m512)v));
}
INLINE D multiply_add(D a, D b, D c) { return (D)_mm512_fmadd_pd((__m512d)a, (__m512d)b, (__m512d)c); }
INLINE D larger_double(D a, D b) { return (D)_mm512_max_pd((__m512d)a, (__m512d)b); }

#include "loops.h"
#include "measures.h"
#include "updates.h"
const Kernels AVX512 = KERNELS("avx512");
#endif
