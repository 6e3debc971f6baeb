// Serves repeated convolutions from recordings, in front of the dispatcher's Python kernels.
//
// It decides nothing. A call that has no recording, or whose replay fails, goes on to Python, which plans it,
// replaces its candidate or reports the error. extension.py builds it, and frontend/replays.py fills it.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>

namespace {

namespace py = pybind11;
using Ints = std::vector<int64_t>;
using Slots = std::vector<size_t>;
using Tensors = c10::SmallVector<at::Tensor, 12>;
using Addresses = c10::SmallVector<const void*, 8>;

constexpr size_t kInputs = 3;
constexpr uintptr_t kAlignment = 16;

// The CUDA functions come as addresses, so that building needs no CUDA headers.
struct Driver {
  int (*current_stream)(int32_t device, void** stream);
  int (*launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                unsigned shared_memory, void* stream, const void** parameters, void** extra);
  int (*encode_map)(void* map, int data_type, unsigned rank, const void* address, const uint64_t* sizes,
                    const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                    int swizzle, int fetch, int fill);
} driver;

// tensor_maps.Encoding
struct Encoding {
  int data_type;
  std::vector<uint64_t> sizes, strides;
  std::vector<uint32_t> box, steps;
  int swizzle, fetch;
  uint64_t faulty_bits;
};

struct alignas(64) TensorMap {
  uint64_t words[16];
};

struct Kernel {
  static constexpr size_t kMostMaps = 4;

  uintptr_t function;
  std::array<unsigned, 3> grid;
  unsigned threads, shared_memory;
  Ints parameters;
  // For each tensor of the step: which parameter it is, and its map if it is read through one.
  std::vector<std::pair<size_t, std::optional<Encoding>>> tensors;

  void launch(const Addresses& addresses, int device) const {
    c10::SmallVector<const void*, 192> pointers;
    for (const int64_t& fixed : parameters) pointers.push_back(&fixed);
    TensorMap maps[kMostMaps], *map = maps;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto& [position, encoding] = tensors[i];
      pointers[position] = &addresses[i];
      if (!encoding) continue;
      const Encoding& e = *encoding;
      TORCH_CHECK(map < std::end(maps) &&
                  !driver.encode_map(map, e.data_type, e.sizes.size(), addresses[i], e.sizes.data(),
                                     e.strides.data(), e.box.data(), e.steps.data(), 0, e.swizzle, e.fetch, 0));
      map->words[1] &= ~e.faulty_bits;
      pointers[position] = map++;
    }
    void* stream = nullptr;
    TORCH_CHECK(!driver.current_stream(device, &stream) &&
                !driver.launch(reinterpret_cast<void*>(function), grid[0], grid[1], grid[2], threads, 1, 1,
                               shared_memory, stream, pointers.data(), nullptr));
  }
};

void call_python(const py::function& function, const Addresses& addresses) {
  py::gil_scoped_acquire gil;
  py::tuple arguments(addresses.size());
  for (size_t i = 0; i < addresses.size(); ++i) arguments[i] = reinterpret_cast<uintptr_t>(addresses[i]);
  if (!py::reinterpret_steal<py::object>(PyObject_CallObject(function.ptr(), arguments.ptr()))) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();  // such as Ctrl-C
    PyErr_Clear();
    TORCH_CHECK(false);
  }
}

struct Step {
  std::variant<Kernel, py::function> action;
  Slots used, allocated_before, freed_after;
};

struct Spec {
  Ints shape, strides;
  int dtype;
};

struct Program {
  std::vector<Spec> specs;  // by slot; the inputs come first
  std::vector<Step> steps;
  std::vector<std::optional<size_t>> results;
  std::vector<uintptr_t> counters;
  py::object owner;  // of the counters

  Tensors run(std::array<const at::Tensor*, kInputs> inputs) const {
    const c10::Device device = inputs[0]->device();
    const c10::DeviceGuard guard(device);
    auto* allocator =
        device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
    const c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    Tensors made(specs.size());
    for (const Step& step : steps) {
      for (size_t slot : step.allocated_before) {
        const auto& [shape, strides, dtype] = specs[slot];
        made[slot] = at::detail::empty_strided_generic(shape, strides, allocator, keys, c10::ScalarType(dtype));
      }
      Addresses addresses;
      for (size_t slot : step.used) {
        addresses.push_back((slot < kInputs ? *inputs[slot] : made[slot]).const_data_ptr());
      }
      if (const auto* kernel = std::get_if<Kernel>(&step.action)) {
        kernel->launch(addresses, device.index());
      } else {
        call_python(std::get<py::function>(step.action), addresses);
      }
      for (size_t slot : step.freed_after) made[slot].reset();
    }
    for (uintptr_t counter : counters) ++std::atomic_ref(*reinterpret_cast<int64_t*>(counter));
    Tensors returned;
    for (const auto& slot : results) returned.push_back(slot ? std::move(made[*slot]) : at::Tensor());
    return returned;
  }
};

struct Hash {
  size_t operator()(const Ints& key) const {
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(key.data()), 8 * key.size()});
  }
};

// Its lock is never held while waiting for Python's, which dropping a program takes.
class Programs {
 public:
  std::shared_ptr<const Program> find(const Ints& key) {
    const std::lock_guard lock(mutex_);
    const auto found = table_.find(key);
    return found == table_.end() ? nullptr : found->second;
  }

  // A key begins with its epoch. Only the latest epoch's programs are kept.
  void add(const Ints& key, const Program& program) {
    const std::shared_ptr<const Program> added(new Program(program), [](const Program* dropped) {
      py::gil_scoped_acquire gil;
      delete dropped;
    });
    decltype(table_) outdated;
    const std::lock_guard lock(mutex_);
    if (key.at(0) > epoch_) {
      epoch_ = key[0];
      outdated.swap(table_);
    }
    if (key[0] == epoch_) table_.emplace(key, added);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<Ints, std::shared_ptr<const Program>, Hash> table_;
  int64_t epoch_ = 0;
};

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

void append(Ints& key, std::array<bool, 3> values) { key.insert(key.end(), {3, values[0], values[1], values[2]}); }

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
        kernel_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "").getComputedKernelForDispatchKey(key)) {}

  template <class... Arguments>
  Tensors operator()(const Arguments&... arguments) const {
    torch::jit::Stack stack;
    torch::jit::push(stack, arguments...);
    kernel_.callBoxed(kernel_.opHandle(), keys_, &stack);
    Tensors results;
    for (const c10::IValue& value : stack) results.push_back(value.isNone() ? at::Tensor() : value.toTensor());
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
    Tensors y =
        replay({&x, &w, bias ? &*bias : &none}, stride, padding, dilation, transposed, output_padding, groups);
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
      .def(py::init<uintptr_t, decltype(Kernel::grid), unsigned, unsigned, Ints, decltype(Kernel::tensors)>());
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
