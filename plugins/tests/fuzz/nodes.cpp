// Attributes and shapes, then the CPU kernels. Besides what the sanitizers find, SoftNMS must give
// counts in range, finite scores in falling order, and the same picks on each instruction set.

#include <cmath>
#include <cstdlib>

#include "cpu/dispatch.h"
#include "tests/calls/call.h"

namespace deploy_nms::calls {
namespace {

constexpr double kMostElements = 20000;
enum Output { kCounts, kBoxes, kScores, kClasses, kIndices };

void check_scores(const std::vector<Array>& outputs) {
  const int64_t batch = outputs[kScores].shape[0], rows = outputs[kScores].shape[1];
  const auto* counts = reinterpret_cast<const int32_t*>(outputs[kCounts].bytes.data());
  const auto* scores = reinterpret_cast<const float*>(outputs[kScores].bytes.data());
  for (int64_t image = 0; image < batch; ++image, scores += rows) {
    if (counts[image] < 0 || counts[image] > rows) std::abort();
    for (int64_t row = 0; row < rows; ++row) {
      const float score = scores[row];
      if (row < counts[image] ? !(score > 0 && std::isfinite(score)) : score != 0) std::abort();
      if (row > 0 && score > scores[row - 1]) std::abort();
    }
  }
}

void check(const Call& call) {
  std::vector<Array> first;
  for (const cpu::Routines* routines : cpu::supported_routines()) {
    setenv("DEPLOY_NMS_ISA", routines->name, 1);
    const std::vector<Array> outputs = run(call, kMostElements);
    if (outputs.size() <= kIndices) continue;  // Another node, or too large to run.
    check_scores(outputs);
    if (first.empty()) first = outputs;
    for (const Output output : {kCounts, kScores, kClasses, kIndices}) {
      if (outputs[output].bytes != first[output].bytes) std::abort();
    }
  }
}

}  // namespace
}  // namespace deploy_nms::calls

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    deploy_nms::calls::check(deploy_nms::calls::Call({data, size}));
  } catch (const deploy_nms::Error&) {  // Any other exception is a finding.
  }
  return 0;
}
