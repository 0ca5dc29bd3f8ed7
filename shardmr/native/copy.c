/* The copying kernel: many small reads, and many small copies, each in one call. Plans are rows of three int64. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    int64_t place, offset, size;
} Piece;

static Py_ssize_t count_of(const Py_buffer *plan) { return plan->len / (Py_ssize_t)sizeof(Piece); }

static Piece piece_of(const Py_buffer *plan, Py_ssize_t at) {
    Piece piece;
    memcpy(&piece, (const char *)plan->buf + (size_t)at * sizeof(Piece), sizeof(Piece));
    return piece;
}

static int read_into(PyObject *found, const Py_buffer *plan) {
    int is_whole = 1;
    PyThreadState *thread = PyEval_SaveThread(); /* no other thread knows of `found` yet */
    for (Py_ssize_t at = 0; is_whole && at < PyList_GET_SIZE(found); at++) {
        const Piece piece = piece_of(plan, at);
        PyObject *data = PyList_GET_ITEM(found, at);
        const Py_ssize_t size = PyBytes_GET_SIZE(data);
        is_whole = pread((int)piece.place, PyBytes_AS_STRING(data), (size_t)size, piece.offset) == size;
    }
    PyEval_RestoreThread(thread);
    return is_whole;
}

static PyObject *read_pieces(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer plan;
    if (!PyArg_ParseTuple(arguments, "y*", &plan)) return NULL;
    PyObject *found = PyList_New(count_of(&plan));
    for (Py_ssize_t at = 0; found && at < count_of(&plan); at++) {
        PyObject *data = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)piece_of(&plan, at).size);
        if (data) {
            PyList_SET_ITEM(found, at, data);
        } else {
            Py_CLEAR(found);
        }
    }
    if (found && !read_into(found, &plan)) Py_SETREF(found, Py_NewRef(Py_None));
    PyBuffer_Release(&plan);
    return found;
}

static int lies_within(int64_t start, int64_t size, Py_ssize_t room) { return start >= 0 && size >= 0 && start <= room - size; }

static PyObject *copy_pieces(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer out, plan;
    PyObject *sources;
    if (!PyArg_ParseTuple(arguments, "w*O!y*", &out, &PyList_Type, &sources, &plan)) return NULL;
    int is_sound = count_of(&plan) == PyList_GET_SIZE(sources);
    for (Py_ssize_t at = 0; is_sound && at < count_of(&plan); at++) {
        const Piece piece = piece_of(&plan, at);
        PyObject *source = PyList_GET_ITEM(sources, at);
        is_sound = PyBytes_CheckExact(source) && lies_within(piece.offset, piece.size, PyBytes_GET_SIZE(source)) &&
                   lies_within(piece.place, piece.size, out.len);
        if (is_sound) memcpy((char *)out.buf + piece.place, PyBytes_AS_STRING(source) + piece.offset, (size_t)piece.size);
    }
    PyBuffer_Release(&out);
    PyBuffer_Release(&plan);
    return is_sound ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "A piece lies outside its source or its target.");
}

static PyMethodDef methods[] = {
    {"read_pieces", read_pieces, METH_VARARGS, NULL},
    {"copy_pieces", copy_pieces, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_copy", .m_methods = methods};

PyMODINIT_FUNC PyInit__copy(void) { return PyModule_Create(&definition); }
