#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <string_view>

namespace fenceline::nic {

constexpr bool IsSend(unsigned opcode) {
  return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_SEND_WITH_INV;
}

constexpr bool IsWrite(unsigned opcode) {
  return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM ||
         opcode == IBV_WR_ATOMIC_WRITE;
}

constexpr bool IsAtomic(unsigned opcode) {
  return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

// Its result lands in the requester's memory.
constexpr bool Fetches(unsigned opcode) { return opcode == IBV_WR_RDMA_READ || IsAtomic(opcode); }

// Nothing leaves the NIC.
constexpr bool IsLocal(unsigned opcode) {
  return opcode == IBV_WR_LOCAL_INV || opcode == IBV_WR_BIND_MW;
}

constexpr std::string_view OpcodeName(unsigned opcode) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"RDMA_WRITE", "RDMA_WRITE_WITH_IMM", "SEND", "SEND_WITH_IMM", "RDMA_READ",
       "ATOMIC_CMP_AND_SWP", "ATOMIC_FETCH_AND_ADD", "LOCAL_INV", "BIND_MW", "SEND_WITH_INV"});
  if (opcode == IBV_WR_ATOMIC_WRITE) return "ATOMIC_WRITE";
  return opcode < kNames.size() ? kNames[opcode] : "an unsupported opcode";
}

}  // namespace fenceline::nic
