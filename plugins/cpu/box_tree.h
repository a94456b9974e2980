// Finds, among boxes that appear and move, those that overlap a given one.
#pragma once

#include <vector>

#include "core/decay.h"
#include "cpu/vector.h"

namespace deploy_nms::cpu {

// A row of slots, under levels of bounding boxes that each cover kLanes of the level below. Bounds
// only grow, so any arrangement is right. It is fast if neighbouring slots hold neighbouring boxes.
class BoxTree {
 public:
  struct Item {
    float x, y;
    int32_t id;
  };

  // Sorts points into an order of slots that suits the tree.
  static void arrange(Item* items, size_t count);

  void reset(size_t slots);
  void set(size_t slot, const Box& box);

  // Calls `visit(slot, iou)` for each slot whose IoU with `box` is above `threshold` >= 0.
  template <class Visit>
  void find(const Box& box, float threshold, Visit&& visit) const {
    find_by_lane(box, threshold, [&](size_t first, uint32_t lanes, Floats overlaps) {
      for (; lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        visit(first + lane, overlaps[lane]);
      }
    });
  }

  // The same, as `visit(first_slot, lanes, ious)` with a bit for each such slot of a vector.
  template <class Visit>
  void find_by_lane(const Box& box, float threshold, Visit&& visit) const {
    descend(starts_.size() - 1, 0, box, threshold, visit);
  }

 private:
  template <class Visit>
  void descend(size_t level, size_t index, const Box& box, float threshold, Visit& visit) const {
    const Corners<Floats>& node = nodes_[starts_[level] + index];
    uint32_t lanes = bits(intersect(box, node));
    if (!lanes) return;
    if (level > 0) {
      // A union is no smaller than `box`, so a match covers that share of it, give or take
      // rounding.
      const Floats width =
          smaller(splat<Floats>(box.x2), node.x2) - larger(splat<Floats>(box.x1), node.x1);
      const Floats height =
          smaller(splat<Floats>(box.y2), node.y2) - larger(splat<Floats>(box.y1), node.y1);
      for (lanes &= bits(width * height >= area(box) * (0.999f * threshold)); lanes;
           lanes &= lanes - 1) {
        descend(level - 1, index * kLanes + __builtin_ctz(lanes), box, threshold, visit);
      }
      return;
    }
    const Floats overlaps = iou(box, node);
    lanes &= bits(overlaps > threshold);
    if (lanes) visit(index * kLanes, lanes, overlaps);
  }

  std::vector<Corners<Floats>> nodes_;
  std::vector<size_t> starts_;  // Of each level, the slots' own first.
};

}  // namespace deploy_nms::cpu
