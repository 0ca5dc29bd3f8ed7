/* The kernel of ops/word_runs.py, which explains it. It passes over the texts that cannot match, with the very same hashes. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SKIPPED, BETWEEN, IN_WORD, PADDING = 256 + 8 };
static const uint64_t FACTOR = 0x9E3779B97F4A7C15u;

typedef struct {
    Py_buffer sizes, may_have, hashes;
    unsigned shift;
} Index;

static int has(const Index *index, uint64_t hash) {
    if (!((const uint8_t *)index->may_have.buf)[hash >> index->shift]) return 0;
    const uint64_t *first = index->hashes.buf;
    for (size_t count = (size_t)index->hashes.len / 8; count > 1; count -= count / 2)
        first += first[count / 2] <= hash ? count / 2 : 0;
    return *first == hash;
}

static uint64_t eight(const uint8_t *letters) {
    uint64_t value;
    memcpy(&value, letters, 8);
    return PY_LITTLE_ENDIAN ? value : __builtin_bswap64(value);
}

static int starts_a_run(const Index *index, const uint8_t *letters) {
    uint64_t hash = 0;
    unsigned done = 0;
    for (Py_ssize_t tier = 0; tier < index->sizes.len; tier++) {
        unsigned size = ((const uint8_t *)index->sizes.buf)[tier];
        for (; size >= 8 && done < size; done += 8) hash = (hash + (hash >> 29) + eight(letters + done)) * FACTOR;
        if (has(index, size >= 8 ? hash : (eight(letters) & ((UINT64_C(1) << 8 * size) - 1)) * FACTOR)) return 1;
    }
    return 0;
}

/* `letters` and `starts` have room for the text and some padding, and `letters` is all zeros. */
static int search(const Index *index, PyObject *text, const Py_buffer *classes, uint8_t *letters, size_t *starts) {
    const void *data = PyUnicode_DATA(text);
    int kind = PyUnicode_KIND(text), earlier = BETWEEN;
    size_t count = 0, words = 0, last = (size_t)classes->len - 1;
    for (Py_ssize_t at = 0, length = PyUnicode_GET_LENGTH(text); at < length; at++) {
        Py_UCS4 code = PyUnicode_READ(kind, data, at);
        int class = ((const uint8_t *)classes->buf)[code < last ? code : last];
        if (class == SKIPPED) continue;
        letters[count] = (uint8_t)code, starts[words] = count;
        words += (class > BETWEEN) & ((class != IN_WORD) | (earlier != IN_WORD));
        count += class > BETWEEN, earlier = class;
    }
    letters[count] = 0;
    for (size_t word = 0; word < words; word++)
        if (starts_a_run(index, letters + starts[word])) return 1;
    return 0;
}

static PyObject *may_match(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *text, *found;
    Py_buffer classes;
    Index index;
    if (!PyArg_ParseTuple(arguments, "Uy*y*y*y*I", &text, &classes, &index.sizes, &index.may_have, &index.hashes, &index.shift))
        return NULL;
    size_t length = (size_t)PyUnicode_GET_LENGTH(text);
    uint8_t *letters = calloc(length + PADDING, 1);
    size_t *starts = malloc((length + 1) * sizeof(size_t));
    if (!classes.len || index.hashes.len < 8 || index.shift > 63 || UINT64_MAX >> index.shift >= (uint64_t)index.may_have.len)
        found = PyErr_Format(PyExc_ValueError, "the index is not whole");
    else
        found = letters && starts ? PyBool_FromLong(search(&index, text, &classes, letters, starts)) : PyErr_NoMemory();
    free(letters);
    free(starts);
    PyBuffer_Release(&classes);
    PyBuffer_Release(&index.sizes);
    PyBuffer_Release(&index.may_have);
    PyBuffer_Release(&index.hashes);
    return found;
}

static PyMethodDef methods[] = {{"may_match", may_match, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_words", .m_methods = methods};

PyMODINIT_FUNC PyInit__words(void) { return PyModule_Create(&definition); }
