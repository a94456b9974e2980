#include "cpu/arrange.h"

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>

namespace deploy_nms::cpu {
namespace {

constexpr int kSideBits = 5, kSide = 1 << kSideBits;
constexpr size_t kUnsorted = 16;  // Sorting so few costs more than it saves.
constexpr int kDeepest = 8;       // Outliers at ever larger scales would otherwise fill the stack.

// Each cell's place along a Hilbert curve. Its leading bits give the curve of a coarser grid.
constexpr auto kCurve = [] {
  std::array<uint16_t, kSide * kSide> places{};
  for (int cell = 0; cell < kSide * kSide; ++cell) {
    int x = cell % kSide, y = cell / kSide;
    for (int half = kSide / 2; half > 0; half /= 2) {
      const bool right = x & half, lower = y & half;
      places[cell] += half * half * (right ? 3 - lower : lower);
      if (lower) continue;
      const int mirror = right ? kSide - 1 : 0, turned_x = y ^ mirror;
      y = x ^ mirror;
      x = turned_x;
    }
  }
  return places;
}();

// A counting sort by the cells of a grid over the spots, and the same again in each crowded cell.
void sort_by_cell(Spot* spots, size_t count, Spot* spare, uint16_t* cells, int depth) {
  Box extent = {spots->x, spots->y, spots->x, spots->y};
  for (size_t i = 0; i < count; ++i) {
    extent = {smaller(spots[i].x, extent.x1), smaller(spots[i].y, extent.y1),
              larger(spots[i].x, extent.x2), larger(spots[i].y, extent.y2)};
  }
  const float scale = (kSide - 0.01f) / larger(extent.x2 - extent.x1, extent.y2 - extent.y1);
  if (!is_finite(scale)) return;
  const int bits = std::min(62 - leading_zeros(count), 2 * kSideBits), cell_count = 1 << bits;

  std::array<uint32_t, kSide * kSide> ends;
  std::fill_n(ends.begin(), cell_count, 0);
  for (size_t i = 0; i < count; ++i) {
    const int column = static_cast<int>((spots[i].x - extent.x1) * scale);
    const int row = static_cast<int>((spots[i].y - extent.y1) * scale);
    cells[i] = kCurve[row * kSide + column] >> (2 * kSideBits - bits);
  }
  for (size_t i = 0; i < count; ++i) ++ends[cells[i]];
  std::exclusive_scan(ends.begin(), ends.begin() + cell_count, ends.begin(), 0u);
  std::copy_n(spots, count, spare);
  for (size_t i = 0; i < count; ++i) spots[ends[cells[i]]++] = spare[i];

  for (size_t cell = 0, first = 0; first < count; first = ends[cell++]) {
    const size_t size = ends[cell] - first;
    if (size > kUnsorted && depth < kDeepest)
      sort_by_cell(spots + first, size, spare, cells, depth + 1);
  }
}

}  // namespace

void arrange(Spot* spots, size_t count) {
  if (count <= kUnsorted) return;
  const std::unique_ptr<Spot[]> spare(new Spot[count]);
  const std::unique_ptr<uint16_t[]> cells(new uint16_t[count]);
  sort_by_cell(spots, count, spare.get(), cells.get(), 0);
}

}  // namespace deploy_nms::cpu
