// A recorded call's allocations and steps, and the index that finds it by a call's key.

#pragma once

#include "steps.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <mutex>
#include <variant>

namespace faltung {

// recording.Meter
struct Meter {
  std::atomic<int64_t> calls, limit;
};

struct Spec {
  c10::DimVector shape, strides;
  c10::ScalarType dtype;
};

struct Step {
  using Action = std::variant<Kernel, CudnnExecution, StockCall>;
  Action action;
  Ints values;
  c10::SmallVector<int32_t, 4> allocated_before, freed_after;
};

class Program {
 public:
  // Of programs.Program. A tensor lives from its first step to its last, so a replay holds no more than Python.
  explicit Program(py::handle program)
      : is_single(field<bool, "is_single">(program)),
        inputs_(field<size_t, "inputs">(program)),
        constants_(field<std::vector<double>, "constants">(program)),
        results_(ints_of(attribute<"results">(program))),
        context_(reinterpret_cast<void*>(field<uintptr_t, "context">(program))),
        owners_(attribute<"owners">(program)) {
    const py::object specs = attribute<"specs">(program), steps = attribute<"steps">(program);
    specs_.reserve(items_of(specs).size());
    for (py::handle spec : items_of(specs)) {
      specs_.push_back({ints_of<c10::DimVector>(attribute<"shape">(spec)),
                        ints_of<c10::DimVector>(attribute<"strides">(spec)), field<c10::ScalarType, "dtype">(spec)});
    }
    for (uintptr_t address : field<std::vector<uintptr_t>, "meters">(program)) {
      meters_.push_back(reinterpret_cast<Meter*>(address));
    }
    Ints last_steps(inputs_ + specs_.size(), -1);
    steps_.reserve(items_of(steps).size());
    for (py::handle recorded : items_of(steps)) {
      Step& step = steps_.emplace_back(
          Step{action_of(attribute<"action">(recorded)), ints_of(attribute<"values">(recorded))});
      const Ints& values = step.values;
      if (const auto* kernel = std::get_if<Kernel>(&step.action)) kernel->check(values);
      for (int64_t slot : values) {
        if (slot < int64_t(inputs_)) continue;
        if (last_steps.at(slot) < 0) step.allocated_before.push_back(slot);
        last_steps[slot] = steps_.size() - 1;
      }
      for (int64_t slot : made_by(step)) {
        if (slot != kNothing) last_steps.at(slot) = steps_.size() - 1;
      }
    }
    for (int64_t slot : results_) {
      TORCH_CHECK(slot == kNothing || last_steps.at(slot) >= 0, "no step writes a result");
    }
    for (size_t slot = inputs_; slot < last_steps.size(); ++slot) {
      if (last_steps[slot] >= 0 && std::ranges::count(results_, slot) == 0) {
        steps_[last_steps[slot]].freed_after.push_back(slot);
      }
    }
  }

  bool is_due() const {
    return std::ranges::any_of(meters_, [](const Meter* meter) { return meter->calls >= meter->limit; });
  }

  Tensors run(Call& call) const {
    Frame frame{std::move(call.tensors), std::move(call.numbers)};
    frame.tensors.resize(inputs_ + specs_.size());
    frame.numbers.append(constants_.begin(), constants_.end());
    const c10::Device device = frame.tensors[0].device();
    const c10::DeviceGuard guard(device);
    void* context;  // a new thread has none
    TORCH_CHECK(!driver.get_context(&context) && (context || !driver.set_context(context_)) &&
                !driver.current_stream(device.index(), &frame.stream));
    for (const Step& step : steps_) {
      for (int32_t slot : step.allocated_before) frame.tensors[slot] = allocate(slot, device);
      std::visit([&](const auto& action) { action.run(frame, step.values); }, step.action);
      for (int64_t slot : made_by(step)) {
        if (slot != kNothing) conform(frame.tensors[slot], slot);
      }
      for (int32_t slot : step.freed_after) frame.tensors[slot].reset();
    }
    for (Meter* meter : meters_) ++meter->calls;
    Tensors returned;
    for (int64_t slot : results_) returned.push_back(slot == kNothing ? at::Tensor() : frame.tensors[slot]);
    return returned;
  }

  const bool is_single;  // it returns a tensor rather than a sequence

 private:
  static Step::Action action_of(py::handle action) {
    if (py::hasattr(action, "grid")) return Kernel(action);
    if (py::hasattr(action, "plan")) return CudnnExecution(action);
    return StockCall(action);
  }

  static c10::IntArrayRef made_by(const Step& step) {
    const auto* call = std::get_if<StockCall>(&step.action);
    return call ? c10::IntArrayRef(call->results) : c10::IntArrayRef();
  }

  at::Tensor allocate(size_t slot, c10::Device device) const {
    const auto& [shape, strides, dtype] = specs_[slot - inputs_];
    auto* allocator = device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
    const c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    return at::detail::empty_strided_generic(shape, strides, allocator, keys, dtype);
  }

  // PyTorch chooses the layout of its own results.
  void conform(at::Tensor& tensor, size_t slot) const {
    const auto& [shape, strides, dtype] = specs_[slot - inputs_];
    TORCH_CHECK(tensor.sizes() == c10::IntArrayRef(shape) && tensor.scalar_type() == dtype);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] > 1 && tensor.strides()[axis] != strides[axis]) {
        const at::AutoDispatchBelowADInplaceOrView guard;
        tensor = allocate(slot, tensor.device()).copy_(tensor);
        return;
      }
    }
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(shape), c10::IntArrayRef(strides));
  }

  size_t inputs_;
  std::vector<Spec> specs_;  // by slot, after the inputs
  std::vector<double> constants_;
  std::vector<Step> steps_;
  Ints results_;
  std::vector<Meter*> meters_;
  void* context_;
  py::object owners_;  // of the meters and plans
};

// A program is in the index for as long as this lives. Python's table owns it, and so decides what is kept.
class Recording {
 public:
  Recording(std::string_view key, py::handle program)
      : key_(key), program_(new Program(program), [](const Program* dropped) {
          py::gil_scoped_acquire gil;
          delete dropped;
        }) {
    const std::lock_guard lock(mutex);
    index().erase(key_);  // the former's view of its key must go with it
    index().emplace(key_, this);
  }

  Recording(const Recording&) = delete;

  ~Recording() {
    const std::lock_guard lock(mutex);
    if (const auto found = index().find(key_); found != index().end() && found->second == this) index().erase(found);
  }

  static std::shared_ptr<const Program> find(std::string_view key) {
    const std::lock_guard lock(mutex);
    const auto found = index().find(key);
    return found == index().end() ? nullptr : found->second->program_;
  }

  static inline std::mutex mutex;  // never held while waiting for Python's lock

 private:
  static std::unordered_map<std::string_view, const Recording*>& index() {
    static auto& recordings = *new std::unordered_map<std::string_view, const Recording*>;  // outlives Python
    return recordings;
  }

  const std::string key_;
  const std::shared_ptr<const Program> program_;
};

}  // namespace faltung
