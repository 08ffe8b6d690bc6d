// Loops over tensors, and a launcher. From Python each attribute costs more than all of this.
// `helper.py` says what each function takes and gives.

#include <Python.h>
#include <c10/core/TensorImpl.h>

#include <cstring>
#include <vector>

using c10::TensorImpl;
using Words = std::vector<int64_t>;

static PyTypeObject *tensor_type;

// A tensor's Python object starts with this pointer. `helper.py` makes sure of that.
extern "C" TensorImpl *implementation(PyObject *tensor) {
    return *reinterpret_cast<TensorImpl **>(tensor + 1);
}

static TensorImpl *tensor_in(PyObject *object) {
    if (!PyObject_TypeCheck(object, tensor_type)) throw std::exception();
    return implementation(object);
}

static PyObject *as_bytes(const Words &words) {
    return PyBytes_FromStringAndSize((const char *)words.data(), words.size() * sizeof(int64_t));
}

static PyObject *survey(PyObject *, PyObject *const *arguments, Py_ssize_t) try {
    PyObject *tensors = arguments[0];
    bool of_grads = arguments[1] == Py_True;
    Py_ssize_t count = PyList_GET_SIZE(tensors);
    Words layouts, addresses;
    layouts.reserve(8 * count);
    addresses.reserve(count);
    for (Py_ssize_t row = 0; row < count; row++) {
        TensorImpl *tensor = tensor_in(PyList_GET_ITEM(tensors, row));
        if (of_grads) tensor = *reinterpret_cast<TensorImpl *const *>(&tensor->grad());
        if (!tensor->has_storage()) Py_RETURN_NONE;
        // The dispatch keys tell the kind of device, a subclass, and a pending negation.
        layouts.push_back(tensor->key_set().raw_repr());
        layouts.push_back((int64_t)tensor->dtype().toScalarType());
        layouts.push_back(tensor->get_device());
        layouts.push_back(tensor->dim());
        for (int64_t size : tensor->sizes()) layouts.push_back(size);
        for (int64_t stride : tensor->strides()) layouts.push_back(stride);
        addresses.push_back((int64_t)tensor->mutable_data());
    }
    return Py_BuildValue("NN", as_bytes(layouts), as_bytes(addresses));
} catch (const std::exception &) {  // One is no tensor, has lost its memory, or has no plain sizes.
    Py_RETURN_NONE;
}

static PyObject *increment_versions(PyObject *, PyObject *const *arguments, Py_ssize_t) try {
    for (Py_ssize_t row = 0; row < PyList_GET_SIZE(arguments[0]); row++) {
        TensorImpl *tensor = tensor_in(PyList_GET_ITEM(arguments[0], row));
        if (tensor->version_counter().enabled()) tensor->bump_version();
    }
    Py_RETURN_NONE;
} catch (const std::exception &error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

static PyObject *are_same(PyObject *, PyObject *const *arguments, Py_ssize_t) {
    Py_ssize_t count = PyList_GET_SIZE(arguments[0]);
    PyObject **first = PySequence_Fast_ITEMS(arguments[0]);
    PyObject **second = PySequence_Fast_ITEMS(arguments[1]);
    bool same = count == PyList_GET_SIZE(arguments[1]) && std::equal(first, first + count, second);
    return PyBool_FromLong(same);
}

// The start of a `launch`'s first argument. A word and then a type code follow for each parameter.
struct Kernel {
    int (*cuLaunchKernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                          unsigned, void *, void **, void **);
    void *function;
    int64_t threads, shared_bytes, given, parameters;
};

static const int MOST_PARAMETERS = 256;

static PyObject *launch(PyObject *, PyObject *const *arguments, Py_ssize_t) try {
    Kernel kernel;
    const char *packed = PyBytes_AS_STRING(arguments[0]);
    std::memcpy(&kernel, packed, sizeof kernel);
    PyObject *tensors = arguments[1], *values = arguments[2];
    bool is_sequence = PyTuple_Check(tensors) || PyList_Check(tensors);
    if (!is_sequence || kernel.parameters > MOST_PARAMETERS) Py_RETURN_FALSE;

    union { int64_t integer; double wide; float narrow; } words[MOST_PARAMETERS];
    std::memcpy(words, packed + sizeof kernel, 8 * kernel.parameters);
    const char *codes = packed + sizeof kernel + 8 * kernel.parameters;
    int64_t at = 0;
    for (Py_ssize_t place = 0; place < PySequence_Fast_GET_SIZE(tensors); place++) {
        PyObject *tensor = PySequence_Fast_GET_ITEM(tensors, place);
        if (tensor == Py_None) continue;
        int64_t address = (int64_t)tensor_in(tensor)->mutable_data();
        if (address & 15 || at == kernel.given) Py_RETURN_FALSE;
        words[at++].integer = address;
    }
    if (at + PyTuple_GET_SIZE(values) != kernel.given) Py_RETURN_FALSE;
    for (Py_ssize_t place = 0; at < kernel.given; place++, at++) {
        PyObject *value = PyTuple_GET_ITEM(values, place);
        if (codes[at] == 'f') words[at].narrow = PyFloat_AsDouble(value);
        else if (codes[at] == 'd') words[at].wide = PyFloat_AsDouble(value);
        else words[at].integer = PyLong_AsLongLong(value);
        if (PyErr_Occurred()) return nullptr;
        if (codes[at] == 'i' && words[at].integer != (int32_t)words[at].integer) Py_RETURN_FALSE;
    }
    long long programs = PyLong_AsLongLong(arguments[3]);
    void *stream = PyLong_AsVoidPtr(arguments[4]);
    if (PyErr_Occurred()) return nullptr;
    if (programs < 1 || programs > INT32_MAX) Py_RETURN_FALSE;

    void *pointers[MOST_PARAMETERS];
    for (at = 0; at < kernel.parameters; at++) pointers[at] = &words[at];
    int failure = kernel.cuLaunchKernel(kernel.function, programs, 1, 1, kernel.threads, 1, 1,
                                        kernel.shared_bytes, stream, pointers, nullptr);
    return PyBool_FromLong(!failure);
} catch (const std::exception &) {
    Py_RETURN_FALSE;
}

#define FUNCTION(name) {#name, (PyCFunction)(void (*)())name, METH_FASTCALL, nullptr}

extern "C" PyObject *create_module(PyTypeObject *type) {
    static PyMethodDef functions[] = {
        FUNCTION(survey), FUNCTION(increment_versions), FUNCTION(are_same), FUNCTION(launch), {}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "flatout_helper", nullptr, -1, functions};
    tensor_type = type;
    return PyModule_Create(&module);
}
