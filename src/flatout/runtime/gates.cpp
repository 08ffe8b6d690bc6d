// A kernel for torch's dispatcher that picks between torch's own, a tape, and one in Python.
// It is compiled after `tapes.cpp`, and `gates.py` says what the rules are.

#include <ATen/Operators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

using c10::KernelFunction;
using c10::SafeKernelFunction;

enum Rule { ALWAYS, UNLESS_UNIFORM, UNLESS_NARROWING, UNLESS_ALIGNED };

struct Tally {
    int64_t replaced, filtered, declined;

    void count_filtered() { filtered += !*host.overrides; }  // A watcher's are not the program's.
};

// Tells from a call's tensors alone, and in a few ns, whether it is torch's.
class Filter {
  public:
    Filter(int64_t fewest, int rule) : fewest(fewest), rule(rule), suits_torch(rule != ALWAYS) {}

    void see(const Tensor &argument) {
        if (!argument.defined()) return;
        const TensorImpl *tensor = argument.unsafeGetTensorImpl();
        // A subclass, such as a compiler's stand-in, may have no plain sizes.
        has_subclass |= tensor->key_set().has(DispatchKey::Python);
        if (has_subclass) return;
        is_large |= tensor->numel() >= fewest;
        if (!suits_torch || tensor->is_wrapped_number()) return;
        first = first ? first : tensor;
        suits_torch = rule == UNLESS_ALIGNED ? is_aligned(tensor) : runs_with_first(tensor);
    }

    void see(const std::optional<Tensor> &argument) {
        if (argument) see(*argument);
    }

    void see(const c10::IValue &argument) {
        if (argument.isTensor()) see(argument.toTensor());
    }

    void see(const auto &) {}

    bool admits() const { return is_large && !suits_torch && !has_subclass; }

  private:
    int64_t fewest;
    int rule;
    bool suits_torch, is_large = false, has_subclass = false;
    const TensorImpl *first = nullptr;

    bool runs_with_first(const TensorImpl *other) const {
        bool types_suit = rule == UNLESS_UNIFORM ? first->dtype() == other->dtype()
                                                 : first->itemsize() <= other->itemsize();
        return types_suit && first->sizes() == other->sizes() &&
               first->strides() == other->strides() && other->is_non_overlapping_and_dense();
    }

    static bool is_aligned(const TensorImpl *matrix) {
        auto sizes = matrix->sizes();
        auto fits = [](int64_t side) { return side % 8 == 0 || side == 1; };
        return sizes.size() < 2 || (fits(sizes.end()[-1]) && fits(sizes.end()[-2]));
    }
};

// For the kernel in Python that this thread is about to enter, if it is to record its call.
struct Request {
    const std::shared_ptr<Entry> &entry;
    const Call &call;
};
static thread_local const Request *waiting;

static PyObject *take_request(PyObject *, PyObject *const *, Py_ssize_t) {
    HANDLE_TH_ERRORS
    const Request *request = std::exchange(waiting, nullptr);
    if (!request) Py_RETURN_NONE;
    return request_for(request->entry, request->call).release().ptr();
    END_HANDLE_TH_ERRORS
}

class Gate : public c10::OperatorKernel {
  public:
    Gate(SafeKernelFunction original, SafeKernelFunction replacement, Filter blank, Tally *tally)
        : original(original), replacement(replacement), blank(blank), tally(tally) {}

    void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet keys, c10::Stack *stack) {
        auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
        Filter filter = blank;
        for (const c10::IValue &argument : arguments) filter.see(argument);
        if (!filter.admits()) {
            tally->count_filtered();
            return original.callBoxed(op, keys, stack);
        }
        Call call;
        bool is_known = !*host.overrides && Call::is_unwatched();
        for (const c10::IValue &argument : arguments) is_known = is_known && call.add(argument);
        auto entry = is_known ? kinds.find(call, MOST_KINDS) : nullptr;
        if (is_known && declines(call, entry.get())) {
            tally->declined++;
            return original.callBoxed(op, keys, stack);
        }
        if (is_playable(entry)) {
            tally->replaced++;
            torch::jit::drop(*stack, arguments.size());
            for (Tensor &result : play(entry->tape, call.tensors)) stack->push_back(result);
            return;
        }
        Request request{entry, call};
        waiting = entry && entry->is_due() ? &request : nullptr;
        auto withdraw = c10::make_scope_exit([] { waiting = nullptr; });
        replacement.callBoxed(op, keys, stack);
    }

  private:
    // To plan and record for new shapes costs what about this many calls gain.
    static const int64_t FREE_SHAPES = 64, CALLS_FOR_A_SHAPE = 64, MOST_KINDS = 4096;

    SafeKernelFunction original, replacement;
    Filter blank;
    Tally *tally;
    Table kinds, shapes;
    std::atomic<int64_t> calls = 0, welcomed = 0;

    bool declines(const Call &call, Entry *entry) {
        if ((!entry || entry->verdict == Entry::NEW) && !welcomes(call)) {
            if (entry) entry->verdict = Entry::DECLINED;
            return true;
        }
        if (entry && entry->verdict == Entry::DECLINED) return true;
        calls++;
        return false;
    }

    // It goes by shapes alone and for good, so a checkpoint's two forward passes take the same way.
    bool welcomes(const Call &call) {
        Call shape;
        shape.key.clear();
        for (const Tensor &tensor : call.tensors)
            shape.key.append(tensor.sizes().begin(), tensor.sizes().end());
        auto entry = shapes.find(shape, MOST_KINDS);
        if (entry && entry->verdict == Entry::NEW) {
            bool has_room = welcomed < FREE_SHAPES + calls / CALLS_FOR_A_SHAPE;
            welcomed += has_room;
            entry->verdict = has_room ? Entry::SEEN : Entry::DECLINED;
        }
        return entry && entry->verdict == Entry::SEEN;
    }
};

// torch lends a kernel only for boxed calls. An explicit instantiation may name what is private.
const KernelFunction &unboxed(const SafeKernelFunction &);
template <KernelFunction SafeKernelFunction::*member> struct Opener {
    friend const KernelFunction &unboxed(const SafeKernelFunction &safe) { return safe.*member; }
};
template struct Opener<&SafeKernelFunction::kernel_>;

struct Routes {
    c10::OperatorHandle op;
    KernelFunction original, gate;
    Filter blank;
    Tally *tally;
};

// To box a call's arguments for the gate, and unbox them for torch, would cost a program that is
// bound by the host 4%. So the ops that programs call most are filtered as they come.
template <class Signature> struct Bypass;
template <class Result, class... Arguments>
struct Bypass<Result(Arguments...)> : c10::OperatorKernel, Routes {
    explicit Bypass(const Routes &routes) : Routes(routes) {}

    Result operator()(c10::DispatchKeySet keys, Arguments... arguments) {
        Filter filter = blank;
        (filter.see(arguments), ...);
        if (!filter.admits()) tally->count_filtered();
        const KernelFunction &kernel = filter.admits() ? gate : original;
        return kernel.call<Result, Arguments...>(op, keys, std::forward<Arguments>(arguments)...);
    }
};

template <class Op, class... Others> static KernelFunction bypass_if_among(const Routes &routes) {
    if (routes.op.operator_name() == c10::OperatorName(Op::name, Op::overload_name)) {
        using Kernel = Bypass<typename Op::schema>;
        auto kernel = std::make_unique<Kernel>(routes);
        return KernelFunction::makeFromUnboxedFunctor<false, Kernel>(std::move(kernel));
    }
    if constexpr (sizeof...(Others) > 0) return bypass_if_among<Others...>(routes);
    return routes.gate;
}

static KernelFunction entrance(const Routes &routes) {
    namespace ops = at::_ops;
    return bypass_if_among<ops::copy_, ops::add_Tensor, ops::sub_Tensor, ops::mul_Tensor,
                           ops::div_Tensor, ops::neg, ops::sqrt, ops::rsqrt, ops::exp, ops::tanh,
                           ops::sigmoid, ops::mm, ops::bmm, ops::addmm, ops::sum_dim_IntList,
                           ops::mean_dim, ops::softmax_int, ops::layer_norm, ops::rms_norm>(routes);
}

// That a kernel is overridden is no news to whoever asked for it.
struct Silence : c10::WarningHandler {
    void process(const c10::Warning &) override {}
};

static SafeKernelFunction kernel_for(const c10::OperatorName &name, DispatchKey key) {
    return c10::Dispatcher::singleton().findOp(name).value().getComputedKernelForDispatchKey(key);
}

struct Site {
    c10::OperatorName name;
    DispatchKey key;
    SafeKernelFunction original;
    std::optional<c10::RegistrationHandleRAII> registration;
};

// The two that can fail return null or false, since an exception must not reach ctypes.

extern "C" Site *find_site(const char *op, const char *overload, const char *key_name) try {
    c10::OperatorName name(op, overload);
    DispatchKey key = c10::parseDispatchKey(key_name);
    return new Site{name, key, kernel_for(name, key), std::nullopt};
} catch (const std::exception &) {
    return nullptr;
}

extern "C" bool add_gate(Site *site, int64_t fewest, int rule, Tally *tally) try {
    Silence silence;
    c10::WarningUtils::WarningHandlerGuard guard(&silence);
    SafeKernelFunction replacement = kernel_for(site->name, site->key);
    Filter blank(fewest, rule);
    auto gate = KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(
        std::make_unique<Gate>(site->original, replacement, blank, tally)));
    Routes routes{site->original.opHandle(), unboxed(site->original), gate, blank, tally};
    site->registration = c10::Dispatcher::singleton().registerImpl(
        site->name, site->key, entrance(routes), std::nullopt, nullptr, "flatout");
    return true;
} catch (const std::exception &) {
    return false;
}

extern "C" void free_site(Site *site) { delete site; }
