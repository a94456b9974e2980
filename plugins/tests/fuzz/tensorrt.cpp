// Plugin fields, as the parser or a stored engine gives them, then the shapes of a build. A plugin
// that is made must come back the same from what it serialises.

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "tensorrt/errors.h"
#include "tensorrt/fields.h"
#include "tensorrt/plugin.h"
#include "tests/calls/call.h"

namespace deploy_nms::calls {
namespace {

using namespace nvinfer1;

static_assert(PluginFieldType{kChar} == PluginFieldType::kCHAR &&
              PluginFieldType{kInt64} == PluginFieldType::kINT64);

// Each field's data is unaligned, and ends where its allocation does.
class Fields {
 public:
  explicit Fields(const std::vector<Attribute>& attributes) {
    for (const auto& [name, number, bytes] : attributes) {
      const PluginFieldType type{number};
      const size_t width = number == kChar ? 1 : type == PluginFieldType::kINT32 ? 4 : 8;
      char* const data = storage_.emplace_back(new char[bytes.size() + 1]).get() + 1;
      bytes.copy(data, bytes.size());
      fields_.emplace_back(name.empty() ? nullptr : name.c_str(), bytes.empty() ? nullptr : data,
                           type, static_cast<int32_t>(bytes.size() / width));
    }
  }

  PluginFieldCollection collection() const {
    return {static_cast<int32_t>(fields_.size()), fields_.data()};
  }

 private:
  std::vector<std::unique_ptr<char[]>> storage_;
  std::vector<PluginField> fields_;
};

IPluginV3OneBuild& building(IPluginV3& plugin) {
  return *static_cast<IPluginV3OneBuild*>(
      plugin.getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime& running(IPluginV3& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(
      plugin.getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

DynamicPluginTensorDesc description_of(const Array& array) {
  constexpr DataType kTypes[] = {DataType::kFLOAT, DataType::kHALF, DataType::kINT32,
                                 DataType::kINT64};
  DynamicPluginTensorDesc tensor{};
  tensor.desc.type = kTypes[static_cast<int>(array.type)];
  tensor.max.nbDims = std::min(static_cast<int32_t>(array.shape.size()), int32_t{Dims::MAX_DIMS});
  std::copy_n(array.shape.begin(), tensor.max.nbDims, tensor.max.d);
  tensor.desc.dims = tensor.min = tensor.opt = tensor.max;
  return tensor;
}

void give_shapes(IPluginV3& plugin, const std::vector<Array>& arrays) {
  std::vector<DynamicPluginTensorDesc> ranges;
  std::vector<PluginTensorDesc> shapes;
  for (const Array& array : arrays)
    shapes.push_back(ranges.emplace_back(description_of(array)).desc);
  IPluginV3OneBuild& build = building(plugin);
  const int32_t inputs = static_cast<int32_t>(arrays.size()), outputs = build.getNbOutputs();
  ranges.resize(inputs + outputs);
  const DynamicPluginTensorDesc* const results = ranges.data() + inputs;

  for (int32_t position = 0; position < inputs + outputs; ++position) {
    build.supportsFormatCombination(position, ranges.data(), inputs, outputs);
  }
  const int32_t status = build.configurePlugin(ranges.data(), inputs, results, outputs);
  build.getWorkspaceSize(ranges.data(), inputs, results, outputs);
  // What runs must have been sized.
  if (running(plugin).onShapeChange(shapes.data(), inputs, nullptr, outputs) == 0 && status != 0) {
    std::abort();
  }
}

void check(const Call& call) {
  auto& creator =
      *static_cast<IPluginCreatorV3One*>(tensorrt::creators()[static_cast<int>(call.node())]);
  const Fields fields(call.attributes);
  const PluginFieldCollection given = fields.collection();
  const std::unique_ptr<IPluginV3> plugin(creator.createPlugin("", &given, TensorRTPhase::kBUILD));
  if (!plugin) return;
  const std::unique_ptr<IPluginV3> restored(
      creator.createPlugin("", running(*plugin).getFieldsToSerialize(), TensorRTPhase::kRUNTIME));
  const std::string description = tensorrt::describe(tensorrt::from_fields(call.node(), &given));
  if (!restored || description != building(*restored).getMetadataString()) std::abort();
  give_shapes(*restored, call.inputs);
}

}  // namespace
}  // namespace deploy_nms::calls

nvinfer1::ILogger* deploy_nms::tensorrt::find_logger() {
  static struct : nvinfer1::ILogger {
    void log(Severity, const char*) noexcept override {}
  } silent;
  return &silent;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  deploy_nms::calls::check(deploy_nms::calls::Call({data, size}));
  return 0;
}
