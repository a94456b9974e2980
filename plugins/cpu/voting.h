// The BoxVoting node on a CPU, an image at a time.
#pragma once

#include "cpu/candidates.h"

namespace deploy_nms::cpu {

// Writes the image's boxes, padding included. Throws Error on thresholds or a sigma out of range.
void vote(const Problem& problem, int32_t image, const Processor& processor,
          const Outputs& outputs);

}  // namespace deploy_nms::cpu
