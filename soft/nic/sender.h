// A queue pair's send queue, and the requester's half of each transport.
#pragma once

#include <list>

#include "soft/nic/multicast.h"
#include "soft/nic/request.h"

namespace fenceline::nic {

class Machine;
class QueuePair;

class Sender {
 public:
  Sender(Machine& machine, QueuePair& pair) : machine_(machine), pair_(pair) {}

  // Posting takes two steps, so that a list can be posted whole or not at all. `ahead` requests
  // were checked and are not yet taken. It returns an error number.
  int Check(Request& request, size_t ahead);
  // Leaves another's lists in `request`.
  void Take(Request& request);
  // Their completion was polled.
  void Release(uint32_t slots) { slots_used_ -= slots; }

  // Does a bounded amount of work, and returns when there is more that no packet will announce.
  TimePoint Run(TimePoint now);
  bool idle() const { return waiting_.empty() && flying_.empty(); }
  bool drained() const;

  void OnResponse(const Packet& response, std::span<const std::byte> payload, TimePoint now);
  void OnWireLost(uint32_t slot, TimePoint now);

  // Completes everything as flushed, or forgets it.
  void Flush();
  void Reset();

  // For faults.
  TimePoint refuses_until;
  bool path_removed = false;

 private:
  using Entry = std::list<Request>::iterator;
  enum class Step : uint8_t {
    kMoved,    // It has left the head of the waiting list, or has a new time.
    kStalled,  // Until the peer acts, which will wake us.
    kSpent,    // The budget is.
  };

  // Reports the program's mistake, and returns the error number.
  int RefusePost(const Request::Work& work, Bug bug, int error, std::string_view reason) const;
  int CheckOpcode(const Request::Work& work) const;
  int CheckData(const Request& request) const;

  TimePoint RunInOrder(TimePoint now);
  TimePoint RunInAnyOrder(TimePoint now);
  bool IsToGroup(const Request::Work& work) const {
    return work.path.is_multicast && work.target == kMulticastPair;
  }
  void Begin(Request& request);
  Step Advance(Entry request, TimePoint now);
  bool MustWaitForOthers(const Request& request) const;
  std::optional<Mishap> Inspect(const Request& request) const;
  Step RunLocally(Entry request, TimePoint now);
  std::optional<Step> TryDirectly(Entry request, Wire& wire, TimePoint now);
  void BeforeOwnCopy(const Packet& packet, const PairRecord& record);
  std::optional<Step> OutliveFence(Entry request, Wire& wire, TimePoint now);
  // For a flawed NIC: that request goes on touching its buffer, if it is in mid-flight.
  void Straggle(const Request& request, Flaw flaw, unsigned opcode);
  void StraggleFirst();
  Step Transmit(Entry request, Wire& wire, TimePoint now);
  Packet PacketOf(const Request& request, uint32_t most_bytes) const;
  Judgement ResolveLocal(const Request& request, uint32_t offset, uint32_t bytes) const;

  void OnData(Entry request, const Packet& response, std::span<const std::byte> payload,
              TimePoint now);
  void OnNotReady(Entry request, uint8_t timer, std::string_view reason, TimePoint now);
  void OnSilence(Entry request, std::string_view reason, TimePoint now, Bug bug = Bug::kNone);
  void Rewind(Entry request, uint32_t offset);
  void Succeed(Entry request, TimePoint now);
  void Fail(Entry request, const Mishap& mishap);
  void ReportOn(const Request::Work& work, Bug bug, std::string_view outcome,
                std::string_view reason) const;
  void Complete(Entry request, ibv_wc_status status);
  std::list<Request>& ListOf(Entry request) { return request->state.flying ? flying_ : waiting_; }

  Machine& machine_;
  QueuePair& pair_;
  // Those that have packets left to send, and those that await the last response. Both lists are in
  // the order of posting, unless the transport has no order.
  std::list<Request> waiting_;
  std::list<Request> flying_;
  std::list<Request> spare_;
  uint32_t slots_used_ = 0;
  uint32_t unreported_ = 0;  // Unsignalled requests that hold their slots until a later completion.
  int64_t budget_ = 0;
};

}  // namespace fenceline::nic
