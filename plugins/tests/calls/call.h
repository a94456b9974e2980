// A node with its inputs, read from the bytes that tests/support/wire.py writes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/inputs.h"

namespace deploy_nms::calls {

struct Attribute {
  std::string name;
  int32_t type;  // Numbered as TensorRT's PluginFieldType is.
  std::string bytes;
};

constexpr int32_t kChar = 6, kInt64 = 10;

struct Array {
  ElementType type;
  std::vector<int64_t> shape;
  std::vector<char> bytes;
};

struct Call : AttributeSource {
  // Any bytes are some call, so that a fuzzer wastes none: past their end, it reads zeros.
  explicit Call(std::string_view bytes);

  std::optional<int64_t> integer(const char* name) const override;
  std::optional<std::string> text(const char* name) const override;
  NodeType node() const;

  std::string op_type;
  std::vector<Attribute> attributes;
  std::vector<Array> inputs;
};

// Throws Error if the node refuses the call. Checks, but does not run, one with a tensor of more
// than `most_elements`, and returns nothing. An input's bytes are repeated or cut to fit its shape.
std::vector<Array> run(Call call, double most_elements);

}  // namespace deploy_nms::calls
