/* The image kernel: decode the part of a JPEG that is needed, scale it and mirror it, without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <setjmp.h>

#include "huffman.h"
#include "resample.h"

#if !defined(LIBJPEG_TURBO_VERSION_NUMBER) || LIBJPEG_TURBO_VERSION_NUMBER < 2001000
#error "Decoding a region needs libjpeg-turbo 2.1 or later."
#endif

#define MOST_PIXELS_A_SIDE (1 << 24)
#define MOST_SCANS 200 /* a progressive file can hold thousands, each of which costs a pass over the image */
#define CHROMA_MARGIN 2 /* at the edge of a region, colours are upsampled as at the edge of an image */

enum Result { DECLINED, DONE, NO_MEMORY };

typedef struct {
    Axis rows, columns;
    int filter, mirrors, shrink, channels;
    int is_quick; /* tests turn it off, to compare with plain C and with libjpeg's own Huffman decoder */
} Request;

typedef struct {
    struct jpeg_decompress_struct info;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf on_error;
    uint8_t *pixels;
} Decoder;

static void give_up(j_common_ptr info) { longjmp(((Decoder *)info)->on_error, 1); }

/* libjpeg only warns of damage, and goes on with made-up pixels. */
static void give_up_on_warning(j_common_ptr info, int level) {
    if (level < 0) give_up(info);
}

static void give_up_on_many_scans(j_common_ptr info) {
    if (((Decoder *)info)->info.input_scan_number > MOST_SCANS) give_up(info);
}

static int fits(Axis axis, Py_ssize_t side) { return ceil(axis.start + axis.length) <= (double)side; }

/* Decode the pixels that the weights read. On any trouble, libjpeg leaves through `give_up`. */
static enum Result decode_region(Decoder *decoder, const Py_buffer *data, const Request *request, const Weights *rows,
                                 const Weights *columns, Pixels *region) {
    struct jpeg_decompress_struct *info = &decoder->info;
    const uint8_t *bytes = data->buf;
    jpeg_create_decompress(info);
    info->progress = &decoder->progress;
    jpeg_mem_src(info, bytes, (unsigned long)data->len);
    jpeg_read_header(info, TRUE);
    info->out_color_space = request->channels == 3 ? JCS_RGB : JCS_GRAYSCALE;
    info->scale_num = 1;
    info->scale_denom = (unsigned)request->shrink;
    jpeg_calc_output_dimensions(info);
    if (!fits(request->rows, info->output_height) || !fits(request->columns, info->output_width)) return DECLINED;
    jpeg_start_decompress(info);

    JDIMENSION left = (JDIMENSION)Py_MAX(columns->low - CHROMA_MARGIN, 0);
    JDIMENSION width = Py_MIN((JDIMENSION)columns->high + CHROMA_MARGIN, info->output_width) - left;
    /* libjpeg-turbo upsamples a region of a few columns in another way than it does the whole image. */
    if (width >= 32) {
        jpeg_crop_scanline(info, &left, &width);
    } else {
        left = 0;
    }
    const size_t stride = (size_t)info->output_width * request->channels;
    const JDIMENSION top = (JDIMENSION)rows->low, bottom = (JDIMENSION)rows->high;
    if (!(decoder->pixels = malloc(stride * (bottom - top + 1)))) return NO_MEMORY;
    /* A file without its end marker may be cut, and only decoding all of it tells. */
    const int has_end = bytes[data->len - 2] == 0xFF && bytes[data->len - 1] == 0xD9;
    if (has_end && request->is_quick) use_quick_huffman(info, left);
    if (top) jpeg_skip_scanlines(info, top);
    while (info->output_scanline < (has_end ? bottom : info->output_height)) {
        JSAMPROW row = decoder->pixels + stride * (Py_MIN(info->output_scanline, bottom) - top);
        if (jpeg_read_scanlines(info, &row, 1) != 1) return DECLINED;
    }
    if (!has_end) jpeg_finish_decompress(info);
    *region = (Pixels){decoder->pixels, (ptrdiff_t)stride, (int)top, (int)left, request->channels};
    return DONE;
}

/* Apart from its caller, so that no variable which `longjmp` may leave undefined is in use afterwards. */
static __attribute__((noinline)) enum Result try_to_decode(Decoder *decoder, const Py_buffer *data,
                                                           const Request *request, const Weights *rows,
                                                           const Weights *columns, Pixels *region) {
    decoder->info.err = jpeg_std_error(&decoder->errors);
    decoder->errors.error_exit = give_up;
    decoder->errors.emit_message = give_up_on_warning;
    decoder->progress.progress_monitor = give_up_on_many_scans;
    if (setjmp(decoder->on_error)) return DECLINED;
    return decode_region(decoder, data, request, rows, columns, region);
}

static enum Result run(const Py_buffer *source, const Request *request, uint8_t *out) {
    Weights rows = {0}, columns = {0};
    Decoder decoder = {0};
    Pixels pixels = {source->buf, source->strides[0], 0, 0, request->channels};
    enum Result result = NO_MEMORY;
    if (make_weights(&rows, request->rows, request->filter, 0) &&
        make_weights(&columns, request->columns, request->filter, request->mirrors)) {
        result = source->ndim == 1 ? try_to_decode(&decoder, source, request, &rows, &columns, &pixels) : DONE;
    }
    if (result == DONE && !resample(pixels, &rows, &columns, out, request->is_quick)) result = NO_MEMORY;
    jpeg_destroy_decompress(&decoder.info);
    free(decoder.pixels);
    free_weights(&rows);
    free_weights(&columns);
    return result;
}

/* Written so that a NaN fails. */
static int is_sound(Axis axis) {
    return axis.start >= 0 && axis.length >= 0.125 && axis.start + axis.length <= MOST_PIXELS_A_SIDE &&
           axis.size <= MOST_PIXELS_A_SIDE && axis.first >= 0 && axis.count > 0 && axis.first <= axis.size &&
           axis.count <= axis.size - axis.first;
}

static int can_do(const Py_buffer *source, const Py_buffer *out, Request *request) {
    if (out->ndim != 3 || out->itemsize != 1 || source->itemsize != 1) return 0;
    if (out->shape[0] > MOST_PIXELS_A_SIDE || out->shape[1] > MOST_PIXELS_A_SIDE) return 0;
    if (out->shape[2] != 1 && out->shape[2] != 3) return 0;
    request->rows.count = (int)out->shape[0];
    request->columns.count = (int)out->shape[1];
    request->channels = (int)out->shape[2];
    if (!is_sound(request->rows) || !is_sound(request->columns)) return 0;
    if (request->filter < 0 || request->filter >= FILTERS) return 0;
    if (source->ndim == 1) return source->strides[0] == 1 && source->len >= 2 && request->shrink >= 1;
    return source->ndim == 3 && source->shape[2] == request->channels && source->strides[1] == request->channels &&
           (source->strides[2] == 1 || request->channels == 1) && fits(request->rows, source->shape[0]) &&
           fits(request->columns, source->shape[1]);
}

static PyObject *render(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source_object, *out_object;
    Request request = {.is_quick = 1};
    Axis *rows = &request.rows, *columns = &request.columns;
    if (!PyArg_ParseTuple(arguments, "OO(ddii)(ddii)ipi|p", &source_object, &out_object, &rows->start, &rows->length,
                          &rows->size, &rows->first, &columns->start, &columns->length, &columns->size,
                          &columns->first, &request.filter, &request.mirrors, &request.shrink, &request.is_quick)) {
        return NULL;
    }
    Py_buffer source, out;
    if (PyObject_GetBuffer(source_object, &source, PyBUF_STRIDES) < 0) return NULL;
    if (PyObject_GetBuffer(out_object, &out, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE) < 0) {
        PyBuffer_Release(&source);
        return NULL;
    }
    enum Result result = DECLINED;
    if (can_do(&source, &out, &request)) {
        PyThreadState *thread = PyEval_SaveThread();
        result = run(&source, &request, out.buf);
        PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&out);
    return result == NO_MEMORY ? PyErr_NoMemory() : PyBool_FromLong(result == DONE);
}

static PyMethodDef methods[] = {{"render", render, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_image", .m_methods = methods};

PyMODINIT_FUNC PyInit__image(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "INSTRUCTIONS", instruction_set()) < 0 ||
                   PyModule_AddStringConstant(module, "LIBJPEG_TURBO", Py_STRINGIFY(LIBJPEG_TURBO_VERSION)) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
