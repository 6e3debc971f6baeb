// Serves repeated calls from recorded programs, for Python and in front of the dispatcher's Python kernels.
//
// It decides nothing. A call that has no program, or whose replay fails, goes on to Python, which plans it,
// replaces its candidate or reports the error. extension.py builds this, and replay.py fills it.

#include "program.h"

#include <torch/library.h>

namespace {

using namespace faltung;

Operator operator_of(py::handle native) {
  const auto [number, scalars, screened] = native.cast<std::tuple<int64_t, uint64_t, bool>>();
  return {number, scalars, screened};
}

std::shared_ptr<const Program> program_for(Call& call) {
  call.read_settings();
  auto program = Recording::find(call.key());
  return program && !program->is_due() ? program : nullptr;
}

py::object replay(py::handle native, const py::tuple& arguments) {
  try {
    Call call(operator_of(native));
    const auto program = call.read_all(arguments.ptr()) ? program_for(call) : nullptr;
    if (!program) return py::none();
    Tensors results;
    {
      const py::gil_scoped_release released;
      results = program->run(call);
    }
    if (program->is_single) return py::cast(std::move(results[0]));
    py::tuple returned(results.size());
    for (size_t i = 0; i < results.size(); ++i) returned[i] = py::cast(std::move(results[i]));
    return returned;
  } catch (const std::exception&) {
    return py::none();
  }
}

std::unique_ptr<Recording> record(py::handle native, const py::tuple& arguments, const Ints& settings,
                                  py::handle program) {
  Call call(operator_of(native));
  TORCH_CHECK(call.read_all(arguments.ptr()), "native code can't read the arguments");
  const size_t inputs = field<size_t, "inputs">(program), scalars = field<size_t, "scalars">(program);
  TORCH_CHECK(call.tensors.size() == inputs && call.numbers.size() == scalars,
              "native code finds other inputs than Python");
  call.words.append(settings.begin(), settings.end());
  return std::make_unique<Recording>(call.key(), program);
}

// Stands in front of the kernel that an operator has for one dispatch key.
class Cover : public c10::OperatorKernel {
 public:
  Cover(Operator op, c10::SafeKernelFunction covered) : op_(op), covered_(std::move(covered)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if (!replayed(handle.schema(), *stack)) covered_.callBoxed(handle, keys, stack);
  }

 private:
  bool replayed(const c10::FunctionSchema& schema, torch::jit::Stack& stack) const {
    // The TorchScript tracer must see the stock kernel's own calls.
    if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) return false;
    const size_t count = schema.arguments().size();
    Tensors results;
    try {
      Call call(op_);
      const auto program = call.read(schema, torch::jit::last(stack, count)) ? program_for(call) : nullptr;
      if (!program) return false;
      results = program->run(call);
    } catch (const std::exception&) {
      return false;
    }
    torch::jit::drop(stack, count);
    if (schema.returns()[0].type()->kind() == c10::TypeKind::ListType) {
      stack.emplace_back(c10::ArrayRef<at::Tensor>(results));
    } else {
      for (at::Tensor& result : results) stack.emplace_back(std::move(result));
    }
    return true;
  }

  Operator op_;
  c10::SafeKernelFunction covered_;
};

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// The cover stays in the dispatcher until the library is reset.
std::unique_ptr<torch::Library> cover(py::handle native, const std::string& name, const std::string& key_name) {
  Silence silence;  // about overriding a kernel
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  const c10::DispatchKey key = c10::parseDispatchKey(key_name);
  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  auto kernel = std::make_unique<Cover>(operator_of(native), handle.getComputedKernelForDispatchKey(key));
  auto library =
      std::make_unique<torch::Library>(torch::Library::IMPL, name.substr(0, name.find(':')), key, __FILE__, __LINE__);
  library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  return library;
}

}  // namespace

PYBIND11_MODULE(faltung_replay, module) {
  pthread_atfork([] { Recording::mutex.lock(); }, [] { Recording::mutex.unlock(); },
                 [] { Recording::mutex.unlock(); });
  py::class_<Recording>(module, "Recording", py::module_local());
  py::class_<torch::Library>(module, "Library", py::module_local()).def("reset", &torch::Library::reset);
  module.def("cover", &cover);
  module.def("record", &record);
  module.def("replay", &replay);
  module.def("use_policy", [](uintptr_t address) { policy_number = reinterpret_cast<const int64_t*>(address); });
  module.def("use_driver", [](std::array<uintptr_t, 5> functions) { driver = std::bit_cast<Driver>(functions); });
}
