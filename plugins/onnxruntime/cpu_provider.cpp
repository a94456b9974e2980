#include "cpu/soft_nms.h"
#include "cpu/voting.h"
#include "onnxruntime/op.h"

namespace deploy_nms::ort {
namespace {

class CpuRunner : public Runner {
 public:
  void run(const Api& api, Context* context, const Problem& problem,
           const Outputs& outputs) const override {
    const cpu::Threads threads = [&](size_t count, const auto& task) {
      in_parallel(api, context, count, task);
    };
    const auto run_image = problem.node == NodeType::soft_nms ? cpu::detect : cpu::vote;
    // onnxruntime's parallel loops cannot nest, so the threads go to the images or to one's scan.
    if (problem.batch == 1) return run_image(problem, 0, {routines_, threads}, outputs);
    threads(problem.batch, [&](size_t image) {
      run_image(problem, static_cast<int32_t>(image), routines_, outputs);
    });
  }

 private:
  const cpu::Routines& routines_ = cpu::choose_routines();
};

}  // namespace

const Provider kCpuProvider = {"CPUExecutionProvider", []() -> std::unique_ptr<Runner> {
                                 return std::make_unique<CpuRunner>();
                               }};

}  // namespace deploy_nms::ort
