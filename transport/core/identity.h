// The three names that fence. Each is a type of its own, so that none converts into another.
#pragma once

#include <cstdint>

namespace fenceline::internal {

// A deployment's term. It fences a whole old deployment.
enum class Epoch : uint64_t {};
// Drawn at random when an engine opens. It fences a dead process whose address is in use again.
enum class Incarnation : uint64_t {};
// Counts an engine's lanes. It fences work from before a rebuild.
enum class Generation : uint64_t {};

template <typename Name>
constexpr uint64_t Number(Name name) {
  return static_cast<uint64_t>(name);
}

}  // namespace fenceline::internal
