// The CPU kernels with no runtime around them.

#include <algorithm>
#include <cstring>

#include "cpu/soft_nms.h"
#include "cpu/voting.h"
#include "fusion/fusion.h"
#include "tests/calls/call.h"

namespace deploy_nms::calls {
namespace {

constexpr char kPoison = 0x7B;  // What the kernel leaves unwritten shows as a huge value.

// An empty tensor counts too, since the kernels loop over its other axes.
bool within(const std::vector<Array>& arrays, double most_elements) {
  return std::all_of(arrays.begin(), arrays.end(), [&](const Array& array) {
    double elements = 1;
    for (const int64_t size : array.shape) elements *= std::max<int64_t>(size, 1);
    return elements <= most_elements;
  });
}

// Each gets an allocation of exactly its size, so that AddressSanitizer sees any step outside.
void fit_bytes_to_shapes(std::vector<Array>& arrays) {
  for (Array& array : arrays) {
    size_t size = array.type == ElementType::float16 ? 2 : 4;
    for (const int64_t extent : array.shape) size *= extent;
    std::vector<char> bytes(size, kPoison);
    for (size_t at = 0; at < size && !array.bytes.empty(); at += array.bytes.size()) {
      std::memcpy(&bytes[at], array.bytes.data(), std::min(array.bytes.size(), size - at));
    }
    array.bytes = std::move(bytes);
  }
}

Problem problem_of(const Attributes& attributes, const std::vector<Array>& inputs) {
  std::vector<Tensor> tensors;
  for (const Array& input : inputs)
    tensors.push_back({input.bytes.data(), input.type, input.shape});
  return make_problem(attributes, tensors);
}

std::vector<Array> run_head(Call& call, double most_elements) {
  const Attributes attributes = read_attributes(call.node(), call);
  const int32_t batch = problem_of(attributes, call.inputs).batch;
  std::vector<Array> outputs;
  for (int i = 0; i < output_count(call.node()); ++i) {
    std::vector<int64_t> shape = output_dimensions(i, attributes);
    shape.insert(shape.begin(), batch);
    outputs.push_back({output_type(call.node(), i), shape, {}});
  }
  if (!within(call.inputs, most_elements) || !within(outputs, most_elements)) return {};
  fit_bytes_to_shapes(call.inputs);
  fit_bytes_to_shapes(outputs);

  const Problem problem = problem_of(attributes, call.inputs);
  std::vector<void*> pointers;
  for (Array& output : outputs) pointers.push_back(output.bytes.data());
  for (int32_t image = 0; image < batch; ++image) {
    (problem.node == NodeType::soft_nms ? cpu::detect : cpu::vote)(
        problem, image, cpu::choose_routines(), make_outputs(problem.node, pointers.data()));
  }
  return outputs;
}

template <class T>
T* values(Array& array) {
  return reinterpret_cast<T*>(array.bytes.data());
}

// The first image alone. The node's shape checks are onnxruntime's adapter's, so this sets shapes.
std::vector<Array> run_fusion(Call& call, double most_elements) {
  const FusionAttributes attributes = read_fusion_attributes(call);
  constexpr ElementType kReal = ElementType::float32, kWhole = ElementType::int32;
  std::vector<Array>& in = call.inputs;
  in.resize(6);
  const int64_t count = in[1].shape.empty() ? 0 : std::max<int64_t>(in[1].shape.back(), 0);
  const int64_t models = in[4].bytes.size() / sizeof(float), rows = attributes.max_detections;
  const std::vector<int64_t> shapes[] = {{count, 4}, {count}, {count}, {count}, {models}, {2}};
  for (size_t i = 0; i < in.size(); ++i) in[i] = {kReal, shapes[i], in[i].bytes};
  std::vector<Array> out = {{kWhole, {1, 1}, {0}},
                            {kReal, {1, rows, 4}, {0}},
                            {kReal, {1, rows}, {0}},
                            {kWhole, {1, rows}, {0}}};
  if (!within(in, most_elements) || !within(out, most_elements)) return {};
  fit_bytes_to_shapes(in);
  fit_bytes_to_shapes(out);

  const float* const weights = values<float>(in[4]);
  const fusion::Rules rules(attributes, {weights, weights + models}, values<float>(in[5]));
  const fusion::Rows image{static_cast<int32_t>(count), values<float>(in[0]), values<float>(in[1]),
                           values<int32_t>(in[2]), values<int32_t>(in[3])};
  int32_t& row = *values<int32_t>(out[0]);
  for (const auto& [box, score, label] : fusion::fuse(image, rules)) {
    std::memcpy(values<float>(out[1]) + 4 * row, &box, sizeof box);
    values<float>(out[2])[row] = score;
    values<int32_t>(out[3])[row++] = label;
  }
  return out;
}

}  // namespace

std::vector<Array> run(Call call, double most_elements) {
  return (call.op_type == kFusionOpType ? run_fusion : run_head)(call, most_elements);
}

}  // namespace deploy_nms::calls
