// Finds one image's candidates, a tier at a time.
#pragma once

#include <vector>

#include "core/tiers.h"
#include "cpu/candidates.h"

namespace deploy_nms::cpu {

class Tiers {
 public:
  Tiers(const Head& head, const Processor& processor, float lowest_score);

  // Every candidate whose original key is at least this has been returned.
  Key floor() const { return floor_; }
  bool exhausted() const { return floor_ == lowest_key(lowest_score_); }

  std::vector<Candidate> next();

 private:
  float choose_groups() const;
  std::vector<Key> take_down_to_floor();
  void keep_within_limit(std::vector<Candidate>& tier);

  const Head& head_;
  const Routines& routines_;
  const float lowest_score_;
  const ScannedGroups groups_;
  TierBudget budget_;
  int32_t room_;
  Key floor_ = UINT64_MAX;
  float opened_to_ = NAN;
  std::vector<Key> waiting_;  // Below the floor, and scoring at least `opened_to_`.
};

}  // namespace deploy_nms::cpu
