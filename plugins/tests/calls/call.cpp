#include "tests/calls/call.h"

namespace deploy_nms::calls {
namespace {

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T number() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string_view text() { return take(number<uint32_t>()); }

 private:
  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view rest_;
};

const std::string* find(const Call& call, const char* name, int32_t type) {
  for (const Attribute& attribute : call.attributes) {
    if (attribute.name == name && attribute.type == type) return &attribute.bytes;
  }
  return nullptr;
}

}  // namespace

Call::Call(std::string_view bytes) {
  Reader reader(bytes);
  op_type = reader.text();
  attributes.resize(reader.number<uint8_t>());
  for (Attribute& attribute : attributes) {
    attribute.name = reader.text();
    attribute.type = reader.number<uint8_t>();
    attribute.bytes = reader.text();
  }
  inputs.resize(reader.number<uint8_t>());
  for (Array& input : inputs) {
    input.type = ElementType{reader.number<uint8_t>() % 4};
    input.shape.resize(reader.number<uint8_t>());
    for (int64_t& size : input.shape) size = reader.number<int64_t>();
  }
  for (Array& input : inputs) {
    const std::string_view content = reader.text();
    input.bytes.assign(content.begin(), content.end());
  }
}

std::optional<int64_t> Call::integer(const char* name) const {
  const std::string* bytes = find(*this, name, kInt64);
  return bytes ? std::optional(Reader(*bytes).number<int64_t>()) : std::nullopt;
}

std::optional<std::string> Call::text(const char* name) const {
  const std::string* bytes = find(*this, name, kChar);
  return bytes ? std::optional(*bytes) : std::nullopt;
}

NodeType Call::node() const {
  return op_type == deploy_nms::op_type(NodeType::box_voting) ? NodeType::box_voting
                                                              : NodeType::soft_nms;
}

}  // namespace deploy_nms::calls
