// What a step of a program can do: launch a kernel, execute a cuDNN plan, or run one of PyTorch's kernels.

#pragma once

#include "call.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>

namespace faltung {

// A step's value is a tensor's slot, `kNothing`, or a number counted down from `kFirstNumber`.
constexpr int64_t kNothing = -1, kFirstNumber = -2;

// What one run of a program works on.
struct Frame {
  Tensors tensors;
  Numbers numbers;
  void* stream = nullptr;

  const void* address(int64_t value) const { return value == kNothing ? nullptr : tensors[value].const_data_ptr(); }
  double number(int64_t value) const { return numbers[kFirstNumber - value]; }
};

// The CUDA functions come as addresses, so that building needs no CUDA headers.
struct Driver {
  int (*current_stream)(int32_t device, void** stream);
  int (*get_context)(void** context);
  int (*set_context)(void* context);
  int (*launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                unsigned shared_memory, void* stream, const void** parameters, void** extra);
  int (*encode_map)(void* map, int data_type, unsigned rank, const void* address, const uint64_t* sizes,
                    const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                    int swizzle, int fetch, int fill);
};

inline Driver driver;

// A field's name, as a template's argument.
template <size_t N>
struct Name {
  constexpr Name(const char (&given)[N]) { std::copy_n(given, N, text); }
  char text[N];
};

// Python finds an attribute several times faster by an interned name.
template <Name name>
py::object attribute(py::handle record) {
  static PyObject* const interned = PyUnicode_InternFromString(name.text);
  return record.attr(py::handle(interned));
}

template <class T, Name name>
T field(py::handle record) {
  return attribute<name>(record).template cast<T>();
}

// Of a list or a tuple, which must outlive them.
inline c10::ArrayRef<PyObject*> items_of(py::handle sequence) {
  TORCH_CHECK(PyList_Check(sequence.ptr()) || PyTuple_Check(sequence.ptr()));
  return {PySequence_Fast_ITEMS(sequence.ptr()), size_t(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

template <class Vector = Ints>
Vector ints_of(py::handle sequence) {
  const auto items = items_of(sequence);
  Vector values(items.size());
  std::ranges::transform(items, values.begin(), PyLong_AsLongLong);
  if (PyErr_Occurred()) throw py::error_already_set();
  return values;
}

// tensor_maps.Encoding
struct Encoding {
  int data_type;
  std::vector<uint64_t> sizes, strides;
  std::vector<uint32_t> box, steps;
  int swizzle, fetch;
  uint64_t faulty_bits;

  explicit Encoding(py::handle encoding) {
    auto fields = std::tie(data_type, sizes, strides, box, steps, swizzle, fetch, faulty_bits);
    fields = encoding.cast<std::tuple<int, decltype(sizes), decltype(strides), decltype(box), decltype(steps), int,
                                      int, uint64_t>>();
  }
};

// driver.Kernel, with each tensor map as its encoding
class Kernel {
 public:
  explicit Kernel(py::handle kernel)
      : function_(reinterpret_cast<void*>(field<uintptr_t, "function">(kernel))),
        grid_(field<decltype(grid_), "grid">(kernel)),
        threads_(field<unsigned, "threads">(kernel)),
        shared_memory_(field<unsigned, "shared_memory">(kernel)) {
    const py::object held = attribute<"parameters">(kernel);
    const auto parameters = items_of(held);
    fixed_.resize(parameters.size());
    passed_.reserve(16);
    for (uint32_t i = 0; i < fixed_.size(); ++i) {
      const py::handle parameter = parameters[i];
      if (PyLong_Check(parameter.ptr())) {
        fixed_[i] = PyLong_AsUnsignedLongLongMask(parameter.ptr());
      } else if (PyUnicode_Check(parameter.ptr())) {
        passed_.push_back({i, char(PyUnicode_ReadChar(parameter.ptr(), 0))});
      } else {
        passed_.push_back({i, kMap});
        encodings_.emplace_back(parameter);
      }
    }
    TORCH_CHECK(encodings_.size() <= kMostMaps, "the kernel has too many tensor maps");
  }

  void check(const Ints& values) const {
    TORCH_CHECK(values.size() == passed_.size(), "the kernel takes ", passed_.size(), " values");
    for (size_t i = 0; i < values.size(); ++i) {
      const bool is_tensor = passed_[i].code == 'Q' || passed_[i].code == kMap;
      TORCH_CHECK(is_tensor ? values[i] >= 0 : values[i] <= kFirstNumber, "a kernel's value is of the wrong kind");
    }
  }

  void run(Frame& frame, const Ints& values) const {
    union Value {
      const void* address;
      double wide;
      float single;
      int32_t whole;
    };
    struct alignas(64) TensorMap {
      uint64_t words[16];
    } maps[kMostMaps];
    c10::SmallVector<Value, 16> given(values.size());
    c10::SmallVector<const void*, 192> pointers;
    for (const int64_t& fixed : fixed_) pointers.push_back(&fixed);
    for (size_t i = 0, mapped = 0; i < values.size(); ++i) {
      const auto [position, code] = passed_[i];
      pointers[position] = &given[i];
      if (code == 'Q') given[i].address = frame.address(values[i]);
      if (code == 'd') given[i].wide = frame.number(values[i]);
      if (code == 'f') given[i].single = frame.number(values[i]);
      if (code == 'i') given[i].whole = frame.number(values[i]);
      if (code != kMap) continue;
      const Encoding& e = encodings_[mapped];
      TensorMap* map = &maps[mapped++];
      TORCH_CHECK(!driver.encode_map(map, e.data_type, e.sizes.size(), frame.address(values[i]), e.sizes.data(),
                                     e.strides.data(), e.box.data(), e.steps.data(), 0, e.swizzle, e.fetch, 0));
      map->words[1] &= ~e.faulty_bits;
      pointers[position] = map;
    }
    TORCH_CHECK(!driver.launch(function_, grid_[0], grid_[1], grid_[2], threads_, 1, 1, shared_memory_,
                               frame.stream, pointers.data(), nullptr));
  }

 private:
  static constexpr size_t kMostMaps = 4;
  static constexpr char kMap = 'm';
  struct Passed {
    uint32_t position;
    char code;  // of Python's `struct`, or `kMap`
  };

  void* function_;
  std::array<unsigned, 3> grid_;
  unsigned threads_, shared_memory_;
  Ints fixed_;
  std::vector<Passed> passed_;
  std::vector<Encoding> encodings_;
};

// recording.CudnnExecution
class CudnnExecution {
 public:
  explicit CudnnExecution(py::handle execution)
      : plan_(reinterpret_cast<void*>(field<uintptr_t, "plan">(execution))),
        handle_(reinterpret_cast<void*>(field<uintptr_t, "handle">(execution))),
        mutex_(reinterpret_cast<pthread_mutex_t*>(field<uintptr_t, "mutex">(execution))),
        cudnn_(std::bit_cast<Functions>(field<std::array<uintptr_t, 7>, "functions">(execution))) {}

  void run(Frame& frame, const Ints& values) const {
    constexpr int kVariantPack = 16, kUids = 1000, kPointers = 1001, kWorkspace = 1003, kInt64 = 3, kPointer = 6;
    const int64_t count = values.size() - 1;
    c10::SmallVector<float, 12> numbers(values.size());
    c10::SmallVector<const void*, 12> addresses;
    c10::SmallVector<int64_t, 12> uids;
    for (int64_t i = 0; i <= count; ++i) {
      if (values[i] <= kFirstNumber) numbers[i] = frame.number(values[i]);
      addresses.push_back(values[i] <= kFirstNumber ? &numbers[i] : frame.address(values[i]));
      uids.push_back(i);
    }
    void *pack, *stream;
    TORCH_CHECK(!cudnn_.create(kVariantPack, &pack));
    bool failed = cudnn_.set(pack, kWorkspace, kPointer, 1, &addresses[0]) ||
                  cudnn_.set(pack, kPointers, kPointer, count, &addresses[1]) ||
                  cudnn_.set(pack, kUids, kInt64, count, &uids[1]) || cudnn_.finalize(pack);
    if (!failed) {
      std::optional<py::gil_scoped_release> released;
      if (pthread_mutex_trylock(mutex_)) {
        if (PyGILState_Check()) released.emplace();  // the holder may be Python code
        pthread_mutex_lock(mutex_);
      }
      failed = cudnn_.get_stream(handle_, &stream) ||
               (stream != frame.stream && cudnn_.set_stream(handle_, frame.stream)) ||
               cudnn_.execute(handle_, plan_, pack);
      pthread_mutex_unlock(mutex_);
    }
    cudnn_.destroy(pack);
    TORCH_CHECK(!failed);
  }

 private:
  struct Functions {
    int (*get_stream)(void* handle, void** stream);
    int (*set_stream)(void* handle, void* stream);
    int (*create)(int kind, void** descriptor);
    int (*set)(void* descriptor, int name, int type, int64_t count, const void* values);
    int (*finalize)(void* descriptor);
    int (*execute)(void* handle, void* plan, void* variant_pack);
    int (*destroy)(void* descriptor);
  };

  void *plan_, *handle_;
  pthread_mutex_t* mutex_;
  Functions cudnn_;
};

// recording.StockCall
class StockCall {
 public:
  explicit StockCall(py::handle call)
      : results(field<Ints, "results">(call)),
        kernel_(field<c10::SafeKernelFunction, "kernel">(call)),
        positions_(field<Ints, "positions">(call)) {
    for (py::handle argument : call.attr("arguments")) arguments_.push_back(constant(argument));
  }

  void run(Frame& frame, const Ints& values) const {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                   c10::autocast_dispatch_keyset);
    torch::jit::Stack stack = arguments_;
    for (size_t i = 0; i < values.size(); ++i) {
      stack[positions_[i]] = values[i] >= 0 ? c10::IValue(frame.tensors[values[i]]) : frame.number(values[i]);
    }
    const auto key = frame.tensors[0].is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
    kernel_.callBoxed(kernel_.opHandle(), c10::DispatchKeySet(key), &stack);
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i] != kNothing) frame.tensors[results[i]] = std::move(stack[i]).toTensor();
    }
  }

  Ints results;

 private:
  static c10::IValue constant(py::handle value) {
    if (value.is_none()) return {};
    if (PyBool_Check(value.ptr())) return value.cast<bool>();
    if (PyLong_Check(value.ptr())) return value.cast<int64_t>();
    if (PyFloat_Check(value.ptr())) return value.cast<double>();
    const py::tuple items = py::reinterpret_borrow<py::object>(value);
    if (items.empty() || !PyBool_Check(items[0].ptr())) return items.cast<Ints>();
    return items.cast<std::vector<bool>>();
  }

  c10::SafeKernelFunction kernel_;
  Ints positions_;
  torch::jit::Stack arguments_;
};

}  // namespace faltung
