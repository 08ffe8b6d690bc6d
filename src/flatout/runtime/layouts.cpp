// Reads a list of tensors in one call. From Python each attribute costs more than all of this.

#include <Python.h>
#include <c10/core/TensorImpl.h>

#include <vector>

using Words = std::vector<int64_t>;

static PyObject *as_bytes(const Words &words) {
    return PyBytes_FromStringAndSize((const char *)words.data(), words.size() * sizeof(int64_t));
}

// A tensor's Python object starts with this pointer. `layouts.py` makes sure of that.
extern "C" c10::TensorImpl *implementation(PyObject *tensor) {
    return *reinterpret_cast<c10::TensorImpl **>(tensor + 1);
}

// The layouts and the addresses, as two strings of bytes; or None, unless all are dense tensors.
extern "C" PyObject *survey(PyObject *tensors, PyTypeObject *tensor_type) try {
    Py_ssize_t count = PyList_GET_SIZE(tensors);
    Words layouts, addresses;
    layouts.reserve(8 * count);
    addresses.reserve(count);
    for (Py_ssize_t row = 0; row < count; row++) {
        PyObject *object = PyList_GET_ITEM(tensors, row);
        if (!PyObject_TypeCheck(object, tensor_type) || !implementation(object)->has_storage())
            Py_RETURN_NONE;
        c10::TensorImpl &tensor = *implementation(object);
        // The dispatch keys tell the kind of device, and any pending negation or conjugation.
        layouts.push_back(tensor.key_set().raw_repr());
        layouts.push_back((int64_t)Py_TYPE(object));
        layouts.push_back((int64_t)tensor.dtype().toScalarType() << 8 | (uint8_t)tensor.get_device());
        layouts.push_back(tensor.dim());
        for (int64_t size : tensor.sizes()) layouts.push_back(size);
        for (int64_t stride : tensor.strides()) layouts.push_back(stride);
        addresses.push_back((int64_t)tensor.mutable_data());
    }
    return Py_BuildValue("NN", as_bytes(layouts), as_bytes(addresses));
} catch (const std::exception &) {  // One has lost its memory, or has no plain sizes.
    Py_RETURN_NONE;
}
