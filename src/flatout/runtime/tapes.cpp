// Tapes: the allocations and launches of a call, played again without Python. See `tapes.py`.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/python_variable.h>

using at::Tensor;
using c10::DispatchKey;
using c10::TensorImpl;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Words = c10::SmallVector<int64_t, 96>;
using Tensors = c10::SmallVector<Tensor, 12>;

// As `_Host` in `tapes.py`.
static struct Host {
    int (*launch)(void *function, unsigned, unsigned, unsigned, unsigned threads, unsigned,
                  unsigned, unsigned shared_bytes, void *stream, void **parameters, void **);
    int (*get_context)(void **);
    int (*get_stream)(int32_t device, void **);
    const int *overrides;
    PyObject *record;
} host;

// Everything that may decide what a call does, but for the contents of its tensors.
struct Call {
    Words key;
    Tensors tensors;

    Call() {
        auto local = c10::impl::tls_local_dispatch_key_set();
        key = {(int64_t)local.included_.raw_repr(),
               (int64_t)local.excluded_.raw_repr(),
               c10::GradMode::is_enabled(),
               (int64_t)at::autocast::get_autocast_dtype(at::kCUDA),
               (int64_t)c10::get_default_dtype_as_scalartype(),
               at::globalContext().deterministicAlgorithms()};
    }

    // A mode must see a call, and so must the recorder of one that makes another.
    static bool is_unwatched() { return !c10::impl::TorchDispatchModeTLS::stack_len(); }

    // Each value starts with its kind, so that no two calls have the same words.
    enum Kind { NONE, BOOL, INTEGER, FLOAT, TEXT, LIST, OBJECT, NUMBER, TENSOR };

    bool add(Kind kind, int64_t word = 0) {
        key.append({kind, word});
        return true;
    }

    bool add(const Tensor &tensor) {
        if (!tensor.defined()) return add(NONE);
        const TensorImpl *own = tensor.unsafeGetTensorImpl();
        if (own->key_set().has(DispatchKey::Python) || !own->has_storage() || own->is_nested() ||
            tensor.is_complex() || tensor._fw_grad(0).defined())
            return false;
        key.append({(int64_t)own->key_set().raw_repr(), (int64_t)tensor.scalar_type()});
        if (own->is_wrapped_number()) {
            int64_t bits = 0;
            std::memcpy(&bits, own->data(), own->itemsize());
            return add(NUMBER, bits);
        }
        add(TENSOR, own->dim());
        key.append({own->get_device(), own->requires_grad(), (int64_t)own->data() & 15});
        key.append(own->sizes().begin(), own->sizes().end());
        key.append(own->strides().begin(), own->strides().end());
        for (const Tensor &other : tensors)
            key.push_back(other.is_same(tensor) ? 2 : overlap(other.storage(), own->storage()));
        tensors.push_back(tensor);
        return true;
    }

    static bool overlap(const c10::Storage &first, const c10::Storage &second) {
        auto one = (const char *)first.data(), other = (const char *)second.data();
        return std::max(one, other) < std::min(one + first.nbytes(), other + second.nbytes());
    }

    bool add(const c10::IValue &value) {
        if (value.isTensor()) return add(value.toTensor());
        if (value.isNone()) return add(NONE);
        if (value.isBool()) return add(BOOL, value.toBool());
        if (value.isInt()) return add(INTEGER, value.toInt());
        if (value.isDouble()) return add(FLOAT, c10::bit_cast<int64_t>(value.toDouble()));
        if (!value.isList()) return false;
        for (const c10::IValue &item : value.toListRef())
            if (!add(item)) return false;
        return add(LIST, value.toListRef().size());
    }

    bool add(PyObject *value) {
        if (THPVariable_CheckExact(value)) return add(THPVariable_Unpack(value));
        if (value == Py_None) return add(NONE);
        if (PyBool_Check(value)) return add(BOOL, value == Py_True);
        if (PyFloat_CheckExact(value))
            return add(FLOAT, c10::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value)));
        if (PyLong_CheckExact(value)) {
            int overflow;
            return add(INTEGER, PyLong_AsLongLongAndOverflow(value, &overflow)) && !overflow;
        }
        if (PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value)) {
            int64_t length = PyUnicode_GET_LENGTH(value), start = key.size();
            key.resize(start + (length + 7) / 8);
            std::memcpy(key.data() + start, PyUnicode_DATA(value), length);
            return add(TEXT, length);
        }
        if (PyTuple_Check(value) || PyList_CheckExact(value)) {
            for (Py_ssize_t place = 0; place < PySequence_Fast_GET_SIZE(value); place++)
                if (!add(PySequence_Fast_GET_ITEM(value, place))) return false;
            return add(LIST, PySequence_Fast_GET_SIZE(value));
        }
        return THPDtype_Check(value) && add(OBJECT, (int64_t)value);
    }
};

struct Tape;

// What is known of one kind of call. Its first is left alone, since that makes the plans.
struct Entry {
    enum Verdict { NEW, SEEN, IN_PYTHON, DECLINED, TAPED };
    std::atomic<Verdict> verdict = NEW;
    c10::intrusive_ptr<Tape> tape;  // Set once, with the GIL, before the verdict.

    bool is_due() {
        Verdict expected = NEW;
        return !verdict.compare_exchange_strong(expected, SEEN) && expected == SEEN;
    }
};

class Table {
  public:
    // Null for a new kind of call, if there are `capacity` others.
    std::shared_ptr<Entry> find(const Call &call, size_t capacity) {
        std::lock_guard lock(mutex);
        auto found = entries.find(call.key);
        if (found != entries.end()) return found->second;
        if (entries.size() >= capacity) return nullptr;
        return entries[call.key] = std::make_shared<Entry>();
    }

    void clear() {
        Entries old;  // A tape takes the GIL as it goes, so not under the lock.
        std::lock_guard lock(mutex);
        old.swap(entries);
    }

  private:
    struct Hash {
        size_t operator()(const Words &words) const {
            return std::hash<std::string_view>()({(const char *)words.data(), 8 * words.size()});
        }
    };
    using Entries = std::unordered_map<Words, std::shared_ptr<Entry>, Hash>;
    std::mutex mutex;
    Entries entries;
};

// A call's slots are its tensors, and then its buffers. The slot −1 stands for no tensor.
struct Tape : torch::CustomClassHolder {
    struct Buffer {
        c10::DimVector sizes, strides;
        c10::Allocator *allocator;
        c10::DispatchKeySet keys;
        at::ScalarType dtype;

        // On the current device. The dispatcher would only add its cost.
        Tensor allocate() const {
            return at::detail::empty_strided_generic(sizes, strides, allocator, keys, dtype);
        }
    };
    // It is followed by a word for each parameter, and then the slot whose address each adds to.
    struct Launch {
        void *function;
        int64_t grid[3], threads, shared_bytes, parameters;
    };

    void *context = nullptr;
    std::vector<Buffer> buffers;
    std::vector<int64_t> launches, results, sources, saved;
    PyObject *package = nullptr, *differentiate = nullptr;
    Table gradients;

    ~Tape() override {
        if (!Py_IsInitialized()) return;
        py::gil_scoped_acquire gil;
        Py_XDECREF(package);
        Py_XDECREF(differentiate);
    }

    // Not on another device, nor on a thread that has yet to use this one.
    bool can_play() const {
        void *current;
        return !host.get_context(&current) && current == context;
    }

    void launch_all(Tensors &slots) const {
        void *stream;
        TORCH_CHECK(!host.get_stream(slots[0].get_device(), &stream), "there is no CUDA stream");
        // torch's current device may differ from the driver's, if it has yet to be used.
        c10::DeviceGuard guard(slots[0].device());
        for (const Buffer &buffer : buffers) slots.push_back(buffer.allocate());
        for (const int64_t *at = launches.data(); at < launches.data() + launches.size();) {
            const Launch &launch = *(const Launch *)at;
            at += sizeof launch / 8;
            Words words(at, at + launch.parameters);
            c10::SmallVector<void *, 96> pointers;
            for (int64_t &word : words) {
                int64_t slot = at[launch.parameters + pointers.size()];
                if (slot >= 0) word += (int64_t)slots[slot].mutable_data_ptr();
                pointers.push_back(&word);
            }
            at += 2 * launch.parameters;
            int failure = host.launch(launch.function, launch.grid[0], launch.grid[1],
                                      launch.grid[2], launch.threads, 1, 1, launch.shared_bytes,
                                      stream, pointers.data(), nullptr);
            TORCH_CHECK(!failure, "CUDA error ", failure, " in the launch of a Flatout kernel");
        }
    }
};

static variable_list in_slots(const Tensors &slots, const std::vector<int64_t> &numbers) {
    variable_list result;
    result.reserve(numbers.size());
    for (int64_t slot : numbers) result.push_back(slot < 0 ? Tensor() : slots[slot]);
    return result;
}

static py::object owned(PyObject *object) {
    if (object) return py::reinterpret_steal<py::object>(object);
    python_error error;
    error.persist();
    throw error;
}

static py::tuple wrapped(c10::ArrayRef<Tensor> tensors) {
    py::tuple result(tensors.size());
    for (size_t place = 0; place < tensors.size(); place++)
        result[place] = owned(THPVariable_Wrap(tensors[place]));
    return result;
}

// What `record` and then `fill` take: an entry, and the tensors of its call.
static py::tuple request_for(const std::shared_ptr<Entry> &entry, const Call &call) {
    auto release = [](void *held) { delete (std::shared_ptr<Entry> *)held; };
    return py::make_tuple(py::capsule(new std::shared_ptr(entry), release), wrapped(call.tensors));
}

static py::object call_python(const std::shared_ptr<Entry> &entry, const Call &call,
                              PyObject *function, const py::tuple &arguments) {
    if (!(entry && entry->is_due())) return owned(PyObject_CallObject(function, arguments.ptr()));
    return owned(PyObject_CallFunctionObjArgs(host.record, request_for(entry, call).ptr(), function,
                                              arguments.ptr(), nullptr));
}

static bool is_playable(const std::shared_ptr<Entry> &entry) {
    return entry && entry->verdict == Entry::TAPED && entry->tape->can_play();
}

static variable_list play(const c10::intrusive_ptr<Tape> &tape, Tensors &slots);

struct FlatoutBackward : torch::autograd::Function<FlatoutBackward> {
    static const size_t MOST_KINDS = 16;

    static Tensor forward(AutogradContext *context, at::TensorList,
                          const c10::intrusive_ptr<Tape> &tape, Tensors *slots) {
        tape->launch_all(*slots);
        // As a tensor, since compiled autograd can pass on no other kind of owner.
        context->saved_data["tape"] = at::from_blob(tape.get(), {1}, [tape](void *) {}, at::kByte);
        context->save_for_backward(in_slots(*slots, tape->saved));
        return (*slots)[tape->results[0]];
    }

    static variable_list backward(AutogradContext *context, variable_list grads) {
        auto tape = (Tape *)context->saved_data["tape"].toTensor().data_ptr();
        variable_list saved = context->get_saved_variables(), found, results;
        Call call;
        bool is_known = Call::is_unwatched() && call.add(grads[0]);
        for (const Tensor &tensor : saved) is_known = is_known && call.add(tensor);
        c10::SmallVector<bool, 8> wanted;
        size_t edge = 0;
        for (int64_t slot : tape->sources) {
            wanted.push_back(slot >= 0 && context->needs_input_grad(edge++));
            call.add(Call::BOOL, wanted.back());
        }

        auto entry = is_known ? tape->gradients.find(call, MOST_KINDS) : nullptr;
        if (is_playable(entry)) {
            found = play(entry->tape, call.tensors);
        } else {
            py::gil_scoped_acquire gil;
            py::list flags;
            for (bool flag : wanted) flags.append(py::bool_(flag));
            auto arguments = py::make_tuple(wrapped(grads)[0], wrapped(saved), flags);
            for (py::handle each : call_python(entry, call, tape->differentiate, arguments))
                found.push_back(each.is_none() ? Tensor() : THPVariable_Unpack(each.ptr()));
        }
        for (size_t place = 0; place < tape->sources.size(); place++)
            if (tape->sources[place] >= 0) results.push_back(found.at(place));
        results.resize(results.size() + 2);
        return results;
    }
};

static variable_list play(const c10::intrusive_ptr<Tape> &tape, Tensors &slots) {
    if (!tape->differentiate) {
        tape->launch_all(slots);
        return in_slots(slots, tape->results);
    }
    Tensors sources;
    for (int64_t slot : tape->sources)
        if (slot >= 0) sources.push_back(slots[slot]);
    return {FlatoutBackward::apply(at::TensorList(sources), tape, &slots)};
}

// The functions of the Python module. `tapes.Native` says what each takes and gives.

static Table &direct_calls = *new Table;  // It must outlive the interpreter.
static const size_t MOST_DIRECT_CALLS = 4096;

static PyObject *call(PyObject *, PyObject *const *arguments, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    PyObject *function = arguments[1];
    Call call;
    bool is_known = !*host.overrides && Call::is_unwatched() && call.add(arguments[0]);
    for (Py_ssize_t at = 2; at < count; at++) is_known = is_known && call.add(arguments[at]);
    size_t capacity = function == Py_None ? 0 : MOST_DIRECT_CALLS;
    auto entry = is_known ? direct_calls.find(call, capacity) : nullptr;
    if (is_playable(entry)) {
        variable_list results = play(entry->tape, call.tensors);
        PyObject *package = entry->tape->package;
        if (!package) return THPVariable_Wrap(results[0]);
        return PyObject_CallOneArg(package, wrapped(results).ptr());
    }
    if (function == Py_None || (entry && entry->verdict == Entry::DECLINED)) Py_RETURN_NONE;
    if (is_known && !entry) direct_calls.clear();
    py::tuple given(count - 2);
    for (Py_ssize_t at = 2; at < count; at++) given[at - 2] = py::handle(arguments[at]);
    return call_python(entry, call, function, given).release().ptr();
    END_HANDLE_TH_ERRORS
}

static std::vector<int64_t> words_in(py::handle bytes) {
    auto first = (const int64_t *)PyBytes_AS_STRING(bytes.ptr());
    return {first, first + PyBytes_GET_SIZE(bytes.ptr()) / 8};
}

static PyObject *kept(py::handle object) {
    return object.is_none() ? nullptr : object.inc_ref().ptr();
}

static PyObject *fill(PyObject *, PyObject *const *arguments, Py_ssize_t) {
    HANDLE_TH_ERRORS
    Entry &entry = **(std::shared_ptr<Entry> *)PyCapsule_GetPointer(arguments[0], nullptr);
    if (entry.verdict != Entry::SEEN) Py_RETURN_NONE;  // Another thread was first.
    if (PyBool_Check(arguments[1])) {
        entry.verdict = arguments[1] == Py_True ? Entry::IN_PYTHON : Entry::DECLINED;
        Py_RETURN_NONE;
    }
    auto field = [&](const char *name) { return py::getattr(arguments[1], name); };
    auto tape = c10::make_intrusive<Tape>();
    host.get_context(&tape->context);
    for (py::handle each : field("buffers")) {
        const Tensor &buffer = THPVariable_Unpack(each.ptr());
        c10::DispatchKeySet keys(buffer.options().computeDispatchKey());
        tape->buffers.push_back({c10::DimVector(buffer.sizes()), c10::DimVector(buffer.strides()),
                                 buffer.storage().allocator(), keys, buffer.scalar_type()});
    }
    tape->launches = words_in(field("launches"));
    tape->results = words_in(field("results"));
    tape->sources = words_in(field("sources"));
    tape->saved = words_in(field("saved"));
    tape->package = kept(field("package"));
    tape->differentiate = kept(field("differentiate"));
    entry.tape = tape;
    entry.verdict = Entry::TAPED;
    Py_RETURN_NONE;
    END_HANDLE_TH_ERRORS
}

static PyObject *cache_clear(PyObject *, PyObject *const *, Py_ssize_t) {
    direct_calls.clear();
    Py_RETURN_NONE;
}

static PyObject *take_request(PyObject *, PyObject *const *, Py_ssize_t);  // In `gates.cpp`.

#define FUNCTION(name) {#name, (PyCFunction)(void (*)())name, METH_FASTCALL, nullptr}

extern "C" PyObject *create_module(const Host *given) {
    static PyMethodDef functions[] = {
        FUNCTION(call), FUNCTION(fill), FUNCTION(cache_clear), FUNCTION(take_request), {}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "flatout_tapes", nullptr, -1, functions};
    host = *given;
    return PyModule_Create(&module);
}
