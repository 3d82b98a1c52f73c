#include "soft/nic/stragglers.h"

#include <algorithm>

#include "soft/nic/direct.h"
#include "soft/nic/machine.h"
#include "soft/nic/opcodes.h"

namespace fenceline::nic {
namespace {

constexpr Duration kStragglerPause = std::chrono::milliseconds(5);

}  // namespace

void Stragglers::Add(const Request& request, uint32_t domain, const Packet& packet) {
  all_.push_back({request.list, domain, request.state.slot, packet});
}

void Stragglers::Forget(uint32_t local_key) {
  std::erase_if(all_, [&](const Straggler& each) {
    return std::ranges::count(each.list, local_key, &ibv_sge::lkey) > 0;
  });
}

TimePoint Stragglers::Repeat(TimePoint now) {
  if (now >= due_) {
    std::erase_if(all_, [this](const Straggler& each) { return !Touch(each); });
    due_ = now + kStragglerPause;
  }
  return due_;
}

bool Stragglers::Touch(const Straggler& straggler) {
  const Packet& packet = straggler.packet;
  Keys& keys = machine_.keys();
  if (!keys.Resolve(straggler.list, straggler.domain, 0, packet.offset, packet.bytes).ok()) {
    return false;
  }
  if (!IsWrite(packet.opcode)) {
    // Its source is out of reach, so other bytes stand for it.
    for (const iovec& part : keys.parts()) *static_cast<uint8_t*>(part.iov_base) ^= 4;
    return true;
  }
  Wire* wire = machine_.fabric().Reach(straggler.slot);
  if (wire == nullptr || wire->tables == nullptr) return false;
  uint64_t unused = 0;
  return CopyDirectly(machine_.fabric(), *wire, machine_.RecordIn(*wire->tables, packet.target),
                      packet, keys.parts(), unused) != Copied::kNotAtAll;
}

}  // namespace fenceline::nic
