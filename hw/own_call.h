// Holds the libraries that we load to our own rules, for what they do on our behalf: no child keeps
// their descriptors or shared mappings, they install no signal handler, and their threads block
// signals. What they do for the application stays as it is.
#pragma once

#include <initializer_list>

#include "hw/import_table.h"

namespace fenceline::internal {

// While one exists, what this thread asks of such a library is on our behalf.
class OwnCall {
 public:
  OwnCall() { ++depth_; }
  OwnCall(const OwnCall&) = delete;
  OwnCall& operator=(const OwnCall&) = delete;
  ~OwnCall() { --depth_; }

  static bool is_under_way() { return depth_ > 0; }

 private:
  [[gnu::visibility("hidden")]] static inline thread_local int depth_ = 0;
};

enum class Supervised : uint8_t { kLibfabric, kLibcurl };

// Once for each library, before our first call into it.
void Supervise(Supervised library, ImportTable& imports);

// For descriptors that a library has opened and will close itself, as libibverbs does.
void WithholdFromChildren(std::initializer_list<int> descriptors);
void StopWithholding(std::initializer_list<int> descriptors);

}  // namespace fenceline::internal
