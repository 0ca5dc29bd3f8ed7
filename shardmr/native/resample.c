/* Rows are blended first, since that pass need not tell channels apart. It makes four rows at a time, which stay in
   the cache for the pass along them. Weights are fixed-point numbers. */
#include "resample.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define BITS 14
#define HALF (1 << (BITS - 1))
#define ROWS 4
#define SLACK 32 /* bytes that a vector may read past the last tap of a blended row */

static const double SUPPORTS[FILTERS] = {1, 2, 3};

static double sinc(double x) { return x == 0 ? 1 : sin(M_PI * x) / (M_PI * x); }

static double filter_at(enum Filter filter, double x) {
    x = fabs(x);
    if (x >= SUPPORTS[filter]) return 0;
    if (filter == BILINEAR) return 1 - x;
    if (filter == LANCZOS) return sinc(x) * sinc(x / 3);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2; /* Catmull-Rom */
}

int make_weights(Weights *weights, Axis axis, enum Filter filter, int is_reversed) {
    const double scale = axis.length / axis.size, stretch = scale > 1 ? scale : 1, reach = SUPPORTS[filter] * stretch;
    const double low = floor(axis.start), high = ceil(axis.start + axis.length), narrow = 1 / stretch;
    const int taps = ((int)fmin(ceil(2 * reach) + 1, high - low) + 3) & ~3;
    *weights = (Weights){axis.count, taps, (int)high, (int)low, NULL, NULL, NULL};
    weights->starts = malloc(sizeof(int) * (size_t)axis.count);
    weights->counts = malloc(sizeof(int) * (size_t)axis.count);
    weights->weights = calloc((size_t)axis.count * (size_t)taps, sizeof(int16_t));
    double *sums = malloc(sizeof(double) * (size_t)taps);
    const int has_memory = weights->starts && weights->counts && weights->weights && sums;
    for (int at = 0; has_memory && at < axis.count; at++) {
        const double centre = axis.start + (axis.first + (is_reversed ? axis.count - 1 - at : at) + 0.5) * scale;
        const double from = centre - reach + 0.5, to = centre + reach + 0.5;
        const int start = (int)(from > low ? from : low), count = (int)(to < high ? to : high) - start;
        double total = 0;
        for (int tap = 0; tap < count; tap++) {
            total += filter_at(filter, (start + tap + 0.5 - centre) * narrow);
            sums[tap] = total;
        }
        /* Rounding the running sum, and not each weight, makes them add up to exactly 1. */
        const double unit = (1 << BITS) / total;
        for (int tap = 0, before = 0; tap < count; tap++) {
            const int sum = (int)(sums[tap] * unit + 65536.5) - 65536;
            weights->weights[(size_t)at * taps + tap] = (int16_t)(sum - before);
            before = sum;
        }
        weights->starts[at] = start;
        weights->counts[at] = count;
        if (start < weights->low) weights->low = start;
        if (start + count > weights->high) weights->high = start + count;
    }
    free(sums);
    return has_memory;
}

void free_weights(Weights *weights) {
    free(weights->starts);
    free(weights->counts);
    free(weights->weights);
}

static uint8_t clamped(int sum) { return sum < 0 ? 0 : sum >> BITS > 255 ? 255 : (uint8_t)(sum >> BITS); }

/* Blend `count` rows into one, from byte `from` up to `size`. */
static void blend_rows(const uint8_t *in, ptrdiff_t stride, const int16_t *weights, int count, uint8_t *out,
                       size_t from, size_t size) {
    for (size_t at = from; at < size; at++) {
        int sum = HALF;
        for (int tap = 0; tap < count; tap++) sum += in[tap * stride + (ptrdiff_t)at] * weights[tap];
        out[at] = clamped(sum);
    }
}

static void scale_row(const uint8_t *in, const Weights *columns, int channels, uint8_t *out) {
    for (int at = 0; at < columns->count; at++) {
        const uint8_t *first = in + (size_t)(columns->starts[at] - columns->low) * channels;
        blend_rows(first, channels, columns->weights + (size_t)at * columns->taps, columns->counts[at],
                   out + (size_t)at * channels, 0, (size_t)channels);
    }
}

#if defined(__x86_64__)

const char *instruction_set(void) { return __builtin_cpu_supports("avx2") ? "AVX2" : "plain C"; }

#define AVX2 __attribute__((target("avx2")))

AVX2 static inline __m256i two_weights(const int16_t *weights) {
    int32_t both;
    memcpy(&both, weights, sizeof both);
    return _mm256_set1_epi32(both);
}

AVX2 static inline __m256i narrowed(__m256i first, __m256i second) {
    return _mm256_packs_epi32(_mm256_srai_epi32(first, BITS), _mm256_srai_epi32(second, BITS));
}

/* Returns how many bytes it has done. */
AVX2 static size_t blend_vectors(const uint8_t *in, ptrdiff_t stride, const int16_t *weights, int count, uint8_t *out,
                                 size_t size) {
    if (size < 32) return 0;
    const __m256i zero = _mm256_setzero_si256();
    for (size_t next = 0; next < size; next += 32) {
        const size_t at = next + 32 > size ? size - 32 : next; /* the last vector overlaps the one before */
        __m256i a = _mm256_set1_epi32(HALF), b = a, c = a, d = a;
        for (int tap = 0; tap < count; tap += 2) {
            const uint8_t *row = in + tap * stride + at;
            const __m256i upper = _mm256_loadu_si256((const void *)row);
            const __m256i lower = tap + 1 < count ? _mm256_loadu_si256((const void *)(row + stride)) : zero;
            const __m256i low = _mm256_unpacklo_epi8(upper, lower), high = _mm256_unpackhi_epi8(upper, lower);
            const __m256i pair = two_weights(weights + tap);
            a = _mm256_add_epi32(a, _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), pair));
            b = _mm256_add_epi32(b, _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), pair));
            c = _mm256_add_epi32(c, _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), pair));
            d = _mm256_add_epi32(d, _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), pair));
        }
        _mm256_storeu_si256((void *)(out + at), _mm256_packus_epi16(narrowed(a, b), narrowed(c, d)));
    }
    return size;
}

/* Four RGB rows at once, two in each register. Each result has a spare byte after it. */
AVX2 static void scale_rgb_rows(uint8_t *const in[ROWS], const Weights *columns, uint8_t *const out[ROWS]) {
    const __m256i first_two =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
    const __m256i last_two =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
    const uint8_t *const in0 = in[0], *const in1 = in[1], *const in2 = in[2], *const in3 = in[3];
    uint8_t *const out0 = out[0], *const out1 = out[1], *const out2 = out[2], *const out3 = out[3];
    const Weights own = *columns;
    for (int at = 0; at < own.count; at++) {
        const int16_t *weights = own.weights + (size_t)at * own.taps;
        size_t from = (size_t)(own.starts[at] - own.low) * 3;
        __m256i a = _mm256_set1_epi32(HALF), b = a;
        for (int tap = 0, count = own.counts[at]; tap < count; tap += 4, from += 12) {
            const __m256i upper = _mm256_loadu2_m128i((const void *)(in2 + from), (const void *)(in0 + from));
            const __m256i lower = _mm256_loadu2_m128i((const void *)(in3 + from), (const void *)(in1 + from));
            const __m256i near = two_weights(weights + tap), far = two_weights(weights + tap + 2);
            a = _mm256_add_epi32(a, _mm256_madd_epi16(_mm256_shuffle_epi8(upper, first_two), near));
            b = _mm256_add_epi32(b, _mm256_madd_epi16(_mm256_shuffle_epi8(lower, first_two), near));
            a = _mm256_add_epi32(a, _mm256_madd_epi16(_mm256_shuffle_epi8(upper, last_two), far));
            b = _mm256_add_epi32(b, _mm256_madd_epi16(_mm256_shuffle_epi8(lower, last_two), far));
        }
        const __m256i words = narrowed(a, b), bytes = _mm256_packus_epi16(words, words);
        const uint64_t top = (uint64_t)_mm256_extract_epi64(bytes, 0), bottom = (uint64_t)_mm256_extract_epi64(bytes, 2);
        const uint32_t pixels[ROWS] = {(uint32_t)top, (uint32_t)(top >> 32), (uint32_t)bottom, (uint32_t)(bottom >> 32)};
        memcpy(out0 + (size_t)at * 3, &pixels[0], 4);
        memcpy(out1 + (size_t)at * 3, &pixels[1], 4);
        memcpy(out2 + (size_t)at * 3, &pixels[2], 4);
        memcpy(out3 + (size_t)at * 3, &pixels[3], 4);
    }
}

#elif defined(__aarch64__)

const char *instruction_set(void) { return "NEON"; }

static inline int16x8_t widened(const uint8_t *bytes) { return vreinterpretq_s16_u16(vmovl_u8(vld1_u8(bytes))); }

static inline uint8x8_t narrowed(int32x4_t first, int32x4_t second) {
    return vqmovn_u16(vcombine_u16(vqshrun_n_s32(first, BITS), vqshrun_n_s32(second, BITS)));
}

static size_t blend_vectors(const uint8_t *in, ptrdiff_t stride, const int16_t *weights, int count, uint8_t *out,
                            size_t size) {
    size_t at = 0;
    for (; at + 16 <= size; at += 16) {
        int32x4_t a = vdupq_n_s32(HALF), b = a, c = a, d = a;
        for (int tap = 0; tap < count; tap++) {
            const int16x8_t low = widened(in + tap * stride + at), high = widened(in + tap * stride + at + 8);
            a = vmlal_n_s16(a, vget_low_s16(low), weights[tap]);
            b = vmlal_high_n_s16(b, low, weights[tap]);
            c = vmlal_n_s16(c, vget_low_s16(high), weights[tap]);
            d = vmlal_high_n_s16(d, high, weights[tap]);
        }
        vst1q_u8(out + at, vcombine_u8(narrowed(a, b), narrowed(c, d)));
    }
    return at;
}

static void scale_rgb_rows(uint8_t *const in[ROWS], const Weights *columns, uint8_t *const out[ROWS]) {
    const Weights own = *columns;
    for (int at = 0; at < own.count; at++) {
        const int16_t *weights = own.weights + (size_t)at * own.taps;
        size_t from = (size_t)(own.starts[at] - own.low) * 3;
        int32x4_t sums[ROWS] = {vdupq_n_s32(HALF), vdupq_n_s32(HALF), vdupq_n_s32(HALF), vdupq_n_s32(HALF)};
        for (int tap = 0, count = own.counts[at]; tap < count; tap++, from += 3) {
            for (int row = 0; row < ROWS; row++) {
                sums[row] = vmlal_n_s16(sums[row], vget_low_s16(widened(in[row] + from)), weights[tap]);
            }
        }
        uint8_t pixels[4 * ROWS];
        vst1q_u8(pixels, vcombine_u8(narrowed(sums[0], sums[1]), narrowed(sums[2], sums[3])));
        for (int row = 0; row < ROWS; row++) memcpy(out[row] + (size_t)at * 3, pixels + 4 * row, 4);
    }
}

#else

const char *instruction_set(void) { return "plain C"; }

#define blend_vectors(...) 0
#define scale_rgb_rows(...)

#endif

int resample(Pixels source, const Weights *rows, const Weights *columns, uint8_t *out, int use_vectors) {
    const int channels = source.channels;
    const size_t in_size = (size_t)(columns->high - columns->low) * channels, out_size = (size_t)columns->count * channels;
    uint8_t *memory = calloc(ROWS, in_size + out_size + 2 * SLACK), *blended[ROWS], *scaled[ROWS];
    if (!memory) return 0;
    for (int row = 0; row < ROWS; row++) {
        blended[row] = memory + row * (in_size + out_size + 2 * SLACK);
        scaled[row] = blended[row] + in_size + SLACK;
    }
    use_vectors = use_vectors && strcmp(instruction_set(), "plain C");
    const uint8_t *corner = source.data + (ptrdiff_t)(columns->low - source.left) * channels;
    for (int first = 0; first < rows->count; first += ROWS) {
        const int count = rows->count - first < ROWS ? rows->count - first : ROWS;
        for (int row = 0; row < count; row++) {
            const uint8_t *in = corner + (rows->starts[first + row] - source.top) * source.stride;
            const int16_t *weights = rows->weights + (size_t)(first + row) * rows->taps;
            const int taps = rows->counts[first + row];
            const size_t done = use_vectors ? blend_vectors(in, source.stride, weights, taps, blended[row], in_size) : 0;
            blend_rows(in, source.stride, weights, taps, blended[row], done, in_size);
        }
        if (use_vectors && channels == 3) {
            scale_rgb_rows(blended, columns, scaled);
        } else {
            for (int row = 0; row < count; row++) scale_row(blended[row], columns, channels, scaled[row]);
        }
        for (int row = 0; row < count; row++) memcpy(out + (size_t)(first + row) * out_size, scaled[row], out_size);
    }
    free(memory);
    return 1;
}
