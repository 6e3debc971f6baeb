// Reads any call into a key and its inputs, by the rules of `Call` in calls/call.py. It knows no operator.

#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bit>

namespace faltung {

using Ints = std::vector<int64_t>;
using Tensors = c10::SmallVector<at::Tensor, 12>;
using Numbers = c10::SmallVector<double, 8>;

// call.Operator.native
struct Operator {
  int64_t number;
  uint64_t scalars;  // a bit for each argument whose numbers are inputs
  bool screened;     // its tensors have not been through the dispatcher
};

inline const int64_t* policy_number;

// Whether its memory holds its values, and nothing is waiting to see the call.
inline bool is_plain(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  static const c10::DispatchKeySet harmless(
      {CPU, CUDA, BackendSelect, ADInplaceOrView, AutogradCPU, AutogradCUDA, AutocastCPU, AutocastCUDA});
  const auto local = c10::impl::tls_local_dispatch_key_set();
  const auto keys = tensor.key_set() | (local.included_ - local.excluded_);
  return !(keys.raw_repr() & ~harmless.raw_repr()) && !(tensor.requires_grad() && c10::GradMode::is_enabled()) &&
         !tensor._fw_grad(0).defined();
}

class Call {
 public:
  c10::SmallVector<int64_t, 128> words;
  Tensors tensors;
  Numbers numbers;

  explicit Call(const Operator& op) : op_(op) { words.push_back(op.number); }

  std::string_view key() const { return {reinterpret_cast<const char*>(words.data()), 8 * words.size()}; }

  // Each `read` is false for a call that only Python can serve.
  bool read(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      is_scalar_ = op_.scalars >> i & 1;
      const c10::IValue& value = arguments[i];
      if (value.isInt() && schema.arguments()[i].real_type()->kind() == c10::TypeKind::ScalarTypeType) {
        add(kDtype, value.toInt());
      } else if (!read(value)) {
        return false;
      }
    }
    return !tensors.empty();
  }

  bool read_all(PyObject* arguments) {
    if (op_.screened && at::impl::torch_function_mode_enabled()) return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arguments); ++i) {
      is_scalar_ = op_.scalars >> i & 1;
      if (!read(PyTuple_GET_ITEM(arguments, i))) return false;
    }
    return !tensors.empty();
  }

  // state.Settings. A recording is filed under Python's, so one that is left out here stops every replay.
  void read_settings() {
    const at::Context& flags = at::globalContext();
    const bool on_gpu = tensors[0].is_cuda();
    const bool tf32 =
        tensors[0].scalar_type() == at::kFloat &&
        flags.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV) == at::Float32Precision::TF32;
    words.append({*policy_number, flags.deterministicAlgorithms() || flags.deterministicCuDNN(), tf32,
                  on_gpu ? flags.userEnabledCuDNN() : flags.userEnabledMkldnn(),
                  on_gpu && flags.benchmarkCuDNN(), on_gpu ? 0 : at::get_num_threads()});
  }

 private:
  enum Tag : int64_t { kNone, kBool, kInt, kFloat, kScalar, kDtype, kText, kList, kRecord, kTensor };
  static constexpr uintptr_t kAlignment = 16;
  static constexpr int kDeepest = 8;

  bool add(Tag tag, int64_t value) {
    words.append({tag, value});
    return true;
  }

  bool add_number(Tag tag, int64_t bits, double value) {
    if (!is_scalar_) return add(tag, bits);
    numbers.push_back(value);
    return add(kScalar, 4 * tag + (value == 0) + 2 * (value == 1));
  }

  bool add_int(int64_t value) { return add_number(kInt, value, value); }

  bool add_float(double value) { return add_number(kFloat, std::bit_cast<int64_t>(value), value); }

  bool add_text(std::string_view text) {
    add(kText, text.size());
    const size_t start = words.size();
    words.resize(start + (text.size() + 7) / 8, 0);
    text.copy(reinterpret_cast<char*>(words.data() + start), text.size());
    return true;
  }

  bool add_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) return add(kNone, 0);
    if (op_.screened && !is_plain(tensor)) return false;
    add(kTensor, tensor.dim());
    for (c10::IntArrayRef values : {tensor.sizes(), tensor.strides()}) words.append(values.begin(), values.end());
    const int64_t misalignment = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment;
    words.append({int64_t(tensor.scalar_type()), tensor.get_device(), misalignment});
    tensors.push_back(tensor);
    return true;
  }

  bool read(const c10::IValue& value) {
    if (value.isTensor()) return add_tensor(value.toTensor());
    if (value.isInt()) return add_int(value.toInt());
    if (value.isBool()) return add(kBool, value.toBool());
    if (value.isNone()) return add(kNone, 0);
    if (value.isDouble()) return add_float(value.toDouble());
    if (value.isString()) return add_text(value.toStringView());
    if (!value.isList()) return false;
    const auto items = value.toListRef();
    add(kList, items.size());
    return std::all_of(items.begin(), items.end(), [&](const c10::IValue& item) { return read(item); });
  }

  bool read(PyObject* value, int depth = 0) {
    if (PyLong_CheckExact(value)) {
      int overflow;
      return add_int(PyLong_AsLongLongAndOverflow(value, &overflow)) && !overflow;
    }
    if (value == Py_None) return add(kNone, 0);
    if (PyBool_Check(value)) return add(kBool, value == Py_True);
    if (THPVariable_CheckExact(value)) return add_tensor(THPVariable_Unpack(value));
    if (PyFloat_CheckExact(value)) return add_float(PyFloat_AS_DOUBLE(value));
    if (THPDtype_Check(value)) return add(kDtype, int64_t(reinterpret_cast<THPDtype*>(value)->scalar_type));
    if (PyUnicode_CheckExact(value)) return add_text(py::handle(value).cast<std::string_view>());
    if (depth == kDeepest) return false;
    if (PyTuple_Check(value) || PyList_Check(value)) {
      PyObject** items = PySequence_Fast_ITEMS(value);
      const Py_ssize_t count = PySequence_Fast_GET_SIZE(value);
      add(kList, count);
      return std::all_of(items, items + count, [&](PyObject* item) { return read(item, depth + 1); });
    }
    static PyObject* const fields = PyUnicode_InternFromString("__dataclass_fields__");
    static PyObject* const dictionary = PyUnicode_InternFromString("__dict__");
    if (!PyObject_HasAttr(value, fields)) {
      return !op_.screened && THPVariable_Check(value) && add_tensor(THPVariable_Unpack(value));
    }
    const py::dict record = py::handle(value).attr(dictionary);
    add(kRecord, reinterpret_cast<intptr_t>(Py_TYPE(value)));
    add(kList, record.size());
    for (const auto& field : record) {
      if (!read(field.second.ptr(), depth + 1)) return false;
    }
    return true;
  }

  Operator op_;
  bool is_scalar_ = false;
};

}  // namespace faltung
