// Nothing here may use the standard library's templates: the linker would keep one copy of each,
// perhaps the one compiled for an instruction set that the machine lacks.

#include "cpu/routines.h"

#include "cpu/vector.h"

namespace deploy_nms::cpu {
namespace {

template <bool kHalf>
NMS_INLINE Floats load_scores(const Plane& plane, int32_t position) {
  if (kHalf) return widen_halves(load<Halves>(plane.data + int64_t{position} * 2));
  return load<Floats>(plane.data + int64_t{position} * 4);
}

// Widens `count` of a group's scores from `first` on, and fills their last vector up with NaN.
template <bool kHalf>
NMS_INLINE void copy_scores(const Plane& plane, const Group& group, int32_t first, int32_t count,
                            float* raw) {
  int32_t i = 0;
  for (; group.step == 1 && i + kLanes <= count; i += kLanes) {
    store(raw + i, load_scores<kHalf>(plane, group.position + first + i));
  }
  if (count % kLanes) store(raw + count / kLanes * kLanes, splat<Floats>(NAN));
  for (; i < count; ++i) raw[i] = plane.at<kHalf>(group.position + (first + i) * group.step);
}

// Lane by lane over `count` adjacent scores, at least a vector of them. NaN is passed over.
template <bool kHalf>
NMS_INLINE Floats highest_by_lane(const Plane& plane, int32_t position, int32_t count) {
  // Reading well ahead keeps memory busy while a mispredicted branch is undone.
  constexpr int kAhead = 2048, kCacheLine = 64, kBytes = kHalf ? 2 : 4;
  const uintptr_t ahead =
      reinterpret_cast<uintptr_t>(plane.data) + int64_t{position} * kBytes + kAhead;
  for (int64_t byte = 0; byte < int64_t{count} * kBytes; byte += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
  }
  Floats even = splat<Floats>(-INFINITY), odd = even;
  int32_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even = larger(load_scores<kHalf>(plane, position + i), even);
    odd = larger(load_scores<kHalf>(plane, position + i + kLanes), odd);
  }
  if (count - i > kLanes) even = larger(load_scores<kHalf>(plane, position + i), even);
  if (count > i) odd = larger(load_scores<kHalf>(plane, position + count - kLanes), odd);
  return larger(even, odd);
}

template <bool kHalf>
class Scan {
 public:
  Scan(const Head& head, float lowest, BoundedGroup* found)
      : head_(head), plane_(head.scores), lowest_(lowest), cutoff_(cutoff()), found_(found) {}

  int32_t run(const Grouping& grouping) {
    if (grouping.stretches) {
      stretches(grouping);
    } else if (plane_.anchor_stride == 1 && grouping.count >= kLanes) {
      rows_across_channels(grouping);
    } else {
      for (int32_t i = 0; i < grouping.count; ++i) measure(grouping.row(head_, i), i);
    }
    return count_;
  }

 private:
  // No raw score below this reaches `lowest_`, so most groups need no activation.
  float cutoff() const {
    const Problem& problem = head_.problem;
    if (problem.has_objectness || problem.activation == Activation::softmax) return -INFINITY;
    if (problem.activation != Activation::sigmoid) return lowest_;
    const float probability = smaller(lowest_ * 0.99f, 0.99f);
    return logf(probability / (1 - probability));
  }

  NMS_INLINE void record(int32_t index, int32_t anchor, float highest) {
    const float bound = score_bound(head_, anchor, highest);
    if (bound >= lowest_) found_[count_++] = {bound, index};
  }

  NMS_INLINE void measure_adjacent(int32_t position, int32_t count, int32_t anchor, int32_t index) {
    const Floats highest = highest_by_lane<kHalf>(plane_, position, count);
    if (bits(highest >= cutoff_)) record(index, anchor, highest_lane(highest));
  }

  NMS_INLINE void measure(const Group& group, int32_t index) {
    if (group.step == 1 && group.count >= kLanes) {
      return measure_adjacent(group.position, group.count, group.anchor, index);
    }
    float highest = -INFINITY;
    for (int32_t i = 0; i < group.count; ++i) {
      highest = larger(plane_.at<kHalf>(group.position + i * group.step), highest);
    }
    if (highest >= cutoff_) record(index, group.anchor, highest);
  }

  // Stretches that pass are noted with no branch, and measured while still in the cache.
  void stretches(const Grouping& grouping) {
    constexpr int32_t kStretch = Grouping::kStretch;
    const int32_t whole = head_.problem.num_anchors / kStretch;
    for (int32_t i = 0; i < grouping.columns; ++i) {
      const int32_t column = grouping.first_column + i, start = plane_.position(0, column);
      const int32_t first_index = i * grouping.stretches_per_class;
      for (int32_t first = 0; first < whole; first += 64) {
        const auto highest = [&](int32_t n) {
          return highest_by_lane<kHalf>(plane_, start + (first + n) * kStretch, kStretch);
        };
        uint64_t passing = 0;
        for (int32_t n = 0; n < smaller(whole - first, 64); ++n) {
          passing |= uint64_t{bits(highest(n) >= cutoff_) != 0} << n;
        }
        for (; passing; passing &= passing - 1) {
          const int32_t n = __builtin_ctzll(passing);
          record(first_index + first + n, (first + n) * kStretch, highest_lane(highest(n)));
        }
      }
      if (whole < grouping.stretches_per_class) {
        measure(grouping.stretch(head_, column, whole * kStretch), first_index + whole);
      }
    }
  }

  // Each lane follows one anchor through the classes, in tiles that keep the reads sequential.
  void rows_across_channels(const Grouping& grouping) {
    constexpr int32_t kTile = 4096;
    float highest[kTile];
    const int32_t whole = grouping.count / kLanes * kLanes;
    for (int32_t first = 0, size; first < whole; first += size) {
      size = smaller(whole - first, kTile);
      for (int32_t i = 0; i < size; ++i) highest[i] = -INFINITY;
      for (int32_t column = 0; column < grouping.columns; ++column) {
        const int32_t start = plane_.position(first, grouping.first_column + column);
        for (int32_t i = 0; i < size; i += kLanes) {
          store(highest + i,
                larger(load_scores<kHalf>(plane_, start + i), load<Floats>(highest + i)));
        }
      }
      for (int32_t i = 0; i < size; ++i) {
        if (highest[i] >= cutoff_) record(first + i, first + i, highest[i]);
      }
    }
    for (int32_t i = whole; i < grouping.count; ++i) measure(grouping.row(head_, i), i);
  }

  const Head& head_;
  const Plane plane_;
  const float lowest_, cutoff_;
  BoundedGroup* const found_;
  int32_t count_ = 0;
};

int32_t scan(const Head& head, const Grouping& grouping, float lowest, BoundedGroup* found) {
  return head.scores.half ? Scan<true>(head, lowest, found).run(grouping)
                          : Scan<false>(head, lowest, found).run(grouping);
}

int32_t open(const Head& head, const Group& group, float floor, Key* found) {
  constexpr int32_t kBatch = 64;  // One bit a score, so that the unpredictable loop runs once.
  const Scorer scorer = head.scorer(group.anchor);
  int32_t count = 0;
  for (int32_t first = 0; first < group.count; first += kBatch) {
    float scores[kBatch];
    const int32_t size = smaller(group.count - first, kBatch);
    head.scores.half ? copy_scores<true>(head.scores, group, first, size, scores)
                     : copy_scores<false>(head.scores, group, first, size, scores);
    uint64_t passing = 0;
    for (int32_t i = 0; i < size; i += kLanes) {
      const Floats score = scorer(load<Floats>(scores + i));
      store(scores + i, score);
      passing |= uint64_t{bits((score >= floor) & (score <= FLT_MAX))} << i;
    }
    for (; passing; passing &= passing - 1) {
      const int i = __builtin_ctzll(passing);
      const uint32_t id = group.id + (first + i) * group.id_step;
      if (head.column_of(id) != head.problem.background_class)
        found[count++] = make_key(scores[i], id);
    }
  }
  return count;
}

void decay(Columns columns, const Decay& rule_in_memory, const Box& pick_in_memory, int32_t label) {
  // Copies, which the stores below cannot alias.
  const Decay rule = rule_in_memory;
  const Box pick = pick_in_memory;
  const auto field = [&](Columns::Field name, int32_t i) {
    return load<Floats>(columns[name] + i);
  };
  const auto boxes = [&](int32_t i) {
    return Corners<Floats>{field(Columns::x1, i), field(Columns::y1, i), field(Columns::x2, i),
                           field(Columns::y2, i)};
  };
  const auto related = [&](int32_t i) { return load<Mask>(columns[Columns::label] + i) == label; };

  // Listing the vectors that the pick touches, with no branch, spares the rest the costly part.
  uint32_t touched = 0;
  for (int32_t i = 0; i < columns.width; i += kLanes) {
    const Mask hit = intersect(pick, boxes(i)) & related(i) & (field(Columns::score, i) > 0);
    touched |= uint32_t{bits(hit) != 0} << i / kLanes;
  }
  // Two short loops overlap their turns better than one long one.
  Floats overlaps[Columns::kMaxWidth / kLanes];
  for (uint32_t left = touched; left; left &= left - 1) {
    const int32_t n = __builtin_ctz(left);
    overlaps[n] = related(n * kLanes) ? iou(pick, boxes(n * kLanes)) : Floats{};
  }
  for (; touched; touched &= touched - 1) {
    const int32_t n = __builtin_ctz(touched), i = n * kLanes;
    const Floats score = field(Columns::score, i) * rule.weight(overlaps[n]);
    store(columns[Columns::score] + i, score >= rule.lowest_score ? score : Floats{});
  }
}

Best best(Columns columns) {
  const uint32_t* const scores = columns[Columns::score];
  Floats highest{};
  for (int32_t i = 0; i < columns.width; i += kLanes) {
    highest = larger(load<Floats>(scores + i), highest);
  }
  const float score = highest_lane(highest);
  Best best{};
  if (score == 0) return best;
  for (int32_t first = 0; first < columns.width; first += 64) {
    uint64_t tied = 0;
    for (int32_t i = 0; i < smaller(columns.width - first, 64); i += kLanes) {
      tied |= uint64_t{bits(load<Floats>(scores + first + i) == score)} << i;
    }
    for (; tied; tied &= tied - 1) {
      const int32_t position = first + __builtin_ctzll(tied);
      const Key key = make_key(score, columns[Columns::id][position]);
      if (key > best.key) best = {key, position};
    }
  }
  return best;
}

}  // namespace

#define NMS_QUOTE(name) #name
#define NMS_NAME(name) NMS_QUOTE(name)
extern const Routines NMS_ISA = {NMS_NAME(NMS_ISA), kLanes, scan, open, decay, best};

}  // namespace deploy_nms::cpu
