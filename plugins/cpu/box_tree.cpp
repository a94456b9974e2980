#include "cpu/box_tree.h"

#include <algorithm>

#include "cpu/divide.h"

namespace deploy_nms::cpu {
namespace {

constexpr size_t kUnsorted = 32;  // Sorting so few costs more than it saves.

}  // namespace

// Cuts at a power of two, where the tree's own nodes part.
void BoxTree::arrange(Item* items, size_t count) {
  if (count <= kUnsorted) return;
  const size_t first = size_t{1} << (63 - leading_zeros(count - 1));
  divide_by_position(items, items + first, items + count,
                     [](const Item& item) { return Point{item.x, item.y}; });
  arrange(items, first);
  arrange(items + first, count - first);
}

void BoxTree::reset(size_t slots) {
  starts_.clear();
  size_t total = 0;
  do {
    starts_.push_back(total);
    slots = std::max<size_t>((slots + kLanes - 1) / kLanes, 1);
    total += slots;
  } while (slots > 1);
  const Floats far = splat<Floats>(INFINITY);
  nodes_.assign(total, {far, far, -far, -far});
}

void BoxTree::set(size_t slot, const Box& box) {
  for (size_t level = 0; level < starts_.size(); ++level, slot /= kLanes) {
    Corners<Floats>& node = nodes_[starts_[level] + slot / kLanes];
    const size_t lane = slot % kLanes;
    node.x1[lane] = level ? smaller<float>(box.x1, node.x1[lane]) : box.x1;
    node.y1[lane] = level ? smaller<float>(box.y1, node.y1[lane]) : box.y1;
    node.x2[lane] = level ? larger<float>(box.x2, node.x2[lane]) : box.x2;
    node.y2[lane] = level ? larger<float>(box.y2, node.y2[lane]) : box.y2;
  }
}

}  // namespace deploy_nms::cpu
