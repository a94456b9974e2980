#include "cpu/distributions.h"

namespace deploy_nms::cpu {

Distributions::Distributions(const Head& head, const Routines& routines, const View& view,
                             int32_t bins, const std::vector<Key>& keys)
    : places_(keys.size()) {
  if (keys.empty()) return;
  const Plane plane(view, head.image);
  // An anchor's classes usually share its box, which is then measured once.
  std::vector<int32_t> firsts, latest_of_anchor(head.problem.num_anchors);
  firsts.reserve(keys.size() + kMeasuredTogether);
  for (size_t i = 0; i < keys.size(); ++i) {
    const int32_t first = head.position_in(plane, id_of(keys[i]));
    int32_t& latest = latest_of_anchor[head.anchor_of(id_of(keys[i]))];
    if (firsts.empty() || firsts[latest] != first) {
      latest = static_cast<int32_t>(firsts.size());
      firsts.push_back(first);
    }
    places_[i] = latest;
  }
  while (firsts.size() % kMeasuredTogether) firsts.push_back(firsts.back());
  means_.resize(firsts.size());
  variances_.resize(firsts.size());
  routines.measure(plane, bins, firsts.data(), static_cast<int32_t>(firsts.size()), means_.data(),
                   variances_.data());
}

}  // namespace deploy_nms::cpu
