#include "bellwire/spaces.h"

namespace bellwire {

Space Box(const std::vector<int64_t>& shape, const std::vector<double>& low, const std::vector<double>& high,
          v1::Dtype dtype) {
  Space space;
  v1::Box& box = *space.mutable_box();
  box.mutable_shape()->Add(shape.begin(), shape.end());
  box.mutable_low()->Add(low.begin(), low.end());
  box.mutable_high()->Add(high.begin(), high.end());
  box.set_dtype(dtype);
  return space;
}

Space Discrete(int64_t n, int64_t start) {
  Space space;
  space.mutable_discrete()->set_n(n);
  space.mutable_discrete()->set_start(start);
  return space;
}

Space MultiDiscrete(const std::vector<int64_t>& nvec, const std::vector<int64_t>& start) {
  Space space;
  space.mutable_multi_discrete()->mutable_nvec()->Add(nvec.begin(), nvec.end());
  space.mutable_multi_discrete()->mutable_start()->Add(start.begin(), start.end());
  return space;
}

Space MultiBinary(const std::vector<int64_t>& shape) {
  Space space;
  space.mutable_multi_binary()->mutable_shape()->Add(shape.begin(), shape.end());
  return space;
}

Space Tuple(const std::vector<Space>& members) {
  Space space;
  space.mutable_tuple()->mutable_spaces()->Add(members.begin(), members.end());
  return space;
}

Space Dict(const std::map<std::string, Space>& members) {
  Space space;
  space.mutable_dict()->mutable_spaces()->insert(members.begin(), members.end());
  return space;
}

}  // namespace bellwire
