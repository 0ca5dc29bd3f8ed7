/* The tar kernel: the common case of reading and writing members. Anything unusual is left to formats/tar. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>
#include <string.h>
#include <unistd.h>

#define BLOCK 512
#define NAME_SIZE 100
#define SMALL (16 * 1024)
#define WHOLE (-3) /* as in formats/tar/reader.py */
enum { SIZE_AT = 124, CHECKSUM_AT = 148, KIND_AT = 156, GROUP_AT = 297, GROUP_SIZE = 32, PREFIX_AT = 345 };

/* A regular file with a simple name. Its payload may reach past the bytes at hand. */
typedef struct {
    const char *name;
    Py_ssize_t key_size, name_size, start, size, end;
} Member;

static PyObject *KEY, *URL;

static long long byte_sum(const char *bytes, int count) {
    unsigned sum = 0;
    for (int at = 0; at < count; at++) sum += (unsigned char)bytes[at];
    return sum;
}

/* Octal digits and then only zeros and spaces, or else -1. */
static long long octal(const char *field, int size) {
    long long value = 0;
    int at = 0;
    for (; at < size && field[at] >= '0' && field[at] <= '7'; at++) value = value * 8 + (field[at] - '0');
    if (!at) return -1;
    for (; at < size; at++) {
        if (field[at] && field[at] != ' ') return -1;
    }
    return value;
}

/* The size that a header states, or -1 if the header is not sound. */
static long long checked_size(const char *header) {
    const long long sum = byte_sum(header, BLOCK) - byte_sum(header + CHECKSUM_AT, 8) + 8 * ' ';
    return sum == octal(header + CHECKSUM_AT, 8) ? octal(header + SIZE_AT, 12) : -1;
}

/* Python's tarfile puts a PAX header with one record, such as "22 mtime=1700000000.5\n", before every file. */
static int holds_only_mtime(const char *header) {
    const long long size = checked_size(header);
    const char *record = header + BLOCK;
    return size > 10 && size < 100 && record[0] == '0' + size / 10 && record[1] == '0' + size % 10 &&
           !memcmp(record + 2, " mtime=", 7) && record[size - 1] == '\n';
}

static int read_member(const char *bytes, Py_ssize_t size, Py_ssize_t at, long long largest, Member *member) {
    if (size - at >= 3 * BLOCK && bytes[at + KIND_AT] == 'x' && holds_only_mtime(bytes + at)) at += 2 * BLOCK;
    if (size - at < BLOCK) return 0;
    const char *header = bytes + at;
    if (header[KIND_AT] != '0' || header[PREFIX_AT]) return 0;
    const long long payload = checked_size(header);
    const Py_ssize_t name_size = (Py_ssize_t)strnlen(header, NAME_SIZE);
    const char *dot = memchr(header, '.', (size_t)name_size);
    if (payload < 0 || payload > largest || !dot || dot == header || dot[-1] == '/') return 0;
    for (const char *letter = header + 1; letter < dot; letter++) {
        if (letter[0] == '_' && letter[-1] == '_') return 0;
    }
    *member = (Member){header, dot - header, name_size, at + BLOCK, payload, at + BLOCK + ((payload + BLOCK - 1) & -BLOCK)};
    return 1;
}

/* What `fields` has for the text after the key's dot. NULL, and no exception, if that raises ValueError. */
static PyObject *field_of(const Member *member, PyObject *fields) {
    PyObject *rest = PyBytes_FromStringAndSize(member->name + member->key_size + 1, member->name_size - member->key_size - 1);
    PyObject *field = rest ? PyObject_GetItem(fields, rest) : NULL;
    Py_XDECREF(rest);
    if (!field && PyErr_ExceptionMatches(PyExc_ValueError)) PyErr_Clear();
    return field;
}

/* The payload or else None. For a typed member, `marks` has the function that gives its value, which its mark stands in
   for. NULL, and no exception, if that raises ValueError. */
static PyObject *payload_of(const Member *member, const char *bytes, PyObject *marks, PyObject *field, int is_wanted) {
    PyObject *payload = is_wanted ? PyBytes_FromStringAndSize(bytes + member->start, member->size) : Py_NewRef(Py_None);
    const char *group = member->name + GROUP_AT;
    if (!payload || memcmp(group, "shardmr:", 8)) return payload;
    Py_ssize_t size = GROUP_SIZE;
    while (!group[size - 1]) size--;
    PyObject *mark = PyBytes_FromStringAndSize(group, size), *kind = mark ? PyDict_GetItem(marks, mark) : NULL;
    if (kind && is_wanted) {
        Py_SETREF(payload, PyObject_CallFunctionObjArgs(kind, payload, field, NULL));
        if (!payload && PyErr_ExceptionMatches(PyExc_ValueError)) PyErr_Clear();
    } else if (kind || !mark) {
        Py_SETREF(payload, Py_XNewRef(mark));
    }
    Py_XDECREF(mark);
    return payload;
}

static int has_key(const Member *member, const char *key, Py_ssize_t size) {
    return member->key_size == size && !memcmp(member->name, key, (size_t)size);
}

/* Takes over `value`. Returns 0 if it is NULL, or if the sample has that name already. */
static int add_new(PyObject *sample, PyObject *name, PyObject *value) {
    const Py_ssize_t before = PyDict_GET_SIZE(sample);
    const int is_added = value && PyDict_SetItem(sample, name, value) == 0 && PyDict_GET_SIZE(sample) > before;
    Py_XDECREF(value);
    return is_added;
}

static PyObject *new_sample(const Member *first, PyObject *url) {
    PyObject *sample = PyDict_New();
    if (sample && !(add_new(sample, KEY, PyUnicode_DecodeUTF8(first->name, first->key_size, "surrogateescape")) &&
                    add_new(sample, URL, Py_NewRef(url)))) {
        Py_CLEAR(sample);
    }
    return sample;
}

/* Adds one entry with the samples of small members that begin at `at`, and returns where they end. A sample is known to
   be whole once the first member of the next one is read. */
static Py_ssize_t take_samples(const char *bytes, Py_ssize_t size, Py_ssize_t at, long long largest, PyObject *fields,
                               PyObject *marks, PyObject *url, PyObject *members) {
    PyObject *samples = PyList_New(0), *sample = NULL, *field;
    Member member, first = {0}, last = {0};
    Py_ssize_t end = at;
    for (int is_sound = samples != NULL; is_sound && read_member(bytes, size, at, Py_MIN(largest, SMALL), &member) &&
                                         member.end <= size && (field = field_of(&member, fields));
         at = member.end) {
        PyObject *payload = payload_of(&member, bytes, marks, field, 1);
        if (payload && !has_key(&member, first.name, first.key_size)) {
            is_sound = !sample || PyList_Append(samples, sample) == 0;
            Py_XSETREF(sample, is_sound ? new_sample(&member, url) : NULL);
            last = first;
            first = member;
            end = at;
        }
        is_sound = sample && add_new(sample, field, Py_XNewRef(payload));
        Py_XDECREF(payload);
        Py_DECREF(field);
    }
    if (last.name && !PyErr_Occurred()) {
        PyObject *entry = Py_BuildValue("y#siiO", last.name, last.key_size, "", 0, WHOLE, samples);
        if (entry) PyList_Append(members, entry);
        Py_XDECREF(entry);
    }
    Py_XDECREF(sample);
    Py_XDECREF(samples);
    return end;
}

static PyObject *scan(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *bytes;
    Py_ssize_t size, at;
    long long base, largest;
    int with_payloads;
    PyObject *fields, *marks, *url, *members, *key = NULL, *field;
    if (!PyArg_ParseTuple(arguments, "y#nLLOO!pOO!", &bytes, &size, &at, &base, &largest, &fields, &PyDict_Type, &marks,
                          &with_payloads, &url, &PyList_Type, &members)) {
        return NULL;
    }
    Member member;
    while (at >= 0 && read_member(bytes, size, at, largest, &member) && member.end <= size &&
           (field = field_of(&member, fields))) {
        if (!key || !has_key(&member, PyBytes_AS_STRING(key), PyBytes_GET_SIZE(key))) {
            const Py_ssize_t before = at;
            if (key && url != Py_None) at = take_samples(bytes, size, at, largest, fields, marks, url, members);
            if (at > before || PyErr_Occurred()) {
                Py_DECREF(field);
                Py_CLEAR(key);
                if (PyErr_Occurred()) break;
                continue;
            }
            Py_XSETREF(key, PyBytes_FromStringAndSize(member.name, member.key_size));
        }
        PyObject *payload = key ? payload_of(&member, bytes, marks, field, with_payloads) : NULL;
        PyObject *entry = payload ? Py_BuildValue("OOLnN", key, field, base + member.start, member.size, payload) : NULL;
        Py_DECREF(field);
        const int has_failed = !entry || PyList_Append(members, entry) < 0;
        Py_XDECREF(entry);
        if (has_failed) break;
        at = member.end;
    }
    Py_XDECREF(key);
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(at);
}

static PyObject *parse_sample(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *bytes;
    Py_ssize_t size;
    long long largest;
    PyObject *url, *fields, *marks, *sample;
    if (!PyArg_ParseTuple(arguments, "y#OOO!L", &bytes, &size, &url, &fields, &PyDict_Type, &marks, &largest)) return NULL;
    Member first, member;
    if (!read_member(bytes, size, 0, largest, &first)) Py_RETURN_NONE;
    if (!(sample = new_sample(&first, url))) return NULL;
    int is_sound = 1;
    for (member = first; is_sound;) {
        PyObject *field = NULL;
        is_sound = member.end <= size && has_key(&member, first.name, first.key_size) && (field = field_of(&member, fields));
        if (is_sound && field != Py_None) {
            is_sound = add_new(sample, field, payload_of(&member, bytes, marks, field, 1));
        }
        Py_XDECREF(field);
        if (is_sound && member.end == size) return sample;
        is_sound = is_sound && read_member(bytes, size, member.end, largest, &member);
    }
    Py_DECREF(sample);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int add_to(PyObject *list, PyObject *item) {
    const int is_added = item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return is_added;
}

static int has_suffix(const Member *member, PyObject *suffix) {
    const Py_ssize_t size = member->name_size - member->key_size - 1;
    return size == PyBytes_GET_SIZE(suffix) && !memcmp(member->name + member->key_size + 1, PyBytes_AS_STRING(suffix), (size_t)size);
}

/* For some bytes from `base` on of a tar of `total`: the ends and the keys of all samples but the last, which may go on, and
   what follows the key's dot in the names of each. None if those differ from sample to sample, or a member is not plain. */
static PyObject *alike_samples(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *bytes;
    Py_ssize_t size, at = 0, count = 0;
    long long base, total, largest;
    if (!PyArg_ParseTuple(arguments, "y#LLL", &bytes, &size, &base, &total, &largest)) return NULL;
    PyObject *ends = PyList_New(0), *keys = PyList_New(0), *suffixes = PyList_New(0);
    Member member, first = {0};
    int is_sound = ends && keys && suffixes;
    for (; is_sound && read_member(bytes, size, at, largest, &member); at = member.end, count++) {
        if (at && !has_key(&member, first.name, first.key_size)) {
            is_sound = count == PyList_GET_SIZE(suffixes) && add_to(ends, PyLong_FromLongLong(base + at)) &&
                       add_to(keys, PyBytes_FromStringAndSize(first.name, first.key_size));
            count = 0;
        }
        if (!count) first = member;
        if (is_sound && !PyList_GET_SIZE(keys)) {
            const Py_ssize_t dot = member.key_size + 1;
            is_sound = add_to(suffixes, PyBytes_FromStringAndSize(member.name + dot, member.name_size - dot));
        }
        is_sound = is_sound && base + member.end <= total && count < PyList_GET_SIZE(suffixes) &&
                   has_suffix(&member, PyList_GET_ITEM(suffixes, count));
    }
    const int is_at_end = at >= size || (size - at >= BLOCK && size - at < 3 * BLOCK && bytes[at + KIND_AT] == 'x');
    PyObject *found = PyErr_Occurred() ? NULL : is_sound && is_at_end ? PyTuple_Pack(3, ends, keys, suffixes) : Py_NewRef(Py_None);
    Py_XDECREF(ends);
    Py_XDECREF(keys);
    Py_XDECREF(suffixes);
    return found;
}

#define MOST_FIELDS 64
#define LARGE_READ (256 * 1024)

typedef struct {
    uint64_t *pairs; /* for each sample, the block at which it ends and a hash of its key */
    size_t count, room;
    char fields[MOST_FIELDS][NAME_SIZE], buffer[LARGE_READ];
    int field_count;
} Index;

/* The field's number among those of the shard, or -1 if there are too many. */
static int field_number(Index *index, const Member *member) {
    char field[NAME_SIZE] = {0};
    memcpy(field, member->name + member->key_size + 1, (size_t)(member->name_size - member->key_size - 1));
    for (int number = 0; number < index->field_count; number++) {
        if (!strcmp(index->fields[number], field)) return number;
    }
    if (index->field_count == MOST_FIELDS) return -1;
    memcpy(index->fields[index->field_count], field, NAME_SIZE);
    return index->field_count++;
}

static int add_sample(Index *index, const char *key, Py_ssize_t size) {
    if (index->count == index->room) {
        uint64_t *larger = realloc(index->pairs, 2 * sizeof(uint64_t) * (index->room = 2 * index->room + 1024));
        if (!larger) return 0;
        index->pairs = larger;
    }
    uint64_t hash = 0xCBF29CE484222325u; /* FNV-1a */
    for (Py_ssize_t at = 0; at < size; at++) hash = (hash ^ (unsigned char)key[at]) * 0x100000001B3u;
    index->pairs[2 * index->count++ + 1] = hash;
    return 1;
}

/* Whether the file is nothing but plain members, no sample has a field twice, and an end marker follows. */
static int read_index(int file, long long largest, Index *index) {
    char key[NAME_SIZE];
    Py_ssize_t key_size = 0, size = 0;
    long long base = 0, at = 0;
    uint64_t seen = 0;
    Member member = {0};
    for (;; at = base + member.end) {
        if (base + size - at < 3 * BLOCK) {
            /* Among large members, only the headers are worth reading. */
            size = pread(file, index->buffer, member.size > 32 * BLOCK ? 16 * BLOCK : LARGE_READ, at);
            base = at;
        }
        if (!read_member(index->buffer, size, (Py_ssize_t)(at - base), largest, &member)) break;
        if (!has_key(&member, key, key_size)) {
            memcpy(key, member.name, (size_t)(key_size = member.key_size));
            if (!add_sample(index, key, key_size)) return 0;
            seen = 0;
        }
        const int number = field_number(index, &member);
        if (number < 0 || seen >> number & 1) return 0;
        seen |= (uint64_t)1 << number;
        index->pairs[2 * index->count - 2] = (uint64_t)(base + member.end) / BLOCK;
    }
    size = pread(file, index->buffer, LARGE_READ, at);
    return size >= 2 * BLOCK && size < LARGE_READ && !byte_sum(index->buffer, (int)size);
}

static PyObject *index_file(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int file;
    long long largest;
    if (!PyArg_ParseTuple(arguments, "iL", &file, &largest)) return NULL;
    Index *index = calloc(1, sizeof(Index));
    if (!index) return PyErr_NoMemory();
    PyThreadState *thread = PyEval_SaveThread();
    const int is_plain = read_index(file, largest, index) && index->count;
    PyEval_RestoreThread(thread);
    PyObject *result = !is_plain ? Py_NewRef(Py_None)
                                 : Py_BuildValue("y#y#", index->pairs, (Py_ssize_t)(2 * sizeof(uint64_t) * index->count),
                                                 index->fields, (Py_ssize_t)index->field_count * NAME_SIZE);
    free(index->pairs);
    free(index);
    return result;
}

static void write_octal(char *field, int digits, long long value) {
    for (; digits--; value /= 8) field[digits] = (char)('0' + value % 8);
}

static PyObject *pack(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *blank, *key;
    Py_ssize_t blank_size, key_size, total = 0;
    PyObject *sample, *suffixes, *name, *suffix, *packed;
    if (!PyArg_ParseTuple(arguments, "y#y#O!O!", &blank, &blank_size, &key, &key_size, &PyDict_Type, &sample,
                          &PyDict_Type, &suffixes)) {
        return NULL;
    }
    for (Py_ssize_t at = 0; PyDict_Next(suffixes, &at, &name, &suffix);) {
        PyObject *payload = PyUnicode_CheckExact(name) ? PyDict_GetItem(sample, name) : NULL;
        if (blank_size != BLOCK || !payload || !PyBytes_CheckExact(payload) || !PyBytes_CheckExact(suffix) ||
            key_size + PyBytes_GET_SIZE(suffix) > NAME_SIZE || PyBytes_GET_SIZE(payload) >> 33) {
            Py_RETURN_NONE;
        }
        total += BLOCK + ((PyBytes_GET_SIZE(payload) + BLOCK - 1) & -BLOCK);
    }
    if (!(packed = PyBytes_FromStringAndSize(NULL, total))) return NULL;
    char *header = PyBytes_AS_STRING(packed);
    for (Py_ssize_t at = 0; PyDict_Next(suffixes, &at, &name, &suffix);) {
        PyObject *payload = PyDict_GetItem(sample, name);
        const Py_ssize_t size = PyBytes_GET_SIZE(payload), padding = -size & (BLOCK - 1);
        memcpy(header, blank, BLOCK);
        memcpy(header, key, (size_t)key_size);
        memcpy(header + key_size, PyBytes_AS_STRING(suffix), (size_t)PyBytes_GET_SIZE(suffix));
        write_octal(header + SIZE_AT, 11, size);
        write_octal(header + CHECKSUM_AT, 6, byte_sum(header, BLOCK) - byte_sum(header + CHECKSUM_AT, 8) + 8 * ' ');
        memcpy(header + BLOCK, PyBytes_AS_STRING(payload), (size_t)size);
        memset(header + BLOCK + size, 0, (size_t)padding);
        header += BLOCK + size + padding;
    }
    return packed;
}

static PyMethodDef methods[] = {
    {"scan", scan, METH_VARARGS, NULL},
    {"parse_sample", parse_sample, METH_VARARGS, NULL},
    {"alike_samples", alike_samples, METH_VARARGS, NULL},
    {"index_file", index_file, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_tar", .m_methods = methods};

PyMODINIT_FUNC PyInit__tar(void) {
    KEY = PyUnicode_InternFromString("__key__");
    URL = PyUnicode_InternFromString("__url__");
    return KEY && URL ? PyModule_Create(&definition) : NULL;
}
