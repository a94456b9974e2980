// The library's one export. The GPU build holds the CPU op too, as a domain registers only once.

#include <string>

#include "core/attributes.h"
#include "onnxruntime/op.h"

namespace deploy_nms::ort {
namespace {

constexpr const char* kRegisteredKey = "deploy_nms.library";

// Never destroyed, since a session can outlive the library's static objects at exit.
const std::vector<Op>& kOps = *new std::vector<Op>{
    fusion_op(),
    head_op(NodeType::soft_nms, kCpuProvider),
    head_op(NodeType::box_voting, kCpuProvider),
#ifdef NMS_WITH_CUDA
    head_op(NodeType::soft_nms, kCudaProvider),
    head_op(NodeType::box_voting, kCudaProvider),
#endif
};

// Sessions borrow the domain, so it lives as long as the library.
Domain* make_domain(const Api& api) {
  Domain* domain;
  check(api, api.CreateCustomOpDomain(kDomain, &domain));
  for (const Op& op : kOps) check(api, api.CustomOpDomain_Add(domain, &op));
  return domain;
}

Status* register_ops(SessionOptions* options, const ApiBase& base) {
  const Table table = base.GetApi(kApiVersion);
  if (!table) {
    // Only the first slots of so old a table can be read.
    const auto create_status = reinterpret_cast<Status* (*)(int, const char*)>(base.GetApi(1)[0]);
    return create_status(kFail, "deploy-nms needs onnxruntime 1.17 or newer");
  }
  const Api api{table};
  return guarded(api, "deploy-nms", [&] {
    int registered;
    check(api, api.HasSessionConfigEntry(options, kRegisteredKey, &registered));
    if (registered) return;
    static Domain* const domain = make_domain(api);
    check(api, api.AddCustomOpDomain(options, domain));
    check(api, api.AddSessionConfigEntry(options, kRegisteredKey, kOps.back().definition.provider));
  });
}

}  // namespace

extern "C" __attribute__((visibility("default"))) Status* RegisterCustomOps(SessionOptions* options,
                                                                            const ApiBase* base) {
  return register_ops(options, *base);
}

}  // namespace deploy_nms::ort
