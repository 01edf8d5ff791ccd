// Builders of spaces, which mean what Gymnasium's spaces of the same names mean.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "bellwire/v1/space.pb.h"

namespace bellwire {

using v1::Space;

// Each bound is empty for none, one number for all elements, or one for each.
Space Box(const std::vector<int64_t>& shape, const std::vector<double>& low = {},
          const std::vector<double>& high = {}, v1::Dtype dtype = v1::DTYPE_FLOAT32);
Space Discrete(int64_t n, int64_t start = 0);
Space MultiDiscrete(const std::vector<int64_t>& nvec, const std::vector<int64_t>& start = {});
Space MultiBinary(const std::vector<int64_t>& shape);
Space Tuple(const std::vector<Space>& members);
Space Dict(const std::map<std::string, Space>& members);

}  // namespace bellwire
