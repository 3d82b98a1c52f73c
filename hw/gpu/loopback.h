#pragma once

#include <array>
#include <string>
#include <vector>

#include "hw/gpu/inner.h"
#include "transport/base/pages.h"

namespace fenceline::internal {

// A link from a NIC to itself, over which it reads a GPU's memory. On PCIe a read does not pass
// earlier writes, so the NIC's have arrived when it ends. After a failure it closes by itself.
class Loopback {
 public:
  Loopback(InnerDevice& inner, uint32_t rail, std::string local_host);
  Loopback(const Loopback&) = delete;
  Loopback& operator=(const Loopback&) = delete;

  // It is not closing, and not about to.
  bool usable() const { return !is_retired_; }
  // Until the last Read() has succeeded, or no longer touches its bytes.
  bool busy() const { return !sources_.empty(); }
  // Of the last Read(), once it is not busy.
  bool has_failed() const { return has_failed_; }
  // Each is one byte. It must be usable, and not busy.
  void Read(std::vector<Segment> sources);
  // It closes when it is not busy.
  void Retire();
  // It closes now, and its read fails.
  void Fail();
  bool has_closed() const { return is_retired_ && !region_ && commands_ == 0 && !has_links(); }

  // Returns false if the event is not for its links.
  bool Consume(const DeviceEvent& event);

 private:
  struct End {
    LinkId link;
    std::string address;
    bool is_open = false;
    bool is_up = false;
    bool is_closing = false;
  };

  bool has_links() const { return ends_[0].link || ends_[1].link; }
  // Takes the steps that can be taken.
  void Advance();
  void Open();
  void Close();

  InnerDevice& inner_;
  const std::string local_host_;
  Pages scratch_;
  RegionId region_;
  std::array<End, 2> ends_;  // The one that is dialled, and then the one that posts.
  size_t connected_ = 0;
  GrantId grant_;
  RemoteKey key_;
  size_t commands_ = 0;
  std::vector<Segment> sources_;
  size_t posted_ = 0;
  bool has_failed_ = false;
  bool is_retired_ = false;
};

}  // namespace fenceline::internal
