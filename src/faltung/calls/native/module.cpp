// Serves repeated convolutions from recordings, in front of the dispatcher's Python kernels.
//
// It decides nothing. A call that has no recording, or whose replay fails, goes on to Python, which plans it,
// replaces its candidate or reports the error. extension.py builds it, and frontend/replays.py fills it.

#include "programs.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace {

using namespace faltung;

constexpr uintptr_t kAlignment = 16;

Programs& programs = *new Programs;  // never destroyed, since Python is gone by then
const int64_t *epoch, *policy_number;

// The same numbers as `native.key_of`.
void append(Ints& key, const at::Tensor& tensor) {
  if (!tensor.defined()) return key.push_back(-1);
  key.push_back(tensor.dim());
  for (c10::IntArrayRef values : {tensor.sizes(), tensor.strides()}) {
    key.insert(key.end(), values.begin(), values.end());
  }
  const int64_t misalignment = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment;
  key.insert(key.end(), {int64_t(tensor.scalar_type()), tensor.get_device(), misalignment});
}

void append(Ints& key, c10::SymIntArrayRef values) {
  key.push_back(values.size());
  for (const c10::SymInt& value : values) key.push_back(value.expect_int());
}

void append(Ints& key, const c10::SymInt& value) { key.push_back(value.expect_int()); }

void append(Ints& key, bool value) { key.push_back(value); }

void append(Ints& key, std::array<bool, 3> values) {
  key.insert(key.end(), {3, values[0], values[1], values[2]});
}

// No results where Python must serve the call.
template <class... Arguments>
Tensors replay(std::array<const at::Tensor*, kInputs> inputs, const Arguments&... arguments) {
  if (!*policy_number || c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) return {};
  try {
    const at::Context& flags = at::globalContext();
    const bool deterministic = flags.deterministicAlgorithms() || flags.deterministicCuDNN();
    const bool tf32 =
        inputs[0]->scalar_type() == at::kFloat &&
        flags.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV) == at::Float32Precision::TF32;
    thread_local Ints key;
    key.assign({*epoch, *policy_number, deterministic, tf32, flags.userEnabledCuDNN()});
    for (const at::Tensor* input : inputs) append(key, *input);
    (append(key, arguments), ...);
    const auto program = programs.find(key);
    return program ? program->run(inputs) : Tensors();
  } catch (const py::error_already_set&) {
    throw;
  } catch (const std::exception&) {
    return {};
  }
}

// The kernel that serves an operator until ours covers it.
class Covered {
 public:
  Covered(const char* name, c10::DispatchKey key)
      : keys_(key),
        kernel_(
            c10::Dispatcher::singleton().findSchemaOrThrow(name, "").getComputedKernelForDispatchKey(key)) {}

  template <class... Arguments>
  Tensors operator()(const Arguments&... arguments) const {
    torch::jit::Stack stack;
    torch::jit::push(stack, arguments...);
    kernel_.callBoxed(kernel_.opHandle(), keys_, &stack);
    Tensors results;
    for (const c10::IValue& value : stack)
      results.push_back(value.isNone() ? at::Tensor() : value.toTensor());
    return results;
  }

 private:
  c10::DispatchKeySet keys_;
  c10::SafeKernelFunction kernel_;
};

using SymInts = c10::SymIntArrayRef;

auto forward_kernel(Covered python) {
  return [python](const at::Tensor& x, const at::Tensor& w, const std::optional<at::Tensor>& bias,
                  SymInts stride, SymInts padding, SymInts dilation, bool transposed, SymInts output_padding,
                  c10::SymInt groups) -> at::Tensor {
    const at::Tensor none;
    Tensors y = replay({&x, &w, bias ? &*bias : &none}, stride, padding, dilation, transposed, output_padding,
                       groups);
    if (y.empty()) y = python(x, w, bias, stride, padding, dilation, transposed, output_padding, groups);
    return std::move(y[0]);
  };
}

auto backward_kernel(Covered python) {
  return [python](const at::Tensor& dy, const at::Tensor& x, const at::Tensor& w,
                  at::OptionalSymIntArrayRef bias_sizes, SymInts stride, SymInts padding, SymInts dilation,
                  bool transposed, SymInts output_padding, c10::SymInt groups, std::array<bool, 3> wanted) {
    Tensors gradients =
        replay({&dy, &x, &w}, stride, padding, dilation, transposed, output_padding, groups, wanted);
    if (gradients.empty()) {
      gradients =
          python(dy, x, w, bias_sizes, stride, padding, dilation, transposed, output_padding, groups, wanted);
    }
    return std::tuple(std::move(gradients[0]), std::move(gradients[1]), std::move(gradients[2]));
  };
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// The kernels stay in the dispatcher until the library is reset.
std::unique_ptr<torch::Library> cover(const std::string& key_name, uintptr_t epoch_at, uintptr_t policy_at) {
  epoch = reinterpret_cast<const int64_t*>(epoch_at);
  policy_number = reinterpret_cast<const int64_t*>(policy_at);
  Silence silence;  // about overriding a kernel
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  const c10::DispatchKey key = c10::parseDispatchKey(key_name);
  auto library = std::make_unique<torch::Library>(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  library->impl("convolution", forward_kernel({"aten::convolution", key}));
  library->impl("convolution_backward", backward_kernel({"aten::convolution_backward", key}));
  return library;
}

}  // namespace

PYBIND11_MODULE(faltung_replay, module) {
  using U64s = std::vector<uint64_t>;
  using U32s = std::vector<uint32_t>;
  py::class_<Encoding>(module, "Encoding").def(py::init<int, U64s, U64s, U32s, U32s, int, int, uint64_t>());
  py::class_<Kernel>(module, "Kernel")
      .def(
          py::init<uintptr_t, decltype(Kernel::grid), unsigned, unsigned, Ints, decltype(Kernel::tensors)>());
  py::class_<Callback, std::shared_ptr<Callback>>(module, "Callback").def(py::init<py::function>());
  py::class_<Step>(module, "Step").def(py::init<decltype(Step::action), Slots, Slots, Slots>());
  py::class_<Spec>(module, "Spec").def(py::init<Ints, Ints, int>());
  py::class_<Program>(module, "Program")
      .def(py::init<std::vector<Spec>, std::vector<Step>, decltype(Program::results), std::vector<uintptr_t>,
                    py::object>());
  py::class_<torch::Library>(module, "Library", py::module_local()).def("reset", &torch::Library::reset);
  module.def("cover", &cover);
  module.def("add", [](const Ints& key, const Program& program) { programs.add(key, program); });
  module.def("use_driver", [](uintptr_t current_stream, uintptr_t launch, uintptr_t encode_map) {
    driver = {reinterpret_cast<decltype(Driver::current_stream)>(current_stream),
              reinterpret_cast<decltype(Driver::launch)>(launch),
              reinterpret_cast<decltype(Driver::encode_map)>(encode_map)};
  });
  module.attr("DTYPES") = std::map<std::string, int>{{"torch.uint8", int(at::kByte)},
                                                     {"torch.float16", int(at::kHalf)},
                                                     {"torch.bfloat16", int(at::kBFloat16)},
                                                     {"torch.float32", int(at::kFloat)},
                                                     {"torch.float64", int(at::kDouble)}};
}
