// The custom ops, apart from what differs between execution providers.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>

#include "core/problem.h"
#include "onnxruntime/kernel.h"

namespace deploy_nms::ort {

// Runs one node's calls, perhaps several at once. It reports failure by throwing.
class Runner {
 public:
  virtual ~Runner() = default;
  virtual void run(const Api&, Context*, const Problem&, const Outputs&) const = 0;
};

struct Provider {
  const char* name;
  std::unique_ptr<Runner> (*make_runner)();
};

extern const Provider kCpuProvider, kCudaProvider;

struct Definition {
  const char* op_type;
  const char* provider;
  size_t required_inputs, most_inputs;
  std::vector<ElementType> outputs;
  std::function<std::unique_ptr<Kernel>(const Api&, const AttributeSource&)> make_kernel;
};

struct Op : CustomOp {
  explicit Op(Definition definition);
  const Definition definition;
};

Op head_op(NodeType node, const Provider& provider);
Op fusion_op();

// No exception may cross into onnxruntime.
template <class Body>
Status* guarded(const Api& api, const char* subject, Body body) {
  const auto status = [&](auto code, const std::exception& error) {
    return api.CreateStatus(code, (std::string(subject) + ": " + error.what()).c_str());
  };
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return status(kInvalidArgument, error);
  } catch (const std::exception& error) {
    return status(kFail, error);
  }
}

}  // namespace deploy_nms::ort
