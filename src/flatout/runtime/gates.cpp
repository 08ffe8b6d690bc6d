// A kernel for torch's dispatcher that picks between two others. `gates.py` says by what rule.

#include <ATen/core/dispatch/Dispatcher.h>

using c10::DispatchKey;
using c10::SafeKernelFunction;
using c10::TensorImpl;

enum DenseRule { ALWAYS, IF_MIXED, IF_WIDENING };

class Gate : public c10::OperatorKernel {
  public:
    Gate(SafeKernelFunction original, SafeKernelFunction replacement, int64_t fewest, int rule)
        : original(original), replacement(replacement), fewest(fewest), rule(rule) {}

    void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet keys, c10::Stack *stack) {
        auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
        (admits(arguments) ? replacement : original).callBoxed(op, keys, stack);
    }

  private:
    SafeKernelFunction original, replacement;
    int64_t fewest;
    int rule;

    bool admits(c10::ArrayRef<c10::IValue> arguments) const {
        const TensorImpl *first = nullptr;
        bool is_large = false, is_one_run = rule != ALWAYS;
        for (const c10::IValue &argument : arguments) {
            if (!argument.isTensor() || !argument.toTensor().defined()) continue;
            const TensorImpl *tensor = argument.unsafeToTensorImpl();
            // A subclass, such as a compiler's stand-in, may have no plain sizes.
            if (tensor->key_set().has(DispatchKey::Python)) return false;
            is_large |= tensor->numel() >= fewest;
            if (!is_one_run || tensor->is_wrapped_number()) continue;
            first = first ? first : tensor;
            is_one_run = runs_with(first, tensor);
        }
        return is_large && !is_one_run;
    }

    bool runs_with(const TensorImpl *first, const TensorImpl *other) const {
        bool types_suit = rule == IF_MIXED ? first->dtype() == other->dtype()
                                           : first->itemsize() <= other->itemsize();
        return types_suit && first->sizes() == other->sizes() &&
               first->strides() == other->strides() && other->is_non_overlapping_and_dense();
    }
};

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

extern "C" bool add_gate(Site *site, int64_t fewest, int rule) try {
    Silence silence;
    c10::WarningUtils::WarningHandlerGuard guard(&silence);
    SafeKernelFunction replacement = kernel_for(site->name, site->key);
    auto kernel = c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(
        std::make_unique<Gate>(site->original, replacement, fewest, rule)));
    site->registration = c10::Dispatcher::singleton().registerImpl(
        site->name, site->key, kernel, std::nullopt, nullptr, "flatout");
    return true;
} catch (const std::exception &) {
    return false;
}

extern "C" void free_site(Site *site) { delete site; }
