// The frames of a tcp link and the ring of an shm link, from a peer that may say anything. The mode
// is the device.
#include "property_tests/fuzz/input.h"
#include "tests/support/forged_peer.h"

namespace {

std::string device;  // NOLINT(*-non-const-global-variables)

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  device = fenceline::internal::ModeFlag({*argv, static_cast<size_t>(*argc)});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  fenceline::internal::AbortOn(fenceline::internal::PlayForgedPeer(device, {data, size}));
  return 0;
}
