// What every node's kernel needs of onnxruntime: attributes, tensors and threads.
#pragma once

#include <exception>
#include <vector>

#include "core/inputs.h"
#include "onnxruntime/abi.h"

namespace deploy_nms::ort {

// Releases a failed call's status and throws its message.
void check(const Api& api, Status* status);

// One node's state. `compute` may run on several threads at once, and throws on failure.
class Kernel {
 public:
  Kernel(const Api& api, const char* op_type) : api(api), op_type(op_type) {}
  virtual ~Kernel() = default;
  virtual void compute(Context* context) const = 0;

  const Api api;
  const char* const op_type;

 protected:
  std::vector<Tensor> inputs(const Context* context) const;
  void* output(Context* context, size_t index, const std::vector<int64_t>& shape) const;

 private:
  Tensor input(const Context* context, size_t index) const;
  void* data_of(const Value* value) const;
};

// Calls `task(index)` for each index below `count`, on the session's threads.
template <class Task>
void in_parallel(const Api& api, Context* context, size_t count, const Task& task) {
  // An exception must not unwind through the thread pool.
  std::vector<std::exception_ptr> failures(count);
  auto caught = [&](size_t index) {
    try {
      task(index);
    } catch (...) {
      failures[index] = std::current_exception();
    }
  };
  const auto call = [](void* state, size_t index) {
    (*static_cast<decltype(caught)*>(state))(index);
  };
  check(api, api.KernelContext_ParallelFor(context, call, count, 0, &caught));
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace deploy_nms::ort
