#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2,f16c,fma")))
#include "vectors.h"

INLINE __m128i low(U v) { return _mm256_castsi256_si128((__m256i)v); }
INLINE __m128i high(U v) { return _mm256_extracti128_si256((__m256i)v, 1); }

INLINE U widen(H v) { return (U)_mm256_cvtepu16_epi32((__m128i)v); }
INLINE H narrow(U v) { return (H)_mm_packus_epi32(low(v), high(v)); }
INLINE H high_halves(U v) {
    __m256i gathered = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi64x(0x0F0E0B0A07060302));
    return (H)low((U)_mm256_permute4x64_epi64(gathered, 8));
}
INLINE F from_half(H v) { return (F)_mm256_cvtph_ps((__m128i)v); }
INLINE H to_half(F v) { return (H)_mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT); }
INLINE H signed_bytes(const char *at) { return (H)_mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)at)); }
INLINE Q spread_bytes(const char *at) { return (Q)_mm256_cvtepu8_epi64(_mm_cvtsi32_si128(LOAD(int, at))); }
INLINE void store_bytes(char *at, U v) {
    _mm_storel_epi64((void *)at, _mm_packus_epi16((__m128i)narrow(v), _mm_setzero_si128()));
}
INLINE void gather_bytes(char *at, Q v) {
    __m128i lowest = _mm_shuffle_epi8((__m128i)narrow((U)(v & 255)), _mm_set1_epi32(0x0C080400));
    STORE(at, _mm_cvtsi128_si32(lowest));
}
INLINE U lookup(const U *table, U index) {
    __m256 first = _mm256_permutevar8x32_ps((__m256)table[0], (__m256i)index);
    __m256 second = _mm256_permutevar8x32_ps((__m256)table[1], (__m256i)index);
    return (U)_mm256_blendv_ps(first, second, (__m256)(index << 28));
}
INLINE Q times_low(Q a, Q b) { return (Q)_mm256_mul_epu32((__m256i)a, (__m256i)b); }
INLINE U larger(U a, U b) { return (U)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE U smaller(U a, U b) { return (U)_mm256_min_epu32((__m256i)a, (__m256i)b); }
INLINE uint32_t largest_lane(U v) {
    __m128i most = _mm_max_epu32(low(v), high(v));
    most = _mm_max_epu32(most, _mm_shuffle_epi32(most, 0x4E));
    return _mm_cvtsi128_si32(_mm_max_epu32(most, _mm_shuffle_epi32(most, 0xB1)));
}
INLINE bool any_above(U v, uint32_t limit) { return _mm256_movemask_ps((__m256)((I)v > (int32_t)limit)); }
INLINE D doubles(F v, int half) { return (D)_mm256_cvtps_pd((__m128)(half ? high((U)v) : low((U)v))); }
INLINE D multiply_add(D a, D b, D c) { return (D)_mm256_fmadd_pd((__m256d)a, (__m256d)b, (__m256d)c); }
INLINE D larger_double(D a, D b) { return (D)_mm256_max_pd((__m256d)a, (__m256d)b); }

#include "loops.h"
#include "measures.h"
#include "updates.h"
const Kernels AVX2 = KERNELS("avx2");
#endif
