/* Most of the time of decoding a photo goes to its Huffman codes. Here one look at a table usually takes two symbols, with no
   branch on their lengths. Blocks outside the wanted region are only passed over, or jumped, if there are restart markers. */
#include "huffman.h"

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* The start of libjpeg's own structure, which has been the same in every version. */
struct jpeg_entropy_decoder {
    void (*start_pass)(j_decompress_ptr info);
    boolean (*decode_mcu)(j_decompress_ptr info, JBLOCKROW *blocks);
};

#define WINDOW 10   /* the bits that index a table */
#define LAST 63     /* of a block's coefficients */
#define ENDS 128    /* the advance of an end of block, which no run of zeros reaches */
#define PADDING 4096 /* more than one MCU can read: 10 blocks of 64 symbols of 31 bits */
#define INLINE static inline __attribute__((always_inline))
#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("bmi2", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

/* One symbol, or two if the window also has the second one's code. The first of two has its value here. */
typedef struct {
    uint8_t length;  /* in bits, with the values. 0 if the code is longer than the window */
    uint8_t advance; /* in coefficients */
    uint8_t before;  /* the advance of the first of two, or else 0 */
    uint8_t size;    /* the bits of the last value */
    uint8_t first_length, first_at;
    int16_t first;
} Step;

typedef struct {
    Step steps[1 << WINDOW];
    uint32_t limits[17]; /* for each length, the first 16 bits that start with a longer code */
    int offsets[17];
    const JHUFF_TBL *source;
    int is_dc;
} Table;

typedef struct {
    const uint8_t *next;
    uint64_t bits;
    unsigned count;
} Reader;

typedef struct {
    Reader reader;
    const Table *dc[D_MAX_BLOCKS_IN_MCU], *ac[D_MAX_BLOCKS_IN_MCU];
    int16_t predictions[MAX_COMPS_IN_SCAN];
    const uint8_t **starts, *end; /* of each restart interval's bytes and the last one's end; the present one's end */
    size_t column, first_column, last_column, interval, left_in_interval, jumped;
} Huffman;

/* After the last, so that an end of block can store its zero too. */
static const uint8_t PLACES[256] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, [LAST... 255] = LAST,
};

static void *allocate(j_decompress_ptr info, size_t size) { return info->mem->alloc_large((j_common_ptr)info, JPOOL_IMAGE, size); }

static void damaged(j_decompress_ptr info) { info->err->error_exit((j_common_ptr)info); }

/* The value in the last `size` of the first `length` bits. Those that start with 0 are negative. */
INLINE int value_in(uint64_t bits, unsigned length, unsigned size) {
    const int mask = (1 << size) - 1, value = (int)(bits >> (64 - length)) & mask;
    return value - (mask & -(2 * value < mask));
}

static Step step_of(int symbol, int code_length, int is_dc) {
    const int size = symbol & 15, run = symbol >> 4, advance = is_dc ? 0 : size || run == 15 ? run + 1 : ENDS;
    return (Step){.length = (uint8_t)(code_length + size), .advance = (uint8_t)advance, .size = (uint8_t)size, .first_at = 1};
}

/* libjpeg has checked that the codes fit their lengths, and that a DC symbol is a size. */
static const Table *make_table(j_decompress_ptr info, const JHUFF_TBL *source, int is_dc) {
    Table *table = allocate(info, sizeof(Table));
    Step singles[1 << WINDOW] = {0};
    unsigned code = 0, filled = 0;
    table->source = source, table->is_dc = is_dc;
    for (int length = 1, number = 0; length <= 16; length++, code *= 2) {
        table->offsets[length] = number - (int)code;
        for (int own = 0; own < source->bits[length]; own++, code++, number++) {
            if (number > 255 || code >> length) damaged(info);
            const Step step = step_of(source->huffval[number], length, is_dc);
            while (length <= WINDOW && filled < (code + 1) << (WINDOW - length)) singles[filled++] = step;
        }
        table->limits[length] = code << (16 - length);
    }
    memcpy(table->steps, singles, sizeof singles);
    for (unsigned window = 0; !is_dc && window < 1 << WINDOW; window++) {
        const Step one = singles[window], two = singles[(window << (one.length & 31)) & ((1 << WINDOW) - 1)];
        if (!one.length || !two.length || one.advance == ENDS || one.length + two.length - two.size > WINDOW) continue;
        table->steps[window] = (Step){
            (uint8_t)(one.length + two.length), (uint8_t)(one.advance + two.advance), one.advance, two.size, one.length,
            one.advance, (int16_t)value_in((uint64_t)window << (64 - WINDOW), one.length, one.size),
        };
    }
    return table;
}

static __attribute__((noinline)) Step long_step(j_decompress_ptr info, const Table *table, uint64_t bits) {
    const uint32_t start = (uint32_t)(bits >> 48);
    for (int length = WINDOW + 1; length <= 16; length++) {
        if (start >= table->limits[length]) continue;
        return step_of(table->source->huffval[(int)(start >> (16 - length)) + table->offsets[length]], length, table->is_dc);
    }
    damaged(info);
    return (Step){0};
}

/* Afterwards it has 56 bits or more. */
INLINE void refill(Reader *reader) {
    uint64_t more;
    memcpy(&more, reader->next, 8);
    reader->bits |= (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? __builtin_bswap64(more) : more) >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

INLINE void drop(Reader *reader, unsigned length) { reader->bits <<= length, reader->count -= length; }

/* The table is indexed before the refill, which then does not delay it. A step leaves 25 bits or more. */
INLINE const Step *next_step(j_decompress_ptr info, const Table *table, Reader *reader, Step *spare) {
    const Step *step = &table->steps[reader->bits >> (64 - WINDOW)];
    refill(reader);
    if (__builtin_expect(step->length, 1)) return step;
    *spare = long_step(info, table, reader->bits);
    return spare;
}

/* Without a `block`, which starts as zeros, only the prediction is kept. */
INLINE void read_block(j_decompress_ptr info, const Table *dc, const Table *ac, Reader *reader, int16_t *prediction, JCOEF *block) {
    Step spare;
    const Step *step = next_step(info, dc, reader, &spare);
    *prediction = (int16_t)(*prediction + value_in(reader->bits, step->length, step->size));
    drop(reader, step->length);
    if (block) block[0] = *prediction;
    for (unsigned at = 0; at < LAST;) {
        step = next_step(info, ac, reader, &spare);
        const unsigned length = step->length, advance = step->advance;
        if (at + step->before >= LAST) { /* what seemed a second symbol is the next block's */
            if (block) block[LAST] = step->first;
            drop(reader, step->first_length);
            return;
        }
        if (block) {
            const int value = value_in(reader->bits, length, step->size);
            block[PLACES[at + step->first_at]] = step->first;
            block[PLACES[at + advance]] = (JCOEF)value;
        }
        drop(reader, length);
        at += advance;
    }
}

FOR_EACH_PROCESSOR static void read_mcu(j_decompress_ptr info, Huffman *own, JBLOCKROW *blocks) {
    Reader reader = own->reader;
    for (int at = 0; at < info->blocks_in_MCU; at++) {
        int16_t *prediction = &own->predictions[info->MCU_membership[at]];
        if (blocks && blocks[at]) {
            read_block(info, own->dc[at], own->ac[at], &reader, prediction, *blocks[at]);
        } else {
            read_block(info, own->dc[at], own->ac[at], &reader, prediction, NULL);
        }
    }
    own->reader = reader;
    const ptrdiff_t spare_bits = 8 * (own->end - reader.next) + (ptrdiff_t)reader.count;
    const int is_followed = info->restart_interval && !own->left_in_interval;
    if (spare_bits < 0 || (is_followed && spare_bits >= 8)) damaged(info);
}

/* MCUs that are not wanted are put off, and never read if a restart comes first. */
static boolean decode_mcu(j_decompress_ptr info, JBLOCKROW *blocks) {
    Huffman *own = info->client_data;
    if (!own->left_in_interval) {
        own->reader = (Reader){own->starts[own->interval], 0, 0};
        own->end = own->starts[++own->interval];
        own->left_in_interval = info->restart_interval ? info->restart_interval : SIZE_MAX;
        own->jumped = 0;
        memset(own->predictions, 0, sizeof own->predictions);
        refill(&own->reader);
    }
    if (blocks && own->first_column <= own->column && own->column <= own->last_column) {
        for (; own->jumped; own->jumped--) read_mcu(info, own, NULL);
        own->left_in_interval--;
        read_mcu(info, own, blocks);
    } else {
        own->left_in_interval--, own->jumped++;
    }
    if (++own->column == info->MCUs_per_row) own->column = 0;
    return TRUE;
}

/* Copy the scan without its markers and the zero after each 0xFF. Returns whether it has just its restart markers, in order. */
static int unstuff(const uint8_t *in, const uint8_t *end, uint8_t *out, const uint8_t **starts, size_t intervals) {
    size_t found = 0;
    starts[0] = out;
    for (const uint8_t *marker; (marker = memchr(in, 0xFF, (size_t)(end - in))) && marker + 1 < end; in = marker + 2) {
        memcpy(out, in, (size_t)(marker + 1 - in));
        out += marker - in + !marker[1];
        if (!marker[1]) continue;
        starts[++found] = out;
        if (found == intervals) return memset(out, 0, PADDING) && marker[1] == JPEG_EOI;
        if (marker[1] != JPEG_RST0 + (found - 1) % 8) return 0;
    }
    return 0;
}

static const Table *table_for(j_decompress_ptr info, const Table **made, int count, const JHUFF_TBL *source, int is_dc) {
    for (int at = 0; at < count; at++) {
        if (made[at]->source == source) return made[at];
    }
    return make_table(info, source, is_dc);
}

void use_quick_huffman(j_decompress_ptr info, JDIMENSION left) {
    if (info->progressive_mode || info->arith_code || info->data_precision != 8 || jpeg_has_multiple_scans(info) ||
        info->Ss != 0 || info->Se != LAST || info->unread_marker) {
        return;
    }
    const size_t size = info->src->bytes_in_buffer, mcus = (size_t)info->MCUs_per_row * info->MCU_rows_in_scan;
    const size_t intervals = info->restart_interval ? (mcus + info->restart_interval - 1) / info->restart_interval : 1;
    if (intervals > size) return;
    Huffman *own = memset(allocate(info, sizeof(Huffman)), 0, sizeof(Huffman));
    own->starts = allocate(info, sizeof(uint8_t *) * (intervals + 1));
    const uint8_t *scan = info->src->next_input_byte;
    if (!unstuff(scan, scan + size, allocate(info, size + PADDING), own->starts, intervals)) return;
    for (int at = 0; at < info->blocks_in_MCU; at++) {
        const jpeg_component_info *component = info->cur_comp_info[info->MCU_membership[at]];
        own->dc[at] = table_for(info, own->dc, at, info->dc_huff_tbl_ptrs[component->dc_tbl_no], 1);
        own->ac[at] = table_for(info, own->ac, at, info->ac_huff_tbl_ptrs[component->ac_tbl_no], 0);
    }
    const size_t mcu_width = (size_t)(info->comps_in_scan == 1 ? 1 : info->max_h_samp_factor) * DCTSIZE / info->scale_denom;
    own->first_column = left / mcu_width;
    own->last_column = (left + info->output_width - 1) / mcu_width;
    info->client_data = own;
    info->entropy->decode_mcu = decode_mcu;
}
