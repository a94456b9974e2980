// The step by which both spatial trees are built.
#pragma once

#include <algorithm>

#include "core/decay.h"

namespace deploy_nms::cpu {

struct Point {
  float x, y;
};

inline Box enclosing(const Box& a, const Box& b) {
  return {smaller(a.x1, b.x1), smaller(a.y1, b.y1), larger(a.x2, b.x2), larger(a.y2, b.y2)};
}

// Puts `middle` in its place along the axis on which the items' points are more spread out.
template <class Item, class PointOf>
void divide_by_position(Item* first, Item* middle, Item* end, PointOf point_of) {
  Box spread = {INFINITY, INFINITY, -INFINITY, -INFINITY};
  for (const Item* item = first; item != end; ++item) {
    const auto [x, y] = point_of(*item);
    spread = enclosing(spread, {x, y, x, y});
  }
  const auto along = [&](auto coordinate) {
    std::nth_element(first, middle, end, [&](const Item& a, const Item& b) {
      return coordinate(point_of(a)) < coordinate(point_of(b));
    });
  };
  if (spread.x2 - spread.x1 > spread.y2 - spread.y1) return along([](Point p) { return p.x; });
  along([](Point p) { return p.y; });
}

}  // namespace deploy_nms::cpu
