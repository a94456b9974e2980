// The op on a CPU, an image at a time. Calls share nothing, so any number can run at once.
#pragma once

#include <vector>

#include "cpu/dispatch.h"
#include "cpu/tiers.h"

namespace deploy_nms::cpu {

// The picks in order, each with its decayed score. Throws Error on thresholds out of range.
std::vector<Candidate> select(const Head& head, const Processor& processor);

// Writes the image's part of each output, padding included.
void detect(const Problem& problem, int32_t image, const Processor& processor,
            const Outputs& outputs);

}  // namespace deploy_nms::cpu
