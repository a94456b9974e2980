#include "cpu/tiers.h"

#include <algorithm>
#include <array>
#include <utility>

namespace deploy_nms::cpu {
namespace {

// The floor that leaves a quota of value_at(0) to value_at(count - 1), none of which is below
// `low`.
template <class ValueAt>
Key floor_for(Quota quota, int32_t count, ValueAt value_at, Key low) {
  constexpr int kBinBits = 10;
  if (count <= quota.most) return low;
  Key high = low;
  for (int32_t i = 0; i < count; ++i) high = std::max(high, value_at(i));
  const auto first_overflow = [&](const Bins<kBinBits> bins, int32_t room) {
    std::array<int32_t, bins.kCount> histogram{};
    for (int32_t i = 0; i < count; ++i) {
      if (bins.hold(value_at(i))) ++histogram[bins.of(value_at(i))];
    }
    Overflow overflow{};
    while (overflow.before + histogram[overflow.bin] <= room) {
      overflow.before += histogram[overflow.bin++];
    }
    return overflow;
  };
  return find_cut<kBinBits>(low, high, quota, first_overflow).floor;
}

}  // namespace

Tiers::Tiers(const Head& head, const Processor& processor, float lowest_score)
    : head_(head),
      routines_(processor.routines),
      lowest_score_(lowest_score),
      groups_(head, Grouping(head.problem), processor, lowest_score),
      budget_(head.problem),
      room_(head.problem.max_candidates) {}

std::vector<Candidate> Tiers::next() {
  const float lowest = choose_groups();
  if (lowest != opened_to_) {
    waiting_ = groups_.open(lowest);
    keep_if(waiting_, [&](Key key) { return key < floor_; });
    opened_to_ = lowest;
  }
  const auto key_at = [&](int32_t i) { return waiting_[i]; };
  floor_ = floor_for(budget_.candidates(), static_cast<int32_t>(waiting_.size()), key_at,
                     lowest_key(lowest));
  std::vector<Candidate> tier = with_finite_boxes(head_, routines_, take_down_to_floor());
  keep_within_limit(tier);
  budget_.grow();
  return tier;
}

std::vector<Key> Tiers::take_down_to_floor() {
  if (floor_ == lowest_key(opened_to_)) return std::exchange(waiting_, {});
  std::vector<Key> taken;
  taken.reserve(std::min<size_t>(budget_.candidates().most, waiting_.size()));
  size_t left = 0;
  for (const Key key : waiting_) {
    if (key >= floor_) {
      taken.push_back(key);
    } else {
      waiting_[left++] = key;
    }
  }
  waiting_.resize(left);
  return taken;
}

// The lowest bound that the budget can afford to open.
float Tiers::choose_groups() const {
  const auto bound_at = [&](int32_t i) { return Key{bit_cast<uint32_t>(groups_.bound(i))}; };
  const Key low = bit_cast<uint32_t>(lowest_score_);
  return bit_cast<float>(
      static_cast<uint32_t>(floor_for(budget_.groups(), groups_.size(), bound_at, low)));
}

void Tiers::keep_within_limit(std::vector<Candidate>& tier) {
  if (tier.size() >= static_cast<size_t>(room_)) {
    std::nth_element(tier.begin(), tier.begin() + room_, tier.end(),
                     [](const Candidate& a, const Candidate& b) { return a.key > b.key; });
    tier.resize(room_);
    floor_ = lowest_key(lowest_score_);
  }
  room_ -= static_cast<int32_t>(tier.size());
}

}  // namespace deploy_nms::cpu
