// The nodes' attributes (docs/node.md): one table that every adapter reads them through.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/problem.h"

namespace deploy_nms {

constexpr const char* kDomain = "trt.plugins";
constexpr int32_t kFormatVersion = 1;
constexpr const char* kFusionOpType = "WeightedBoxesFusion";
constexpr int32_t kFusionFormatVersion = 1;

constexpr const char* op_type(NodeType node) {
  return node == NodeType::soft_nms ? "SoftNMS" : "BoxVoting";
}

// Bad attributes or shapes. Adapters add the node's name, and make it their runtime's error status.
struct Error : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// A string attribute is held as its position in the field's choices.
struct Attributes {
  NodeType node;
  int32_t format_version, soft, max_detections, max_candidates, class_agnostic, best_class;
  int32_t box_layout, box_offset, box_channels, box_format;
  int32_t score_layout, score_offset, num_classes, activation, background_class;
  int32_t has_objectness, objectness_layout, objectness_offset, objectness_activation;
  int32_t has_class_ids;
  int32_t vote, variance_format, variance_layout, variance_offset, variance_channels;
};

struct FusionAttributes {
  int32_t format_version, conf_type, allows_overflow, max_detections;
};

enum class Layout : int32_t { anchors_first, channels_first, per_class };

template <class Holder>
struct FieldOf {
  const char* name;
  int32_t Holder::* member;
  int32_t low, high;                 // For an integer.
  std::vector<std::string> choices;  // For a string; empty for an integer.
};
using Field = FieldOf<Attributes>;

const std::vector<Field>& fields(NodeType node);

// A runtime's way to look attributes up. One that is absent or of another type has no value.
class AttributeSource {
 public:
  virtual ~AttributeSource() = default;
  virtual std::optional<int64_t> integer(const char* name) const = 0;
  virtual std::optional<std::string> text(const char* name) const = 0;
};

// A string attribute's value as it is held. Throws Error, listing the choices.
int32_t choice(const std::string& name, const std::optional<std::string>& value);

// Throws Error, naming the attribute and its range.
Attributes read_attributes(NodeType node, const AttributeSource& source);

// The same two, for the WeightedBoxesFusion node (docs/fusion.md).
int32_t conf_type_choice(const std::string& value);
FusionAttributes read_fusion_attributes(const AttributeSource& source);

}  // namespace deploy_nms
