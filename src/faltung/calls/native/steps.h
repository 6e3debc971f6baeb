// What a step of a replay can do: launch a kernel, execute a cuDNN plan, or call Python.

#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <c10/util/Exception.h>
#include <c10/util/SmallVector.h>

#include <bit>
#include <mutex>
#include <thread>

namespace faltung {

namespace py = pybind11;
using Ints = std::vector<int64_t>;
using Addresses = c10::SmallVector<const void*, 8>;

// The CUDA functions come as addresses, so that building needs no CUDA headers.
struct Driver {
  int (*current_stream)(int32_t device, void** stream);
  int (*launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                unsigned shared_memory, void* stream, const void** parameters, void** extra);
  int (*encode_map)(void* map, int data_type, unsigned rank, const void* address, const uint64_t* sizes,
                    const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                    int swizzle, int fetch, int fill);
};

inline Driver driver;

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
      TORCH_CHECK(map < std::end(maps) && !driver.encode_map(map, e.data_type, e.sizes.size(), addresses[i],
                                                             e.sizes.data(), e.strides.data(), e.box.data(),
                                                             e.steps.data(), 0, e.swizzle, e.fetch, 0));
      map->words[1] &= ~e.faulty_bits;
      pointers[position] = map++;
    }
    void* stream = nullptr;
    TORCH_CHECK(!driver.current_stream(device, &stream) &&
                !driver.launch(reinterpret_cast<void*>(function), grid[0], grid[1], grid[2], threads, 1, 1,
                               shared_memory, stream, pointers.data(), nullptr));
  }
};

// backend._FUNCTIONS
struct Cudnn {
  int (*get_stream)(void* handle, void** stream);
  int (*create)(int kind, void** descriptor);
  int (*set)(void* descriptor, int name, int type, int64_t count, const void* values);
  int (*finalize)(void* descriptor);
  int (*execute)(void* handle, void* plan, void* variant_pack);
  int (*destroy)(void* descriptor);
};

// backend.DirectPlan
struct DirectPlan {
  void *plan, *handle;
  Cudnn cudnn;

  // The workspace comes first. Python sets a handle's stream, since it remembers which it set.
  bool execute(const Addresses& addresses, int device) const {
    constexpr int kVariantPack = 16, kUids = 1000, kPointers = 1001, kWorkspace = 1003, kInt64 = 3,
                  kPointer = 6;
    constexpr int64_t uids[] = {1, 2, 3};
    void *stream, *handle_stream, *pack;
    if (driver.current_stream(device, &stream) || cudnn.get_stream(handle, &handle_stream) ||
        stream != handle_stream || cudnn.create(kVariantPack, &pack)) {
      return false;
    }
    const bool failed = cudnn.set(pack, kWorkspace, kPointer, 1, &addresses[0]) ||
                        cudnn.set(pack, kPointers, kPointer, 3, &addresses[1]) ||
                        cudnn.set(pack, kUids, kInt64, 3, uids) || cudnn.finalize(pack) ||
                        cudnn.execute(handle, plan, pack);
    cudnn.destroy(pack);
    return !failed;
  }
};

// A Python function of the addresses. It may return a plan that does the same, for its thread alone.
class Callback {
 public:
  explicit Callback(py::function function) : function_(std::move(function)) {}

  void run(const Addresses& addresses, int device) {
    if (const auto direct = plan_of_this_thread(); direct && direct->execute(addresses, device)) return;
    py::gil_scoped_acquire gil;
    py::tuple arguments(addresses.size());
    for (size_t i = 0; i < addresses.size(); ++i) arguments[i] = reinterpret_cast<uintptr_t>(addresses[i]);
    auto answer = py::reinterpret_steal<py::object>(PyObject_CallObject(function_.ptr(), arguments.ptr()));
    if (!answer) {
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();  // such as Ctrl-C
      PyErr_Clear();
      TORCH_CHECK(false);
    }
    if (!answer.is_none()) keep(std::move(answer));
  }

 private:
  static constexpr size_t kMostThreads = 64;

  std::optional<DirectPlan> plan_of_this_thread() {
    const std::lock_guard lock(mutex_);
    const auto found = plans_.find(std::this_thread::get_id());
    return found == plans_.end() ? std::nullopt : std::optional(found->second.first);
  }

  // The former owner is dropped after the lock, because that can run Python code.
  void keep(py::object owner) {
    const auto address = [&](const char* name) { return PyLong_AsVoidPtr(owner.attr(name).ptr()); };
    const auto functions = owner.attr("functions").cast<std::array<uintptr_t, 6>>();
    const DirectPlan plan{address("plan"), address("handle"), std::bit_cast<Cudnn>(functions)};
    const std::lock_guard lock(mutex_);
    if (plans_.size() >= kMostThreads && !plans_.contains(std::this_thread::get_id())) return;
    auto& kept = plans_[std::this_thread::get_id()];
    kept.first = plan;
    std::swap(kept.second, owner);
  }

  py::function function_;
  std::mutex mutex_;
  std::unordered_map<std::thread::id, std::pair<DirectPlan, py::object>> plans_;
};

}  // namespace faltung
