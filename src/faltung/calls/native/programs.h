// A recorded call's allocations and steps, and the table of all of them.

#pragma once

#include "steps.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>

namespace faltung {

using Slots = std::vector<size_t>;
using Tensors = c10::SmallVector<at::Tensor, 12>;

constexpr size_t kInputs = 3;

struct Step {
  std::variant<Kernel, std::shared_ptr<Callback>> action;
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
        made[slot] =
            at::detail::empty_strided_generic(shape, strides, allocator, keys, c10::ScalarType(dtype));
      }
      Addresses addresses;
      for (size_t slot : step.used) {
        addresses.push_back((slot < kInputs ? *inputs[slot] : made[slot]).const_data_ptr());
      }
      if (const auto* kernel = std::get_if<Kernel>(&step.action)) {
        kernel->launch(addresses, device.index());
      } else {
        std::get<std::shared_ptr<Callback>>(step.action)->run(addresses, device.index());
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

}  // namespace faltung
