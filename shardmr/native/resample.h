/* Antialiased resampling of 8-bit pixels. Every instruction set gives the same bytes. */
#ifndef SHARDMR_RESAMPLE_H
#define SHARDMR_RESAMPLE_H

#include <stddef.h>
#include <stdint.h>

enum Filter { BILINEAR, BICUBIC, LANCZOS, FILTERS };

/* One direction of a resize. The source pixels from `start` to `start + length` are scaled to `size`, and of those
   the `count` from `first` on are wanted. No filter reaches outside the whole pixels that the source range touches. */
typedef struct {
    double start, length;
    int size, first, count;
} Axis;

/* For each wanted pixel, its first source pixel and `taps` weights, of which `counts` says how many are in use. */
typedef struct {
    int count, taps;
    int low, high; /* the source pixels that are read, from `low` up to `high` */
    int *starts, *counts;
    int16_t *weights;
} Weights;

/* Rows of pixels. Their first is the source's pixel (`top`, `left`). */
typedef struct {
    const uint8_t *data;
    ptrdiff_t stride;
    int top, left, channels;
} Pixels;

/* These return 0 if memory runs out. Weights must be freed either way. */
int make_weights(Weights *weights, Axis axis, enum Filter filter, int is_reversed);
int resample(Pixels source, const Weights *rows, const Weights *columns, uint8_t *out, int use_vectors);
void free_weights(Weights *weights);

/* "AVX2", "NEON" or "plain C": the best that this processor has. */
const char *instruction_set(void);

#endif
