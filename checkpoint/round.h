// One checkpoint on its way in: who takes part, and when it takes its place. It is for the desk's
// thread.
//
// A part counts only while its sender lives. Otherwise what a job had sent before it died could be
// completed by its successor, with another version.
#pragma once

#include <map>
#include <unordered_map>

#include "checkpoint/catalog.h"
#include "checkpoint/desk.h"
#include "checkpoint/part.h"
#include "checkpoint/successes.h"

namespace fenceline::internal::checkpoint {

// What the rounds of a receiver share.
struct Site {
  Desk& desk;
  const Tree& tree;
  const api::ReceiveOptions& options;
  Catalog* catalog = nullptr;  // If it keeps listening.
  Successes successes = {};
  bool is_closing = false;
  uint64_t switches_begun = 0;
  uint64_t switches_ended = 0;

  bool is_switching() const { return switches_begun != switches_ended; }
};

// "no sender for ...", which is also the error for one that never had any.
Status NoSender(Duration timeout);

class Round {
 public:
  struct Member {
    std::shared_ptr<Visitor> visitor;
    std::shared_ptr<Part> part;
    std::optional<TimePoint> listed_at = {};
    std::optional<TimePoint> staged_at = {};
    std::optional<TimePoint> contested_at = {};  // Another has one of its paths.
  };

  // With a `pin`, all that comes must lie under that name. A dry run changes nothing, and has one
  // member, which is in no other's way.
  Round(Site& site, std::string name, Catalog::Pin pin, bool is_dry_run);

  // Returns null, and says what the visitor has to wait for, if there is no place for it.
  std::shared_ptr<Part> Admit(const std::shared_ptr<Visitor>& visitor, std::string& waiting_for);
  // For the call that a member has under way.
  void OnCall(const Visitor& visitor);
  // Draws the consequences of any change, and of the time.
  void Review();
  // It does nothing once the switch has begun.
  void Fail(const Status& failure);
  // Members that are gone give way to others. Returns whether any is left.
  bool DropGone();

  const std::string& name() const { return name_; }
  bool is_dry_run() const { return is_dry_run_; }
  const std::optional<Status>& result() const { return result_; }
  // Nothing is being done aside for it, and it has a result or no member.
  bool is_over() const;
  api::Progress progress() const;
  std::vector<Hello> hellos() const;
  // Its members must not write any more.
  void Close();

 private:
  struct Claim {
    uint64_t visitor = 0;
    bool is_folder = false;
  };
  struct HashOfDigest {
    size_t operator()(const Digest& digest) const { return digest[0]; }
  };
  using Members = std::map<uint64_t, Member>;

  Members::iterator Drop(Members::iterator member);
  // Returns false if it has to wait.
  bool ClaimPaths(Member& member, const std::vector<Entry>& entries);
  void List(Member& member);
  void Do(Member& member);
  void DoAside(Member& member, std::function<std::string(Part&)> work);
  // Whether all have got there, and have been heard since the last did.
  bool AllHave(std::optional<TimePoint> Member::* step);
  Policy policy() const;
  std::vector<std::shared_ptr<Part>> parts() const;
  void StartPreview();
  void StartSwitch();
  void End(const Status& result);
  void CheckAbsence();
  // Why the others may not have come.
  std::string Hint() const;
  // Those who are not here, or with `or_unfinished` also those who are not ready.
  std::string Missing(bool or_unfinished) const;

  Site& site_;
  const std::string name_;
  const Catalog::Pin pin_;
  const bool is_dry_run_;
  const uint32_t senders_;
  const Tree tree_;
  const Partials partials_;
  Members members_;
  // With several senders, so that a path that two send is found before it is written.
  std::unordered_map<Digest, Claim, HashOfDigest> claims_;
  uint64_t drops_ = 0;
  uint64_t bytes_sent_by_dropped_ = 0;
  TimePoint incomplete_since_;
  TimePoint prompted_for_ = TimePoint::min();
  std::optional<uint32_t> rank_given_twice_;
  bool is_previewing_ = false;
  bool is_previewed_ = false;
  bool is_switching_ = false;
  std::optional<Status> result_;
};

}  // namespace fenceline::internal::checkpoint
