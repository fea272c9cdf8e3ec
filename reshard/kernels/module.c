/* reshard.kernels._native: checks each argument, and calls the chosen kernels without the GIL. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "kernels.h"
#ifdef __x86_64__
#include <cpuid.h>
#endif

#define MOST_VIEWS 4
#define CACHE_LINE 64
#define MOST_BLOCK ((ptrdiff_t)1 << 48) /* so that no sum of positions overflows */

static const Kernels *chosen = &PORTABLE;

/* The buffers of one call. After a failure the functions that take it do nothing, so a call is checked once. */
typedef struct {
    Py_buffer views[MOST_VIEWS];
    int count;
    bool failed;
} Call;

static void require(Call *call, bool holds, const char *message) {
    if (!holds && !call->failed) PyErr_SetString(PyExc_ValueError, message), call->failed = true;
}

static Py_buffer *view_of(Call *call, PyObject *array, int flags) {
    if (call->failed || PyObject_GetBuffer(array, &call->views[call->count], flags)) return call->failed = true, NULL;
    return &call->views[call->count++];
}

/* With a size of 0, its columns are bytes, whatever its elements. */
static Matrix matrix(Call *call, PyObject *array, ptrdiff_t size, bool written) {
    Py_buffer *view = view_of(call, array, written ? PyBUF_STRIDES | PyBUF_WRITABLE : PyBUF_STRIDES);
    require(call, view && view->ndim == 2, "an array is not a matrix");
    if (call->failed) return (Matrix){0};
    require(call, !size || view->itemsize == size, "an array's elements are of another size");
    require(call, view->shape[1] < 2 || !view->len || view->strides[1] == view->itemsize, "a row has gaps");
    return (Matrix){view->buf, view->shape[0], view->shape[1] * (size ? 1 : view->itemsize), view->strides[0]};
}

static const void *table(Call *call, PyObject *array, ptrdiff_t words) {
    Py_buffer *view = array == Py_None ? NULL : view_of(call, array, PyBUF_SIMPLE);
    require(call, !view || view->len == 4 * words, "a table is of another size");
    return view ? view->buf : NULL;
}

static Type type_of(Call *call, const char *name) {
    require(call, !strcmp(name, "bf16") || !strcmp(name, "fp16") || !strcmp(name, "fp32"), "no kernel has that type");
    return name[0] == 'b' ? BF16 : !strcmp(name, "fp16") ? FP16 : FP32;
}

static ptrdiff_t bytes(Type type) { return type == FP32 ? 4 : 2; }

static void require_same_shape(Call *call, Matrix one, Matrix other) {
    require(call, one.rows == other.rows && one.columns == other.columns, "the shapes differ");
}

static void require_cover(Call *call, Scales scales, Matrix values) {
    require(call, 0 <= scales.top && scales.top < scales.height && scales.height < MOST_BLOCK, "a bad block height");
    require(call, 0 <= scales.left && scales.left < scales.width && scales.width < MOST_BLOCK, "a bad block width");
    if (call->failed) return;
    ptrdiff_t rows = (scales.top + values.rows + scales.height - 1) / scales.height;
    ptrdiff_t columns = (scales.left + values.columns + scales.width - 1) / scales.width;
    require(call, scales.values.rows == rows && scales.values.columns == columns, "the scales do not fit the blocks");
}

static PyObject *finish(Call *call, PyObject *result) {
    while (call->count) PyBuffer_Release(&call->views[--call->count]);
    if (call->failed) Py_CLEAR(result);
    return result;
}

#define RUN(call, statement) \
    if (!call.failed) { \
        Py_BEGIN_ALLOW_THREADS statement; \
        Py_END_ALLOW_THREADS \
    }

static PyObject *digest(PyObject *self, PyObject *args) {
    Call call = {0};
    PyObject *array;
    unsigned long long top, left, sum = 0;
    if (!PyArg_ParseTuple(args, "OKK", &array, &top, &left)) return NULL;
    Matrix bits = matrix(&call, array, 0, false);
    RUN(call, sum = chosen->digest(bits, top, left))
    return finish(&call, PyLong_FromUnsignedLongLong(sum));
}

static PyObject *scan(PyObject *self, PyObject *args) {
    Call call = {0};
    PyObject *array;
    unsigned long long top, left, zero, magnitude, special;
    if (!PyArg_ParseTuple(args, "OKK(KKK)", &array, &top, &left, &zero, &magnitude, &special)) return NULL;
    Matrix bits = matrix(&call, array, 0, false);
    ptrdiff_t size = call.failed ? 1 : call.views[0].itemsize;
    require(&call, size == 1 || size == 2 || size == 4 || size == 8, "no kernel has elements of that size");
    require(&call, call.failed || left % size == 0, "the box starts inside an element");
    require(&call, size >= 8 || !((zero | magnitude | special) >> 8 * size), "the pattern is wider than an element");
    Scan found = {0};
    RUN(call, found = chosen->scan(bits, top, left, (Pattern){zero, magnitude, special, (int)size}))
    return finish(&call, Py_BuildValue("KNN", (unsigned long long)found.digest, PyBool_FromLong(found.nonzero),
                                       PyBool_FromLong(found.special)));
}

static PyObject *cast(PyObject *self, PyObject *args) {
    Call call = {0};
    PyObject *source, *target;
    const char *names[2];
    bool lost = false;
    if (!PyArg_ParseTuple(args, "OsOs", &source, &names[0], &target, &names[1])) return NULL;
    Type from = type_of(&call, names[0]), to = type_of(&call, names[1]);
    Matrix values = matrix(&call, source, bytes(from), false), out = matrix(&call, target, bytes(to), true);
    require_same_shape(&call, values, out);
    if (values.step == values.columns * bytes(from) && out.step == out.columns * bytes(to))
        out.columns *= out.rows, out.rows = 1;
    RUN(call, lost = chosen->cast(values, from, out, to))
    return finish(&call, PyBool_FromLong(lost));
}

static PyObject *decode(PyObject *self, PyObject *args) {
    Call call = {0};
    PyObject *source, *sixteen, *factors, *target;
    const char *name;
    Scales scales;
    bool lost = false;
    if (!PyArg_ParseTuple(args, "OOO(nn)(nn)Os", &source, &sixteen, &factors, &scales.height, &scales.width,
                          &scales.top, &scales.left, &target, &name))
        return NULL;
    Type to = type_of(&call, name);
    Matrix codes = matrix(&call, source, 1, false), out = matrix(&call, target, bytes(to), true);
    const float *levels = table(&call, sixteen, 16);
    scales.values = matrix(&call, factors, 4, false);
    require(&call, codes.rows == out.rows && codes.columns == (levels ? (out.columns + 1) / 2 : out.columns),
            "the shapes differ");
    require_cover(&call, scales, out);
    RUN(call, lost = chosen->decode(codes, levels, scales, out, to))
    return finish(&call, PyBool_FromLong(lost));
}

static PyObject *largest(PyObject *self, PyObject *args) {
    Call call = {0};
    PyObject *source, *target;
    const char *name;
    Scales out = {0};
    if (!PyArg_ParseTuple(args, "Os(nn)O", &source, &name, &out.height, &out.width, &target)) return NULL;
    Type from = type_of(&call, name);
    Matrix values = matrix(&call, source, bytes(from), false);
    out.values = matrix(&call, target, 4, true);
    require_cover(&call, out, values);
    RUN(call, chosen->largest(values, from, out))
    return finish(&call, Py_NewRef(Py_None));
}

static PyObject *encode(PyObject *self, PyObject *args) {
    Call call = {0};
    PyObject *source, *factors, *bounds, *target;
    const char *name;
    Scales scales = {0};
    int through_bf16;
    if (!PyArg_ParseTuple(args, "OsO(nn)OpO", &source, &name, &factors, &scales.height, &scales.width, &bounds,
                          &through_bf16, &target))
        return NULL;
    Type from = type_of(&call, name);
    Matrix values = matrix(&call, source, bytes(from), false), out = matrix(&call, target, 1, true);
    const uint32_t *grid = table(&call, bounds, 21);
    scales.values = matrix(&call, factors, 4, false);
    require(&call, values.rows == out.rows && values.columns == out.columns * (grid ? 2 : 1), "the shapes differ");
    require(&call, !grid || !through_bf16, "only e4m3 goes through bf16");
    require(&call, !grid || scales.width % 2 == 0, "a block ends inside a byte");
    require_cover(&call, scales, values);
    Loss loss = {0};
    RUN(call, loss = chosen->encode(values, from, scales, grid, through_bf16, out))
    return finish(&call, Py_BuildValue("ddd", loss.largest, loss.squared_error, loss.squared_norm));
}

static PyObject *distance(PyObject *self, PyObject *args) {
    Call call = {0};
    PyObject *first, *second;
    const char *names[2];
    if (!PyArg_ParseTuple(args, "OsOs", &first, &names[0], &second, &names[1])) return NULL;
    Type type_a = type_of(&call, names[0]), type_b = type_of(&call, names[1]);
    Matrix a = matrix(&call, first, bytes(type_a), false), b = matrix(&call, second, bytes(type_b), false);
    require_same_shape(&call, a, b);
    Distance found = {0};
    RUN(call, found = chosen->distance(a, type_a, b, type_b))
    Loss loss = found.loss;
    return finish(&call, Py_BuildValue("dddL", loss.largest, loss.squared_error, loss.squared_norm, found.unequal));
}

static PyObject *fingerprint(PyObject *self, PyObject *args) {
    Call call = {0};
    PyObject *array;
    unsigned long long down, across, sum = 0;
    if (!PyArg_ParseTuple(args, "OKK", &array, &down, &across)) return NULL;
    Matrix halves = matrix(&call, array, 2, false);
    RUN(call, sum = chosen->fingerprint(halves, down, across))
    return finish(&call, PyLong_FromUnsignedLongLong(sum));
}

static PyObject *column_sums(PyObject *self, PyObject *args) {
    Call call = {0};
    PyObject *source, *target;
    const char *name;
    if (!PyArg_ParseTuple(args, "OsO", &source, &name, &target)) return NULL;
    Type from = type_of(&call, name);
    Matrix values = matrix(&call, source, bytes(from), false), out = matrix(&call, target, 8, true);
    require(&call, out.rows == 2 && out.columns == values.columns, "the sums do not fit the columns");
    RUN(call, chosen->column_sums(values, from, out))
    return finish(&call, Py_NewRef(Py_None));
}

static PyObject *add(PyObject *self, PyObject *args) {
    Call call = {0};
    PyObject *source, *sums, *target;
    const char *names[2];
    float share;
    bool lost = false;
    if (!PyArg_ParseTuple(args, "OsfOOs", &source, &names[0], &share, &sums, &target, &names[1])) return NULL;
    Type from = type_of(&call, names[0]), to = type_of(&call, names[1]);
    Matrix values = matrix(&call, source, bytes(from), false), out = matrix(&call, target, bytes(to), true);
    require_same_shape(&call, values, out);
    Matrix total = {0};
    if (sums != Py_None) {
        total = matrix(&call, sums, 4, false);
        require_same_shape(&call, total, out);
    }
    RUN(call, lost = chosen->add(values, from, share, total, out, to))
    return finish(&call, PyBool_FromLong(lost));
}

static PyObject *merge(PyObject *self, PyObject *args) {
    Call call = {0};
    PyObject *source, *b, *a, *target;
    const char *names[2];
    Factors factors;
    bool lost = false;
    if (!PyArg_ParseTuple(args, "OsOOdOs", &source, &names[0], &b, &a, &factors.scale, &target, &names[1])) return NULL;
    Type from = type_of(&call, names[0]), to = type_of(&call, names[1]);
    Matrix weights = matrix(&call, source, bytes(from), false), out = matrix(&call, target, bytes(to), true);
    factors.b = matrix(&call, b, 4, false);
    factors.a = matrix(&call, a, 4, false);
    ptrdiff_t rank = factors.a.rows;
    require_same_shape(&call, weights, out);
    require(&call, factors.b.rows == out.rows && factors.a.columns == out.columns, "the factors are of another matrix");
    require(&call, factors.b.columns == rank && rank < MOST_BLOCK, "a bad rank");
    char *room = call.failed ? NULL : PyMem_Malloc(merge_scratch(rank) + CACHE_LINE);
    if (!room && !call.failed) PyErr_NoMemory(), call.failed = true;
    if (room) factors.scratch = (double *)(room + -(uintptr_t)room % CACHE_LINE);
    RUN(call, lost = chosen->merge(weights, from, factors, out, to))
    PyMem_Free(room);
    return finish(&call, PyBool_FromLong(lost));
}

static PyObject *choose(PyObject *self, PyObject *args) {
    const char *name;
    const Kernels *usable[3] = {&PORTABLE};
    int count = 1;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C && c & bit_FMA)
        usable[count++] = &AVX2;
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        usable[count++] = &AVX512;
#endif
    for (int i = 0; i < count; i++)
        if (chosen = usable[i], !strcmp(name, chosen->name)) break;
    return PyUnicode_FromString(chosen->name);
}

static PyMethodDef methods[] = {
    {"digest", digest, METH_VARARGS, NULL},
    {"scan", scan, METH_VARARGS, NULL},
    {"cast", cast, METH_VARARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {"largest", largest, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},
    {"distance", distance, METH_VARARGS, NULL},
    {"fingerprint", fingerprint, METH_VARARGS, NULL},
    {"column_sums", column_sums, METH_VARARGS, NULL},
    {"add", add, METH_VARARGS, NULL},
    {"merge", merge, METH_VARARGS, NULL},
    {"choose", choose, METH_VARARGS, "Use this instruction set, or else the best that the CPU has. Returns which."},
    {0},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", "The functions of twin.py, in C.", -1, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
