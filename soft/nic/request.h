#pragma once

#include <infiniband/verbs.h>

#include <optional>
#include <string>
#include <vector>

#include "soft/nic/keys.h"
#include "soft/nic/path.h"

namespace fenceline::nic {

// Why a work request failed.
struct Mishap {
  ibv_wc_status status = IBV_WC_GENERAL_ERR;
  std::string reason;
  Bug bug = Bug::kNone;
};

// A send queue's work request, whichever call posted it.
struct Request {
  // Keeps the room of its lists.
  void Clear() {
    work = {};
    state = {};
    list.clear();
    inline_bytes.clear();
  }

  struct Work {
    uint64_t id = 0;
    unsigned opcode = IBV_WR_SEND;
    unsigned flags = 0;
    uint32_t immediate = 0;  // Or the key to invalidate.
    uint32_t key = 0;
    uint64_t address = 0;
    uint64_t operand = 0;
    uint64_t swap = 0;
    Binding binding;

    // A connected pair fills these in itself.
    bool has_target = false;
    Path path;
    const ibv_pd* handle_domain = nullptr;
    uint32_t target = 0;
    uint64_t secret = 0;
  } work;
  std::vector<ibv_sge> list;
  std::vector<std::byte> inline_bytes;

  struct State {
    uint64_t serial = 0;
    uint64_t attempt = 0;
    uint64_t total = 0;
    uint64_t host = 0;  // Where a direct copy has found its first byte at the peer.
    uint32_t sent = 0;
    uint32_t psn = 0;
    uint32_t slot = 0;  // Of the process that it goes to.
    uint8_t retries = 0;
    uint8_t receiver_retries = 0;
    bool begun = false;
    bool flying = false;
    bool as_packets = false;
    TimePoint not_before;
    TimePoint deadline = kNever;

    // It ends so, `linger` after it was carried out, or at `not_before` if it is `spent`.
    std::optional<Mishap> doom;
    bool spent = false;
    bool unacknowledged = false;
    bool corrupt = false;
    bool duplicate = false;
    Duration linger{};
  } state;
};

}  // namespace fenceline::nic
