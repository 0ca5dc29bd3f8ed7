/* The packing kernel: `fill_row` of ops/fitting.py, which explains it. Both must choose the very same samples. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>
#include <stdlib.h>

enum { WHOLE = 1 << 24, SWAPS = 8, SWAPPED = 8 };

typedef struct {
    const int64_t *size;
    int64_t worth;
    int is_large;
    uint8_t *is_chosen;
} Sample;

static int64_t share_of(int64_t size, int64_t room) { return (int64_t)((double)size / (double)room * WHOLE); }

static int larger_first(const void *one, const void *other) {
    const Sample *a = one, *b = other;
    if (a->worth != b->worth) return a->worth > b->worth ? -1 : 1;
    return a->size < b->size ? -1 : a->size > b->size;
}

/* Whether a sample fits once `old`, if there is one, has been taken out. */
static int fits(const Sample *sample, const Sample *old, const int64_t *room, size_t limits) {
    for (size_t at = 0; at < limits; at++)
        if (sample->size[at] - (old ? old->size[at] : 0) > room[at]) return 0;
    return 1;
}

static void choose(Sample *sample, int is_chosen, int64_t *room, size_t limits) {
    *sample->is_chosen = (uint8_t)is_chosen;
    for (size_t at = 0; at < limits; at++) room[at] -= is_chosen ? sample->size[at] : -sample->size[at];
}

/* `weights` starts as zeros. The samples end up in the order in which they are tried; `spare` has room for them all. */
static void rank(Sample *samples, Sample *spare, size_t count, const int64_t *room, int64_t *weights, size_t limits) {
    int64_t most = 1;
    for (size_t at = 0; at < limits; at++) {
        for (size_t n = 0; n < count; n++) weights[at] += share_of(spare[n].size[at], room[at]);
        most = weights[at] > most ? weights[at] : most;
    }
    for (size_t at = 0; at < limits; at++) {
        int64_t need = weights[at] * 256 / most, weight = need * need * need * need >> 24;
        for (size_t n = 0; n < count; n++) {
            int64_t share = share_of(spare[n].size[at], room[at]);
            spare[n].worth += share * weight;
            spare[n].is_large |= share > WHOLE / 3;
        }
    }
    size_t placed = 0;
    samples[placed++] = spare[0];
    for (int is_large = 1; is_large >= 0; is_large--) {
        for (size_t n = 1; n < count; n++)
            if ((spare[n].is_large && spare[n].worth) == is_large) samples[placed++] = spare[n];
        if (is_large) qsort(samples + 1, placed - 1, sizeof(Sample), larger_first);
    }
}

static void fill(Sample *samples, size_t count, int64_t *room, size_t limits) {
    for (int swaps = 0;; swaps++) {
        for (size_t n = 0; n < count; n++)
            if (!*samples[n].is_chosen && fits(&samples[n], NULL, room, limits)) choose(&samples[n], 1, room, limits);
        Sample *old = NULL, *new = NULL;
        int64_t best = 0;
        for (size_t in = count - 1, tried = 0; in > 0 && tried < SWAPPED; in--) {
            if (!*samples[in].is_chosen) continue;
            tried++;
            for (size_t out = count - 1; out > 0; out--) { /* backwards, so that the first of equal gains stays */
                int64_t gain = samples[out].worth - samples[in].worth;
                if (gain > 0 && gain >= best && !*samples[out].is_chosen && fits(&samples[out], &samples[in], room, limits))
                    best = gain, old = &samples[in], new = &samples[out];
            }
        }
        if (swaps == SWAPS || !old) return;
        choose(old, 0, room, limits);
        choose(new, 1, room, limits);
    }
}

static PyObject *fill_row(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer sizes, given;
    if (!PyArg_ParseTuple(arguments, "y*y*", &sizes, &given)) return NULL;
    size_t limits = (size_t)given.len / sizeof(int64_t), count = limits ? (size_t)sizes.len / (size_t)given.len : 0;
    int64_t *room = calloc(2 * limits + 1, sizeof(int64_t));
    Sample *samples = calloc(2 * count + 1, sizeof(Sample));
    PyObject *chosen = room && samples ? PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)count) : PyErr_NoMemory();
    if (chosen && count) {
        uint8_t *flags = memset(PyByteArray_AS_STRING(chosen), 0, count);
        memcpy(room, given.buf, limits * sizeof(int64_t));
        for (size_t n = 0; n < count; n++) samples[count + n] = (Sample){(const int64_t *)sizes.buf + n * limits, 0, 0, flags + n};
        rank(samples, samples + count, count, room, room + limits, limits);
        fill(samples, count, room, limits);
    }
    free(room);
    free(samples);
    PyBuffer_Release(&sizes);
    PyBuffer_Release(&given);
    return chosen;
}

static PyMethodDef methods[] = {{"fill_row", fill_row, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_fit", .m_methods = methods};

PyMODINIT_FUNC PyInit__fit(void) { return PyModule_Create(&definition); }
